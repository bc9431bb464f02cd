"""The report on a compiled file, from its bytes alone."""

from collections.abc import Iterator

from rich.console import Group

from armc.artifacts.description import Description, MethodInfo
from armc.report.layout import section, size, whole, wrapped


def program_report(description: Description) -> Group:
    file = [("size", size(description.size)), ("SHA-256", description.sha256)]
    methods = [section(f"Method {each.name}", [whole(), wrapped()], _rows(each)) for each in description.methods]
    return Group(section("File", [whole(), wrapped()], file), *methods)


def _rows(method: MethodInfo) -> Iterator[tuple[str, str]]:
    for role, tensors in (("input", method.inputs), ("output", method.outputs), ("state", method.state)):
        for index, tensor in enumerate(tensors):
            name = f"{tensor.name}: " if tensor.name else ""
            order = f", dim order {tensor.dim_order}" if tensor.dim_order else ""
            encoding = f", scale {tensor.scale:.6g}, zero point {tensor.zero_point}" if tensor.scale else ""
            yield f"{role} {index}", f"{name}{tensor.dtype} {tensor.shape}{order}{encoding}"
    for index, delegate in enumerate(method.delegates):
        parts = {"commands": delegate.command_stream, "weights": delegate.weights, "scratch": delegate.scratch}
        parts["fast scratch"] = delegate.fast_scratch or 0
        sizes = ", ".join(f"{size(count)} {part}" for part, count in parts.items() if count) or size(delegate.size)
        yield f"delegate {index}", f"{delegate.target or delegate.backend}: {sizes}"
    yield "CPU kernels", ", ".join(method.kernels) or "none"
    yield "RAM", f"{size(method.ram)} with {size(method.planned)} of planned tensors, and without any fast scratch"
