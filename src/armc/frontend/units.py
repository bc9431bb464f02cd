"""Shapes, sizes and counts as people type them."""

import re
from decimal import Decimal

from armc.errors import InputError

_QUANTITY = re.compile(r"((?:\d+\.?\d*|\.\d+)(?:e[+-]?\d{1,2})?)\s*([a-z]*)")
_SIZE_UNITS = {"": 1, "b": 1} | {
    prefix + suffix: 1024**power for power, prefix in enumerate("kmg", 1) for suffix in ("", "b", "i", "ib")
}
_COUNT_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9}


def parse_shape(text: str) -> tuple[int, ...]:
    """Read `1,3,224,224`, `1x3x224x224` or `[1, 3, 224, 224]`; `[]` is a scalar."""
    bare = text.strip().lower().removeprefix("torch.size").strip("[]() ").removesuffix(",")
    if not bare and text.strip() in ("[]", "()"):
        return ()
    sizes = re.split(r"\s*[,x\N{MULTIPLICATION SIGN}]\s*|\s+", bare)
    if not all(re.fullmatch(r"[1-9][0-9]{0,9}", size) for size in sizes):
        raise InputError(f"{text!r} is not a shape. Give positive whole numbers, such as 1,3,224,224.")
    return tuple(map(int, sizes))


def parse_size(text: str) -> int:
    """Read bytes. K, KB and KiB all mean 1024, as they do in data sheets and linker scripts."""
    return _parse_quantity(text, _SIZE_UNITS, "a size. Give bytes, or a number with a unit, such as 512K or 1.5MiB")


def parse_count(text: str) -> int:
    """Read a count of cycles. K, M and G are powers of 1000."""
    return _parse_quantity(text, _COUNT_UNITS, "a count. Give a number such as 250000, 2M or 1.5e6")


def _parse_quantity(text: str, units: dict[str, int], expected: str) -> int:
    match = _QUANTITY.fullmatch(text.strip().lower().replace("_", ""))
    if not match or match[2] not in units:
        raise InputError(f"{text!r} is not {expected}.")
    value = Decimal(match[1]) * units[match[2]]
    if value != int(value) and units[match[2]] == 1:  # a fraction of a byte or cycle has lost its unit
        raise InputError(f"{text!r} is not {expected}.")
    return int(value)
