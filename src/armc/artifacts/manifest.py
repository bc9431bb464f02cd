"""The manifest: everything that is known about a build, as stored in `model.json`."""

from typing import Literal

from pydantic import BaseModel, field_validator


class TensorSpec(BaseModel):
    """The stored tensor is `round(x / scale) + zero_point`, transposed by `permutation`."""

    name: str
    shape: list[int]  # as stored
    dtype: str  # as stored
    scale: float | None
    zero_point: int | None
    permutation: list[int]
    model_dtype: str  # of the model's own tensor


class StateSpec(TensorSpec):
    """A buffer that the model updates between calls."""

    initial: list[int] | list[float]  # the stored tensor before the first call, flattened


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
    planned: int = 0  # the .pte's input, output and state tensors
    runtime: int = 0  # an upper bound on the runtime's own structures for the method
    ram: int = 0  # the four sizes above, and the .pte if it lies in SRAM
    flash: int = 0  # the size of the .pte


class Layer(BaseModel):
    module: str
    cycles: int
    mac_use: float  # the share of the MAC array that does useful work
    sram: int  # bytes live while the layer runs
    weight_bytes: int
    activation_bits: int
    noise_share: float  # the share of the output error that arises here


class OutputError(BaseModel):
    name: str
    sqnr: float  # dB against float

    @field_validator("sqnr")
    @classmethod
    def _finite(cls, sqnr: float) -> float:
        """JSON has no infinity, which an exact output would score."""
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
    format: Literal[1] = 1
    armc: str  # version
    target: str
    profile: str
    board: str | None = None
    system_config: str | None = None
    memory_mode: str | None = None
    pte_in_sram: bool = False  # the memory mode has the NPU read its weights from SRAM
    io: Literal["native", "float"] = "native"
    sha256: str | None = None  # of the .pte
    inputs: list[TensorSpec]
    outputs: list[TensorSpec]
    state: list[StateSpec] = []
    partitions: list[Partition]
    cpu_ops: list[str] = []
    kernels: list[str] = []  # what the firmware must link
    passes: list[PassCount]
    quantization: Quantization | None = None
    errors: list[OutputError] = []
    estimate: Estimate | None = None
    layers: list[Layer] = []
    notes: list[str] = []  # what was assumed
    checksum: str = ""  # of all the other fields, so that an edit shows
