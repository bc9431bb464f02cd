"""What a C header says about a build and its tensors, with helpers that follow `armc.artifacts.tensors`."""

import math
from collections.abc import Iterator

import numpy as np

from armc.artifacts import c_text
from armc.artifacts.manifest import Manifest, Picture, TensorSpec
from armc.artifacts.tensors import byte_count, encoding_of, model_shape

_C_TYPES = {"bool": "uint8_t", "float16": "uint16_t", "float32": "float", "float64": "double"}

_ONE_SCALE = """\
static inline {type} {tensor}_quantize(float x) {{
    const float q = rintf(x / {TENSOR}_SCALE) + (float){TENSOR}_ZERO_POINT;
    return ({type})(q >= (float){LIMIT}_MAX ? {LIMIT}_MAX : q > (float){LIMIT}_MIN ? (int32_t)q : {LIMIT}_MIN);
}}
static inline float {tensor}_dequantize({type} q) {{
    return ((float)q - (float){TENSOR}_ZERO_POINT) * {TENSOR}_SCALE;
}}"""

# In double, because a zero point may be larger than the 2^24 that float counts to.
_FEATURE_SCALES = """\
static inline {type} {tensor}_quantize_feature(float x, size_t feature) {{
    const double whole = floor({tensor}_zero_points[feature]);
    const double q = rint((double)x / {tensor}_scales[feature] + ({tensor}_zero_points[feature] - whole)) + whole;
    return ({type})(q >= {LIMIT}_MAX ? {LIMIT}_MAX : q > {LIMIT}_MIN ? (int32_t)q : {LIMIT}_MIN);
}}
static inline float {tensor}_dequantize_feature({type} q, size_t feature) {{
    return (float)(((double)q - {tensor}_zero_points[feature]) * {tensor}_scales[feature]);
}}"""

_WHOLE_TENSOR = """\
static inline void {tensor}_encode(const float *values, {type} *stored) {{
    for (size_t i = 0; i < {TENSOR}_COUNT; i++) stored[i] = {tensor}_quantize{kind}(values[{index}]{feature});
}}
static inline void {tensor}_decode(const {type} *stored, float *values) {{
    for (size_t i = 0; i < {TENSOR}_COUNT; i++) values[{index}] = {tensor}_dequantize{kind}(stored[i]{feature});
}}"""

_FROM_PIXELS = """\
static inline void {tensor}_from_pixels(const uint8_t *pixels, int8_t *stored) {{
    for (size_t i = 0; i < {TENSOR}_COUNT; i++) stored[i] = (int8_t)(pixels[i] - 128);
}}"""


def build_macros(manifest: Manifest) -> dict[str, object]:
    return {
        "TARGET": c_text.string(manifest.target),
        "SYSTEM_CONFIG": c_text.string(manifest.system_config or ""),
        "MEMORY_MODE": c_text.string(manifest.memory_mode or ""),
        "NUM_INPUTS": len(manifest.inputs),
        "NUM_OUTPUTS": len(manifest.outputs),
        "NUM_STATES": len(manifest.state),
    }


def tensor_sections(prefix: str, manifest: Manifest) -> Iterator[str]:
    yield "/* Shapes are as stored: axis i is the model's axis PERMUTATION[i]. encode and decode reorder too. */"
    pictures = {picture.input: picture for picture in manifest.pictures}
    for index, spec in enumerate(manifest.inputs):
        name = f"{prefix}_input{index}"
        yield tensor(name, spec)
        if spec.name in pictures:
            yield _picture(name, pictures[spec.name], manifest.takes_pixels(spec))
    for index, spec in enumerate(manifest.outputs):
        yield tensor(f"{prefix}_output{index}", spec)


def tensor(name: str, spec: TensorSpec) -> str:
    facts: dict[str, object] = {
        "NAME": c_text.string(spec.name),
        "DTYPE": c_text.string(spec.dtype),
        "RANK": len(spec.shape),
        "SHAPE": c_text.braces(spec.shape or [1]),
        "PERMUTATION": c_text.braces(spec.permutation or [0]),
        "COUNT": f"{math.prod(spec.shape)}u",
        "SIZE": f"{byte_count(spec.dtype, spec.shape)}u",
    }
    code = [f"typedef {c_type(spec)} {name}_t;"]
    names = {"tensor": name, "TENSOR": name.upper(), "type": c_type(spec), "LIMIT": spec.dtype.upper()}
    names["index"] = _index(spec, model_shape(spec))
    if spec.per_feature:
        scales, zero_points = encoding_of(spec)
        facts["FEATURES"] = f"{scales.size}u"
        for label, values in (("scales", scales), ("zero_points", zero_points)):
            declaration = f"static const double {name}_{label}[{name.upper()}_FEATURES]"
            code.append(c_text.array(declaration, map(c_text.number, values.flat), per_row=4))
        feature = _index(spec, (1,) * (len(spec.shape) - scales.ndim) + scales.shape)
        code += [
            _FEATURE_SCALES.format(**names),
            _WHOLE_TENSOR.format(**names, kind="_feature", feature=f", {feature}"),
        ]
    elif spec.scale is not None:
        facts |= {
            "SCALE": c_text.number(np.array(spec.scale, np.float32).flat[0]),
            "ZERO_POINT": f"({spec.zero_point or 0})",
        }
        code += [_ONE_SCALE.format(**names), _WHOLE_TENSOR.format(**names, kind="", feature="")]
    return "\n".join([c_text.macros(name, facts), *code])


def values_array(name: str, spec: TensorSpec, array: np.ndarray) -> str:
    values = array.view(c_type(spec).removesuffix("_t")) if spec.dtype in ("bool", "float16") else array
    return c_text.array(f"static const {c_type(spec)} {name}[{array.size}]", map(c_text.number, values.flat))


def c_type(spec: TensorSpec) -> str:
    return _C_TYPES.get(spec.dtype, f"{spec.dtype}_t")


def _picture(name: str, picture: Picture, takes_pixels: bool) -> str:
    facts = {
        "IS_PIXELS": int(takes_pixels),
        "MEAN": c_text.braces(map(c_text.number, np.array(picture.mean, np.float32))),
        "STD": c_text.braces(map(c_text.number, np.array(picture.std, np.float32))),
        "RESIZE": c_text.string(str(picture.resize)),
    }
    if takes_pixels:
        comment = "/* A picture: store pixel - 128, channels last. The model applies MEAN and STD itself. */"
        return "\n".join([comment, c_text.macros(name, facts), _FROM_PIXELS.format(tensor=name, TENSOR=name.upper())])
    comment = "/* A picture: the model's value is (pixel / 255 - MEAN) / STD. Do not store pixel - 128. */"
    return f"{comment}\n{c_text.macros(name, facts)}"


def _index(spec: TensorSpec, shape: tuple[int, ...]) -> str:
    """A C expression for where stored element `i` lies in an array of `shape`, which broadcasts against the model's."""
    if spec.permutation == sorted(spec.permutation) and list(shape) == spec.shape:
        return "i"
    terms = [
        f"i / {math.prod(spec.shape[position + 1 :])} % {size} * {math.prod(shape[axis + 1 :])}"
        for position, (size, axis) in enumerate(zip(spec.shape, spec.permutation, strict=True))
        if shape[axis] > 1
    ]
    return " + ".join(terms) or "0"
