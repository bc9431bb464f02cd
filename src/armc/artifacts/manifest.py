"""The manifest: everything that is known about a build, as stored in `model.json`."""

from typing import Any, Literal, Self

from pydantic import BaseModel, field_validator

from armc.artifacts.compression import Compression

type PerFeature = list[int | float | PerFeature]  # broadcasts against the model's own tensor


def next_state(name: str) -> str:
    """The name of a state's new value, where it needs one of its own."""
    return f"{name}:next"


class TensorSpec(BaseModel):
    """The stored tensor is `round(x / scale) + zero_point`, transposed by `permutation`."""

    name: str
    shape: list[int]  # as stored
    dtype: str  # as stored
    scale: float | PerFeature | None
    zero_point: int | PerFeature | None
    permutation: list[int]
    model_dtype: str  # of the model's own tensor

    @property
    def per_feature(self) -> bool:
        return isinstance(self.scale, list) or isinstance(self.zero_point, list)


class StateSpec(TensorSpec):
    """A buffer that the model updates between calls."""

    initial: list[int] | list[float]  # the stored tensor before the first call, flattened


class Picture(BaseModel):
    """An input that the model was trained to get as `(pixel / 255 - mean) / std`."""

    input: str
    channel_axis: int  # in the model's own tensor: -3 or -1
    mean: list[float]  # one per channel
    std: list[float]
    resize: int | Literal["crop", "stretch"]  # a number is the shorter side, before the centre is cut out


class StreamedOutput(BaseModel):
    axis: int | None  # None for a result of the whole window
    delay: int  # in its own positions


class Stream(BaseModel):
    """Each call takes the next `step` positions of a signal along `axis`."""

    axis: int
    step: int
    window: int  # the length that the model was written for
    delay: int  # in positions of the input
    sample_rate: float | None = None
    outputs: list[StreamedOutput]


class Partition(BaseModel):
    """One NPU program. Its tensors are named after the model's inputs, outputs and state, or lie between two parts."""

    tosa: str  # file name
    vela: dict[str, str | int]  # the [scheduler] options
    sha256: str = ""  # of the .tosa file
    inputs: list[TensorSpec] = []
    outputs: list[TensorSpec] = []


class PassCount(BaseModel):
    name: str
    stage: str
    count: int
    layers: list[str]


class Estimate(BaseModel):
    """Cycles are Vela's estimate. Sizes are in bytes."""

    cycles: int
    clock_hz: float
    macs: int
    scratch: int
    fast_scratch: int
    planned: int = 0  # tensors and state outside the NPU's scratch
    runtime: int = 0  # an upper bound on the runtime's own structures
    ram: int = 0  # the four sizes above, and the model if it lies in SRAM
    flash: int = 0


class Layer(BaseModel):
    module: str
    cycles: int
    bound: int | None = None  # the fewest cycles that the MAC array, the output stage and the weights' memory allow
    mac_use: float  # the share of the MAC array that does useful work
    sram: int  # bytes live while the layer runs
    weight_bytes: int
    activation_bits: int
    noise_share: float  # the share of the output error that arises here


class OutputError(BaseModel):
    name: str
    sqnr: float | None  # dB against float, of the worst part; None for indices, and where the samples support no figure
    matches: float | None = None  # of indices and decisions, the percentage that equal float's

    @field_validator("sqnr")
    @classmethod
    def _finite(cls, sqnr: float | None) -> float | None:
        """JSON has no infinity, which an exact output would score."""
        if sqnr is None:
            return None
        return min(sqnr, 999.0) if sqnr > -999 else -999.0


class Quantization(BaseModel):
    route: Literal["ptq", "qat", "prequantized"]
    data: Literal["calibration", "example", "synthetic", "random", "none"]  # what the ranges were fitted to
    samples: int
    held_out: int  # samples that were not fitted to, on which `errors` is measured
    wide_tensors: list[str]  # given 16 bits
    coarseness: float | None = None  # of the weights' steps
    weight_bits: float | None  # entropy per weight


class Manifest(BaseModel):
    format: Literal[1, 2] = 1  # 2 if a tensor has a scale for each feature
    armc: str  # version
    target: str
    profile: str
    board: str | None = None
    system_config: str | None = None
    memory_mode: str | None = None
    pte_in_sram: bool = False  # the memory mode has the NPU read its weights from SRAM
    container: str | None = None  # None for plain TOSA, and for the .pte of the first release
    io: Literal["native", "float", "pixels"] = "native"
    sha256: str | None = None  # of the container's files
    inputs: list[TensorSpec]
    outputs: list[TensorSpec]
    state: list[StateSpec] = []
    pictures: list[Picture] = []
    sample_rate: int | None = None  # of sound, in Hz
    stream: Stream | None = None
    partitions: list[Partition]
    cpu_ops: list[str] = []
    kernels: list[str] = []  # what the firmware must link
    passes: list[PassCount]
    quantization: Quantization | None = None
    errors: list[OutputError] = []
    compression: Compression | None = None  # if accuracy was given up to fit
    estimate: Estimate | None = None
    layers: list[Layer] = []
    notes: list[str] = []  # what was assumed
    checksum: str = ""  # of all the other fields, so that an edit shows

    def takes_pixels(self, spec: TensorSpec) -> bool:
        """Whether this input is stored as `pixel - 128`."""
        return self.io == "pixels" and any(picture.input == spec.name for picture in self.pictures)

    def completed(self, **fields: Any) -> Self:
        """A copy with these fields, and the format that its tensors need."""
        inner = [spec for partition in self.partitions for spec in (*partition.inputs, *partition.outputs)]
        per_feature = any(spec.per_feature for spec in (*self.inputs, *self.outputs, *self.state, *inner))
        return self.model_copy(deep=True, update=fields | {"format": 2 if per_feature else 1})
