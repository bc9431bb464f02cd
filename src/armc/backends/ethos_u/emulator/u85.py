"""The Ethos-U85, and those of its operations that use the accumulators."""

import math
from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from armc.backends.ethos_u.emulator.commands import field
from armc.backends.ethos_u.emulator.decoder import WEIGHT_SUM_LIMIT, Action, WeightSource
from armc.backends.ethos_u.emulator.errors import StreamError, require
from armc.backends.ethos_u.emulator.kernels import Kernel, exact_float
from armc.backends.ethos_u.emulator.memory import Machine
from armc.backends.ethos_u.emulator.operands import Values
from armc.backends.ethos_u.emulator.u85_base import Binary, U85Base
from armc.backends.ethos_u.emulator.u85_dma import dma
from armc.backends.ethos_u.emulator.u85_elementwise import elementwise, resize
from armc.backends.ethos_u.emulator.u85_weights import Encoding
from armc.backends.ethos_u.emulator.weights import channel_records

MAX, AVERAGE, REDUCE_SUM, SUM, NO_POOL, MIN, ARGMAX_X, ARGMAX_Y = range(8)
RESET, KEEP, LOAD = range(3)  # how the accumulators start


class U85(U85Base):
    def accumulate(self, values: Values | None, combine: Binary | None = np.add, scales: bool = True) -> Action:
        """Merges with what the accumulators start from, then scales and stores, unless the output is off."""
        word, shape = self.registers["ACC_FORMAT"], self.ofm_shape
        wide = field(word, 0, 2)
        require(wide < 2, "the width of the accumulators is unknown")
        earlier = self.initial_accumulators(field(word, 4, 2))
        if values is None:
            values = earlier or Values(lambda _: np.zeros((1, *shape), np.int64), 0)
        elif earlier:
            if combine is None:
                raise StreamError("this kind of pool cannot continue from earlier accumulators")
            values = earlier.combined(combine, values, earlier.peak + values.peak)
        values = self.accumulated(values, 48 if wide else 32)
        self.count(math.prod(shape))
        if field(word, 6):
            self.kept, self.inputs = shape, []
            compute = values.compute
            return lambda machine: setattr(machine, "accumulators", compute(machine))
        self.kept = None
        if self.has_global_scale:
            return self.store(self.scaled(values, self.scale("OFM")) if scales else values)
        records = _wide_records if wide else _records
        return self.store(self.scaled_by_channel(values, [self.stream("SCALE")], records, *self.rounding("OFM")))

    def initial_accumulators(self, source: int) -> Values | None:
        shape = self.ofm_shape
        if source == RESET:
            return None
        if source == LOAD:
            return self.operand("IFM2", shape, pointwise=True).values()
        require(source == KEEP, "the source of the accumulators is unknown")
        require(self.kept == shape, "the last operation left no such accumulators to keep")
        block = (self.registers[f"OFM_BLK_{axis}_M1"] + 1 for axis in ("HEIGHT", "WIDTH", "DEPTH"))
        require(
            all(size <= limit for size, limit in zip(shape, block, strict=True)), "kept accumulators exceed a block"
        )
        return Values(lambda machine: machine.accumulators, 1 << 47)

    def weight_source(self, kernel: Kernel, inputs: int, depthwise: bool) -> WeightSource:
        registers = self.registers
        encoding = Encoding(
            macs=self.npu.macs,
            microblock=field(registers["ACC_FORMAT"], 8, 3),
            block_depth=registers["OFM_BLK_DEPTH_M1"] + 1,
            outputs=self.ofm_shape[2],
            inputs=inputs,
            taps=kernel.taps,
            stride=kernel.stride,
            dilation=kernel.dilation,
            depthwise=depthwise,
            kernel_first=kernel.kernel_first,
            wide=self.dtype("IFM").itemsize == 2,
            sparse=bool(field(registers["WEIGHT_FORMAT"], 4)),
            fast=bool(field(registers["WEIGHT_FORMAT"], 0)),
        )
        return WeightSource([self.stream("WEIGHT", n) for n in range(encoding.streams)], encoding, encoding.decode)

    def convolve(self, depthwise: bool) -> Action:
        limit = WEIGHT_SUM_LIMIT * (256 if self.dtype("IFM").itemsize == 2 else 1)
        return self.accumulate(self.convolution(Kernel.of(self.registers), depthwise, limit))

    def multiply_matrices(self) -> Action:
        """A convolution whose weights are the IFM2, with a column of it for each output."""
        kernel, outputs, depth = Kernel.of(self.registers), self.ofm_shape[2], self.registers["IFM_DEPTH_M1"] + 1
        require(kernel.taps == (1, 1), "weights from the IFM2 need a 1x1 kernel")
        a = self.kernel_input(kernel, depth, pointwise=outputs <= self.registers["OFM_BLK_DEPTH_M1"] + 1)
        b = self.operand("IFM2", (1, outputs, depth), pointwise=False)
        require(a.dtype.itemsize == b.dtype.itemsize < 4, "the matrices differ in width, or have 32 bits")
        self.count(math.prod(self.ofm_shape), depth / min(outputs, 64))
        peak = a.peak * b.peak * depth
        dtype = exact_float(peak)

        def compute(machine: Machine) -> np.ndarray:
            rows = kernel.windows(a.load(machine), a.zero_point, dtype)[:, :, :, 0, 0]
            columns = np.subtract(b.load(machine), b.zero_point, dtype=dtype)[:, 0].mT
            products = rows.reshape(len(rows), -1, depth) @ columns
            return products.reshape(-1, *kernel.output, outputs).astype(np.int64)

        return self.accumulate(Values(compute, peak))

    def pooling(self, mode: int) -> Action:
        if mode == NO_POOL:
            return self.accumulate(None)
        kernel = Kernel.of(self.registers)
        if mode in (SUM, REDUCE_SUM):
            return self.accumulate(self.pool(kernel, np.add, across_channels=mode == REDUCE_SUM))
        if mode in (MAX, MIN):
            function = np.maximum if mode == MAX else np.minimum
            return self.accumulate(self.pool(kernel, function), function)
        if mode == AVERAGE:  # OFM_SCALE is not read: Vela 5.3 sets it to 1, and earlier ones to 1 / the kernel's area
            require(self.has_global_scale, "an average has no global scale")
            return self.accumulate(self.average(kernel), combine=None, scales=False)
        require(kernel.taps[0 if mode == ARGMAX_X else 1] == 1, "an argmax has two dimensions")
        shape = self.ofm_shape
        operand = self.kernel_input(kernel, shape[2], pointwise=True)
        require(operand.dtype.itemsize < 4, "an argmax has an input of 32 bits")
        self.count(math.prod(shape) * math.prod(kernel.taps))

        def compute(machine: Machine) -> np.ndarray:
            """The index is in the upper half, and the maximum in the lower."""
            windows = kernel.windows(operand.load(machine), operand.zero_point, np.int32, -(1 << 31))
            lines = windows[:, :, :, 0] if mode == ARGMAX_X else windows[:, :, :, :, 0]
            return lines.argmax(3) << 16 | lines.max(3) & 0xFFFF

        return self.accumulate(Values(compute, 1 << 32), combine=None)

    operations: ClassVar = {
        "OP_CONV": lambda self, mode: self.multiply_matrices() if mode else self.convolve(depthwise=False),
        "OP_DEPTHWISE": lambda self, _: self.convolve(depthwise=True),
        "OP_POOL": pooling,
        "OP_ELEMENTWISE": elementwise,
        "OP_RESIZE": resize,
        "OP_DMA_START": dma,
    }


def _records(streams: Sequence[bytes], channels: int) -> np.ndarray:
    return channel_records(streams[0], channels, 4, 31)


def _wide_records(streams: Sequence[bytes], channels: int) -> np.ndarray:
    return channel_records(streams[0], channels, 6, 15)
