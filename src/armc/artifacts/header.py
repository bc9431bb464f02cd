"""A C and C++ header with a binary container as an array, and every number that the firmware needs."""

import numpy as np

from armc.artifacts import c_tensors, c_text
from armc.artifacts.build import Build
from armc.artifacts.manifest import TensorSpec
from armc.artifacts.tensors import initial_state
from armc.errors import ArmcError, InputError


def c_header(build: Build, name: str, vectors: tuple[list[np.ndarray], list[np.ndarray]] | None = None) -> str:
    """`vectors` holds the stored inputs and the expected outputs of a first call."""
    manifest, estimate, container = build.manifest, build.manifest.estimate, build.container
    if container is None or estimate is None:
        raise InputError(f"{manifest.target} gives no .pte to put in a header; use an Ethos-U target")
    (data,) = build.artifact.values()
    prefix = c_text.identifier(name)
    macro, array = prefix.upper(), f"{prefix}_{container.name}"
    facts = c_tensors.build_macros(manifest) | container.memory_macros(estimate) | {"RAM_SIZE": f"{estimate.ram}u"}
    if container.cpu_kernels:
        facts["KERNELS"] = c_text.string(",".join(manifest.kernels))
    sections = [
        f"/* {c_text.NOTICE} */\n#ifndef ARMC_{macro}_H\n#define ARMC_{macro}_H",
        "#include <math.h>\n#include <stddef.h>\n#include <stdint.h>",
        c_text.macros(prefix, facts),
        c_text.macros(array, {"SHA256": c_text.string(manifest.sha256 or ""), "SIZE": f"{len(data)}u"}),
        *c_tensors.tensor_sections(prefix, manifest),
    ]
    if manifest.state and not container.keeps_state:
        sections.append(
            "/* The state follows the inputs and the outputs. Start from the initial values, and pass each new\n"
            "   state back through a buffer of your own, because inputs and outputs overlap in the arena. */"
        )
        for index, spec in enumerate(manifest.state):
            state = f"{prefix}_state{index}"
            sections += [
                c_tensors.tensor(state, spec),
                c_tensors.values_array(f"{state}_initial", spec, initial_state(spec)),
            ]
    if vectors:
        sections.append("/* Test vectors are as stored, for the first call after the model is loaded. */")
        for role, specs, arrays in zip(("input", "output"), (manifest.inputs, manifest.outputs), vectors, strict=True):
            sections += [
                _test_vector(f"{prefix}_{role}{index}_test", x, arrays[index]) for index, x in enumerate(specs)
            ]
    placement = f"{array.upper()}_ATTRIBUTES"
    sections += [
        f"/* Define this first to choose a section that the NPU can read. */\n"
        f"#ifndef {placement}\n#define {placement}\n#endif",
        c_text.byte_array(
            f"__attribute__((aligned(16))) {placement}\nstatic const uint8_t {array}[{array.upper()}_SIZE]", data
        ),
        "#endif\n",
    ]
    return "\n\n".join(sections)


def _test_vector(name: str, spec: TensorSpec, array: np.ndarray) -> str:
    if (list(array.shape), array.dtype) != (spec.shape, np.dtype(spec.dtype)):
        raise ArmcError(f"the test vector for {spec.name} is not the stored {spec.dtype}{spec.shape}")
    return c_tensors.values_array(name, spec, array)
