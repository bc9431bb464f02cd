import errno
import json
import os
import random
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from builds import convolution_build, image, manifest
from corrupt import corruptions

from armc.artifacts.build import Build, package
from armc.artifacts.diff import compare
from armc.artifacts.manifest import OutputError
from armc.artifacts.output import check_destinations, write_together
from armc.errors import InputError


@pytest.fixture(scope="module")
def small():
    return convolution_build()


@pytest.fixture(scope="module")
def large():
    return convolution_build(layers=3)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_save_and_load(tmp_path, small):
    path = tmp_path / "new folder" / "模型 v1.2.pte"
    small.save(path)
    assert set(contents(path.parent)) == {"模型 v1.2.pte", "模型 v1.2.tosa", "模型 v1.2.json"}
    for file in path.parent.iterdir():
        assert Build.load(file) == replace(small, manifest=small.manifest_for(path))
    assert Build.load(path).manifest.partitions[0].tosa == "模型 v1.2.tosa"


def test_plain_tosa_and_several_partitions(tmp_path):
    plain = package(manifest([image("x")], [image("y")]), b"graph", None)
    plain.manifest.errors = [OutputError(name="y", sqnr=float("inf"))]
    plain.save(tmp_path / "a.pte")
    assert set(contents(tmp_path)) == {"a.tosa", "a.json"}
    assert Build.load(tmp_path / "a.tosa").tosa == [b"graph"]
    partitions = [plain.manifest.partitions[0].model_copy() for _ in range(2)]
    double = Build(plain.manifest.model_copy(update={"partitions": partitions}), {}, plain.tosa * 2)
    double.save(tmp_path / "b.tosa")
    assert [p.tosa for p in Build.load(tmp_path / "b.json").manifest.partitions] == ["b.0.tosa", "b.1.tosa"]


@pytest.mark.parametrize("suffix", [".pte", ".tosa", ".json"])
def test_a_file_from_another_compile_is_refused(tmp_path, small, large, suffix):
    path = tmp_path / "model.pte"
    small.save(path)
    path.with_suffix(suffix).write_bytes(large.files(path)[path.with_suffix(suffix)])
    with pytest.raises(InputError, match="does not belong"):
        Build.load(path)


def test_an_edited_manifest_is_refused_and_a_reformatted_one_is_not(tmp_path, small):
    small.save(tmp_path / "model.pte")
    fields = json.loads((tmp_path / "model.json").read_text())
    (tmp_path / "model.json").write_text(json.dumps(fields, indent=4, sort_keys=True), "utf-8-sig", newline="\r\n")
    assert Build.load(tmp_path / "model.pte").pte == small.pte
    fields["inputs"][0]["scale"] *= 2
    (tmp_path / "model.json").write_text(json.dumps(fields))
    with pytest.raises(InputError, match="was changed"):
        Build.load(tmp_path / "model.pte")


def test_a_corrupt_build_never_loads_as_something_else(tmp_path, small):
    small.save(tmp_path / "model.pte")
    original, refused = Build.load(tmp_path / "model.pte"), 0
    for path, data in small.files(tmp_path / "model.pte").items():
        for damaged in corruptions(data, 150, random.Random(0)):
            path.write_bytes(damaged)
            try:
                assert Build.load(tmp_path / "model.pte") == original
            except InputError:
                refused += 1
        path.write_bytes(data)
    assert refused > 400


def test_what_must_not_be_overwritten(tmp_path):
    (tmp_path / "data").mkdir()
    for name in ("model.pt", "model.json", "data/a.npz"):
        (tmp_path / name).write_text('{"format": 1}')
    (tmp_path / "link.pte").symlink_to(tmp_path / "model.pt")
    os.mkfifo(tmp_path / "pipe")
    for names, message in [
        (["data/../model.pt"], "is an input"),
        (["link.pte"], "is an input"),
        (["data/a.npz"], "is an input"),
        (["model.json"], "not written by armc"),
        (["data"], "a folder"),
        (["pipe"], "not a regular file"),
        (["model.pt/a.pte"], "not a writable folder"),
        (["a.tosa", "data/../a.tosa"], "two outputs"),
    ]:
        with pytest.raises(InputError, match=message):
            check_destinations([tmp_path / name for name in names], [tmp_path / "model.pt", tmp_path / "data"])


@pytest.mark.parametrize("function", ["fsync", "replace"])
def test_a_full_disk_leaves_the_earlier_files(tmp_path, monkeypatch, small, large, function):
    small.save(tmp_path / "model.pte")
    before, real, calls = contents(tmp_path), getattr(os, function), []

    def fail_once(*arguments):
        calls.append(arguments)
        if len(calls) == 3:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        real(*arguments)

    monkeypatch.setattr(os, function, fail_once)
    with pytest.raises(InputError, match="No space left"):
        write_together({tmp_path / "model.h": b"new"} | large.files(tmp_path / "model.pte"), [])
    assert contents(tmp_path) == before


SIGNALLED = """
import os, signal, sys
from pathlib import Path
from armc.artifacts.output import write_together
signal.signal(signal.SIGINT, signal.default_int_handler)
real = getattr(os, sys.argv[1])
setattr(os, sys.argv[1], lambda *arguments: (real(*arguments), os.kill(os.getpid(), int(sys.argv[2]))))
write_together({Path("a"): b"new", Path("b"): b"new"}, [])
"""


@pytest.mark.parametrize(
    ("after", "number", "expected"),
    [("replace", signal.SIGINT, b"new"), ("replace", signal.SIGTERM, b"new"), ("fsync", signal.SIGKILL, b"old")],
)
def test_a_signal_leaves_one_whole_set(tmp_path, after, number, expected):
    old = {tmp_path / "a": b"old", tmp_path / "b": b"old"}
    write_together(old, [])
    command = [sys.executable, "-c", SIGNALLED, after, str(int(number))]
    assert subprocess.run(command, cwd=tmp_path, capture_output=True).returncode == -number
    assert [path.read_bytes() for path in old] == [expected, expected]
    write_together(old, [])
    assert set(contents(tmp_path)) == {"a", "b"}


def test_parallel_writers_leave_one_whole_set(tmp_path, small, large):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda build: build.save(tmp_path / "model.pte"), [small, large] * 10))
    assert Build.load(tmp_path / "model.pte").pte in (small.pte, large.pte)
    assert len(contents(tmp_path)) == 3


def test_diff_finds_regressions_beyond_the_tolerance(tmp_path, small, large):
    a, b, c = (tmp_path / f"{name}.pte" for name in "abc")
    small.save(a)
    noisier = large.manifest.model_copy(update={"errors": [OutputError(name="y", sqnr=38)]})
    replace(large, manifest=noisier).save(b)
    convolution_build(io="float").save(c)
    assert compare(a, a).regressions == compare(b, a).regressions == []
    assert {"cycles", "flash", "y SQNR"} <= set(compare(a, b).regressions)
    assert compare(a, b, tolerance=1000, sqnr_tolerance=3).regressions == []
    assert compare(a, c, tolerance=1000).regressions == ["input 0", "output 0"]

    b.with_suffix(".json").unlink()
    bare = compare(a, b)
    assert "flash" in bare.regressions and "cycles" not in bare.regressions
    assert bare.changes == [] and "no manifest" in bare.notes[0]
