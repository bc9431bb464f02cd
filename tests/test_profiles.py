from importlib import import_module
from pathlib import Path

import pytest

from armc.artifacts.manifest import Manifest, Quantization
from armc.errors import InputError
from armc.pipeline.catalog import builtin_passes
from armc.pipeline.profile import builtin_profiles, load_profile, saved_profile
from armc.registry import STAGES

USER_PASSES = '''
from armc.registry import decomposes, rewrites

@rewrites("tosa")
def split_rows(graph, node, *, rows=4, share=0.5):
    """x -> x"""

@decomposes()
def decompose_mine(x, *, approximate="none"):
    """x -> x"""

def undecorated():
    pass
'''
MINE = "add:\n  tosa: [mine.py:split_rows]\n"


@pytest.fixture
def load(tmp_path):
    (tmp_path / "mine.py").write_text(USER_PASSES)

    def load(text, name="profile.yaml"):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_profile(tmp_path / name, "u85")

    return load


def names(profile):
    return {stage: [entry.name for entry in entries] for stage, entries in profile.stages.items()}


def test_the_catalog_describes_the_passes_as_they_are_declared():
    for name, info in builtin_passes().items():
        declared = getattr(import_module(info.module), info.function)
        assert (declared.name, declared.stage) == (name, info.stage)
        assert info.options == ({} if declared.traced else declared.function.__kwdefaults__ or {})
        assert " -> " in info.summary, name


def test_every_pass_is_in_a_built_in_profile():
    profiles = [load_profile(name, "u85") for name in builtin_profiles()]
    used = {each.name for profile in profiles for stage in STAGES for each in profile.passes(stage)}
    assert used == set(builtin_passes())


@pytest.mark.parametrize("default", ["u55", "u85", "tosa-int"])
def test_int16_extends_the_targets_profile(default):
    profile = load_profile("INT16", default)
    assert names(profile) == names(load_profile(default))
    assert profile.quantization.activations == 16


def test_stages_alone_inherit_nothing(load):
    assert list(load("stages: {aten: [decompose-silu]}").entries()) == ["decompose-silu"]


def test_a_given_stage_replaces_the_inherited_one(load):
    assert names(load("extends: u55\nstages: {aten: []}")) == names(load_profile("u55")) | {"aten": []}


def test_a_pass_is_disabled_and_added_again_once(load):
    assert "decompose-silu" not in load("disable: [decompose-silu]", "base.yaml").entries()
    profile = load("extends: base.yaml\nadd: {aten: [decompose-silu, decompose-silu]}")
    assert names(profile)["aten"].count("decompose-silu") == 1


def test_options_and_quantization_add_to_the_inherited_ones(load):
    load(MINE + "options: {split-rows: {rows: 2}}\nquantization: {activations: 16}", "base.yaml")
    profile = load("extends: base.yaml\noptions: {split-rows: {share: 1}}\nquantization: {min_sqnr: 25}")
    assert profile.passes("tosa")[-1].options == {"rows": 2, "share": 1.0}
    assert (profile.quantization.activations, profile.quantization.min_sqnr) == (16, 25)


def test_a_users_pass_comes_from_a_module(load, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    assert load("add: {aten: ['mine:decompose_mine']}").passes("aten")[-1].name == "decompose-mine"


@pytest.mark.parametrize(
    ("text", "line", "message"),
    [
        ("format: 1\ndisabel: []", 2, "did you mean 'disable'"),
        ("", 1, "is empty"),
        ("format: 2", 1, "format"),
        ("extends: u58", 1, "did you mean 'u[58]5'"),
        ("extends: profile.yaml", 1, "leads back to this profile"),
        ("disable:\n- decompose-silu\n- decompose-sillu", 3, "did you mean 'decompose-silu'"),
        ("add:\n  atten: []", 2, "did you mean 'aten'"),
        ("stages:\n  npu:\n  - decompose-silu", 3, "belongs to the stage 'aten'"),
        ("add:\n  aten: [mine.py:split_rows]", 2, "belongs to the stage 'tosa'"),
        ("add:\n  aten: [mine.py:undecorated]", 2, "no function 'undecorated' under @decomposes"),
        ("add:\n  aten: [absent.py:split_rows]", 2, "cannot import"),
        ("add:\n  aten: [mine.py:decompose_silu]", 2, "rename the function"),
        (MINE + "options:\n  split-rows:\n    row: 2", 5, "did you mean 'rows'"),
        (MINE + "options:\n  split-rows:\n    rows: many", 5, "valid integer"),
        ("quantization:\n  activation: 16", 2, "did you mean 'activations'"),
        ("quantization:\n  precision:\n    head: 4", 3, "8 or 16"),
        ("quantization:\n  min_sqnr: .nan", 2, "finite"),
    ],
)
def test_a_mistake_is_named_with_its_line(load, text, line, message):
    with pytest.raises(InputError, match=rf"profile\.yaml:{line}: .*{message}"):
        load(text)


def test_a_profile_saved_on_windows_reads_the_same(load):
    clean = "# réglé\ndisable:\n  - decompose-silu\noptions:\nquantization:\n  activations: 16\n"
    assert load(clean.replace("\n", "  \r\n").encode("utf-8-sig")) == load(clean)
    assert load(clean.replace(" ", "\N{NO-BREAK SPACE}").encode()) == load(clean)


def test_a_saved_profile_stands_alone_and_holds_the_builds_choices(load, tmp_path):
    profile = load(MINE + "options: {split-rows: {rows: 2}}\nquantization: {precision: {'tête.*': 16}}")
    choices = Quantization.model_construct(wide_tensors=["conv"], coarseness=1.5)
    saved = tmp_path / "elsewhere" / "saved.yaml"
    saved.parent.mkdir()
    saved.write_text(saved_profile(profile, Manifest.model_construct(quantization=choices), saved.parent), "utf-8")

    again = load_profile(saved, "tosa-fp")
    assert (names(again), again.options, again.files) == (names(profile), profile.options, (Path(saved),))
    assert again.quantization == profile.quantization.model_copy(update={"wide_tensors": ["conv"], "coarseness": 1.5})
