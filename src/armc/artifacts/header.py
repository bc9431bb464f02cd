"""A C and C++ header with the .pte and every number that the firmware needs."""

import math
import re
from collections.abc import Iterable, Iterator
from itertools import islice

import numpy as np

from armc.artifacts.build import Build
from armc.artifacts.containers.pte.program import Tensor
from armc.artifacts.manifest import TensorSpec
from armc.artifacts.tensors import model_shape
from armc.errors import ArmcError, InputError

Vectors = tuple[list[np.ndarray], list[np.ndarray]]

_C_TYPES = {"bool": "uint8_t", "float16": "uint16_t", "float32": "float", "float64": "double"}
_BYTE_LITERALS = [f"0x{byte:02x}" for byte in range(256)]

_QUANTIZED_HELPERS = """\
static inline {type} {tensor}_quantize(float x) {{
    const float q = rintf(x / {TENSOR}_SCALE) + (float){TENSOR}_ZERO_POINT;
    return ({type})(q >= (float){LIMIT}_MAX ? {LIMIT}_MAX : q > (float){LIMIT}_MIN ? (int32_t)q : {LIMIT}_MIN);
}}
static inline float {tensor}_dequantize({type} q) {{
    return ((float)q - (float){TENSOR}_ZERO_POINT) * {TENSOR}_SCALE;
}}
static inline void {tensor}_encode(const float *values, {type} *stored) {{
    for (size_t i = 0; i < {TENSOR}_COUNT; i++) stored[i] = {tensor}_quantize(values[{index}]);
}}
static inline void {tensor}_decode(const {type} *stored, float *values) {{
    for (size_t i = 0; i < {TENSOR}_COUNT; i++) values[{index}] = {tensor}_dequantize(stored[i]);
}}"""


def c_header(build: Build, name: str, vectors: Vectors | None = None) -> str:
    """`vectors` holds the inputs and the expected outputs of a first call, as the .pte takes and gives them."""
    manifest, estimate = build.manifest, build.manifest.estimate
    if build.pte is None or estimate is None:
        raise InputError(f"{manifest.target} gives no .pte to put in a header; use an Ethos-U target")
    prefix = _identifier(name)
    macro = prefix.upper()
    facts = {
        "TARGET": _string(manifest.target),
        "SYSTEM_CONFIG": _string(manifest.system_config or ""),
        "MEMORY_MODE": _string(manifest.memory_mode or ""),
        "KERNELS": _string(",".join(manifest.kernels)),
        "PTE_SHA256": _string(manifest.sha256 or ""),
        "PTE_SIZE": f"{len(build.pte)}u",
        "PLANNED_SIZE": f"{estimate.planned}u /* inputs, outputs and state */",
        "RUNTIME_SIZE": f"{estimate.runtime}u /* the method allocator, without the planned memory */",
        "SCRATCH_SIZE": f"{estimate.scratch}u /* the temp allocator; align it to 16 */",
        "FAST_SCRATCH_SIZE": f"{estimate.fast_scratch}u /* ethosu_fast_scratch */",
        "RAM_SIZE": f"{estimate.ram}u",
        "NUM_INPUTS": len(manifest.inputs),
        "NUM_OUTPUTS": len(manifest.outputs),
    }
    sections = [
        f"/* Written by armc. Compile again instead of editing it. */\n#ifndef ARMC_{macro}_H\n#define ARMC_{macro}_H",
        "#include <math.h>\n#include <stddef.h>\n#include <stdint.h>",
        "\n".join(f"#define {macro}_{key} {value}" for key, value in facts.items()),
        "/* Shapes are as stored: axis i is the model's axis PERMUTATION[i]. encode and decode convert the\n"
        "   layout too. Test vectors are as stored, for the first call after the method is loaded. */",
    ]
    for role, specs, arrays in zip(
        ("input", "output"), (manifest.inputs, manifest.outputs), vectors or (None, None), strict=True
    ):
        sections += [_tensor(f"{prefix}_{role}{index}", spec) for index, spec in enumerate(specs)]
        if arrays is not None:
            pairs = enumerate(zip(specs, arrays, strict=True))
            sections += [_test_vector(f"{prefix}_{role}{index}_test", *pair) for index, pair in pairs]
    placement = f"{macro}_PTE_ATTRIBUTES"
    sections += [
        f"/* Define this first to choose a section that the NPU can read. */\n"
        f"#ifndef {placement}\n#define {placement}\n#endif",
        _array(
            f"__attribute__((aligned(16))) {placement}\nstatic const uint8_t {prefix}_pte[{macro}_PTE_SIZE]",
            map(_BYTE_LITERALS.__getitem__, build.pte),
        ),
        "#endif\n",
    ]
    return "\n\n".join(sections)


