"""Puts random graphs through the NPU passes, Vela and the emulator, without the search that would hide a fault.

To keep a graph cheap, it is traced without torch.export and its ranges are those of its two samples.
scripts/fuzz_streams.py runs many more of them than the tests do.
"""

import contextlib
import random
from typing import NamedTuple

import torch
from torch.fx import Graph

from armc.backends.backend import finished
from armc.backends.ethos_u.agreement import difference
from armc.backends.ethos_u.forms import alternatives
from armc.backends.ethos_u.passes.limits import refusals
from armc.backends.ethos_u.passes.rewriter import WHOLE_GRAPH
from armc.backends.ethos_u.targets import FAMILIES, resolve_target
from armc.backends.ethos_u.vela import Vela, VelaError
from armc.errors import CannotLowerError, InputError
from armc.graph.driver import erase_unused, run_passes
from armc.graph.evaluation import evaluate
from armc.graph.primitives import HUGE, WEIGHTED
from armc.graph.symbol import aten, is_constant, is_float, node_of, placeholder, scalar_of, sole_user
from armc.lowering.graph import lower
from armc.pipeline.checks import stored
from armc.pipeline.profile import load_profile
from armc.quantize.groups import find_groups
from armc.quantize.ranges import encoding_for
from armc.registry import Tally
from armc.tosa import ir
from armc.tosa.driver import Rewriter
from armc.tosa.flatbuffer import serialize
from armc.tosa.noise import Example, real_and_noise

from . import random_graphs
from .random_graphs import ALL_STEPS, input_shapes, random_function

MEMORY_MODES = {
    "u55": ("Shared_Sram", "Sram_Only"),
    "u65": ("Dedicated_Sram_384KB", "Shared_Sram", "Sram_Only"),
    "u85": ("Dedicated_Sram_384KB", "Shared_Sram", "Sram_Only"),
}
PROFILES = {name: load_profile(name) for name in ("tosa-int", *FAMILIES)}


def _steps(names):
    return [getattr(random_graphs, name) for name in names.split()]


# Vela cascades, and armc computes in stripes, only on larger images and chains of these steps.
IMAGE_STEPS = _steps("convolve convolve pool unary binary crop join with_constant resize pad")
# Most of Vela's faults lie between an operator that moves data and its neighbour.
MOVING_STEPS = _steps("crop crop join join permute permute reshape pad along_axis reduce convert unary binary matmul")
LONG_STEPS = _steps("crop join permute pad reduce convert unary binary compare convolve pool choose")


class Subject(NamedTuple):
    graph: ir.Graph  # before the NPU passes
    examples: list[Example]


class Setting(NamedTuple):
    npu: str
    memory_mode: str
    scheduler: dict
    form: int  # counted round the graph's forms


class Verdict(NamedTuple):
    kind: str  # right, refused, cascade (wrong only if Vela cascades), wrong, or failed (Vela gave no stream)
    reason: str = ""
    graph: ir.Graph | None = None  # as Vela got it


def random_subject(seed):
    """None if armc refuses the graph, or its samples leave the result undefined."""
    r = random.Random(seed)
    torch.manual_seed(seed)
    shapes, steps, limit = _kind_of_graph(r, seed)
    samples = [torch.randn(2, *shape) for shape in shapes]
    if seed % 5 == 1 or seed % 15 == 3:
        dtype = r.choice((torch.int8, torch.int16, torch.int32, torch.bool))
        samples[-1] = samples[-1] > 0 if dtype is torch.bool else (5 * samples[-1]).to(dtype)
    function = random_function(r, [x[0] for x in samples], steps, limit)
    if not function(*(x[0] for x in samples)):
        return None
    wide_share = r.choice((0, 0, 0.3, 1))
    try:
        return subject_of(function, samples, lambda: r.random() < wide_share, narrows_products=seed % 4 > 0)
    except CannotLowerError, InputError:
        return None


def _kind_of_graph(r, seed):
    """The inputs' shapes, the steps to choose from, and the most elements of a tensor."""
    if seed % 100 == 99:  # an axis beyond 16 bits
        shape = [r.choice((1, 1, 2)) for _ in range(r.randint(1, 3))]
        shape[r.randrange(len(shape))] = r.randint(65530, 70000)
        return [(1, *shape)], LONG_STEPS, 300_000
    if seed % 5 == 0:
        return [(1, r.choice((1, 3, 8, 16, 20)), r.randint(12, 50), r.randint(4, 24))], IMAGE_STEPS, 30_000
    return input_shapes(r), MOVING_STEPS if seed % 5 == 3 else ALL_STEPS, 6000


