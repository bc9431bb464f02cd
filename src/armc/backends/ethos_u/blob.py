"""The delegate blob that ExecuTorch's Ethos-U backend reads: named blocks, each padded to 16 bytes."""

import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from armc.backends.ethos_u.vela import Placement
from armc.errors import InputError

if TYPE_CHECKING:
    from armc.backends.ethos_u import emulator

BACKEND_ID = "EthosUBackend"

_ALIGNMENT = 16
_HEADER = struct.Struct("<16sIB11x")  # name, payload length, whether the payload is a key into named data
_COUNT = struct.Struct("<I")
_PLACEMENT = struct.Struct("<9i")  # six dimensions, element size, address, region
_FIRST, _LAST = "vela_bin_stream", "vela_end_stream"


@dataclass(frozen=True)
class Blob:
    command_stream: bytes
    weights: bytes
    scratch: int
    inputs: list[Placement]
    outputs: list[Placement]
    blocks: list[str]


def pack(compiled: emulator.Program) -> bytes:
    blocks = {
        _FIRST: b"",
        "cmd_data": compiled.command_stream,
        "weight_data": compiled.weights,
        "scratch_size": _COUNT.pack(compiled.scratch),
        "inputs": _pack_placements(compiled.inputs),
        "outputs": _pack_placements(compiled.outputs),
        _LAST: b"",
    }
    return b"".join(
        part
        for name, payload in blocks.items()
        for part in (_HEADER.pack(name.encode(), len(payload), 0), payload, bytes(-len(payload) % _ALIGNMENT))
    )


def unpack(blob: bytes, named_data: Mapping[str, bytes] | None = None) -> Blob:
    try:
        blocks = _read_blocks(blob, named_data or {})
        return Blob(
            command_stream=blocks["cmd_data"],
            weights=blocks["weight_data"],
            scratch=_COUNT.unpack(blocks["scratch_size"])[0],
            inputs=_unpack_placements(blocks["inputs"]),
            outputs=_unpack_placements(blocks["outputs"]),
            blocks=list(blocks),
        )
    except KeyError as missing:
        raise InputError(f"the Ethos-U data is damaged: it has no {missing} block") from None
    except struct.error, ValueError:
        raise InputError("the Ethos-U data is damaged, or was written for an ExecuTorch before 1.0") from None


def _pack_placements(placements: Sequence[emulator.Placement]) -> bytes:
    records = (_PLACEMENT.pack(*p.shape, p.element_size, p.address, p.region) for p in placements)
    return _COUNT.pack(len(placements)) + b"".join(records)


def _unpack_placements(payload: bytes) -> list[Placement]:
    placements = [Placement(record[:6], *record[6:]) for record in _PLACEMENT.iter_unpack(payload[_COUNT.size :])]
    if (len(placements),) != _COUNT.unpack_from(payload):
        raise ValueError
    return placements


def _read_blocks(blob: bytes, named_data: Mapping[str, bytes]) -> dict[str, bytes]:
    blocks: dict[str, bytes] = {}
    position = 0
    while _LAST not in blocks:
        name, length, external = _HEADER.unpack_from(blob, position)
        position += _HEADER.size
        payload = blob[position : position + length]
        position += length + -length % _ALIGNMENT
        # Named data can also be in a .ptd file beside the .pte.
        blocks[name.rstrip(b"\0").decode()] = named_data.get(payload.decode(), b"") if external else payload
    if next(iter(blocks)) != _FIRST:
        raise KeyError(_FIRST)
    return blocks
