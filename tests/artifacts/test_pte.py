import itertools
import random
from dataclasses import replace

import executorch.kernels.quantized  # noqa: F401
import numpy as np
import pytest
import torch
from builds import NHWC, as_float, compiled, convolution_build, image, manifest, spec, state
from corrupt import corruptions
from executorch.runtime import Runtime
from graphs import convolution

from armc.artifacts.build import package
from armc.artifacts.containers.pte import file as pte
from armc.artifacts.containers.pte.program import DelegateCall, KernelCall, Program, Tensor, plan_memory
from armc.artifacts.containers.pte.runtime import verify
from armc.artifacts.containers.pte.wiring import wire
from armc.artifacts.inspect import describe
from armc.artifacts.tensors import decode, encode
from armc.backends.ethos_u.blob import pack
from armc.errors import ArmcError, InputError

STORED = {
    "int8 image": spec("x", [2, 4, 5, 3], "int8", 0.03125, -14, NHWC),
    "int16 image": spec("x", [1, 4, 5, 3], "int16", 2**-13, 0, NHWC),
    "one channel": spec("x", [1, 4, 5, 1], "int8", 0.25, 3, NHWC),
    "scalar": spec("x", [], "int8", 0.125, 1),
    "token ids": spec("x", [1, 7], "int32", model_dtype="int64"),
    "mask as bytes": spec("x", [1, 4, 5, 3], "int8", permutation=NHWC, model_dtype="bool"),
    "quantized integers": spec("x", [1, 7], "int8", 1.0, -2, model_dtype="int64"),
}


def load(program):
    return Runtime.get().load_program(pte.write(program)).load_method("forward")


@pytest.mark.parametrize("stored", STORED.values(), ids=STORED)
def test_float_io_kernels_compute_the_manifests_formula(stored):
    program = wire(manifest([stored], [stored], "float"), b"")
    position = next(index for index, call in enumerate(program.calls) if isinstance(call, DelegateCall))
    npu_input, npu_output = program.calls[position].arguments
    x = np.array(np.random.default_rng(0).normal(0, 3, as_float(stored).shape))
    x = np.array(x > 0 if stored.model_dtype == "bool" else x.astype(stored.model_dtype))
    q = encode(x, stored)

    (got,) = load(Program(program.inputs, [npu_input], program.calls[:position])).execute([torch.from_numpy(x)])
    np.testing.assert_array_equal(got.numpy().reshape(stored.shape), q, strict=True)
    after = load(Program([npu_output], program.outputs, program.calls[position + 1 :]))
    (got,) = after.execute([torch.from_numpy(q.reshape(npu_output.shape))])
    np.testing.assert_array_equal(got.numpy(), decode(q, stored), strict=True)


def test_float_io_lists_its_kernels():
    assert convolution_build().manifest.kernels == []
    assert convolution_build(io="float").manifest.kernels == [
        "aten::permute_copy.out",
        "quantized_decomposed::dequantize_per_tensor.out",
        "quantized_decomposed::quantize_per_tensor.out",
    ]


def test_state_starts_from_its_initial_value_and_persists():
    x, y, doubled = (Tensor("int32", (3,)) for _ in range(3))
    first, second = (Tensor("int32", (3,), np.array(values, np.int32).tobytes()) for values in ([1, 2, 3], [0, 0, 50]))
    sums = [(first, x, first), (x, x, doubled), (second, doubled, second), (first, second, y)]
    method = load(Program([x], [y], [KernelCall("aten::add.out", [a, b, 1, out, out]) for a, b, out in sums]))
    answers = [method.execute([torch.ones(3, dtype=torch.int32)])[0].tolist() for _ in range(2)]
    assert answers == [[4, 5, 56], [7, 8, 59]]


