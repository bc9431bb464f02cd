"""The frontier, its profiles and the page."""

import json
from collections import OrderedDict
from html.parser import HTMLParser
from itertools import pairwise

import pytest
import torch
from cli.harness import armc
from torch import nn

from .harness import DIGITS, compiled, decibels

EXPLORE = ("explore", DIGITS / "model.py", "-t", "ethos-u55")


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text, self.links = [], "", []
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name.endswith(("href", "src")) and value[0] != "#"]

    def handle_data(self, data):
        self.text += data


def test_each_point_is_cheaper_than_the_last_and_its_profile_rebuilds_it(tmp_path):
    options = ("--calib", DIGITS / "calibration.npz", "--points", 4, "-o", tmp_path, "--html", tmp_path / "page.html")
    points = json.loads(armc(*EXPLORE, *options, "--json").succeeded().stdout)["points"]
    assert len(points) >= 3
    for finer, coarser in pairwise(points):
        assert finer["sqnr"] >= coarser["sqnr"]
        assert any(coarser[cost] < finer[cost] for cost in ("cycles", "sram", "flash"))
    for point in (points[0], points[-1]):
        build = compiled(profile=point["profile"])
        assert (build.manifest.estimate.cycles, build.manifest.estimate.flash) == (point["cycles"], point["flash"])
        assert decibels(build) == pytest.approx(point["sqnr"], abs=2)
    page = Page(tmp_path / "page.html")
    assert page.tags.count("svg") == 1 + 2 * len(points)
    assert f"{points[-1]['cycles']:,}" in page.text
    assert not page.links


def test_exploring_needs_samples(tmp_path):
    armc(*EXPLORE, "-o", tmp_path / "points").refused(2, "--calib")
    assert not list(tmp_path.iterdir())


def test_a_name_stays_text_in_the_page(tmp_path):
    torch.manual_seed(0)
    name = r"<script>$\oops$&"
    compiled(nn.Sequential(OrderedDict({name: nn.Linear(8, 4)})), torch.randn(32, 1, 8), html=tmp_path / "page.html")
    page = Page(tmp_path / "page.html")
    assert name in page.text
    assert "script" not in page.tags
