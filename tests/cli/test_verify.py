from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from armc import InputError, api
from armc.errors import ArmcError
from armc.pipeline import verification

from .harness import DIGITS, armc

VERIFY = ("verify", "model.pte", "model.pt2", "--inputs", "data.npz")


@pytest.mark.usefixtures("project")
def test_the_figures_are_those_of_armc_run():
    (output,) = (found := armc(*VERIFY, "--reference", "--json").json())["outputs"]
    (ours,) = api.run("model.pte", "data.npz").values()
    floats = torch.export.load("model.pt2").module()
    floats = np.stack([floats(torch.from_numpy(x)).detach() for x in np.load("data.npz")["arr_0"]])
    signal, noise = np.square(floats - floats.mean(0)).sum(), np.square(floats - ours).sum()
    assert output["sqnr"] == pytest.approx(10 * np.log10(signal / noise), abs=0.01)
    assert output["cosine"] == pytest.approx(
        np.vdot(floats, ours) / np.linalg.norm(floats) / np.linalg.norm(ours), 1e-5
    )
    assert output["max_error"] == pytest.approx(abs(floats - ours).max())
    assert (found["samples"], found["reference_samples"], found["missed"]) == (8, 8, [])
    shares = [layer["noise_share"] for layer in found["layers"]]
    assert shares and shares == sorted(shares, reverse=True)


@pytest.mark.usefixtures("project")
def test_a_missed_threshold_is_reported_after_the_findings():
    assert "cosine" in armc(*VERIFY, "--min-sqnr", "90").refused(4, "output_0", "90 dB are needed").stdout
    armc(*VERIFY, "--max-top1-drop", "1").refused(2, "one score per class")


@pytest.mark.usefixtures("project")
def test_another_model_is_refused():
    armc(*VERIFY[:2], "sorted.pt2", *VERIFY[3:]).refused(2, "gives float32[1, 4, 4, 4]", "gives float32[1, 3, 8, 8]")
    torch.export.save(torch.export.export(nn.ReLU(), (torch.ones(2),)), "other.pt2")
    armc(*VERIFY[:2], "other.pt2", *VERIFY[3:]).refused(2, "takes float32[1, 3, 8, 8]", "takes float32[2]")


def test_top1_counts_the_labels():
    build = api.compile(DIGITS / "model.py", target="tosa-int", calibration=DIGITS / "calibration.npz")
    inputs, labels = next(iter(np.load(DIGITS / "test.npz").values()))[:40], np.load(DIGITS / "labels.npy")[:40]
    labels[:10] = (labels[:10] + 1) % 10
    Path("labels.txt").write_text("\r\n".join(map(str, labels)))
    found = api.verify(build, DIGITS / "model.py", inputs, labels="labels.txt", max_top1_drop=-5)
    (scores,), (output,) = api.run(build, inputs).values(), found.outputs
    assert output.top1 == 100 * np.mean(scores[:, 0].argmax(1) == labels) <= 75
    assert output.float_top1 == pytest.approx(75, abs=3) and output.agreement > 95 and "top-1" in found.missed[0]
    with pytest.raises(InputError, match="classes are 0 to 9"):
        api.verify(build, DIGITS / "model.py", inputs, labels=labels + 1)


class BoxesAndScores(nn.Module):
    def __init__(self, gain=1.0):
        super().__init__()
        self.gain = gain
        self.register_buffer("calls", torch.zeros(1, 2))

    def forward(self, x):
        self.calls.copy_(0.5 * self.calls + x[:, :2])
        return torch.cat([300 * x, self.gain * self.calls.sigmoid()], 1)


def test_a_small_group_is_judged_on_its_own(monkeypatch):
    samples = torch.randn(16, 1, 4, generator=torch.Generator().manual_seed(0))
    build = api.compile(BoxesAndScores(), samples[0], target="tosa-int", calibration=samples)
    assert not api.verify(build, BoxesAndScores(), samples, min_sqnr=15).missed
    found = api.verify(build, BoxesAndScores(gain=2), samples, min_sqnr=15)
    (output,) = found.outputs
    assert [group.name for group in output.groups] == ["[:, 0:4]", "[:, 4:6]"]
    assert output.sqnr > 15 and output.groups[1].sqnr < 7 and found.missed

    exact = verification.on_executor
    monkeypatch.setattr(verification, "on_executor", lambda tosa: lambda x: [y ^ 1 for y in exact(tosa)(x)])
    with pytest.raises(ArmcError, match="reference model differs"):
        api.verify(build, BoxesAndScores(), samples, reference=True)
