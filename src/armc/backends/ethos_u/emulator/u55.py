"""Execute an Ethos-U55 or Ethos-U65 command stream.

Operations run one after another, each reading all of its input before it writes. What is unknown,
or beyond the hardware's documented limits, raises ValueError.
"""

import numpy as np
from ethosu.vela.ethos_u55_regs.ethos_u55_regs import cmd0, cmd1
from numpy.lib.stride_tricks import as_strided

from . import u55_weights
from .u55_memory import Npu, require, signed

LONG = 0x4000  # a command that is followed by a 32-bit payload
NAMES = {c.value: c.name for c in cmd0} | {LONG | c.value: c.name for c in cmd1}
NO_EFFECT = {"NPU_OP_DMA_WAIT", "NPU_OP_KERNEL_WAIT", "NPU_OP_IRQ", "NPU_OP_PMU_MASK"}
DOUBLE, TRUNCATE, NATURAL = range(3)
MAX_POOL, AVERAGE_POOL, REDUCE_SUM = range(3)
MUL, ADD, SUB, MIN, MAX, LEAKY_RELU, ABS, CLZ, SHR, SHL = range(10)
FORCED_RANGES = {2: np.dtype("u1"), 3: np.dtype("i1"), 5: np.dtype("<i2")}


def run(stream: bytes, regions: dict[int, np.ndarray]) -> None:
    """`stream` is the whole COP1 payload. Regions (0 weights, 1 scratch, 2 fast scratch) are flat uint8 arrays."""
    configuration, words = _unwrap(stream)
    npu, words = Npu(configuration, regions), iter(words)
    operations = 0
    for word in words:
        code, parameter = word & 0xFFFF, word >> 16
        require(code in NAMES, f"unknown command {code:#06x}")
        name = NAMES[code]
        if code & LONG:
            payload = next(words, None)
            require(payload is not None, f"{name} lacks its payload")
            npu.registers[name[8:]] = parameter << 32 | payload
        elif name.startswith("NPU_SET_"):
            npu.registers[name[8:]] = parameter
        elif name == "NPU_OP_STOP":
            return
        elif name not in NO_EFFECT:
            try:
                _execute(npu, name[7:], parameter)
            except ValueError as error:
                raise ValueError(f"operation {operations} ({name[7:]} {parameter}): {error}") from None
            operations += 1
    raise ValueError("the stream ends without NPU_OP_STOP")


def _unwrap(stream: bytes) -> tuple[int, list[int]]:
    """The configuration word and the commands, out of the driver's wrapping."""
    require(stream[:4] == b"COP1" and len(stream) % 4 == 0, "not a COP1 payload")
    words, at, configuration = np.frombuffer(stream, "<u4").tolist(), 1, None
    while at < len(words):
        action = words[at] & 255
        if action == 1 and at + 2 < len(words):
            configuration, at = words[at + 1], at + 3
        elif action == 2 and configuration is not None:
            length = words[at] >> 16 | (words[at] >> 8 & 255) << 16
            require(at + 1 + length <= len(words), "the command stream is cut short")
            return configuration, words[at + 1 : at + 1 + length]
        else:
            require(action == 5, f"unexpected driver action {action}")
            at += 1
    raise ValueError("the payload holds no command stream")


def _execute(npu: Npu, operation: str, mode: int) -> None:
    if operation == "DMA_START":
        return npu.dma()
    registers = npu.registers
    shape = registers.size("OFM_HEIGHT"), registers.size("OFM_WIDTH"), registers.size("OFM_DEPTH")
    if operation == "ELEMENTWISE":
        values = _elementwise(npu, mode, shape)
    elif operation == "POOL":
        values = _pool(npu, mode, shape)
    else:
        values = _convolve(npu, operation == "DEPTHWISE", shape)
    npu.write(_activate(npu, values))


# Arithmetic


def _scale(values: np.ndarray, multiplier, shift, rounding: int) -> np.ndarray:
    """values * multiplier / 2**shift, rounded. The multiplier and the shift may be arrays."""
    require(rounding in (DOUBLE, TRUNCATE, NATURAL), "unknown rounding mode")
    largest, longest = int(np.max(multiplier)), int(np.max(shift))
    if longest == 0 and largest == 1:
        return values * multiplier
    exact = longest > 62 or max(int(values.max()), -int(values.min())) * largest >= 1 << 62
    kind = object if exact else np.int64
    multiplier, shift = np.array(multiplier, kind, ndmin=1), np.array(shift, kind, ndmin=1)
    product = values.astype(kind, copy=False) * multiplier
    if rounding == TRUNCATE:
        product += (product < 0) * ((1 << shift) - 1)
    else:
        if rounding == DOUBLE and longest > 31:
            nudge = (shift > 31) * (1 << 30)
            product += np.where(product < 0, -nudge, nudge)
        product += 1 << shift >> 1
    product >>= shift
    return np.clip(product, -(1 << 62), 1 << 62).astype(np.int64) if exact else product


