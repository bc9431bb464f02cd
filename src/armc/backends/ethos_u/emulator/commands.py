"""The encoding of a command stream: the driver's wrapping, the commands, and the registers that they set."""

import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, NoReturn

from armc.backends.ethos_u.emulator.errors import StreamError, require

FAMILIES = (("u55", (32, 64, 128, 256)), ("u65", (256, 512)), ("u85", (128, 256, 512, 1024, 2048)))  # by product
CONFIGURATION, COMMANDS, PADDING = 1, 2, 5  # the driver's actions
LONG = 0x4000  # a command with a 32-bit payload. Its value is the payload, with the 16-bit parameter above it
SHORT_BITS, LONG_BITS = (1 << 16) - 1, (1 << 48) - 1


def field(word: int, low: int, bits: int = 1) -> int:
    return word >> low & (1 << bits) - 1


def signed(word: int, bits: int) -> int:
    """The low bits of a word, as two's complement."""
    half = 1 << bits - 1
    return (word + half & 2 * half - 1) - half


@dataclass(frozen=True)
class Npu:
    family: str
    macs: int  # of all cores
    shram: int  # bytes of all cores; the U85 does not state it


class Registers(dict[str, int]):
    """By Arm's names, without NPU_SET_. They keep their values from one operation to the next."""

    def __missing__(self, name: str) -> NoReturn:
        raise StreamError(f"the register {name} is used and was never set")


class Command(NamedTuple):
    name: str
    bits: int  # those of its value that may be set


def _numbered(first: int, names: str, prefix: str = "") -> dict[int, Command]:
    """A name may be followed by a colon and its bits in hex, and a dash skips a number."""
    commands = {}
    for code, entry in enumerate(names.split(), first):
        name, _, bits = entry.partition(":")
        if name != "-":
            every_bit = LONG_BITS if code & LONG else SHORT_BITS
            commands[code] = Command(prefix + name, int(bits, 16) if bits else every_bit)
    return commands


_ADDRESSING = "BASE0 BASE1 BASE2 BASE3 STRIDE_X STRIDE_Y STRIDE_C"
_TILING = "ZERO_POINT WIDTH0_M1 HEIGHT0_M1 HEIGHT1_M1 - - REGION:7"
_COMMON = (
    _numbered(0, "STOP IRQ CONV:0 DEPTHWISE:0 - POOL:7 ELEMENTWISE:3f", "OP_")
    | _numbered(16, "DMA_START:0 DMA_WAIT:3 KERNEL_WAIT:3 PMU_MASK:1", "OP_")
    | _numbered(256, "PAD_TOP:7f PAD_LEFT:7f PAD_RIGHT:ff PAD_BOTTOM:ff DEPTH_M1 - - UPSCALE:3 - " + _TILING, "IFM_")
    | _numbered(273, "WIDTH_M1 HEIGHT_M1 DEPTH_M1 - - - - ZERO_POINT - WIDTH0_M1 HEIGHT0_M1 HEIGHT1_M1", "OFM_")
    | _numbered(287, "OFM_REGION:7 KERNEL_WIDTH_M1 KERNEL_HEIGHT_M1 KERNEL_STRIDE:27f")
    | _numbered(294, "ACTIVATION_MIN ACTIVATION_MAX WEIGHT_REGION:7 SCALE_REGION:7")
    | _numbered(306, "DMA0_SIZE0 DMA0_SIZE1")
    | _numbered(393, _TILING, "IFM2_")
    | _numbered(LONG, _ADDRESSING, "IFM_")
    | _numbered(LONG | 16, _ADDRESSING, "OFM_")
    | _numbered(LONG | 32, "WEIGHT_BASE WEIGHT_LENGTH:ffffffff SCALE_BASE SCALE_LENGTH:fffff")
    | _numbered(LONG | 48, "SRC DST LEN", "DMA0_")
    | _numbered(LONG | 128, _ADDRESSING, "IFM2_")
    | _numbered(LONG | 144, "WEIGHT1_BASE WEIGHT1_LENGTH:ffffffff")
)
_U55 = (
    _COMMON
    | _numbered(261, "IFM_PRECISION:c3cd - - - - - - - IFM_IB_END:3f")
    | _numbered(276, "PRECISION:c1c7 BLK_WIDTH_M1:3f BLK_HEIGHT_M1:1f BLK_DEPTH_M1:7f", "OFM_")
    | _numbered(291, "PARALLEL_MODE:1 ACC_FORMAT:3 ACTIVATION:701f")
    | _numbered(301, "AB_START:3f - BLOCKDEP:3 DMA0_SRC_REGION:707 DMA0_DST_REGION:707")
    | _numbered(384, "BROADCAST:c7 SCALAR - - - PRECISION:cd - - - - - - - IB_START:3f", "IFM2_")
    | _numbered(LONG | 36, "OFM_SCALE:3fffffffff OPA_SCALE:3fffffffff OPB_SCALE")
    | _numbered(LONG | 51, "DMA0_SKIP0 DMA0_SKIP1")
    | _numbered(LONG | 146, "SCALE1_BASE SCALE1_LENGTH:fffff")
)
_U85 = (
    _COMMON
    | _numbered(2, "CONV:1 - - - - RESIZE:3", "OP_")
    | _numbered(261, "IFM_PRECISION:c0cd - - IFM_BROADCAST:f")
    | _numbered(276, "PRECISION:ffc7 BLK_WIDTH_M1:7f BLK_HEIGHT_M1:7f BLK_DEPTH_M1:3ff", "OFM_")
    | _numbered(292, "ACC_FORMAT:773 ACTIVATION:10ff")
    | _numbered(298, "X_SCALE_N_M1:7ff Y_SCALE_N_M1:7ff X_OFFSET:fff Y_OFFSET:fff", "RESIZE_")
    | _numbered(302, "WEIGHT_FORMAT:11 BLOCKDEP:7 DMA0_SRC_REGION:f07 DMA0_DST_REGION:907 - - DMA0_IDX_REGION:7")
    | _numbered(384, "IFM2_BROADCAST:f - - - - IFM2_PRECISION:c0cd")
    | _numbered(LONG | 36, "OFM_SCALE:e7ff7fffffff IFM_SCALE:27ff7fffffff IFM2_SCALE:27ff7fffffff SCALAR:ffffffff")
    | _numbered(LONG | 51, "SRC_STRIDE0 SRC_STRIDE1 DST_STRIDE0 DST_STRIDE1 IDX IDX_MAX:7fffffff IDX_SKIP1", "DMA0_")
    | _numbered(LONG | 146, "WEIGHT2_BASE WEIGHT2_LENGTH:ffffffff WEIGHT3_BASE WEIGHT3_LENGTH:ffffffff")
    | _numbered(LONG | 150, "RESIZE_X RESIZE_Y")
    | _numbered(LONG | 256, "OP_BRANCH:1ffffffff")
)
COMMAND_SETS = {"u55": _U55, "u65": _U55, "u85": _U85}


