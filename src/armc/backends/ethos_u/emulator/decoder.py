"""Turns an operation and the registers at its time into a function that runs it: what all families share."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from armc.backends.ethos_u.emulator import kernels
from armc.backends.ethos_u.emulator.activations import Activation
from armc.backends.ethos_u.emulator.commands import Npu, Registers, field, signed
from armc.backends.ethos_u.emulator.errors import StreamError, require
from armc.backends.ethos_u.emulator.hazards import Accesses, Queues, overlap
from armc.backends.ethos_u.emulator.kernels import TAPS, Kernel
from armc.backends.ethos_u.emulator.memory import TABLE_BYTES, TABLES, WEIGHTS, Block, FeatureMap, Machine, Shape, block
from armc.backends.ethos_u.emulator.operands import Operand, Values, element_type, feature_map
from armc.backends.ethos_u.emulator.scaling import Rounding, Scale, wrapped
from armc.backends.ethos_u.emulator.weights import Filters

Action = Callable[[Machine], None]

LARGEST_REGION = 1 << 30  # bytes
LARGEST_ARRAY = 1 << 27  # elements of one sample
LARGEST_KERNEL = 1 << 20  # taps
WEIGHT_SUM_LIMIT = 127 * 65536


class Input(NamedTuple):
    stored: FeatureMap
    pointwise: bool  # each element is needed only for the same element of the output


class WeightSource(NamedTuple):
    streams: Sequence[Block]
    form: Hashable  # all that `decode` depends on, besides the bytes
    decode: Callable[[Sequence[bytes]], np.ndarray]  # to [output, kernel row, kernel column, input]


class Decoder(ABC):
    """All that the registers decide is checked here, once. Only weights, scales and tables are left to the run."""

    operations: ClassVar[dict[str, Callable[[Any, int], Action]]]

    def __init__(self, npu: Npu, sizes: dict[int, int]) -> None:
        self.npu = npu
        self.address_bits = 32 if npu.family == "u55" else 40
        self.registers = Registers()
        self.queues = Queues(npu.family)
        self.sizes = sizes | {TABLES: TABLE_BYTES}
        self.extents = dict.fromkeys(self.sizes, 0)  # how much of each region the stream uses
        self.loaded_tables = 0  # a bit for each byte
        self.decoded: dict[Hashable, Any] = {}  # weights and scales, which stripes and time steps share
        self.inputs: list[Input] = []  # since the last output that went to memory
        self.accesses = Accesses()
        self.elements = 0  # of this operation's largest array
        self.work = 0  # in passes over an element
        self.chained = False  # this operation hands its output to the next

    def decode(self, operation: str, mode: int) -> Action:
        self.accesses = Accesses()
        self.elements = self.work = 0
        self.chained = False
        action = self.operations[operation](self, mode)
        if operation == "OP_DMA_START":
            self.queues.start_dma(self.accesses)
        else:
            self.queues.start_kernel(self.accesses, self.chained)
        return action

    def forget(self) -> None:
        """Where a branch arrives, the registers may hold anything."""
        self.registers.clear()

    # Registers

    @property
    def ofm_shape(self) -> Shape:
        registers = self.registers
        return registers["OFM_HEIGHT_M1"] + 1, registers["OFM_WIDTH_M1"] + 1, registers["OFM_DEPTH_M1"] + 1

    @property
    def has_global_scale(self) -> bool:
        return bool(field(self.registers["OFM_PRECISION"], 8))

    def dtype(self, name: str) -> np.dtype:
        return element_type(name, self.registers[f"{name}_PRECISION"])

    def number(self, register: str, dtype: np.dtype) -> int:
        """A 16-bit register that takes its signedness from a tensor."""
        return signed(self.registers[register], 16) if dtype.kind == "i" else self.registers[register]

    def clip_limits(self, dtype: np.dtype) -> tuple[int, int]:
        low, high = self.number("ACTIVATION_MIN", dtype), self.number("ACTIVATION_MAX", dtype)
        require(low <= high, "the range to clip to is empty")
        return low, high

    def address(self, register: str) -> int:
        return field(self.registers[register], 0, self.address_bits)

    def broadcast_shape(self, flags: int) -> Shape:
        height, width, depth = self.ofm_shape
        return 1 if flags & 1 else height, 1 if flags & 2 else width, 1 if flags & 4 else depth

    # Memory

    def count(self, elements: int, passes: float = 1) -> None:
        """Notes an array that the operation makes."""
        if elements > LARGEST_ARRAY:
            raise StreamError(f"a tensor of {elements} elements is beyond the emulator's limit of {LARGEST_ARRAY}")
        self.elements = max(self.elements, elements)
        self.work += int(elements * passes)

    def _reach(self, where: Block) -> None:
        size = self.sizes.get(where.region)
        if size is None:
            raise StreamError(f"region {where.region} is used, and is not given")
        if where.low < 0 or where.high > size:
            region = "the RAM for lookup tables" if where.region == TABLES else f"region {where.region}"
            raise StreamError(f"bytes {where.low} to {where.high} lie outside {region}, which has {size}")
        require(where.high <= LARGEST_REGION, "the stream uses more than the emulator's limit of 1 GiB in a region")
        self.extents[where.region] = max(self.extents[where.region], where.high)

    def reads(self, where: Block) -> Block:
        self._reach(where)
        self.accesses.reads.append(where)
        return where

    def writes(self, where: Block) -> Block:
        require(where.region != WEIGHTS, "the read-only region is written")
        self._reach(where)
        self.accesses.writes.append(where)
        return where

    def stream(self, kind: str, number: int = 0) -> Block:
        """The WEIGHT or SCALE bytes of one core or decoder."""
        name = f"{kind}{number or ''}"
        start, length = self.address(f"{name}_BASE"), self.registers[f"{name}_LENGTH"]
        require((start | length) % 16 == 0, f"the {name} stream is not aligned to 16")
        self.work += length // 16
        return self.reads(block(self.registers[f"{kind}_REGION"], start, length))

    def table(self, start: int, length: int) -> Block:
        where = self.reads(block(TABLES, start, length))
        require(field(~self.loaded_tables, start, length) == 0, "the lookup table was not loaded, or is overwritten")
        return where

    def copy(self, source: Block, target: Block) -> Action:
        self.count(math.prod(source.shape) * source.run.itemsize // 8)
        self.reads(source)
        self.writes(target)
        require(source == target or not overlap([source], [target]), "the DMA overwrites its own source")
        if target.region == TABLES and not target.shape:
            self.loaded_tables |= (1 << target.run.itemsize) - 1 << target.start

        def run(machine: Machine) -> None:
            machine.view(target)[...] = machine.view(source)

        return run

    def zero_point(self, name: str) -> int:
        dtype = self.dtype(name)
        zero_point = self.number(f"{name}_ZERO_POINT", dtype)
        require(zero_point == 0 or dtype.itemsize < 4, "an input of 32 bits has a zero point")
        return zero_point

    def operand(self, name: str, shape: Shape, pointwise: bool) -> Operand:
        self.count(math.prod(shape))
        stored = feature_map(self.registers, name, shape, self.address_bits)
        for where in stored.blocks:
            self.reads(where)
        self.inputs.append(Input(stored, pointwise))
        return Operand(stored.read, stored.dtype, self.zero_point(name))

    def destination(self, shape: Shape, reordered: bool = False) -> FeatureMap:
        """The NPU works in blocks, so an output may replace its input only element for element."""
        output = feature_map(self.registers, "OFM", shape, self.address_bits)
        for where in output.blocks:
            self.writes(where)
        for stored, pointwise in self.inputs:
            in_step = pointwise and not reordered and stored.dtype.itemsize == output.dtype.itemsize
            if not (in_step and stored.blocks == output.blocks) and overlap(stored.blocks, output.blocks):
                in_place = in_step and np.array_equal(stored.addresses(), output.addresses())
                require(in_place, "the output overwrites an input that is still needed")
        self.inputs = []
        return output

    def output(
        self,
        values: Values,
        activation: Activation,
        write: Callable[[Machine, np.ndarray], None],
        shape: Shape,
        arrange: Callable[[np.ndarray], np.ndarray] | None = None,
    ) -> Action:
        """`arrange` gives the view of the stored output that has the operation's own order."""
        compute, dtype = values.compute, self.dtype("OFM")

        def run(machine: Machine) -> None:
            result = np.empty((machine.samples, *shape), dtype)
            np.copyto(arrange(result) if arrange else result, activation(machine, compute(machine)), "unsafe")
            write(machine, result)
            machine.last_result = result

        return run

    def from_streams[T](
        self, streams: Sequence[Block], form: Hashable, decode: Callable[[Sequence[bytes]], T]
    ) -> Callable[[Machine], T]:
        """Streams are read when the operation runs, since a DMA may have put them there, and are decoded once."""
        decoded = self.decoded
        last: list[bytes] = []
        result: Any = None

        def read(machine: Machine) -> T:
            nonlocal last, result
            data = [machine.constant(where) for where in streams]
            if data != last:  # comparing is much faster than hashing
                key = (form, *data)
                if key not in decoded:
                    decoded[key] = data, decode(data)
                last, result = decoded[key]
            return result

        return read

    # Arithmetic

    @staticmethod
    def scaled(values: Values, scale: Scale) -> Values:
        peak = values.peak
        return values if scale.is_unit else values.then(lambda x: scale(x, peak), scale.peak_after(peak))

    def scaled_by_channel(
        self,
        values: Values,
        streams: Sequence[Block],
        records: Callable[[Sequence[bytes], int], np.ndarray],
        rounding: Rounding,
        early: int = 0,
    ) -> Values:
        (compute, peak), channels = values, self.ofm_shape[2]

        def decode(data: Sequence[bytes]) -> Scale:
            bias, multiplier, shift = records(data, channels)
            return Scale(multiplier, shift, rounding, early, bias)

        scale = self.from_streams(streams, (records, channels, rounding, early), decode)
        return Values(lambda machine: scale(machine)(compute(machine), peak), 1 << 62)

    @staticmethod
    def accumulated(values: Values, bits: int) -> Values:
        half = 1 << bits - 1
        return values if values.peak < half else values.then(lambda sums: wrapped(sums, bits), half)

    # Operations with a kernel

    def kernel_input(self, kernel: Kernel, depth: int, pointwise: bool) -> Operand:
        self.count(math.prod(kernel.covered) * depth)
        if 0 in kernel.stored:  # nothing but padding
            nothing = np.zeros((1, *kernel.stored, depth), self.dtype("IFM"))
            return Operand(lambda _: nothing, nothing.dtype, 0)
        plain = kernel.span == kernel.stride == (1, 1) and not kernel.padded and not kernel.upscaling
        return self.operand("IFM", (*kernel.stored, depth), pointwise and plain)

    @abstractmethod
    def weight_source(self, kernel: Kernel, inputs: int, depthwise: bool) -> WeightSource: ...

    def convolution(self, kernel: Kernel, depthwise: bool, weight_sum_limit: int = WEIGHT_SUM_LIMIT) -> Values:
        outputs = self.ofm_shape[2]
        depth = outputs if depthwise else self.registers["IFM_DEPTH_M1"] + 1
        operand = self.kernel_input(kernel, depth, depthwise or outputs <= self.registers["OFM_BLK_DEPTH_M1"] + 1)
        require(operand.dtype.itemsize < 4, "a convolution has an input of 32 bits")
        inputs = 1 if depthwise else depth
        products = math.prod(kernel.taps) * inputs
        modest = products * outputs <= LARGEST_ARRAY and math.prod(kernel.taps) <= LARGEST_KERNEL
        require(modest, "the weights are beyond the emulator's limit")
        self.count(math.prod(self.ofm_shape), products / min(outputs, 4 if depthwise else 64))
        source = self.weight_source(kernel, inputs, depthwise)

        def decode(data: Sequence[bytes]) -> Filters:
            filters = Filters(source.decode(data), *operand.range)
            require(filters.largest_sum <= weight_sum_limit, "the sum of the weights is beyond the limit")
            return filters

        read_filters = self.from_streams(source.streams, (source.form, operand.range), decode)
        convolve = kernels.convolve_depthwise if depthwise else kernels.convolve

        def compute(machine: Machine) -> np.ndarray:
            filters = read_filters(machine)
            windows = kernel.windows(operand.load(machine), operand.zero_point, filters.dtype)
            return convolve(windows, filters.values).astype(np.int64)

        return Values(compute, operand.peak * min(256 * products, weight_sum_limit))

    def pool(self, kernel: Kernel, function: np.ufunc, across_channels: bool = False) -> Values:
        """The sum, minimum or maximum of each window."""
        require(not across_channels or self.ofm_shape[2] == 1, "a sum over the channels has more than one of them")
        depth = self.registers["IFM_DEPTH_M1"] + 1 if across_channels else self.ofm_shape[2]
        operand = self.kernel_input(kernel, depth, pointwise=True)
        require(operand.dtype.itemsize < 8, "a pool has an input of 64 bits")
        taps = math.prod(kernel.taps)
        self.count(math.prod(kernel.output) * depth, taps)
        peak = operand.peak
        if function is np.add:
            peak *= taps * depth if across_channels else taps
        if kernel.stored == kernel.output and taps == 1 and not kernel.padded and not kernel.upscaling:
            values = operand.values()
            return values.then(lambda x: x.sum(3, keepdims=True), peak) if across_channels else values
        fill = {"add": 0, "maximum": -(1 << 31), "minimum": (1 << 31) - 1}[function.__name__]
        dtype = np.int32 if peak < 1 << 31 else np.int64

        def compute(machine: Machine) -> np.ndarray:
            windows = kernel.windows(operand.load(machine), operand.zero_point, dtype, fill)
            result = function.reduce(windows, TAPS, dtype)
            return result.sum(3, np.int64, keepdims=True) if across_channels else result.astype(np.int64)

        return Values(compute, max(peak, abs(fill)))

    def average(self, kernel: Kernel) -> Values:
        """The pool that divides by itself."""
        require(max(kernel.taps) <= 8, f"an average over {kernel.taps} is beyond the limit of 8 by 8")
        sums = self.pool(kernel, np.add)
        return sums.then(kernel.average, sums.peak)