def _rounding(npu: Npu) -> int:
    return npu.registers.field("OFM_PRECISION", 14, 2)


def _has_global_scale(npu: Npu) -> bool:
    return bool(npu.registers.field("OFM_PRECISION", 8))


def _cores(npu: Npu) -> int:
    """How many share an operation. They take alternate output channels."""
    cores = 1 + npu.registers.get("PARALLEL_MODE", 0)
    require(cores <= npu.cores, "more cores are asked for than exist")
    return cores


def _scale_channels(npu: Npu, sums: np.ndarray) -> np.ndarray:
    """By each channel's own bias, multiplier and shift."""
    channels, cores = sums.shape[2], _cores(npu)
    scales = np.empty((3, channels), np.int64)
    for core in range(min(cores, channels)):
        scales[:, core::cores] = u55_weights.scales(npu.stream("SCALE", core), len(range(core, channels, cores)))
    bias, multiplier, shift = scales
    return _scale(sums + bias, multiplier, shift, _rounding(npu))


def _accumulated(npu: Npu, sums: np.ndarray) -> np.ndarray:
    form = npu.registers["ACC_FORMAT"]
    require(form < 2, "16-bit floating-point accumulators")
    return signed(sums, (32, 40)[form])


def _activate(npu: Npu, values: np.ndarray) -> np.ndarray:
    """Add the zero point, clip, then look up."""
    registers, dtype = npu.registers, npu.dtype("OFM")
    function, forced = registers.field("ACTIVATION", 0, 12), registers.field("ACTIVATION", 12, 4)
    require(forced == 0 or forced in FORCED_RANGES, "unknown clip range")
    clipped = FORCED_RANGES[forced] if forced else dtype
    low, high = np.iinfo(clipped).min, np.iinfo(clipped).max
    if clipped.itemsize == 4:  # neither the zero point nor the 16-bit bounds apply
        values = np.clip(values, low, high)
    else:
        bounds = max(low, npu.number("ACTIVATION_MIN", clipped)), min(high, npu.number("ACTIVATION_MAX", clipped))
        values = np.clip(values + npu.number("OFM_ZERO_POINT", clipped), *bounds)
    if function == 0:
        if npu.shram_bytes <= 16384:  # no RAM is set aside for tables, so this operation's buffers cover them
            npu.tables_loaded[:] = False
        return values
    require(16 <= function < 24, f"activation {function} (the built-in tanh and sigmoid are not modelled)")
    slot, index = function - 16, values - low
    if clipped.itemsize == 1 and dtype.itemsize != 2:
        return npu.table(slot, 256 * dtype.itemsize).view(dtype)[index]
    require(clipped == dtype == np.int16, f"a lookup from {clipped} to {dtype}")
    bases, slopes = npu.table(slot, 2048).view("<i2").reshape(512, 2).T.astype(np.int64)
    return np.clip(bases[index >> 7] + (slopes[index >> 7] * (index & 127) + 64 >> 7), low, high)


# Operations with a kernel


