import subprocess
import sys
import time
from importlib.resources import files
from pathlib import Path

import pytest
from ethosu import regor
from graphs import absolute, convolution
from tosa_tools import tosa_serializer as ts

from armc.backends.ethos_u import blob
from armc.backends.ethos_u.targets import resolve_target
from armc.backends.ethos_u.vela import Vela, VelaError
from armc.errors import ArmcError, InputError


@pytest.fixture(scope="module")
def vela():
    with Vela(resolve_target("ethos-u55"), workers=1) as pool:
        yield pool


@pytest.mark.parametrize("name", ["ethos-u55", "ethos-u65", "ethos-u85"])
@pytest.mark.parametrize("scheduler", [{}, {"optimize": "Size"}])
def test_the_recorded_options_reproduce_the_bytes_with_arms_ini(name, scheduler):
    target, tosa = resolve_target(name), convolution(48, 32, layers=3)
    with Vela(target, workers=1) as pool:
        compiled = pool.submit(tosa, scheduler).result()
    system = f"[architecture]\nmacs={target.macs}\ncores=1\n[vela]\nsystem_config_name={target.system_config}\n"
    system += f"memory_mode_name={target.memory_mode}\n" + (files("ethosu.config_files") / "Arm/vela.ini").read_text()
    options = "[compiler]\noutput_format=Raw\ncop_format=COP1\n[scheduler]\n"
    options += "".join(f"{key}={value}\n" for key, value in compiled.scheduler.items())
    direct = regor.compile(f"Ethos{target.family.upper()}", tosa, "TOSA", system, options=options)
    assert compiled.command_stream == bytes(direct.command_stream)
    assert compiled.weights == bytes(direct.read_only.data)
    assert (compiled.cycles, compiled.scratch) == (direct.perf_report.totalCycles, direct.scratch.size)


def test_operations_map_back_to_the_graph(vela):
    compiled = vela.submit(convolution(layers=2), {}).result()
    assert [(op.index, op.name, op.kind) for op in compiled.operations] == [(6, "layer0", "Conv2D"), (8, "y", "Conv2D")]
    assert sum(op.cycles for op in compiled.operations) == compiled.cycles
    assert all(0 < op.weight_bytes <= len(compiled.weights) for op in compiled.operations)


def test_blob_round_trip(vela):
    compiled = vela.submit(convolution(), {}).result()
    unpacked = blob.unpack(blob.pack(compiled))
    for name in ("command_stream", "weights", "scratch", "inputs", "outputs"):
        assert getattr(unpacked, name) == getattr(compiled, name)


def test_fast_scratch_stays_within_the_dedicated_sram():
    with Vela(resolve_target("ethos-u65"), workers=1) as pool:
        compiled = pool.submit(convolution(192, 32, layers=3), {"arena_size_limit": 1 << 32}).result()
    assert 0 < compiled.fast_scratch <= 384 * 1024 == compiled.scheduler["arena_size_limit"]


@pytest.mark.parametrize(
    ("tosa", "message"),
    [(absolute([4], ts.DType.FP32), "data type not supported"), (absolute([0, 4]), "Vela died"), (b"junk", "TOSA")],
    ids=["refusal", "crash", "junk"],
)
def test_failures_are_quiet_and_the_pool_goes_on(capfd, tosa, message):
    with Vela(resolve_target("ethos-u85"), workers=1) as vela:
        failing, following = vela.submit(tosa, {}), vela.submit(absolute([4]), {})
        with pytest.raises(VelaError, match=message):
            failing.result()
        assert following.result().cycles > 0
    assert capfd.readouterr() == ("", "")


def test_a_misspelt_option_is_refused(vela):
    with pytest.raises(ArmcError, match="did you mean 'optimize'"):
        vela.submit(absolute([4]), {"optimise": "Size"})


def test_another_version_of_vela_is_refused(monkeypatch):
    monkeypatch.setattr("armc.backends.ethos_u.vela.version", lambda _: "5.4.0")
    with pytest.raises(InputError, match=r"5\.4\.0 is installed; run: pip install ethos-u-vela==5\.3\.0"):
        Vela(resolve_target("ethos-u55"))


def test_closing_settles_every_job():
    with Vela(resolve_target("ethos-u55")) as pool:
        futures = [pool.submit(convolution(layers=20), {}) for _ in range(20)]
    assert all(future.done() for future in futures)


PARENT = """
import time
from graphs import convolution
from armc.backends.ethos_u.targets import resolve_target
from armc.backends.ethos_u.vela import Vela
vela = Vela(resolve_target("ethos-u55"), workers=1)
vela.submit(convolution(), {}).result()
job = vela.submit(convolution(512, layers=4000), {"optimize": "Size"})
time.sleep(0.3)
print(vela._children[0].process.pid, job.done(), flush=True)
job.result()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can tie a process's life to its parent's")
def test_a_busy_child_dies_with_a_killed_parent():
    with subprocess.Popen([sys.executable, "-c", PARENT], stdout=subprocess.PIPE, cwd=Path(__file__).parent) as parent:
        child, done = parent.stdout.readline().decode().split()
        parent.kill()
    assert done == "False"

    def running():
        try:
            return Path(f"/proc/{child}/stat").read_text().split()[2] != "Z"
        except OSError:
            return False

    deadline = time.monotonic() + 1
    while running() and time.monotonic() < deadline:
        time.sleep(0.01)
    assert not running()
