"""A whole command stream, decoded into steps that can run any number of times."""

from bisect import bisect_left
from typing import NamedTuple

from armc.backends.ethos_u.emulator.commands import field, parse, unwrap
from armc.backends.ethos_u.emulator.decoder import Action, Decoder
from armc.backends.ethos_u.emulator.errors import StreamError, require
from armc.backends.ethos_u.emulator.hazards import wait
from armc.backends.ethos_u.emulator.memory import Machine, SamplesDifferError
from armc.backends.ethos_u.emulator.u55 import U55
from armc.backends.ethos_u.emulator.u85 import U85

# In passes over an element. The limit is some minutes a sample, and what ends a loop that has no end of its own.
WORK_LIMIT = 1 << 36
LEAST_WORK = 1 << 15  # of a step


class Branch(NamedTuple):
    target: int  # in words
    conditional: bool

    def is_taken(self, machine: Machine) -> bool:
        """The condition is that the last operation's result is not zero."""
        if not self.conditional:
            return True
        require(machine.last_result[0].size == 1, "a branch depends on a result of more than one element")
        if machine.last_result.any() != machine.last_result.all():
            raise SamplesDifferError
        return bool(machine.last_result.all())


class Step(NamedTuple):
    offset: int  # in words
    command: str
    action: Action | Branch | None  # None stops
    work: int = 0
    elements: int = 0  # of its largest array

    def blame(self, error: StreamError) -> StreamError:
        return type(error)(
            f"{self.command.removeprefix('OP_')} at byte {4 * self.offset} of the command stream: {error}"
        )


class Stream:
    def __init__(self, payload: bytes, sizes: dict[int, int]) -> None:
        """`sizes` has the bytes of each region."""
        npu, words = unwrap(payload)
        decoder = U85(npu, sizes) if npu.family == "u85" else U55(npu, sizes)
        commands = list(parse(npu, words))
        targets = {field(value, 0, 32) for _, name, value in commands if name == "OP_BRANCH"}
        require(not targets or targets <= {4 * offset for offset, _, _ in commands}, "a branch leads to no command")
        self.steps: list[Step] = []
        work = 0
        for offset, name, value in commands:
            if targets and 4 * offset in targets:
                decoder.forget()
            if not name.startswith("OP_"):
                decoder.registers[name] = value
            elif step := _decode(decoder, offset, name, value):
                self.steps.append(step)
                work += step.work
                require(work <= WORK_LIMIT, "the stream is beyond the emulator's limit of work")
        require(self.steps and self.steps[-1].action is None, "the command stream does not end with STOP")
        self.extents = decoder.extents

    def run(self, machine: Machine) -> None:
        position = work = 0
        while (step := self.steps[position]).action is not None:
            position += 1
            work += step.work + LEAST_WORK
            try:
                if not isinstance(step.action, Branch):
                    step.action(machine)
                elif step.action.is_taken(machine):
                    require(work <= WORK_LIMIT, "the loop does not end within the emulator's limit of work")
                    position = bisect_left(self.steps, step.action.target, key=lambda later: later.offset)
            except StreamError as error:
                raise step.blame(error) from None
            except MemoryError:
                raise step.blame(StreamError("there is not enough memory to run it")) from None


def _decode(decoder: Decoder, offset: int, command: str, value: int) -> Step | None:
    match command:
        case "OP_STOP":
            return Step(offset, command, None)
        case "OP_BRANCH":
            return Step(offset, command, Branch(field(value, 0, 32) // 4, bool(value >> 32)))
        case "OP_DMA_WAIT":
            wait(decoder.queues.dmas, value)
        case "OP_KERNEL_WAIT":
            wait(decoder.queues.kernels, value)
        case _ if command in decoder.operations:
            try:
                return Step(offset, command, decoder.decode(command, value), decoder.work, decoder.elements)
            except StreamError as error:
                raise Step(offset, command, None).blame(error) from None
    return None
