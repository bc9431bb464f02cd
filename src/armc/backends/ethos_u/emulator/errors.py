"""What the emulator raises."""

from armc.errors import ArmcError


class StreamError(ArmcError):
    """The stream is damaged, or asks for something that has no defined result on the NPU."""


class DataError(StreamError):
    """The values of this run have no defined result, as in a division by zero. Other inputs may have one."""


def require(condition: object, problem: str) -> None:
    if not condition:
        raise StreamError(problem)
