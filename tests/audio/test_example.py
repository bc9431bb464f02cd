"""The keyword example, by the commands in its README."""

import runpy
import sys
from pathlib import Path

import pytest

import armc

EXAMPLE = Path(__file__).parents[2] / "examples" / "keywords"


@pytest.mark.filterwarnings("ignore:No complete tensor")
def test_from_wav_files_to_a_streaming_spotter(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(EXAMPLE)
    for script, *words in (["synthesize.py", ".", "--count", "10"], ["train.py", "words", "--steps", "80"]):
        monkeypatch.setattr(sys, "argv", [script, *words])
        runpy.run_path(str(EXAMPLE / script), run_name="__main__")
    del sys.modules["model"]
    build = armc.compile("spotter.pt2", target="ethos-u55", calibration="words", stream="1:160")
    (sound,) = build.manifest.inputs
    assert (sound.shape, sound.dtype, sound.scale, build.manifest.sample_rate) == ([1, 160], "int16", 1 / 32768, 16000)
    assert armc.run(build, "sentence.wav")["output_0"][99::100, 0].argmax(1).tolist() == [0, 1, 2, 3]