def _tensor(tensor: str, spec: TensorSpec) -> str:
    facts = {
        "NAME": _string(spec.name),
        "DTYPE": _string(spec.dtype),
        "RANK": len(spec.shape),
        "SHAPE": "{" + ", ".join(map(str, spec.shape or [1])) + "}",
        "PERMUTATION": "{" + ", ".join(map(str, spec.permutation or [0])) + "}",
        "COUNT": f"{math.prod(spec.shape)}u",
        "SIZE": f"{Tensor(spec.dtype, tuple(spec.shape)).size}u",
    }
    code = [f"typedef {_c_type(spec)} {tensor}_t;"]
    if spec.scale is not None:
        facts |= {"SCALE": _number(np.float32(spec.scale)), "ZERO_POINT": f"({spec.zero_point or 0})"}
        names = {"tensor": tensor, "TENSOR": tensor.upper(), "type": _c_type(spec), "LIMIT": spec.dtype.upper()}
        code.append(_QUANTIZED_HELPERS.format(**names, index=_model_index(spec)))
    return "\n".join([*(f"#define {tensor.upper()}_{key} {value}" for key, value in facts.items()), *code])


def _model_index(spec: TensorSpec) -> str:
    """A C expression for where stored element `i` lies in the model's tensor."""
    if spec.permutation == sorted(spec.permutation):
        return "i"
    terms = [
        f"i / {math.prod(spec.shape[position + 1 :])} % {size} * {math.prod(model_shape(spec)[axis + 1 :])}"
        for position, (size, axis) in enumerate(zip(spec.shape, spec.permutation, strict=True))
        if size > 1
    ]
    return " + ".join(terms) or "i"


def _test_vector(name: str, spec: TensorSpec, array: np.ndarray) -> str:
    if (list(array.shape), array.dtype) != (spec.shape, np.dtype(spec.dtype)):
        raise ArmcError(f"the test vector for {spec.name} is not the stored {spec.dtype}{spec.shape}")
    values = array.view(_c_type(spec).removesuffix("_t")) if spec.dtype in ("bool", "float16") else array
    return _array(f"static const {_c_type(spec)} {name}[{array.size}]", map(_number, values.flat))


def _array(declaration: str, literals: Iterable[str]) -> str:
    def rows(remaining: Iterator[str]) -> Iterator[str]:
        while row := ", ".join(islice(remaining, 16)):
            yield f"    {row},\n"

    return f"{declaration} = {{\n{''.join(rows(iter(literals)))}}};"


def _c_type(spec: TensorSpec) -> str:
    return _C_TYPES.get(spec.dtype, f"{spec.dtype}_t")


def _number(value: np.generic) -> str:
    text = str(value)
    special = {"inf": "INFINITY", "-inf": "-INFINITY", "nan": "NAN", str(-(2**63)): "INT64_MIN"}
    return special.get(text, f"{text}f" if value.dtype == np.float32 else text)


def _identifier(name: str) -> str:
    words = "_".join(re.findall("[A-Za-z0-9]+", name)).lower()
    return words if words[:1].isalpha() else f"model_{words}".rstrip("_")


def _string(text: str) -> str:
    """Octal escapes keep quotes, line ends, trigraphs and other scripts as text."""
    plain = re.compile(rb"[\w .,:+/\[\]-]")
    data = text.encode(errors="replace")
    return '"' + "".join(chr(byte) if plain.match(bytes([byte])) else f"\\{byte:03o}" for byte in data) + '"'
