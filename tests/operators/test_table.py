import pytest
import torch

from armc.pipeline.runner import Runner

from .case import Case, integers
from .harness import EIGHT_BITS, USUAL
from .table import CASES

BY_NAME = {case.name: case for case in CASES}
FURTHER = {
    "fp16": "conv2d linear bmm gelu mean layer_norm max_pool2d bilinear where embedding float_to_integer lstm_cell"
    " attention_causal softmax_lowest finite stream",
    "u55-int16": "conv2d_large_dilation bilinear where_computed argmax gather topk attention_causal silu",
    "u85-int16": "conv2d_large_stride bilinear where_computed argmax gather layer_norm attention_causal",
}
RUNS = [(case, variant) for case in CASES for variant in case.only or USUAL]
RUNS += [(BY_NAME[name], variant) for variant, names in FURTHER.items() for name in names.split()]


@pytest.mark.parametrize(("case", "variant"), RUNS, ids=str)
def test_operator(harness, case, variant):
    harness.verify(case, variant)


@pytest.mark.parametrize("name", ["conv2d", "nested", "unused_inputs", "embedding", "where", "uint8_image", "stream"])
def test_float_io_has_the_models_own_tensors(harness, name):
    case = BY_NAME[name]
    manifest = harness.verify(case, "u85", io="float").manifest
    for spec, y in zip(manifest.outputs, case.eager(case.samples), strict=True):
        assert (tuple(spec.shape), f"torch.{spec.dtype}", spec.scale) == (y.shape[1:], str(y.dtype), None)
    assert all(spec.dtype == spec.model_dtype and spec.scale is None for spec in manifest.inputs)


@pytest.mark.parametrize(("variant", "dtype"), [("fp16", "float16"), ("int16", "int16"), ("u55", "int8")])
def test_the_profile_sets_the_stored_type(harness, variant, dtype):
    options = {"profile": EIGHT_BITS} if dtype == "int8" else {}
    manifest = harness.compile(BY_NAME["linear"], variant, **options).manifest
    assert manifest.inputs[0].dtype == manifest.outputs[0].dtype == dtype


def test_token_ids_are_stored_as_int32(harness):
    (spec,) = harness.compile(BY_NAME["embedding"], "u85").manifest.inputs
    assert (spec.model_dtype, spec.dtype) == ("int64", "int32")


def test_state_goes_in_as_it_comes_out(harness):
    (partition,) = harness.compile(BY_NAME["stream"], "u55").manifest.partitions
    assert [spec.name for spec in partition.inputs[1:]] == ["context", "level", "calls"]
    assert partition.inputs[1:] == partition.outputs[2:]


def test_topk_takes_the_first_of_equal_values(harness):
    case = Case("ties", lambda x: x.topk(40).indices, integers(0, 2, 40, dtype=torch.uint8))
    (x,) = case.samples[0]
    (places,) = Runner(harness.compile(case, "int"))(x.numpy())
    assert places.tolist() == x.argsort(descending=True, stable=True).tolist()
