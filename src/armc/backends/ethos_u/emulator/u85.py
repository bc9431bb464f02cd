"""Execute an Ethos-U85 command stream, one whole operation at a time."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from . import u85_arithmetic as arithmetic
from .u85_arithmetic import Scale, shift_right
from .u85_commands import StreamError, field, parse, signed
from .u85_weights import DECODERS, Layout, decode_scales, decode_weights

TILED, CHAINED, ABSENT = 0, 2, 3  # where a feature map is kept
MAX, AVERAGE, REDUCE_SUM, SUM, NO_POOL, MIN, ARGMAX_X, ARGMAX_Y = range(8)
RESET, KEEP, LOAD = range(3)  # how the accumulators start
BILINEAR, NEAREST = 0, 2
TRANSPOSES = {0: (0, 1, 2), 1: (1, 0, 2), 2: (0, 2, 1), 3: (1, 2, 0), 6: (2, 0, 1), 7: (2, 1, 0)}
NO_EFFECT = {"IRQ", "DMA_WAIT", "KERNEL_WAIT", "PMU_MASK"}


def run(stream: bytes, regions: dict[int, np.ndarray]) -> None:
    """`stream` is a COP1 payload. The regions are flat uint8 arrays, changed in place."""
    macs, commands = parse(bytes(stream))
    npu = Npu(macs, regions)
    for number, (name, value) in enumerate(commands):
        if name == "STOP":
            return
        if name.islower():
            npu.registers[name] = value
        elif name not in NO_EFFECT:
            try:
                getattr(npu, name.lower())(value)
            except StreamError as error:
                raise StreamError(f"command {number} ({name}): {error}") from None
    raise StreamError("the stream does not end in STOP")


class Registers(dict):
    def __missing__(self, name):
        raise StreamError(f"register {name} is read before it is written")


def require(condition, problem: str) -> None:
    if not condition:
        raise StreamError(problem)


class Npu:
    def __init__(self, macs: int, regions: dict[int, np.ndarray]):
        self.macs, self.regions, self.registers = macs, regions, Registers()
        self.tables = np.zeros(2048, np.uint8)
        self.chain = {}  # chaining buffers, by number
        self.accumulators = None
        self.reads = []  # (region, addresses, element bytes, pointwise) since the last write to memory

    # Memory

    def cells(self, region: int, dtype, addresses: np.ndarray) -> np.ndarray:
        """A region as an array with one `dtype` element starting at every byte."""
        require(region in self.regions, f"region {region} is not supplied")
        memory, size = self.regions[region], np.dtype(dtype).itemsize
        require(addresses.min() >= 0 and addresses.max() + size <= len(memory), f"access outside region {region}")
        return np.ndarray(len(memory) - size + 1, dtype, memory, strides=(1,))

    def span(self, region: int, start: int, length: int) -> np.ndarray:
        return self.cells(region, np.uint8, np.array([start, start + max(length, 1) - 1]))[start : start + length]

    def dtype(self, name: str) -> np.dtype:
        precision = self.registers[f"{name}_precision"]
        size = 1 << field(precision, 1 if name == "ofm" else 2, 2)
        return np.dtype(f"<{'i' if precision & 1 else 'u'}{size}")

    def storage(self, name: str) -> int:
        return field(self.registers[f"{name}_precision"], 14, 2)

    def short(self, register: str, name: str) -> int:
        """A 16-bit register that has the signedness of feature map `name`."""
        value = self.registers[register]
        return signed(value, 16) if self.dtype(name).kind == "i" else value

    def addresses(self, name: str, shape) -> np.ndarray:
        def get(key):
            return self.registers[f"{name}_{key}"]

        require(self.storage(name) == TILED, f"{name} has storage mode {self.storage(name)}")
        size, layout = self.dtype(name).itemsize, field(get("precision"), 6, 2)
        y, x, c = np.ix_(*map(np.arange, shape))
        right = x > get("width0")
        top_rows = np.where(right, get("height1"), get("height0")) + 1
        below = y >= top_rows
        bases = np.array([get(f"base{tile}") for tile in range(4)])[right + 2 * below]
        pixels = bases + (y - below * top_rows) * get("stride_y") + (x - right * (get("width0") + 1)) * get("stride_x")
        if layout == 0:
            require(not (pixels % size).any(), f"{name} is not aligned to its element size")
            return pixels + c * size
        require(layout == 1, f"{name} has layout {layout}")
        require(get("stride_x") == 16 * size and not (pixels % 16).any(), f"{name} has misplaced bricks")
        return pixels + (c // 16 * get("stride_c") + c % 16 * size)

    def load(self, name: str, shape, pointwise: bool = False) -> np.ndarray:
        """An input feature map as int64, less its zero point."""
        dtype, storage = self.dtype(name), self.storage(name)
        if storage == ABSENT:
            values = np.full((1, 1, 1), field(self.registers["scalar"], 0, 32)).astype(dtype)
        elif storage == CHAINED:
            values = self.chain.get(self.registers[f"{name}_region"])
            require(values is not None, f"{name} reads an empty chaining buffer")
            require(values.shape == tuple(shape), f"{name} differs in shape from its chaining buffer")
            require(values.itemsize == dtype.itemsize, f"{name} differs in width from its chaining buffer")
            values = values.view(dtype)
        else:
            region, addresses = self.registers[f"{name}_region"], self.addresses(name, shape)
            values = self.cells(region, dtype, addresses)[addresses]
            self.reads.append((region, addresses, dtype.itemsize, pointwise))
        return values.astype(np.int64) - self.short(f"{name}_zero_point", name)

    def store(self, values: np.ndarray) -> None:
        """From scaled values to memory: zero point, clip, table, reordering."""
        r, dtype = self.registers, self.dtype("ofm")
        values = np.broadcast_to(values, self.ofm_shape) + self.short("ofm_zero_point", "ofm")
        if not field(r["activation"], 12, 1):
            low, high = self.short("clip_min", "ofm"), self.short("clip_max", "ofm")
            require(low <= high, "the clip range is empty")
            values = values.clip(low, high)
        if function := field(r["activation"], 0, 5):
            values = arithmetic.look_up(values, function, field(r["activation"], 5, 3), self.tables)
        values = values.astype(dtype)
        reverse, transpose = field(r["ofm_precision"], 9, 2), field(r["ofm_precision"], 11, 3)
        require(transpose in TRANSPOSES and not (reverse and transpose), "unknown output order")
        if self.storage("ofm") == CHAINED:
            require(not reverse and not transpose, "a chained output cannot be reordered")
            self.chain[r["ofm_region"]] = values
            return

        order = TRANSPOSES[transpose]
        addresses = self.addresses("ofm", [values.shape[axis] for axis in order]).transpose(np.argsort(order))
        if reverse:
            addresses = np.flip(addresses, reverse - 1)
        self.refuse_overlap(r["ofm_region"], addresses, dtype.itemsize)
        self.cells(r["ofm_region"], dtype, addresses)[addresses] = values
        self.chain, self.reads = {}, []

    def refuse_overlap(self, region: int, written: np.ndarray, size: int) -> None:
        """The NPU works in blocks, so an output may replace its input only element for element."""
        for source, read, read_size, pointwise in self.reads:
            if source != region or read.min() >= written.max() + size or written.min() >= read.max() + read_size:
                continue
            if pointwise and size == read_size and np.array_equal(read, written):
                continue
            unit = max(size, read_size)
            require(not np.isin(read // unit, written // unit).any(), "the output overwrites an input")

    def dma_start(self, _) -> None:
        r = self.registers
        rank = field(r["dma_src_region"], 9, 2)
        require(rank < 3, "unknown DMA stride mode")
        planes, rows = r["dma_size1"] if rank == 2 else 1, r["dma_size0"] if rank else 1
        require(planes and rows and r["dma_length"], "an empty DMA")
        plane, row, byte = np.ix_(np.arange(planes), np.arange(rows), np.arange(r["dma_length"]))

        def side(name: str) -> tuple[np.ndarray, np.ndarray]:
            mode, index = r[f"dma_{name}_region"], row
            if indexed := field(mode, 11, 1):
                at = r["dma_index"] + 4 * row + plane * (4 * rows + r["dma_index_skip"] if rank == 2 else 0)
                index = self.cells(r["dma_index_region"], "<u4", at)[at].astype(np.int64)
                require(index.max() <= r["dma_index_max"], "a DMA index is out of range")
            start = r[f"dma_{name}"] + index * (r[f"dma_{name}_stride0"] if rank or indexed else 0)
            addresses = start + plane * (r[f"dma_{name}_stride1"] if rank == 2 else 0) + byte
            if field(mode, 8, 1):
                require(addresses.max() < len(self.tables), "access outside the table memory")
                return self.tables, addresses
            return self.cells(field(mode, 0, 3), np.uint8, addresses), addresses

        (source, read), (destination, written) = side("src"), side("dst")
        destination[written] = source[read]

    # Operations that use the accumulators

    @property
    def ofm_shape(self) -> tuple[int, int, int]:
        return tuple(self.registers[f"ofm_{axis}"] + 1 for axis in ("height", "width", "depth"))

    @property
    def geometry(self):
        """Dilated extent, stride and dilation of the kernel, each as (y, x)."""
        r, word = self.registers, self.registers["kernel_stride"]
        require(not field(word, 5, 1), "4x4 kernel decomposition")
        stride = tuple(1 + field(word, low, 1) + 2 * field(word, high, 1) for low, high in ((1, 9), (0, 6)))
        return (r["kernel_height"] + 1, r["kernel_width"] + 1), stride, (1 + field(word, 4, 1), 1 + field(word, 3, 1))

    def windows(self, depth: int, fill: int = 0, count: bool = False) -> np.ndarray:
        """[y, x, channel, kernel y, kernel x]. No register holds the input's size: it follows from the output's."""
        r, (extent, stride, dilation) = self.registers, self.geometry
        require(r["ifm_upscale"] == 0, "input upscaling")
        padding = [(r["pad_top"], r["pad_bottom"]), (r["pad_left"], r["pad_right"])]
        size = [(n - 1) * s + k - sum(p) for n, s, k, p in zip(self.ofm_shape, stride, extent, padding)]
        if min(size) <= 0:  # nothing but padding
            x, padding = np.full((*np.add(size, np.sum(padding, 1)), depth), fill), []
        elif count:
            x = np.ones((*size, 1), np.int64)
        else:
            x = self.load("ifm", (*size, depth), pointwise=extent == (1, 1))
        if any(map(any, padding)):
            x = np.pad(x, [*padding, (0, 0)], constant_values=fill)
        return sliding_window_view(x, extent, (0, 1))[:: stride[0], :: stride[1], :, :: dilation[0], :: dilation[1]]

    def weights(self, inputs: int, depthwise: bool) -> np.ndarray:
        r, (extent, stride, dilation) = self.registers, self.geometry
        layout = Layout(
            macs=self.macs,
            microblock=field(r["acc_format"], 8, 3),
            block_depth=r["ofm_block_depth"] + 1,
            outputs=self.ofm_shape[2],
            inputs=inputs,
            kernel=tuple((k - 1) // d + 1 for k, d in zip(extent, dilation)),
            stride=stride,
            dilation=dilation,
            depthwise=depthwise,
            kernel_first=bool(field(r["kernel_stride"], 2, 1)),
            wide=self.dtype("ifm").itemsize == 2,
            sparse=bool(field(r["weight_format"], 4, 1)),
            fast=bool(field(r["weight_format"], 0, 1)),
        )
        streams = (
            self.span(r["weight_region"], r[f"weight{n}_base"], r[f"weight{n}_length"]).tobytes()
            for n in range(1 if layout.fast else DECODERS[self.macs])
        )
        return decode_weights(tuple(streams), layout)

    def accumulate(self, values: np.ndarray | None, combine=np.add) -> None:
        """Merge with what the accumulators start from, then scale and store unless output is off."""
        r, shape = self.registers, self.ofm_shape
        wide, start = field(r["acc_format"], 0, 2), field(r["acc_format"], 4, 2)
        require(wide < 2 and start in (RESET, KEEP, LOAD), "unknown accumulator format")
        if start == KEEP:
            block = [r[f"ofm_block_{axis}"] + 1 for axis in ("height", "width", "depth")]
            require(all(np.less_equal(shape, block)), "kept accumulators must fit one block")
            require(self.accumulators is not None and self.accumulators.shape == shape, "no accumulators to keep")
        if start != RESET:
            earlier = self.accumulators if start == KEEP else self.load("ifm2", shape, pointwise=True)
            values = earlier if values is None else combine(earlier, values)
        elif values is None:
            values = np.zeros(shape, np.int64)
        self.accumulators = values = signed(values, 48 if wide else 32)
        if field(r["acc_format"], 6, 1):
            self.reads = []
            return
        scale = Scale(r["ofm_scale"])
        if field(r["ofm_precision"], 8, 1):
            self.store(scale(values))
        else:
            table = self.span(r["scale_region"], r["scale_base"], r["scale_length"])
            bias, multiplier, shift = decode_scales(table, shape[2], bool(wide))
            self.store(shift_right((values + bias) * multiplier, shift, scale.mode, scale.early))

    def conv(self, weights_from_ifm2: int) -> None:
        depth = self.registers["ifm_depth"] + 1
        windows = self.windows(depth)
        if weights_from_ifm2:
            require(windows.shape[3:] == (1, 1), "weights from IFM2 need a 1x1 kernel")
            weights = self.load("ifm2", (1, self.ofm_shape[2], depth)).swapaxes(1, 2)[None]
        else:
            weights = self.weights(depth, depthwise=False)
        # float64 is exact here: a sum has at most 48 bits.
        sums = np.tensordot(windows.astype(np.float64), weights.astype(np.float64), ((3, 4, 2), (0, 1, 2)))
        self.accumulate(sums.astype(np.int64))

    def depthwise(self, _) -> None:
        windows, weights = self.windows(self.ofm_shape[2]), self.weights(1, depthwise=True)
        self.accumulate(sum(windows[..., y, x] * weights[y, x] for y, x in np.ndindex(weights.shape[:2])))

    def pool(self, mode: int) -> None:
        depth, taps = self.ofm_shape[2], (3, 4)
        if mode == NO_POOL:
            self.accumulate(None)
        elif mode == SUM:
            self.accumulate(self.windows(depth).sum(taps))
        elif mode == REDUCE_SUM:
            require(depth == 1, "a channel sum must have one output channel")
            self.accumulate(self.windows(self.registers["ifm_depth"] + 1).sum((2, *taps))[..., None])
        elif mode == MAX:
            self.accumulate(self.windows(depth, fill=-(1 << 31)).max(taps), np.maximum)
        elif mode == MIN:
            self.accumulate(self.windows(depth, fill=(1 << 31) - 1).min(taps), np.minimum)
        else:
            require(field(self.registers["acc_format"], 4, 2) == RESET, f"pooling mode {mode} cannot continue")
            if mode == AVERAGE:
                require(Scale(self.registers["ofm_scale"]).is_unit, "a scaled average")
                sums, counts = self.windows(depth).sum(taps), self.windows(depth, count=True).sum(taps)
                self.accumulate(arithmetic.divide(2 * sums + np.sign(sums) * counts, 2 * counts))
            else:
                require(mode in (ARGMAX_X, ARGMAX_Y), f"unknown pooling mode {mode}")
                windows = self.windows(depth, fill=-(1 << 31))
                require(windows.shape[3 if mode == ARGMAX_X else 4] == 1, "a two-dimensional argmax")
                line = windows.reshape(*self.ofm_shape, -1)
                self.accumulate(line.argmax(3) << 16 | line.max(3) & 0xFFFF)

    # Operations that bypass the accumulators

    def operand(self, name: str) -> np.ndarray:
        broadcast = self.registers[f"{name}_broadcast"]
        require(broadcast <= 8 and (broadcast == 8) == (self.storage(name) == ABSENT), f"{name} is half a scalar")
        shape = [1 if broadcast >> axis & 1 else n for axis, n in enumerate(self.ofm_shape)]
        return self.load(name, shape, pointwise=True)

    def elementwise(self, mode: int) -> None:
        r, bits = self.registers, 8 * self.dtype("ifm").itemsize
        require(field(r["ofm_precision"], 8, 1) and r["ifm_upscale"] == 0, "per-channel or upscaled elementwise")
        a, scale = self.operand("ifm"), Scale(r["ofm_scale"])

        def scaled(values: np.ndarray, name: str) -> np.ndarray:
            input_scale = Scale(r[f"{name}_scale"])
            require(bits <= 16 or input_scale.is_unit, "a scale on a 32-bit operand")
            return input_scale(values)

        if mode == arithmetic.LEAKY_RELU:
            return self.store(scale(np.where(a < 0, scaled(a, "ifm2"), scaled(a, "ifm"))))
        if mode in arithmetic.UNARY:
            return self.store(scale(arithmetic.UNARY[mode](scaled(a, "ifm"))))
        require(self.dtype("ifm2").itemsize * 8 == bits, "operands of different widths")
        b = self.operand("ifm2")
        if mode == arithmetic.MUL:
            return self.store(scale(a * b) if bits <= 16 else shift_right(a * b, scale.shift, scale.mode, scale.early))
        if mode == arithmetic.DIV:
            return self.store(arithmetic.divide(a, b))
        a, b = scaled(a, "ifm"), scaled(b, "ifm2")
        if mode == arithmetic.SHIFT_RIGHT:
            return self.store(shift_right(a, b & 63, scale.mode, scale.early))
        if mode == arithmetic.SHIFT_LEFT:
            return self.store(a << (b & 31))
        if mode == arithmetic.LOGICAL_SHIFT_RIGHT:
            return self.store((a & (1 << bits) - 1) >> (b & 31))
        require(mode in arithmetic.BINARY, f"unknown elementwise mode {mode}")
        self.store(scale(arithmetic.BINARY[mode](a, b)))

    def resize(self, mode: int) -> None:
        require(mode in (BILINEAR, NEAREST), f"unknown resize mode {mode}")
        r, shape = self.registers, self.ofm_shape
        x = self.load("ifm", (r["kernel_height"] + 1, r["kernel_width"] + 1, shape[2]))
        for axis, name in enumerate(("resize_y", "resize_x")):
            unit, step = r[f"{name}_n"] + 1, r[f"{name}_step"]
            step = field(step, 32, 4) * unit + field(step, 0, 11)
            positions = signed(r[f"{name}_offset"], 12) + step * np.arange(shape[axis])
            x = arithmetic.resample(x, axis, positions, unit, mode == BILINEAR)
        self.store(Scale(r["ofm_scale"])(x << 16))