@pytest.mark.parametrize("io", ["native", "float"])
def test_delegate_arguments_skip_unused_inputs_and_share_state(io):
    hidden = state(spec("hidden", [1, 3], "int16", 0.5, 0), [1, -2, 300])
    model = manifest([image("unused"), image("x")], [image("y")], io, [hidden], unused=["unused"])
    data = pte.write(wire(model, b"some blob"))
    verify(data)
    assert data.index(b"some blob") % 16 == 0
    program = pte.read(data).methods[0].program
    (call,) = (call for call in program.calls if isinstance(call, DelegateCall))
    _, state_in, _, state_out = call.arguments
    assert state_in is state_out and np.frombuffer(state_in.initial, np.int16).tolist() == [1, -2, 300]
    assert len(program.inputs) == 2 and program.calls[0].arguments[0] is program.inputs[1]
    assert program.calls[-1].arguments[2 if io == "native" else -1] is program.outputs[0]

    offsets, _ = plan_memory(program)
    for a, b in [
        *itertools.combinations([*program.inputs, *program.outputs], 2),
        *((state_in, other) for other in program.tensors if other is not state_in),
    ]:
        assert offsets[a] + a.size <= offsets[b] or offsets[b] + b.size <= offsets[a]


def test_an_input_that_vela_drops_is_caught():
    tosa = convolution(unused_input=True)
    with pytest.raises(ArmcError, match="1 inputs, but the graph has 2"):
        package(manifest([image("unused"), image("x")], [image("y")]), tosa, compiled(tosa))


def test_a_manifest_that_contradicts_the_graph_is_caught():
    tosa = convolution()
    with pytest.raises(ArmcError, match="Vela's result has"):
        package(manifest([image("x")], [image("y", size=4)]), tosa, compiled(tosa))
    model = manifest([image("x")], [image("y")])
    model.inputs = [image("x").model_copy(update={"zero_point": 0})]
    with pytest.raises(ArmcError, match="disagree about x"):
        package(model, tosa, compiled(tosa))


def test_the_verifier_refuses_quietly(capfd):
    with pytest.raises(ArmcError, match="ExecuTorch refuses"):
        verify(convolution_build().pte[:200])
    assert capfd.readouterr() == ("", "")


def test_the_container_is_small_and_repeatable():
    tosa = convolution()
    large = replace(compiled(tosa), weights=bytes(10_000_000))
    first, second = (package(manifest([image("x")], [image("y")]), tosa, large) for _ in range(2))
    assert first.files("model.pte") == second.files("model.pte")
    assert len(first.pte) - len(large.weights) - len(large.command_stream) < 1000


def test_describe_agrees_with_the_manifest():
    build = convolution_build(io="float")
    (method,), estimate = describe(build.pte).methods, build.manifest.estimate
    assert (method.planned, method.scratch, method.ram) == (estimate.planned, estimate.scratch, estimate.ram)
    assert (method.inputs[0].dtype, method.inputs[0].shape) == ("float32", [1, 16, 8, 8])
    assert (method.kernels, method.delegates[0].target) == (build.manifest.kernels, "ethos-u55-128")


def test_corrupt_files_give_only_input_errors():
    blob = pack(replace(compiled(convolution()), weights=b""))
    model = manifest([image("x")], [image("y")], "float", [state(spec("hidden", [2], "int32"), [1, 2])])
    refused = 0
    for damaged in corruptions(pte.write(wire(model, blob)), 1000, random.Random(0)):
        try:
            describe(damaged).model_dump_json()
        except InputError:
            refused += 1
    assert refused > 500


def test_encode_follows_the_formula_and_refuses_what_does_not_fit():
    x = np.array([[[[0.25, 0.75]], [[-1000, np.inf]]]], np.float32)
    assert encode(x, spec("x", [1, 1, 2, 2], "int8", 0.5, 3, NHWC)).tolist() == [[[[3, -128], [5, 127]]]]
    ids = spec("ids", [2], "int32", model_dtype="int64")
    for values, stored, message in [
        ([1, 2**31], ids, "holds 2147483648, which does not fit"),
        ([1, 1.5], ids, "holds 1.5"),
        ([1, 2, 3], ids, r"the model takes \[2\]"),
        ([0, np.nan], spec("x", [2], "int8", 0.5, 0), "NaN"),
    ]:
        with pytest.raises(InputError, match=message):
            encode(np.array(values), stored)
