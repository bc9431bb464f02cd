"""The measure of error."""


def noise_of(sqnr: float) -> float:
    return 10 ** (-sqnr / 10)
