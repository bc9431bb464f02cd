"""armc's container against the one that ExecuTorch's own Arm backend writes for the same graph."""

import pytest
import torch
from builds import convolution_build, manifest, spec

import armc
from armc.artifacts.build import package
from armc.artifacts.containers.pte import file as pte
from armc.artifacts.containers.pte.program import DelegateCall
from armc.artifacts.inspect import describe
from armc.backends.ethos_u.targets import resolve_target
from armc.backends.ethos_u.vela import Vela

# Each tensor has a size of its own, so that any change of order shows.
INPUTS, OUTPUTS = [(4, 8), (1, 8)], [(4, 3), (4, 5)]


class TwoHeads(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = torch.nn.Linear(8, 3), torch.nn.Linear(8, 5)

    def forward(self, a, b):
        total = a + b
        return self.first(total), self.second(total)


@pytest.fixture(scope="module")
def peer(tmp_path_factory):
    """The peer's .pte, and the TOSA graph that it gave to Vela."""
    from executorch.backends.arm.ethosu import EthosUCompileSpec, EthosUPartitioner
    from executorch.backends.arm.quantizer import EthosUQuantizer, get_symmetric_quantization_config
    from executorch.exir import EdgeCompileConfig, to_edge_transform_and_lower
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp("peer")
    options = EthosUCompileSpec("ethos-u55-128")
    options.dump_intermediate_artifacts_to(str(folder))
    quantizer = EthosUQuantizer(options)
    quantizer.set_global(get_symmetric_quantization_config())
    example = tuple(torch.randn(shape) for shape in INPUTS)
    model = prepare_pt2e(torch.export.export(TwoHeads().eval(), example).module(check_guards=False), quantizer)
    model(*example)
    edge = to_edge_transform_and_lower(
        torch.export.export(convert_pt2e(model), example),
        partitioner=[EthosUPartitioner(options)],
        compile_config=EdgeCompileConfig(_check_ir_validity=False),
    )
    return bytes(edge.to_executorch().buffer), (folder / "out.tosa").read_bytes()


def test_the_same_graph_gives_the_same_delegate_call(peer):
    theirs, tosa = peer
    with Vela(resolve_target("ethos-u55"), workers=1) as vela:
        compiled = vela.submit(tosa, {}).result()
    inputs = [spec(f"x{index}", list(shape), "int8", 0.1, 0) for index, shape in enumerate(INPUTS)]
    outputs = [spec(f"y{index}", list(shape), "int8", 0.1, 0) for index, shape in enumerate(OUTPUTS)]
    ours = package(manifest(inputs, outputs, "float"), tosa, compiled).pte

    def facts(data):
        (method,) = pte.read(data).methods
        (call,) = (call for call in method.program.calls if isinstance(call, DelegateCall))
        assert data.index(call.blob) % 16 == 0
        signature = [*method.program.inputs, *call.arguments, *method.program.outputs]
        return method.name, call.backend, call.blob, [(t.dtype, t.shape) for t in signature], method.program.kernels

    assert facts(ours) == facts(theirs)
    assert len(ours) <= len(theirs)


def test_executorchs_own_reader_accepts_the_container():
    from executorch.exir._serialize._program import deserialize_pte_binary

    build = convolution_build()
    (plan,) = deserialize_pte_binary(build.pte).program.execution_plan
    assert (plan.delegates[0].id, plan.delegates[0].compile_specs) == ("EthosUBackend", [])
    assert plan.chains[0].instructions[0].instr_args.args == plan.inputs + plan.outputs
    assert plan.non_const_buffer_sizes == [0, build.manifest.estimate.planned]


def test_describe_reads_the_peers_file(peer):
    description = describe(peer[0])
    (method,) = description.methods
    assert [(t.dtype, tuple(t.shape)) for t in method.inputs] == [("float32", shape) for shape in INPUTS]
    assert method.delegates[0].target == "ethos-u55-128" and method.delegates[0].size in description.segments
    assert method.kernel_calls == 4


def test_describe_reads_segments_and_named_data():
    from executorch.exir._serialize._named_data_store import NamedDataStore
    from executorch.exir._serialize._program import deserialize_pte_binary, serialize_pte_binary

    ours = convolution_build().pte
    rewritten, store = deserialize_pte_binary(ours), NamedDataStore()
    store.add_named_data("table", bytes(100), 16)
    rewritten.named_data = store.get_named_data_store_output()
    description = describe(bytes(serialize_pte_binary(rewritten, extract_delegate_segments=True)))
    assert description.named_data == {"table": 100}
    assert description.methods == describe(ours).methods


def test_the_peers_file_runs_alone_on_its_own_float_tensors(tmp_path, peer):
    (tmp_path / "peer.pte").write_bytes(peer[0])
    torch.manual_seed(0)
    inputs = [torch.randn(1, *shape) for shape in INPUTS]  # the example and the weights of the fixture
    model = TwoHeads()
    for actual, expected in zip(armc.run(tmp_path / "peer.pte", inputs).values(), model(*inputs), strict=True):
        assert actual == pytest.approx(expected.detach().numpy(), abs=0.05)
