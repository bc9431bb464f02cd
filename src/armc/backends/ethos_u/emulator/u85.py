"""The operations of the Ethos-U85."""

import math
from collections.abc import Callable, Sequence
from typing import ClassVar

import numpy as np

from armc.backends.ethos_u.emulator import activations
from armc.backends.ethos_u.emulator.activations import Activation
from armc.backends.ethos_u.emulator.commands import Npu, field, signed
from armc.backends.ethos_u.emulator.decoder import WEIGHT_SUM_LIMIT, Action, Decoder, WeightSource
from armc.backends.ethos_u.emulator.errors import StreamError, require
from armc.backends.ethos_u.emulator.kernels import Kernel, exact_float
from armc.backends.ethos_u.emulator.memory import TABLE_BYTES, Machine, Shape
from armc.backends.ethos_u.emulator.operands import Operand, Values, scalar
from armc.backends.ethos_u.emulator.scaling import Rounding, Scale, divide, leading_zeros, shift_right, uniform_scale
from armc.backends.ethos_u.emulator.u85_dma import dma
from armc.backends.ethos_u.emulator.u85_weights import Encoding
from armc.backends.ethos_u.emulator.weights import channel_records

TILED, CHAINED, ABSENT = 0, 2, 3  # where a feature map is kept
SCALAR = 8  # a form of broadcasting
MAX, AVERAGE, REDUCE_SUM, SUM, NO_POOL, MIN, ARGMAX_X, ARGMAX_Y = range(8)
RESET, KEEP, LOAD = range(3)  # how the accumulators start
BILINEAR, NEAREST = 0, 2
ROUNDINGS = (
    Rounding.DOUBLE,
    Rounding.NATURAL,
    Rounding.DOUBLE_UPWARD,
    Rounding.AWAY_FROM_ZERO,
    Rounding.TOWARD_ZERO,
    Rounding.FLOOR,
)
TRANSPOSES = {0: (0, 1, 2), 1: (1, 0, 2), 2: (0, 2, 1), 3: (1, 2, 0), 6: (2, 0, 1), 7: (2, 1, 0)}
PLAIN_TABLES = {1: ("u1", 0), 4: ("i1", -128), 5: ("<i2", -128), 7: ("<i4", -128)}  # entries, and the lowest index
NARROWING_TABLE, WIDENING_TABLE = 8, 9
CURVES = {10: "tanh", 11: "sigmoid"}

Binary = Callable[[np.ndarray, np.ndarray], np.ndarray]


def _comparison(compare: Binary) -> Binary:
    return lambda a, b: np.where(compare(a, b), -1, 0)


MUL, LEAKY_RELU, SHIFT_RIGHT, SHIFT_LEFT, LOGICAL_SHIFT_RIGHT, DIV = 0, 5, 8, 9, 10, 11
UNARY: dict[int, Callable[[np.ndarray], np.ndarray]] = {6: np.abs, 7: leading_zeros, 36: np.invert}
BINARY: dict[int, Binary] = {
    1: np.add,
    2: np.subtract,
    3: np.minimum,
    4: np.maximum,
    16: _comparison(np.equal),
    17: _comparison(np.not_equal),
    18: _comparison(np.greater_equal),
    19: _comparison(np.greater),
    33: np.bitwise_and,
    34: np.bitwise_or,
    35: np.bitwise_xor,
    42: lambda a, b: a & ~b,
}