def subject_of(function, samples, is_wide=lambda: False, narrows_products=True):
    """Each of `samples` has the samples of one input along its first axis."""
    graph, profile = Graph(), PROFILES["tosa-int"]
    with torch.inference_mode():
        outputs = function(*(placeholder(graph, f"x{index}", x[0]) for index, x in enumerate(samples)))
        graph.output([node_of(graph, y) for y in outputs])
    erase_unused(graph.nodes)
    run_passes(graph, profile.passes("aten"), Tally())
    run_passes(graph, [*profile.passes("aten"), *profile.passes("fuse")], Tally())
    _assign_encodings(graph, samples, is_wide, narrows_products)
    lowered = lower(graph)
    if lowered.refusals:
        raise CannotLowerError(str(lowered.refusals[0]))
    Rewriter(lowered.graph).run(profile.passes("tosa"), Tally())
    pairs = list(zip(samples, lowered.inputs, strict=True))
    real = [[stored(x[0], view).reshape(view.value.shape) for x, view in pairs]]
    return Subject(lowered.graph, list(real_and_noise(lowered.graph, real, 1)))


def _assign_encodings(graph, samples, is_wide, narrows_products):
    seen = {node: node.meta["val"] for node in graph.nodes if is_constant(node)}
    evaluate(graph, samples, lambda node, y: seen.update({node: y}))

    def span(*nodes):
        values = torch.cat([seen[node].flatten() for node in nodes]).nan_to_num()
        return tuple(end.item() for end in values.where(values.abs() < HUGE / 10, 0).aminmax())

    groups = find_groups(graph, ())
    for group in dict.fromkeys(groups.values()):
        is_product = any(user.target is aten.bmm.default for node in group.members for user in node.users)
        encoding = encoding_for(
            span(*group.leaves or group.members), is_wide() and not (is_product and narrows_products)
        )
        for node in group.members:
            scale = encoding.scale * group.gains.get(node, 1)
            node.meta["encoding"] = ir.Encoding(encoding.dtype, scale, encoding.zero_point)
    for node in filter(is_float, graph.nodes):
        if is_constant(node) and any(user.target in WEIGHTED for user in node.users):
            node.meta["steps"] = seen[node].reshape(len(seen[node]), -1).abs().amax(1).clamp(min=1e-3) / 127
        elif is_constant(node) and node not in groups and scalar_of(node) is None:
            is_product = any(user.target is aten.bmm.default for user in node.users)
            node.meta["encoding"] = encoding_for(span(node), is_wide() and not is_product)
        elif _is_summed_square(node):
            root, count = node.args[0].meta["encoding"], node.meta["val"].shape[-1]
            headroom = 4 * count if root.dtype is torch.int16 else 1
            node.meta["encoding"] = ir.Encoding(torch.int32, root.scale**2 * headroom)


def _is_summed_square(node):
    if node.target is not aten.mul.Tensor or node.args[0] is not node.args[1] or not (user := sole_user(node)):
        return False
    return user.target is aten.sum.dim_IntList and list(user.args[1]) == [node.meta["val"].dim() - 1]


def random_setting(seed, family):
    r = random.Random(f"{seed} {family}")
    scheduler = r.choice(
        ({}, {}, {"optimize": "Size"}, {"optimize": "Size"}, {"arena_size_limit": 1 << r.randint(10, 15)})
    )
    if family == "u85" and r.random() < 0.25:
        scheduler = scheduler | {"disable_feature": "Grouping"}
    npu = f"ethos-{family}-{r.choice(FAMILIES[family].mac_counts)}"
    return Setting(npu, r.choice(MEMORY_MODES[family]), scheduler, r.choice((0, r.randrange(100))))


class Bench(contextlib.ExitStack):
    """Keeps a Vela running for each target."""

    def __init__(self):
        super().__init__()
        self.velas = {}

    def vela(self, npu, memory_mode=None):
        if (npu, memory_mode) not in self.velas:
            target = resolve_target(npu, memory_mode=memory_mode)
            self.velas[npu, memory_mode] = self.enter_context(Vela(target, workers=1))
        return self.velas[npu, memory_mode]

    def judge(self, subject, setting):
        vela = self.vela(setting.npu, setting.memory_mode)
        profile = PROFILES[vela.target.family]
        passes = [*profile.passes("npu"), *profile.passes("tosa")]
        if setting.form == 0:  # which is never in stripes
            passes = [rule for rule in passes if WHOLE_GRAPH not in rule.operators]
        forms = alternatives(subject.graph, vela, passes, Tally())
        if refused := refusals(forms[0].graph, vela.target):
            return Verdict("refused", refused[0].reason)
        return self.judge_as_it_is(Subject(forms[setting.form % len(forms)].graph, subject.examples), setting)

    def judge_as_it_is(self, subject, setting):
        vela, variant = self.vela(setting.npu, setting.memory_mode), finished(subject.graph, Tally())
        tosa = serialize(variant.graph).content
        examples = [Example([inputs[place] for place in variant.used], y) for inputs, y in subject.examples]
        disabled = "|".join(filter(None, [setting.scheduler.get("disable_feature"), "Cascading"]))
        try:
            if (reason := difference(vela.submit(tosa, setting.scheduler).result(), examples)) is None:
                return Verdict("right")
            uncascaded = vela.submit(tosa, setting.scheduler | {"disable_feature": disabled}).result()
        except VelaError as error:
            return Verdict("failed", str(error), variant.graph)
        return Verdict("wrong" if difference(uncascaded, examples) else "cascade", reason, variant.graph)
