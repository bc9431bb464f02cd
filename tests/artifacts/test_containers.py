"""What every container must do alike."""

import random

import numpy as np
import pytest
import torch
from small_models import Remembering, Residual, built, model_and_samples

import armc
from armc.artifacts.containers import CONTAINERS
from armc.artifacts.diff import compare
from armc.artifacts.inspect import open_artifact
from armc.artifacts.tensors import decode, encode
from armc.pipeline.runner import Runner, on_executor

each_container = pytest.mark.parametrize("container", CONTAINERS)


def saved(build, folder, name="net"):
    path = folder / (name + build.container.suffixes[0])
    build.save(path)
    return path


def compiling(model, x, **options):
    return armc.compile(model.eval(), x[0], calibration=x, **options)


@each_container
@pytest.mark.parametrize(("kind", "target"), [(Residual, "ethos-u65"), (Remembering, "ethos-u55")])
def test_a_saved_build_runs_as_its_tosa_graph_does(tmp_path, container, kind, target):
    model, samples = model_and_samples(kind)
    path = saved(built(kind, container, target), tmp_path)
    executor = Runner(armc.load(path), on_executor)
    expected = zip(*(executor(*(x.numpy() for x in sample)) for sample in zip(*samples, strict=True)), strict=True)
    assert all(map(np.array_equal, armc.run(path, samples).values(), expected, strict=True))
    assert armc.verify(path, model, samples).outputs[0].sqnr > 25


@each_container
def test_a_file_alone_takes_its_tensors_as_stored_and_knows_its_memory(tmp_path, container):
    build, (_, (x,)) = built(Residual, container), model_and_samples(Residual)
    manifest, path = build.manifest, saved(build, tmp_path)
    path.with_suffix(".json").unlink()
    (y,) = armc.run(path, np.stack([encode(each, manifest.inputs[0]) for each in x])).values()
    assert np.array_equal([decode(each, manifest.outputs[0]) for each in y], armc.run(build, x)["output_0"])
    description = open_artifact(path).description
    assert (description.size, description.main.ram) == (manifest.estimate.flash, manifest.estimate.ram)
    assert description.main.delegates[0].target == manifest.target
    with pytest.raises(armc.InputError, match="as stored"):
        armc.run(path, x)


@each_container
def test_saving_under_another_suffix_changes_the_container(tmp_path, container):
    direct = built(Remembering, container)
    path = tmp_path / ("net" + direct.container.suffixes[0])
    built(Remembering, "c").save(path)
    assert armc.load(path).artifact == direct.named(path).artifact
    assert armc.load(path).manifest.estimate == direct.manifest.estimate


@each_container
def test_budgets_are_those_of_the_container(container):
    model, (x,) = model_and_samples(Residual)
    estimate = built(Residual, container).manifest.estimate
    options = {"target": "ethos-u55", "container": container}
    fitted = compiling(model, x, max_sram=estimate.ram, max_flash=estimate.flash, **options).manifest.estimate
    assert fitted.ram <= estimate.ram and fitted.flash <= estimate.flash
    with pytest.raises(armc.BudgetError, match="bytes of SRAM"):
        compiling(model, x, max_sram=estimate.ram // 4, **options)


@each_container
def test_damage_is_refused_or_harmless(container):
    files, chance = built(Remembering, container).artifact, random.Random(0)
    for _ in range(150):
        suffix = chance.choice(list(files))
        data = bytearray(files[suffix])
        place = chance.randrange(len(data))
        data[place : chance.choice([place + 1, None])] = chance.randbytes(1)
        try:
            assert CONTAINERS[container].read(files | {suffix: bytes(data)}).description.main
        except armc.InputError as error:
            assert "\n" not in str(error)


def test_diff_compares_across_containers(tmp_path):
    before, after = (saved(built(Residual, container), tmp_path, container) for container in ("pte", "c"))
    assert compare(before, after).regressions == []
    assert "RAM" in compare(after, before).regressions
    after.with_suffix(".json").unlink()
    assert [change.name for change in compare(before, after).changes] == ["container"]


class Ranks(torch.nn.Module):
    def forward(self, x):
        return x.sort().values


class Decides(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x).argmax(1)


@pytest.mark.parametrize("container", ["c", "tflite"])
def test_what_needs_cpu_kernels_is_refused_with_the_way_out(container):
    x, options = torch.randn(8, 1, 200), {"target": "ethos-u55", "container": container}
    with pytest.raises(armc.UnsupportedError, match=r"(?s)sort.*needs CPU kernels.*-o model\.pte"):
        compiling(Ranks(), x, cpu_fallback=True, **options)
    with pytest.raises(armc.InputError, match="--io float needs CPU kernels"):
        compiling(Ranks(), x, io="float", **options)


def test_a_type_that_the_boards_sdk_rejects_is_refused():
    torch.manual_seed(0)
    x = torch.randn(8, 1, 4)
    with pytest.raises(armc.UnsupportedError, match=r"output_0.*int32.*takes only int8"):
        compiling(Decides(4, 4), x, board="openmv-ae3")
    assert compiling(Decides(4, 4), x, board="openmv-ae3", container="c").manifest.outputs[0].dtype == "int32"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"output": "net.tflite", "container": "c"}, "does not write"),
        ({"container": "tflight"}, "tflite"),
        ({"output": "net.h"}, "-o net.c"),
        ({"output": "net.cpp"}, "-o net.c"),
        ({"output": "net.c", "header": "other.h"}, "its own header"),
        ({"output": "net.pte", "package": "cmake"}, "add -o model.c"),
        ({"output": "net.c", "package": "make"}, "cmake"),
        ({"output": "net.c", "target": "tosa-int"}, "needs an Ethos-U"),
        ({"output": "main.c"}, "main.c was not written by armc"),
    ],
)
def test_options_that_do_not_fit_the_container_are_refused_before_the_model_is_read(
    tmp_path, monkeypatch, options, message
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "main.c").write_text("int main;")
    with pytest.raises(armc.InputError, match=message):
        armc.compile("missing.pt2", **{"target": "ethos-u55"} | options)
