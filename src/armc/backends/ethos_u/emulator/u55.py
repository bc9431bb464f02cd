"""The operations of the Ethos-U55 and U65."""

from collections.abc import Sequence
from functools import lru_cache
from typing import ClassVar

import numpy as np

from armc.backends.ethos_u.emulator import activations, decompression
from armc.backends.ethos_u.emulator.activations import Activation
from armc.backends.ethos_u.emulator.commands import Npu, field
from armc.backends.ethos_u.emulator.decoder import Action, Decoder, WeightSource
from armc.backends.ethos_u.emulator.errors import DataError, require
from armc.backends.ethos_u.emulator.kernels import Kernel, Pair
from armc.backends.ethos_u.emulator.memory import TABLE_BYTES, TABLES, block
from armc.backends.ethos_u.emulator.operands import Values, limits, scalar
from armc.backends.ethos_u.emulator.scaling import Rounding, Scale, leading_zeros, shift_right, uniform_scale, wrapped
from armc.backends.ethos_u.emulator.weights import Layout, channel_records, filled, subkernels

ROUNDINGS = (Rounding.DOUBLE, Rounding.TOWARD_ZERO, Rounding.NATURAL)
MAX_POOL, AVERAGE_POOL, REDUCE_SUM = range(3)
MUL, ADD, SUB, MIN, MAX, LEAKY_RELU, ABS, CLZ, SHR, SHL = range(10)
CURVES = {3: "tanh", 4: "sigmoid"}
FIRST_TABLE = 16
FORCED_RANGES: dict[int, np.dtype] = {2: np.dtype("u1"), 3: np.dtype("i1"), 5: np.dtype("<i2")}
SMALL_SHRAM = 16384  # up to this size, no RAM is set aside for tables


