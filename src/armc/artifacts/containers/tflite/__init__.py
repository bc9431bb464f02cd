"""The .tflite that Vela would have written: one `ethos-u` operator, for TensorFlow Lite Micro and its relatives."""

from collections.abc import Sequence

from armc.artifacts.containers.arena import Arena, Slot
from armc.artifacts.containers.execution import Executable, Step
from armc.artifacts.containers.interface import Artifact, Container, Contents, Files, Written
from armc.artifacts.containers.tflite import file
from armc.artifacts.description import Description, MethodInfo, TensorInfo, sha256
from armc.artifacts.manifest import Estimate, Manifest, TensorSpec, next_state
from armc.artifacts.tensors import PIXEL_SCALE, PIXEL_ZERO_POINT, align
from armc.errors import InputError

# What TensorFlow Lite Micro keeps in the arena. Measured with 64-bit pointers, so on Cortex-M an upper bound.
_INTERPRETER_BYTES = 768
_BYTES_PER_TENSOR = 160


class TfLite(Container):
    name = "tflite"
    title = "a .tflite file"
    suffixes = (".tflite",)
    camera_firmware = True

    def write(self, contents: Contents) -> Written:
        manifest, arena = contents.manifest, Arena.of(contents)
        new_state = [spec.model_copy(update={"name": next_state(spec.name)}) for spec in manifest.state]
        for slots, specs in (
            (arena.inputs, [*_inputs(manifest), *manifest.state]),
            (arena.outputs, [*manifest.outputs, *new_state]),
        ):
            slots[:] = [Slot(_tensor(spec), slot.address) for slot, spec in zip(slots, specs, strict=True)]
        data = file.write(arena, f"armc {manifest.armc}, for {manifest.target}")
        return Written({".tflite": data}, len(data), arena.scratch, *_memory(arena))

    def recognizes(self, data: bytes) -> bool:
        return data[4:8] == file.IDENTIFIER

    def read(self, files: Files) -> Artifact:
        data = files[".tflite"]
        model = file.read(data)
        arena = model.arena
        if arena:
            method = arena.describe("main", 0, *_memory(arena))
        else:
            method = MethodInfo(
                name="main",
                inputs=model.inputs,
                outputs=model.outputs,
                delegates=model.delegates,
                kernels=sorted(set(model.cpu_operators)),
                kernel_calls=len(model.cpu_operators),
                planned=0,
                scratch=max((delegate.scratch for delegate in model.delegates), default=0),
                ram=model.planned,
            )

        def load(npus: Sequence[Step]) -> Executable:
            if arena is None:
                raise InputError(model.obstacle)
            return Executable(arena.step(*npus))

        description = Description(container=self.name, size=len(data), sha256=sha256(data), methods=[method])
        return Artifact(description, [arena.program] if arena else [], load)

    def memory_macros(self, estimate: Estimate) -> dict[str, str]:
        arena = align(align(estimate.scratch) + estimate.planned + estimate.runtime, 32)
        return {
            "ARENA_SIZE": f"{arena}u /* the tensor arena; align it to 32 */",
            "FAST_SCRATCH_SIZE": f"{estimate.fast_scratch}u /* the fast memory for ethosu_init */",
        }


def _memory(arena: Arena) -> tuple[int, int]:
    """The arena's bytes beyond the scratch, and the interpreter's. The plan has to give the fast scratch a place."""
    planned = align(max(arena.size, arena.fast_scratch)) - align(arena.scratch)
    return planned, _INTERPRETER_BYTES + _BYTES_PER_TENSOR * (len(arena.inputs) + len(arena.outputs))


def _inputs(manifest: Manifest) -> list[TensorSpec]:
    """To the application, pixels are the picture on a scale of 0 to 1."""
    plain = {"scale": PIXEL_SCALE, "zero_point": PIXEL_ZERO_POINT}
    return [spec.model_copy(update=plain) if manifest.takes_pixels(spec) else spec for spec in manifest.inputs]


def _tensor(spec: TensorSpec) -> TensorInfo:
    """Applications multiply by the scale whatever the tensor holds, so whole numbers get a scale of 1."""
    if isinstance(spec.scale, list) or not isinstance(spec.zero_point, int | None):
        raise InputError(f"{spec.name} has a scale for each feature, which a .tflite cannot hold; compile to .tflite")
    if spec.dtype == "bool":
        return TensorInfo(name=spec.name, dtype=spec.dtype, shape=spec.shape)
    scale, zero_point = spec.scale or 1, spec.zero_point or 0
    return TensorInfo(name=spec.name, dtype=spec.dtype, shape=spec.shape, scale=scale, zero_point=zero_point)
