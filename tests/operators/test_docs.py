"""`PYTHONPATH=tests python -m operators.test_docs` writes the tables of docs/operators.md."""

import re
import runpy
from collections import defaultdict
from pathlib import Path

import pytest
import torch

from armc.backends.ethos_u.targets import resolve_target
from armc.pipeline.operators import operator_table
from armc.pipeline.profile import load_profile

from .case import Case, uniform

DOCS = Path(__file__).parents[2] / "docs"
MARK = "<!-- The rest is generated: PYTHONPATH=tests python -m operators.test_docs -->\n"


def rows(target, profile=None):
    chosen = resolve_target(target)
    table = operator_table(chosen, load_profile(profile or chosen.default_profile, chosen.default_profile))
    return {row.name: row for row in table}


def operators_page():
    groups = defaultdict(lambda: defaultdict(list))
    for row in rows("ethos-u55").values():
        groups[row.family][row.how].append(f"`{row.name}`")
    page = (DOCS / "operators.md").read_text().partition(MARK)[0] + MARK
    for family, names in groups.items():
        page += f"\n### {family.capitalize()}\n\n| operators | how |\n|---|---|\n"
        for how, operators in names.items():
            text = f"`{how}`".replace("|", "\\|") if "->" in how else how
            page += f"| {', '.join(operators)} | {text} |\n"
    return page


def test_the_operator_page_is_current():
    assert (DOCS / "operators.md").read_text() == operators_page(), "run PYTHONPATH=tests python -m operators.test_docs"


@pytest.mark.parametrize("target", ["tosa-fp", "tosa-int", "ethos-u55", "ethos-u65", "ethos-u85"])
def test_every_target_has_every_operator(target):
    assert {name for name, row in rows(target).items() if row.supported} == set(rows("ethos-u85"))


def test_the_table_follows_the_profile(tmp_path):
    (tmp_path / "less.yaml").write_text("disable: [long-division, decompose-topk]")
    for target, expected in (("ethos-u55", {"div (integers)", "topk"}), ("ethos-u85", {"topk"})):
        assert {name for name, row in rows(target, tmp_path / "less.yaml").items() if not row.supported} == expected


def test_the_examples_of_extending_armc_run(harness, tmp_path, monkeypatch, capsys):
    blocks = re.findall(r"```\w+\n(# (\S+)\n.*?)```", (DOCS / "extending.md").read_text(), re.DOTALL)
    for text, name in blocks:
        (tmp_path / name).write_text(text)
    monkeypatch.chdir(tmp_path)
    runpy.run_path("try_it.py")
    assert capsys.readouterr().out.split() == ["decompose-lgamma", "remove-double-flips"]
    assert rows("ethos-u55", "mine.yaml")["lgamma"].family == "your own"
    harness.verify(Case("lgamma", torch.lgamma, uniform(0.5, 6, 3, 10)), "u55", profile="mine.yaml")
    twice = Case("twice", lambda x: x.flip(1).flip(1) * 2 + x, (3, 10))
    (tmp_path / "tosa.yaml").write_text("add: {tosa: ['my_tosa_passes.py:remove_double_reverses']}")
    build = harness.verify(twice, "int", profile="tosa.yaml")
    assert "remove-double-reverses" in {entry.name for entry in build.manifest.passes}


if __name__ == "__main__":
    (DOCS / "operators.md").write_text(operators_page())