class _Kernel:
    def __init__(self, npu: Npu):
        self.npu, registers = npu, npu.registers

        def bit(number: int) -> int:
            return registers.field("KERNEL_STRIDE", number)

        require(registers["KERNEL_STRIDE"] & ~0x25F == 0, "unknown bits in KERNEL_STRIDE")
        self.stride = 1 + bit(1) + 2 * bit(9), 1 + bit(0) + 2 * bit(6)
        self.dilation, self.kernel_first = (1 + bit(4), 1 + bit(3)), bit(2)
        self.span = registers.size("KERNEL_HEIGHT"), registers.size("KERNEL_WIDTH")
        self.taps = tuple((span - 1) // step + 1 for span, step in zip(self.span, self.dilation))
        self.before = registers["IFM_PAD_TOP"], registers["IFM_PAD_LEFT"]
        self.after = registers["IFM_PAD_BOTTOM"], registers["IFM_PAD_RIGHT"]
        self.padded, self.upscale = any(self.before + self.after), registers["IFM_UPSCALE"]
        require(max(self.stride) <= 3, f"stride {self.stride} is beyond the limit of 3")
        require(max(self.before) <= 127 and max(self.after) <= 128, "padding is beyond the limit of 127 and 128")
        require(self.upscale < 3 and (not self.upscale or self.stride == (1, 1)), "unknown form of upscaling")

    def limit(self, height: int, area: int) -> None:
        fits = self.span[0] <= height and self.span[0] * self.span[1] <= area
        require(fits, f"a kernel of {self.span} is beyond the limit of {height} rows and {area} taps")

    def extent(self, shape) -> tuple[int, int]:
        """No register holds the IFM's height and width: they are what the OFM needs, less the padding."""
        sides = zip(shape, self.stride, self.span, self.before, self.after)
        height, width = ((n - 1) * stride + span - before - after for n, stride, span, before, after in sides)
        require(height > 0 and width > 0, "the padding leaves no IFM")
        return height, width

    def read(self, shape, depth: int) -> np.ndarray:
        height, width = self.extent(shape)
        if not self.upscale:
            return self.npu.read("IFM", (height, width, depth))
        values = self.npu.read("IFM", ((height + 1) // 2, (width + 1) // 2, depth)).repeat(2, 0).repeat(2, 1)
        if self.upscale == 2:
            values[1::2] = values[:, 1::2] = 0
        return values[:height, :width]

    def windows(self, values: np.ndarray, shape, fill: int = 0) -> np.ndarray:
        """As [kernel row, kernel column, OFM row, OFM column, channel]."""
        if self.padded:
            values = np.pad(values, (*zip(self.before, self.after), (0, 0)), constant_values=fill)
        down, across, deeper = values.strides
        steps = down * self.dilation[0], across * self.dilation[1], down * self.stride[0], across * self.stride[1]
        return as_strided(values, (*self.taps, *shape[:2], values.shape[2]), (*steps, deeper), writeable=False)


def _convolve(npu: Npu, depthwise: bool, shape) -> np.ndarray:
    registers, kernel, outputs = npu.registers, _Kernel(npu), shape[2]
    kernel.limit(64, 4096)
    size, inputs = npu.dtype("IFM").itemsize, 1 if depthwise else registers.size("IFM_DEPTH")
    require(size < 4, "a convolution of a 32-bit IFM")
    require(not _has_global_scale(npu), "a convolution with a global scale")
    order = "depthwise" if depthwise else "kernel" if kernel.kernel_first else "depth"
    weights, cores = np.empty((outputs, *kernel.taps, inputs), np.int16), _cores(npu)
    for core in range(min(cores, outputs)):
        count, block = (len(range(core, n, cores)) for n in (outputs, registers.size("OFM_BLK_DEPTH")))
        group = 4 if npu.macs == 32 else 8
        layout = u55_weights.Layout(count, *kernel.taps, inputs, order, size == 2, kernel.dilation, block, group)
        weights[core::cores] = u55_weights.weights(npu.stream("WEIGHT", core).tobytes(), layout)
    require(np.abs(weights).sum((1, 2, 3)).max() <= 127 * 65536, "the weights' sum is beyond the limit")

    if depthwise:
        windows, sums = kernel.windows(kernel.read(shape, outputs), shape), np.zeros(shape, np.int64)
        for row, column in np.ndindex(kernel.taps):
            sums += windows[row, column] * weights[:, row, column, 0].astype(np.int64)
    else:  # the sums stay below 2**40, so doubles hold them exactly
        windows = kernel.windows(kernel.read(shape, inputs).astype(np.float64), shape)
        patches = windows.transpose(2, 3, 0, 1, 4).reshape(shape[0] * shape[1], -1)
        sums = (patches @ weights.reshape(outputs, -1).T.astype(np.float64)).astype(np.int64).reshape(shape)
    return _scale_channels(npu, _accumulated(npu, sums))


def _pool(npu: Npu, mode: int, shape) -> np.ndarray:
    require(mode in (MAX_POOL, AVERAGE_POOL, REDUCE_SUM), "unknown pooling mode")
    registers, kernel = npu.registers, _Kernel(npu)
    kernel.limit(256, 65536)
    require(kernel.dilation == (1, 1), "a dilated pool")
    multiplier, shift = registers.scale("OFM_SCALE") if _has_global_scale(npu) else (1, 0)
    if mode == REDUCE_SUM:
        require(kernel.taps == (1, 1) and not kernel.padded and shape[2] == 1, "a sum over more than the channels")
        require(_has_global_scale(npu), "a sum without a global scale")
        sums = kernel.windows(kernel.read(shape, registers.size("IFM_DEPTH")), shape)[0, 0].sum(2, keepdims=True)
        return _scale(_accumulated(npu, sums), multiplier, shift, _rounding(npu))

    require(npu.dtype("IFM").itemsize < 4, "a pool of a 32-bit IFM")
    values = kernel.read(shape, shape[2])
    if mode == MAX_POOL:
        require(multiplier == 1 << shift, "a scaled max pool")
        return kernel.windows(values, shape, -(1 << 32)).max((0, 1))
    sums = _accumulated(npu, kernel.windows(values, shape).sum((0, 1)))
    if not kernel.padded:
        return _scale(sums, multiplier, shift, _rounding(npu)) if _has_global_scale(npu) else _scale_channels(npu, sums)
    require(max(kernel.taps) <= 8, f"a padded average pool of {kernel.taps} is beyond the limit of 8 by 8")
    require(multiplier == 1 << shift, "a padded average pool with a scale")
    counts = kernel.windows(np.ones((*values.shape[:2], 1), np.int64), shape).sum((0, 1))
    require(counts.all(), "an average of padding alone")
    return np.sign(sums) * ((np.abs(sums) + counts // 2) // counts)


# Elementwise operations


def _operands(npu: Npu, shape) -> tuple[np.ndarray, np.ndarray]:
    """A and B. Only IFM2 can be broadcast or be a scalar, so a flag says which of the two it is."""
    flags, dtype = npu.registers["IFM2_BROADCAST"], npu.dtype("IFM2")
    require(flags & ~0xC7 == 0, "unknown bits in IFM2_BROADCAST")
    require(dtype.itemsize == npu.dtype("IFM").itemsize, "the operands differ in width")
    if flags & 0x80:
        require(dtype.itemsize < 4, "a 32-bit scalar operand")
        second = np.full((1, 1, 1), npu.number("IFM2_SCALAR", dtype) - npu.input_zero_point("IFM2"), np.int64)
    else:
        second = npu.read("IFM2", tuple(1 if flags >> axis & 1 else n for axis, n in enumerate(shape)))
    first = npu.read("IFM", shape)
    return (second, first) if flags & 0x40 else (first, second)


def _scale_addends(npu: Npu, a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    registers, size = npu.registers, npu.dtype("IFM").itemsize
    mode = registers.field("IFM_PRECISION", 8, 2)
    if mode == 0:
        factors = registers.field("OPA_SCALE", 0, 16), registers.field("OPB_SCALE", 0, 16)
        require(size < 4 or factors == (1, 1), "scaled 32-bit addends")
        return a * factors[0], b * factors[1]
    require(mode < 3 and size < 4, "unknown form of operand scaling")
    # Both operands gain `headroom` bits. One is scaled by OPA_SCALE and the other is halved: OPB_SCALE is not read.
    headroom, (multiplier, shift) = 20 if size == 1 else 15, registers.scale("OPA_SCALE")
    scaled, fixed = (a, b) if mode == 1 else (b, a)
    scaled = _scale(scaled << headroom, multiplier, shift + headroom, registers.field("IFM_PRECISION", 14, 2))
    fixed = fixed << headroom - 1
    return (scaled, fixed) if mode == 1 else (fixed, scaled)


def _elementwise(npu: Npu, mode: int, shape) -> np.ndarray:
    require(mode <= SHL, "unknown elementwise mode")
    require(npu.registers["IFM_UPSCALE"] == 0, "an upscaled elementwise operation")
    wide, rounding = npu.dtype("IFM").itemsize == 4, _rounding(npu)
    a, b = (npu.read("IFM", shape), None) if mode in (LEAKY_RELU, ABS, CLZ) else _operands(npu, shape)
    if mode in (MIN, MAX):
        return np.minimum(a, b) if mode == MIN else np.maximum(a, b)
    if mode in (CLZ, SHR, SHL):
        require(wide, "a shift or count of less than 32 bits")
        if mode == CLZ:
            return 32 - np.frexp(a & 0xFFFFFFFF)[1].astype(np.int64)
        require(0 <= b.min() and b.max() < (64 if mode == SHR else 32), "a shift count is out of range")
        return signed(a << b, 32) if mode == SHL else _scale(np.broadcast_to(a, shape), 1, b, rounding)

    require(_has_global_scale(npu), "elementwise arithmetic without a global scale")
    multiplier, shift = npu.registers.scale("OFM_SCALE")
    if mode == MUL:
        values = a * b
    elif mode in (ADD, SUB):
        a, b = _scale_addends(npu, a, b)
        values = a + b if mode == ADD else a - b
    else:
        values = np.abs(a) if mode == ABS else a
    scaled = _scale(values, 1 if wide else multiplier, shift, rounding)  # 32-bit operands are only shifted
    return np.where(a < 0, scaled, a) if mode == LEAKY_RELU else scaled