class U55(Decoder):
    def __init__(self, npu: Npu, sizes: dict[int, int]) -> None:
        super().__init__(npu, sizes)
        self.present_cores = 2 if npu.macs == 512 else 1
        self.shram = npu.shram // self.present_cores

    def dtype(self, name: str) -> np.dtype:
        dtype = super().dtype(name)
        require(dtype.itemsize < 4 or dtype == np.int32, "a feature map has a type that this NPU lacks")
        return dtype

    def rounding(self, name: str) -> Rounding:
        mode = field(self.registers[f"{name}_PRECISION"], 14, 2)
        require(mode < len(ROUNDINGS), "the rounding mode is unknown")
        return ROUNDINGS[mode]

    def global_scale(self, multiplies: bool = True) -> Scale:
        word = self.registers["OFM_SCALE"] if self.has_global_scale else 1
        return uniform_scale(field(word, 0, 32) if multiplies else 1, word >> 32, self.rounding("OFM"))

    @property
    def cores(self) -> int:
        """How many share this operation. They take alternate output channels."""
        cores = 1 + self.registers.get("PARALLEL_MODE", 0)
        require(cores <= self.present_cores, "more cores are asked for than the NPU has")
        return cores

    def dma(self, _: int) -> Action:
        source_region, target_region = self.registers["DMA0_SRC_REGION"], self.registers["DMA0_DST_REGION"]
        require(source_region < 8 and target_region < 512, "a DMA with strides, or out of the NPU, is not modelled")
        source, target, length = (self.address(f"DMA0_{name}") for name in ("SRC", "DST", "LEN"))
        internal = field(target_region, 8)
        if self.npu.family == "u55":
            require((source | target | length) % 16 == 0, "the DMA is not aligned to 16")
        if internal:
            require((target | length) % 16 == 0, "the DMA is not aligned to 16")
            target_region = TABLES
            target -= self.shram - TABLE_BYTES  # they are at the end of the NPU's RAM
        return self.copy(block(source_region, source, length), block(target_region, target, length))

    # The output stage

    def activation(self) -> Activation:
        dtype, word = self.dtype("OFM"), self.registers["ACTIVATION"]
        function, forced = field(word, 0, 5), field(word, 12, 3)
        require(forced == 0 or forced in FORCED_RANGES, "the range to clip to is unknown")
        clipped = FORCED_RANGES[forced] if forced else dtype
        lowest, highest = limits(clipped)
        if clipped.itemsize == 4:  # neither the zero point nor the 16-bit limits apply
            plain = Activation(0, (lowest, highest))
        else:
            low, high = self.clip_limits(clipped)
            plain = Activation(self.number("OFM_ZERO_POINT", clipped), (max(low, lowest), min(high, highest)))
        if function < FIRST_TABLE and self.shram <= SMALL_SHRAM:  # this operation's buffers cover the tables
            self.writes(block(TABLES, 0, TABLE_BYTES))
            self.loaded_tables = 0
        if function == 0:
            return plain
        if function in CURVES:
            require(dtype == np.int16 and plain.zero_point == 0, "the built-in curves are modelled only for int16")
            return Activation(0, None, activations.curve(CURVES[function], None, self.clip_limits(dtype)))
        require(FIRST_TABLE <= function < FIRST_TABLE + 8, "the activation function is unknown")
        start = 256 * (function - FIRST_TABLE)
        if clipped.itemsize == 1 and dtype.itemsize != 2:
            return plain._replace(
                lookup=activations.plain_table(self.table(start, 256 * dtype.itemsize), dtype, lowest)
            )
        require(clipped == dtype == np.int16, f"there is no lookup from {clipped} to {dtype}")
        return plain._replace(lookup=activations.interpolating_table(self.table(start, TABLE_BYTES), narrowing=True))

    def store(self, values: Values) -> Action:
        shape = self.ofm_shape
        self.count(shape[0] * shape[1] * shape[2])
        return self.output(values, self.activation(), self.destination(shape).write, shape)

    def store_sums(self, sums: Values) -> Action:
        accumulator = self.registers["ACC_FORMAT"]
        require(accumulator < 2, "floating-point accumulators, which Vela never uses, are not modelled")
        sums = self.accumulated(sums, 40 if accumulator else 32)
        if self.has_global_scale:
            return self.store(self.scaled(sums, self.global_scale()))
        streams = [self.stream("SCALE", core) for core in range(min(self.cores, self.ofm_shape[2]))]
        return self.store(self.scaled_by_channel(sums, streams, _records, self.rounding("OFM")))

    # Operations with a kernel

    def kernel(self, rows: int, area: int) -> Kernel:
        kernel = Kernel.of(self.registers)
        fits = kernel.span[0] <= rows and kernel.span[0] * kernel.span[1] <= area
        require(fits, f"a kernel of {kernel.span} is beyond the limit of {rows} rows and {area} taps")
        require(max(kernel.after) <= 128, "the padding is beyond the limit of 128")
        require(0 not in kernel.stored, "the padding leaves no input")
        return kernel

    def weight_source(self, kernel: Kernel, inputs: int, depthwise: bool) -> WeightSource:
        outputs, block_depth, cores = self.ofm_shape[2], self.registers["OFM_BLK_DEPTH_M1"] + 1, self.cores
        require(block_depth >= cores, "the blocks are too shallow for two cores")
        wide = self.dtype("IFM").itemsize == 2
        if depthwise:
            input_block, input_group, tap_group = 1, 1, 4
        elif kernel.kernel_first:
            input_block, input_group, tap_group = 16, 8, 2 if wide else 4
        else:
            input_block = input_group = 16 if wide else 32
            tap_group = 1
        layouts = tuple(
            Layout(
                outputs=len(range(core, outputs, cores)),
                taps=kernel.taps,
                inputs=inputs,
                output_block=len(range(core, block_depth, cores)),
                output_group=4 if self.npu.macs == 32 else 8,
                input_block=input_block,
                input_group=input_group,
                run=1 if depthwise else 8,
                pieces=_pieces(kernel.taps, kernel.dilation, tap_group),
                snaking=False,
            )
            for core in range(min(cores, outputs))
        )

        def decode(streams: Sequence[bytes]) -> np.ndarray:
            pairs = zip(layouts, streams, strict=True)
            return _interleaved([layout.arrange(decompression.standard(data, layout.count)) for layout, data in pairs])

        return WeightSource([self.stream("WEIGHT", core) for core in range(len(layouts))], layouts, decode)

    def convolve(self, depthwise: bool) -> Action:
        require(not self.has_global_scale, "a convolution has a global scale")
        return self.store_sums(self.convolution(self.kernel(64, 4096), depthwise))

    def pooling(self, mode: int) -> Action:
        require(mode <= REDUCE_SUM, "the kind of pool is unknown")
        kernel = self.kernel(256, 65536)
        require(kernel.dilation == (1, 1), "a pool is dilated")
        if mode == REDUCE_SUM:
            require(kernel.taps == (1, 1) and not kernel.padded, "a sum over the channels has a window")
            require(self.has_global_scale, "a sum over the channels has no global scale")
            return self.store_sums(self.pool(kernel, np.add, across_channels=True))
        require(self.dtype("IFM").itemsize < 4, "a pool has an input of 32 bits")
        # Only an unpadded average reads OFM_SCALE. Earlier Velas set it for the others too, to 1 / the kernel's area.
        if mode == MAX_POOL:
            return self.store(self.pool(kernel, np.maximum))
        if kernel.padded:
            return self.store(self.average(kernel))
        return self.store_sums(self.pool(kernel, np.add))

    # Elementwise operations

    def operands(self) -> tuple[Values, Values]:
        """A and B. Only IFM2 can be broadcast or be a scalar, so a flag says which of the two it is."""
        flags, dtype = self.registers["IFM2_BROADCAST"], self.dtype("IFM2")
        require(dtype.itemsize == self.dtype("IFM").itemsize, "the operands differ in width")
        if field(flags, 7):
            require(dtype.itemsize < 4, "a scalar operand has 32 bits")
            second = scalar(self.registers["IFM2_SCALAR"], dtype, self.zero_point("IFM2")).values()
        else:
            second = self.operand("IFM2", self.broadcast_shape(flags), pointwise=True).values()
        first = self.operand("IFM", self.ofm_shape, pointwise=True).values()
        return (second, first) if field(flags, 6) else (first, second)

    def addends(self) -> tuple[Values, Values]:
        (a, b), registers, size = self.operands(), self.registers, self.dtype("IFM").itemsize
        mode = field(registers["IFM_PRECISION"], 8, 2)
        if mode == 0:
            scales = [uniform_scale(field(registers[f"OP{x}_SCALE"], 0, 16), 0, Rounding.FLOOR) for x in "AB"]
            require(size < 4 or all(scale.is_unit for scale in scales), "addends of 32 bits are scaled")
        else:
            require(mode < 3 and size < 4, "the form of operand scaling is unknown")
            # Both operands gain this headroom. One is scaled by OPA_SCALE, the other is halved: OPB_SCALE is not read.
            headroom, word = 20 if size == 1 else 15, registers["OPA_SCALE"]
            fraction = uniform_scale(field(word, 0, 32), word >> 32, self.rounding("IFM"), headroom)
            half = uniform_scale(1 << headroom - 1, 0, Rounding.FLOOR)
            scales = [fraction, half] if mode == 1 else [half, fraction]
        return self.scaled(a, scales[0]), self.scaled(b, scales[1])

    def elementwise(self, mode: int) -> Action:
        require(mode <= SHL, "the elementwise operation is unknown")
        require(self.registers["IFM_UPSCALE"] == 0, "an elementwise operation is upscaled")
        if mode in (MIN, MAX):
            a, b = self.operands()
            return self.store(a.combined(np.minimum if mode == MIN else np.maximum, b, max(a.peak, b.peak)))
        wide = self.dtype("IFM").itemsize == 4
        if mode in (CLZ, SHR, SHL):
            require(wide, "a shift or a count of zeros has fewer than 32 bits")
            return self.store(self.bits(mode))
        require(self.has_global_scale, "elementwise arithmetic has no global scale")
        scale = self.global_scale(multiplies=not wide)  # operands of 32 bits are only shifted
        if mode == MUL:
            a, b = self.operands()
            return self.store(self.scaled(a.combined(np.multiply, b, a.peak * b.peak), scale))
        if mode in (ADD, SUB):
            a, b = self.addends()
            return self.store(
                self.scaled(a.combined(np.add if mode == ADD else np.subtract, b, a.peak + b.peak), scale)
            )
        x = self.operand("IFM", self.ofm_shape, pointwise=True).values()
        if mode == ABS:
            return self.store(self.scaled(x.then(np.abs, x.peak), scale))
        return self.store(x.then(lambda a: np.where(a < 0, scale(a.copy(), x.peak), a), 1 << 62))

    def bits(self, mode: int) -> Values:
        if mode == CLZ:
            return self.operand("IFM", self.ofm_shape, pointwise=True).values().then(leading_zeros, 32)
        rounding = self.rounding("OFM")

        def shift(values: np.ndarray, counts: np.ndarray) -> np.ndarray:
            if counts.min() < 0 or counts.max() > (63 if mode == SHR else 31):
                raise DataError("the data leads to a shift by a count that is out of range")
            return shift_right(values, counts, rounding) if mode == SHR else wrapped(values << counts, 32)

        a, b = self.operands()
        return a.combined(shift, b, a.peak)

    operations: ClassVar = {
        "OP_CONV": lambda self, _: self.convolve(depthwise=False),
        "OP_DEPTHWISE": lambda self, _: self.convolve(depthwise=True),
        "OP_POOL": pooling,
        "OP_ELEMENTWISE": elementwise,
        "OP_DMA_START": dma,
    }


@lru_cache(maxsize=256)
def _pieces(taps: Pair, dilation: Pair, tap_group: int) -> tuple[tuple[int, ...], ...]:
    return tuple(filled(piece.ravel().tolist(), tap_group) for row in subkernels(taps, dilation) for piece in row)


def _interleaved(shares: Sequence[np.ndarray]) -> np.ndarray:
    """The channels of each core, which are along the first axis, in turn."""
    whole = np.empty((sum(map(len, shares)), *shares[0].shape[1:]), shares[0].dtype)
    for core, share in enumerate(shares):
        whole[core :: len(shares)] = share
    return whole


def _records(streams: Sequence[bytes], channels: int) -> np.ndarray:
    counts = (len(range(core, channels, len(streams))) for core in range(len(streams)))
    return _interleaved(
        [channel_records(data, count, 5, 32).T for data, count in zip(streams, counts, strict=True)]
    ).T.copy()