def unwrap(payload: bytes) -> tuple[Npu, tuple[int, ...]]:
    """The NPU that a driver's payload is for, and the words of its commands."""
    require(payload[:4] in (b"COP1", b"COP2"), "this is not an Ethos-U command stream")
    words = struct.unpack_from(f"<{len(payload) // 4}I", payload)
    configuration, start, end = _cop1(words) if payload[:4] == b"COP1" else _cop2(words)
    require(start <= end <= len(words), "the command stream is cut short")
    product, macs = configuration >> 28, 1 << field(configuration, 0, 4)
    known = product < len(FAMILIES) and macs in FAMILIES[product][1]
    require(known, f"the stream is for an unknown NPU, with the configuration {configuration:#010x}")
    return Npu(FAMILIES[product][0], macs, field(configuration, 8, 8) * 1024), words[start:end]


def _cop1(words: tuple[int, ...]) -> tuple[int, int, int]:
    at, configuration = 1, None
    while at < len(words):
        action = field(words[at], 0, 8)
        if action == CONFIGURATION and at + 2 < len(words):
            configuration = words[at + 1]
            at += 3
        elif action == COMMANDS and configuration is not None:
            return configuration, at + 1, at + 1 + (field(words[at], 8, 8) << 16 | words[at] >> 16)
        else:
            require(action == PADDING, f"the command stream has the unexpected driver action {action}")
            at += 1
    raise StreamError("the command stream holds no commands")


def _cop2(words: tuple[int, ...]) -> tuple[int, int, int]:
    """After a header of 16 bytes comes one entry: its kind, its length, Vela's metadata, and the commands."""
    require(len(words) > 10, "the command stream is cut short")
    kind, length, metadata_length, tag, _, _, configuration = words[4:11]
    require(
        kind == 1 and tag == int.from_bytes(b"VEUM", "little"), "the command stream does not begin with Vela's entry"
    )
    return configuration, 7 + metadata_length // 4, 6 + length // 4


def parse(npu: Npu, words: tuple[int, ...]) -> Iterator[tuple[int, str, int]]:
    """Each command's offset in words, its name and its value."""
    commands, rest = COMMAND_SETS[npu.family], enumerate(words)
    for offset, word in rest:
        code, value = word & SHORT_BITS, word >> 16
        if code not in commands:
            raise StreamError(f"the command {code:#06x} at byte {4 * offset} is unknown")
        name, bits = commands[code]
        if code & LONG:
            require(offset + 1 < len(words), "the command stream is cut short")
            value = value << 32 | next(rest)[1]
        if value & ~bits:
            raise StreamError(f"{name} at byte {4 * offset} has the value {value:#x}, which is beyond its limits")
        yield offset, name, value
