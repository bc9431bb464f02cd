"""Compiles a model with Vela alone, so that nothing of armc's stands between it and the emulator."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from ethosu import regor

from armc.backends.ethos_u.emulator import Emulator
from armc.backends.ethos_u.targets import NPUS, resolve_target

SYSTEMS = {"u55": "Ethos_U55_High_End_Embedded", "u65": "Ethos_U65_High_End", "u85": "Ethos_U85_SYS_DRAM_Mid"}
SAMPLES = 3


class Setting(NamedTuple):
    npu: str
    memory_mode: str = "Shared_Sram"
    optimize: str = "Performance"

    @property
    def family(self):
        return NPUS[self.npu][0]


def seeded(name, seed):
    """A generator and a setting. Consecutive seeds go through all the NPUs."""
    rng, npu = np.random.default_rng([seed, *name.encode()]), list(NPUS)[seed % len(NPUS)]
    modes = ["Shared_Sram", "Sram_Only"] + ([] if "u55" in npu else ["Dedicated_Sram_384KB"])
    return rng, Setting(npu, pick(rng, *modes), pick(rng, "Performance", "Size"))


@dataclass
class Program:
    command_stream: bytes
    weights: bytes
    scratch: int
    fast_scratch: int
    inputs: list
    outputs: list


class NotCompiledError(Exception):
    """Vela leaves the model to the CPU, or refuses it."""


def compile_model(model, setting, cop_format="COP1"):
    target = resolve_target(setting.npu, system_config=SYSTEMS[setting.family], memory_mode=setting.memory_mode)
    options = f"[compiler]\noutput_format=Raw\ncop_format={cop_format}\n[scheduler]\noptimize={setting.optimize}\n"
    options += f"arena_size_limit={target.arena_cache_size or 1 << 32}\n"
    kind = "TFLITE" if model[4:8] == b"TFL3" else "TOSA"
    try:
        built = regor.compile(f"Ethos{setting.family.upper()}", model, kind, target.vela_ini, options=options)
    except RuntimeError as error:
        raise NotCompiledError(str(error)) from None
    weights = bytes(built.read_only.data) if built.read_only else b""
    sizes = (area.size if area else 0 for area in (built.scratch, built.scratch_fast))
    return Program(bytes(built.command_stream), weights, *sizes, list(built.inputs), list(built.outputs))


class Case(NamedTuple):
    model: bytes
    inputs: list  # with the samples along a new first axis
    outputs: list  # by the reference

    def errors(self, setting):
        """The emulator's results less the reference's."""
        results = Emulator(compile_model(self.model, setting))(self.inputs)
        differences = []
        for actual, expected in zip(results, self.outputs, strict=True):
            actual = actual != 0 if expected.dtype == bool else actual.view(expected.dtype)
            differences.append(actual.ravel().astype(np.int64) - expected.ravel())
        return np.concatenate(differences)


def pick(rng, *options):
    return options[rng.integers(len(options))]


def sizes(rng, *highest):
    return [int(rng.integers(1, n + 1)) for n in highest]


def noise(rng, shape, dtype, low=None, high=None):
    """Uniform in the whole range of the type, or from `low` to `high`."""
    if np.dtype(dtype) == bool:
        return rng.random(shape) < 0.5
    limits = np.iinfo(dtype)
    return rng.integers(limits.min if low is None else low, limits.max if high is None else high, shape, dtype, True)


WEIGHT_KINDS = "uniform", "normal", "four values", "sixteen values", "mostly zero", "2:4"


def random_weights(rng, shape, kind=None):
    """Each kind leads Vela to another encoding. 2:4 sparsity is along the last axis."""
    kind = kind or pick(rng, *WEIGHT_KINDS)
    weights = noise(rng, shape, np.int8, -127)
    if kind == "normal":
        weights = rng.normal(0, 20, shape).clip(-127, 127).astype(np.int8)
    elif kind.endswith("values"):
        weights = rng.choice(np.insert(noise(rng, 3 if kind == "four values" else 15, np.int8, -127), 0, 0), shape)
    elif kind == "mostly zero":
        weights *= rng.random(shape) < 0.15
    elif kind == "2:4":
        ranks = rng.random((*shape[:-1], -(-shape[-1] // 4), 4)).argsort(-1)
        weights *= ranks.reshape(*shape[:-1], -1)[..., : shape[-1]] < 2
    return weights
