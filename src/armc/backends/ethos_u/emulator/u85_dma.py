"""The U85's DMA, which moves planes of rows, and can take the rows of either side from a list of indices."""

import numpy as np

from armc.backends.ethos_u.emulator.commands import field, signed
from armc.backends.ethos_u.emulator.decoder import Action, Decoder
from armc.backends.ethos_u.emulator.errors import DataError, require
from armc.backends.ethos_u.emulator.memory import TABLES, Block, Machine, block

INTERNAL, INDEXED = 8, 11  # bits of each side's region


def dma(decoder: Decoder, _: int) -> Action:
    registers = decoder.registers
    rank = field(registers["DMA0_SRC_REGION"], 9, 2)
    require(rank < 3, "the DMA has an unknown number of dimensions")
    planes = registers["DMA0_SIZE1"] if rank == 2 else 1
    rows = registers["DMA0_SIZE0"] if rank else 1
    require(planes and rows, "the DMA is empty")
    gathers, scatters = (field(registers[f"DMA0_{name}_REGION"], INDEXED) for name in ("SRC", "DST"))
    require(not (gathers and scatters), "both sides of the DMA are indexed")

    def side(name: str, indexed: int) -> Block:
        word = registers[f"DMA0_{name}_REGION"]
        region = TABLES if field(word, INTERNAL) else field(word, 0, 3)
        start, length = decoder.address(f"DMA0_{name}"), decoder.address("DMA0_LEN")
        if not (rank or gathers or scatters):
            return block(region, start, length)
        shape = planes, registers["DMA0_IDX_MAX"] + 1 if indexed else rows
        plane_stride = signed(registers[f"DMA0_{name}_STRIDE1"], 40) if rank == 2 else 0
        row_stride = signed(registers[f"DMA0_{name}_STRIDE0"], 40) if rank or indexed else 0
        return block(region, start, length, shape, (plane_stride, row_stride))

    source, target = side("SRC", gathers), side("DST", scatters)
    if not (gathers or scatters):
        return decoder.copy(source, target)

    skip = decoder.address("DMA0_IDX_SKIP1") if rank == 2 else 0
    listed = block(registers["DMA0_IDX_REGION"], decoder.address("DMA0_IDX"), 4, (planes, rows), (4 * rows + skip, 4))
    for where in (listed, source, target):
        decoder.count(where.shape[0] * where.shape[1] * where.run.itemsize // 8)
    decoder.reads(listed)
    decoder.reads(source)
    decoder.writes(target)
    length = registers["DMA0_IDX_MAX"] + 1

    def run(machine: Machine) -> None:
        indices = machine.view(listed).view("<i4")
        if len(outside := indices[(indices < 0) | (indices >= length)]):
            raise DataError(f"the data leads to the index {outside[0]} on an axis of length {length}")
        written = machine.view(target)
        read = np.broadcast_to(machine.view(source), (machine.samples, *source.shape))
        chosen = np.arange(machine.samples)[:, None, None], np.arange(planes)[:, None], indices
        if gathers:
            written[...] = read[chosen]
        else:
            written[chosen] = read

    return run
