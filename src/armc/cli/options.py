"""The options that several commands share."""

from typing import Annotated, Any, Literal

import typer


def text(name: str, metavar: str, help: str) -> Any:
    return typer.Option(*name.split(), metavar=metavar, help=help, show_default=False)


def flag(name: str, help: str) -> Any:
    return typer.Option(*name.split(), help=help)


def argument(metavar: str, help: str) -> Any:
    return typer.Argument(metavar=metavar, help=help, show_default=False)


def api_keywords(context: typer.Context) -> dict[str, Any]:
    """A command's parameters are named after the API's, apart from those that it handles itself."""
    own = ("build", "output", "layers", "as_json", "quiet")
    return {name: value for name, value in context.params.items() if name not in own and value is not None}


Model = Annotated[
    str,
    argument(
        "MODEL", "A .pt2, .pt, .onnx or .tflite file, FILE.py[:NAME], timm:NAME, torchvision:NAME, or - for stdin."
    ),
]
InputShapes = Annotated[list[str] | None, text("--input-shape", "SHAPE", "Such as 1,3,224,224, once for each input.")]
Weights = Annotated[str | None, text("--weights", "FILE", "A state_dict or safetensors file to load into the model.")]
Trust = Annotated[bool, flag("--trust", "Let the model file run code of its own.")]
Code = Annotated[str | None, text("--code", "FILE.py", "The source that defines the classes of a saved module.")]

Target = Annotated[str | None, text("--target -t", "NAME", "Such as ethos-u85 or ethos-u55-64; see `armc targets`.")]
Board = Annotated[str | None, text("--board", "NAME|FILE", "Sets the target, its memory timings and its budgets.")]
Profile = Annotated[str | None, text("--profile", "NAME|FILE", "The passes and precision, if not the target's own.")]

Mean = Annotated[str | None, text("--mean", "R,G,B", "Pictures become (pixel / 255 - mean) / std.")]
Std = Annotated[str | None, text("--std", "R,G,B", "See --mean. Both take one value, or one per channel.")]
Resize = Annotated[str | None, text("--resize", "HOW", "crop (default), stretch, or the shorter side before cropping.")]
SampleRate = Annotated[int | None, text("--sample-rate", "HZ", "Resample sound files to this rate.")]

Container = Annotated[
    str | None, text("--container", "KIND", "pte, tflite or c, if -o does not say. Default: the board's, or pte.")
]
Calibration = Annotated[
    str | None, text("--calib", "DATA", "Real inputs: an .npz, .npy or .pt, or a folder of those or of pictures.")
]
Labels = Annotated[str | None, text("--labels", "FILE", "A class for each sample of --calib.")]
VelaConfig = Annotated[str | None, text("--vela-config", "FILE", "A vendor's Vela .ini file.")]
SystemConfig = Annotated[str | None, text("--system-config", "NAME", "Vela's clock and memory timings.")]
MemoryMode = Annotated[str | None, text("--memory-mode", "NAME", "Such as Shared_Sram or Sram_Only.")]
Io = Annotated[
    Literal["native", "float", "pixels"] | None,
    text("--io", "KIND", "native: the NPU's integers; float: the model's own; pixels: a picture's, less 128."),
]
State = Annotated[
    list[str] | None, text("--state", "INPUT:OUTPUT", "An output that is an input of the next call, or none.")
]
Html = Annotated[str | None, text("--html", "FILE", "Also write a page with plots; it needs armc[html].")]

Json = Annotated[bool, flag("--json", "Print JSON instead of the report.")]
Quiet = Annotated[bool, flag("--quiet -q", "Show neither the report nor progress.")]
