"""The report on one build, from its manifest alone."""

from collections.abc import Iterator, Sequence

from rich.console import Group, RenderableType

from armc.artifacts.containers import container_named
from armc.artifacts.manifest import Manifest, Quantization, TensorSpec
from armc.artifacts.tensors import describe_values
from armc.report.compression import compression_report
from armc.report.layout import ModulePath, figure, number, plain, section, size, some, whole, wrapped

_BAR_WIDTH = 8
_ROUTES = {"ptq": "post-training", "qat": "quantization-aware training", "prequantized": "the model's own scales"}
_DATA = {
    "calibration": "calibration data",
    "example": "the model's example inputs",
    "synthetic": "inputs synthesised from batch-norm statistics",
    "random": "random inputs",
}


def build_report(manifest: Manifest, layers: bool = False) -> Group:
    setup = [manifest.board, manifest.system_config, manifest.memory_mode, f"profile {manifest.profile}"]
    return Group(
        plain(manifest.target, "bold cyan")
        + plain("  " + ", ".join(dict.fromkeys(filter(None, setup))) + "\n", "not bold default"),
        _passes("Decompositions", manifest, decompositions=True),
        _passes("Other passes", manifest, decompositions=False),
        _tensors(manifest),
        section("The firmware passes", [whole(style="cyan"), wrapped()], _duties(manifest)),
        _layers(manifest) if layers else Group(),
        section("On the CPU", [whole(), wrapped()], _cpu_rows(manifest)),
        section("Cost", [whole(), number(), wrapped(style="dim")], _cost_rows(manifest)),
        section("Stream", [whole(), wrapped()], _stream_rows(manifest)),
        section("Precision", [whole(), wrapped()], _precision_rows(manifest.quantization)),
        _errors(manifest),
        compression_report(manifest.compression),
        section("Notes", [wrapped(style="yellow")], ([note] for note in manifest.notes)),
    )


def _cost_rows(manifest: Manifest) -> Iterator[tuple[str, str, str]]:
    if (estimate := manifest.estimate) is None:
        return
    without = ", without the CPU's work" if manifest.kernels else ""
    yield "Cycles", f"{estimate.cycles:,}", f"Vela's estimate, for {estimate.macs:,} MACs{without}"
    if estimate.clock_hz:
        yield "Time", f"{1e3 * estimate.cycles / estimate.clock_hz:.3f} ms", f"at {estimate.clock_hz / 1e6:g} MHz"
    parts = {"scratch": estimate.scratch, "fast scratch in SRAM": estimate.fast_scratch, "tensors": estimate.planned}
    parts |= {"runtime": estimate.runtime, "model": estimate.flash * manifest.pte_in_sram}
    label = "RAM" if estimate.fast_scratch else "SRAM"
    yield label, size(estimate.ram), ", ".join(f"{size(count)} {part}" for part, count in parts.items() if count > 0)
    yield "Flash", size(estimate.flash), f"the whole .{manifest.container or 'pte'}"


def _stream_rows(manifest: Manifest) -> Iterator[tuple[str, str]]:
    if (stream := manifest.stream) is None:
        return

    def positions(count: int) -> str:
        duration = f", {1e3 * count / stream.sample_rate:.4g} ms" if stream.sample_rate else ""
        return f"{count:,} position{'' if count == 1 else 's'}{duration}"

    yield "Each call", f"{positions(stream.step)}, along axis {stream.axis}"
    yield "Delay", positions(stream.delay) if stream.delay else "none"
    for spec, output in zip(manifest.outputs, stream.outputs, strict=True):
        skipped = f", after the first {output.delay} positions" if output.delay else ""
        yield spec.name, "one answer a call" if output.axis is None else f"joined along axis {output.axis}{skipped}"
    if manifest.estimate and stream.sample_rate:
        rate = manifest.estimate.cycles * stream.sample_rate / stream.step
        load = f", {rate / manifest.estimate.clock_hz:.2%} of the NPU's time" if manifest.estimate.clock_hz else ""
        yield "Load", f"{rate:,.0f} cycles for each second of signal{load}"
    elif manifest.estimate:
        yield "Load", f"{manifest.estimate.cycles / stream.step:,.1f} cycles a position; --sample-rate gives seconds"