class U85(Decoder):
    def __init__(self, npu: Npu, sizes: dict[int, int]) -> None:
        super().__init__(npu, sizes)
        self.chain: dict[int, tuple[Shape, int]] = {}  # the shape and element size in each chaining buffer
        self.kept: Shape | None = None  # the accumulators that the last operation left

    def forget(self) -> None:
        super().forget()
        self.chain, self.kept = {}, None

    def storage(self, name: str) -> int:
        return field(self.registers[f"{name}_PRECISION"], 14, 2)

    def rounding(self, name: str) -> tuple[Rounding, int]:
        word = self.registers[f"{name}_SCALE"]
        require(word >> 45 < len(ROUNDINGS), "the rounding mode is unknown")
        return ROUNDINGS[word >> 45], field(word, 38, 5)

    def scale(self, name: str, multiplies: bool = True) -> Scale:
        word = self.registers[f"{name}_SCALE"]
        return uniform_scale(field(word, 0, 31) if multiplies else 1, field(word, 32, 6), *self.rounding(name))

    def operand(self, name: str, shape: Shape, pointwise: bool) -> Operand:
        storage, dtype = self.storage(name), self.dtype(name)
        if storage == TILED:
            return super().operand(name, shape, pointwise)
        require(storage == CHAINED, f"the {name} is stored in a way that is not modelled")
        number = self.registers[f"{name}_REGION"]
        require(self.chain.get(number) == (shape, dtype.itemsize), f"the {name} is not what its chaining buffer holds")
        return Operand(lambda machine: machine.chained[number].view(dtype), dtype, self.zero_point(name))

    # The output stage

    def activation(self) -> Activation:
        dtype, word = self.dtype("OFM"), self.registers["ACTIVATION"]
        function, number = field(word, 0, 5), field(word, 5, 3)
        plain = Activation(self.number("OFM_ZERO_POINT", dtype), None if field(word, 12) else self.clip_limits(dtype))
        if function == 0:
            return plain
        if function in PLAIN_TABLES:
            entry, lowest = PLAIN_TABLES[function]
            length = 256 * np.dtype(entry).itemsize
            lookup = activations.plain_table(self.table(number * length, length), np.dtype(entry), lowest)
            return plain._replace(lookup=lookup)
        require(function in (NARROWING_TABLE, WIDENING_TABLE, *CURVES), "the activation function is unknown")
        table = self.table(number * TABLE_BYTES, TABLE_BYTES)
        if function in CURVES:
            require(dtype == np.int16 and plain.zero_point == 0, "tanh and sigmoid are modelled only for int16")
            return Activation(0, None, activations.curve(CURVES[function], table, self.clip_limits(dtype)))
        return plain._replace(lookup=activations.interpolating_table(table, function == NARROWING_TABLE))

    def store(self, values: Values) -> Action:
        shape, activation, word = self.ofm_shape, self.activation(), self.registers["OFM_PRECISION"]
        self.count(math.prod(shape))
        reverse, transpose = field(word, 9, 2), field(word, 11, 3)
        require(transpose in TRANSPOSES and not (reverse and transpose), "the order of the output is unknown")
        if self.storage("OFM") == CHAINED:
            require(not reverse and not transpose, "a chained output is reordered")
            number = self.registers["OFM_REGION"]
            self.chain[number] = shape, self.dtype("OFM").itemsize
            self.chained = True
            return self.output(values, activation, lambda machine, y: machine.chained.update({number: y}), shape)

        require(self.storage("OFM") == TILED, "the OFM is stored in a way that is not modelled")
        self.chain = {}
        if not (reverse or transpose):
            return self.output(values, activation, self.destination(shape).write, shape)
        order = TRANSPOSES[transpose]
        stored = shape[order[0]], shape[order[1]], shape[order[2]]
        axes = (0, *(1 + order.index(axis) for axis in range(3)))
        # An axis of one element can move or be reversed with no effect.
        moved = [axis for axis in order if shape[axis] > 1]
        reordered = shape[reverse - 1] > 1 if reverse else moved != sorted(moved)
        write = self.destination(stored, reordered).write
        return self.output(
            values, activation, write, stored, lambda y: np.flip(y, reverse) if reverse else y.transpose(axes)
        )

    # Operations that use the accumulators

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

    # Operations that bypass the accumulators

    def broadcast_operand(self, name: str) -> Values:
        flags, dtype = self.registers[f"{name}_BROADCAST"], self.dtype(name)
        require(flags <= SCALAR and (flags == SCALAR) == (self.storage(name) == ABSENT), "an operand is half a scalar")
        require(dtype.itemsize == self.dtype("IFM").itemsize < 8, "the operands differ in width, or have 64 bits")
        if flags == SCALAR:
            return scalar(self.registers["SCALAR"], dtype, self.zero_point(name)).values()
        return self.operand(name, self.broadcast_shape(flags), pointwise=True).values()

    def operand_scale(self, name: str) -> Scale:
        scale = self.scale(name)
        require(self.dtype("IFM").itemsize < 4 or scale.is_unit, "an operand of 32 bits has a scale")
        return scale

    def elementwise(self, mode: int) -> Action:
        require(self.has_global_scale, "an elementwise operation has no global scale")
        require(self.registers["IFM_UPSCALE"] == 0, "an elementwise operation is upscaled")
        a, bits = self.broadcast_operand("IFM"), 8 * self.dtype("IFM").itemsize
        scale = self.scale("OFM", multiplies=mode != MUL or bits < 32)  # a product of 32 bits is only shifted
        if mode == LEAKY_RELU:
            up, down, peak = self.operand_scale("IFM"), self.operand_scale("IFM2"), a.peak
            bent = a.then(lambda x: np.where(x < 0, down(x.copy(), peak), up(x, peak)), peak << 31)
            return self.store(self.scaled(bent, scale))
        if mode in UNARY:
            a = self.scaled(a, self.operand_scale("IFM"))
            return self.store(self.scaled(a.then(UNARY[mode], a.peak + 32), scale))
        b = self.broadcast_operand("IFM2")
        if mode == MUL:
            return self.store(self.scaled(a.combined(np.multiply, b, a.peak * b.peak), scale))
        if mode == DIV:
            return self.store(a.combined(divide, b, a.peak))
        a, b = self.scaled(a, self.operand_scale("IFM")), self.scaled(b, self.operand_scale("IFM2"))
        if mode in BINARY:
            return self.store(self.scaled(a.combined(BINARY[mode], b, 2 * max(a.peak, b.peak)), scale))
        rounding = self.rounding("OFM")
        shifts: dict[int, Binary] = {
            SHIFT_RIGHT: lambda x, counts: shift_right(x, counts & 63, *rounding),
            SHIFT_LEFT: lambda x, counts: x << (counts & 31),
            LOGICAL_SHIFT_RIGHT: lambda x, counts: (x & (1 << bits) - 1) >> (counts & 31),
        }
        require(mode in shifts, "the elementwise operation is unknown")
        return self.store(a.combined(shifts[mode], b, 1 << 62))

    def resize(self, mode: int) -> Action:
        require(mode in (BILINEAR, NEAREST), "a resize by replication, which Vela never uses, is not modelled")
        registers, (height, width, depth) = self.registers, self.ofm_shape
        shape = registers["KERNEL_HEIGHT_M1"] + 1, registers["KERNEL_WIDTH_M1"] + 1, depth
        operand = self.operand("IFM", shape, pointwise=False)
        require(operand.dtype.itemsize < 4, "a resize has an input of 32 bits")
        self.count(height * shape[1] * depth)
        values = self.resampled(self.resampled(operand.values(), "Y", height, mode), "X", width, mode)
        return self.store(self.scaled(values.then(lambda x: x << 16, values.peak << 16), self.scale("OFM")))

    def resampled(self, values: Values, name: str, length: int, mode: int) -> Values:
        """Positions are in 1 / unit of a pixel. Interpolation leaves its result multiplied by the unit."""
        registers, axis = self.registers, 1 if name == "Y" else 2
        unit, word = registers[f"RESIZE_{name}_SCALE_N_M1"] + 1, registers[f"RESIZE_{name}"]
        step = field(word, 32, 4) * unit + field(word, 0, 11)
        index, fraction = np.divmod(signed(registers[f"RESIZE_{name}_OFFSET"], 12) + step * np.arange(length), unit)
        if mode == NEAREST:
            nearest = np.where(2 * fraction >= unit, index + 1, index)
            return values.then(lambda x: x.take(nearest, axis, mode="clip"), values.peak)
        weight = fraction.reshape(-1, *[1] * (3 - axis))

        def interpolate(x: np.ndarray) -> np.ndarray:
            return x.take(index, axis, mode="clip") * (unit - weight) + x.take(index + 1, axis, mode="clip") * weight

        return values.then(interpolate, values.peak * unit)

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