def _passes(title: str, manifest: Manifest, decompositions: bool) -> Group:
    rows = [
        (applied.name, f"{applied.count}x", some(applied.layers))
        for applied in manifest.passes
        if applied.name.startswith("decompose-") == decompositions
    ]
    return section(title, [whole(style="cyan"), number(), wrapped(style="dim")], rows)


def _tensors(manifest: Manifest) -> Group:
    columns = [whole(), wrapped(style="cyan"), whole("type"), wrapped("shape"), number("scale"), number("zero point")]
    roles: dict[str, Sequence[TensorSpec]] = {"in": manifest.inputs, "out": manifest.outputs, "state": manifest.state}
    rows = [(role, *_tensor_cells(tensor)) for role, tensors in roles.items() for tensor in tensors]
    return section("Inputs and outputs", [*columns, wrapped("layout")], rows)


def _duties(manifest: Manifest) -> Iterator[tuple[str, str]]:
    for picture in manifest.pictures:
        mean, std = (", ".join(f"{value:g}" for value in values) for values in (picture.mean, picture.std))
        if manifest.io == "pixels":
            yield picture.input, f"pixel - 128, channels last; the model has the mean {mean} and the std {std}"
        else:
            yield picture.input, f"(pixel / 255 - mean) / std, with the mean {mean} and the std {std}"
    if manifest.state and not container_named(manifest.container).keeps_state:
        yield "state", "each call's last outputs back as its last inputs, from the manifest's initial values"


def _tensor_cells(tensor: TensorSpec) -> tuple[str, ...]:
    scale = describe_values(tensor.scale, ".3g" if tensor.per_feature else ".6g")
    zero_point = describe_values(tensor.zero_point, ".10g")
    layout = "the model's" if tensor.permutation == sorted(tensor.permutation) else "channels last"
    return tensor.name, tensor.dtype, "x".join(map(str, tensor.shape)) or "scalar", scale, zero_point, layout


def _layers(manifest: Manifest) -> Group:
    longest = max((layer.cycles for layer in manifest.layers), default=0) or 1
    rows: list[list[RenderableType]] = [
        [
            ModulePath(layer.module or "(top)"),
            f"{layer.cycles:,}",
            "━" * round(_BAR_WIDTH * layer.cycles / longest),
            "-" if layer.bound is None else f"{layer.bound:,}",
            f"{layer.mac_use:.0%}",
            size(layer.sram),
            size(layer.weight_bytes) if layer.weight_bytes else "-",
            str(layer.activation_bits),
            f"{layer.noise_share:.0%}",
        ]
        for layer in manifest.layers
    ]
    figures = [number(header) for header in ("bound", "MAC", "SRAM", "weights", "bits", "error")]
    return section("Layers", [wrapped("module", "cyan"), number("cycles"), whole(style="green"), *figures], rows)


def _cpu_rows(manifest: Manifest) -> Iterator[tuple[str, str]]:
    if manifest.cpu_ops:
        yield "Operators", ", ".join(dict.fromkeys(manifest.cpu_ops))
        yield "NPU partitions", str(len(manifest.partitions))
    if manifest.kernels:
        yield "Kernels to link", ", ".join(manifest.kernels)


def _precision_rows(quantization: Quantization | None) -> Iterator[tuple[str, str]]:
    if quantization is None:
        return
    yield "Method", _ROUTES[quantization.route]
    if quantization.data in _DATA:
        plural = "" if quantization.samples == 1 else "s"
        yield "Ranges", f"{_DATA[quantization.data]}, {quantization.samples} sample{plural}"
    yield "16-bit tensors", some(quantization.wide_tensors, 44) or "none"
    if quantization.weight_bits is not None:
        yield "Weights", f"{quantization.weight_bits:.1f} bits of entropy each"


def _errors(manifest: Manifest) -> Group:
    held_out = manifest.quantization.held_out if manifest.quantization else 0
    title = "Error against float" + (f", on {held_out} held-out sample{'s' * (held_out > 1)}" if held_out else "")
    rows = [(error.name, figure(error.sqnr, error.matches, "dB SQNR")) for error in manifest.errors]
    return section(title, [wrapped(style="cyan"), number()], rows)
