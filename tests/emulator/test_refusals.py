"""Streams that are wrong in one known way, or damaged at random, give a StreamError and nothing worse."""

from contextlib import suppress
from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from armc.backends.ethos_u.emulator import Emulator, StreamError, stream
from armc.backends.ethos_u.emulator.commands import COMMAND_SETS, unwrap

from . import tflite_models, tosa_graphs
from .editing import commands_of, edited, with_commands
from .programs import Setting, compile_model

U55, U65, U85 = Setting("ethos-u55-128"), Setting("ethos-u65-512", "Dedicated_Sram_384KB"), Setting("ethos-u85-512")
both_families = pytest.mark.parametrize("setting", [U55, U85], ids=["u55", "u85"])


@cache
def built(name, setting):
    rng = np.random.default_rng(1)
    if name in tosa_graphs.U85_BUILDERS:
        model, inputs = tosa_graphs.serialized(tosa_graphs.U85_BUILDERS[name], setting.family, rng)
    else:
        model, inputs, _ = tflite_models.random_case(name, "int8", rng)
    return compile_model(model, setting), inputs


@both_families
@pytest.mark.parametrize(
    ("name", "changes", "problem"),
    [
        ("CONV2D", {"IFM_BASE0": 1 << 24}, "CONV at byte .* outside region 1"),
        ("CONV2D", {"WEIGHT_LENGTH": 1 << 24}, "outside region"),
        ("CONV2D", {"IFM_REGION": 5}, "region 5 is used"),
        ("CONV2D", {"OFM_REGION": 0}, "read-only"),
        ("CONV2D", {"IFM_PAD_TOP": 128}, "IFM_PAD_TOP .* beyond its limits"),
        ("CONV2D", {"KERNEL_STRIDE": 0x41}, "stride is beyond"),
        ("CONV2D", {"KERNEL_STRIDE": 0x20}, "4x4"),
        ("CONV2D", {"OFM_ZERO_POINT": None}, "OFM_ZERO_POINT .* never set"),
        ("CONV2D", {"OFM_HEIGHT_M1": 65535, "OFM_WIDTH_M1": 65535}, "emulator's limit"),
        ("CONV2D", {"WEIGHT_LENGTH": 16}, "weight stream"),
        ("CONV2D", {"SCALE_LENGTH": 0}, "length of 0"),
        ("CONV2D", {"OP_STOP": None}, "STOP"),
        ("CONV2D", {"IFM_BASE0": 0, "OFM_BASE0": 0}, "overwrites an input"),
        ("TABLE", {"OP_DMA_START": None}, "table was not loaded"),
        ("TABLE", {"OP_DMA_WAIT": None}, "DMA_WAIT is missing"),
    ],
)
def test_a_wrong_stream_is_refused(setting, name, changes, problem):
    program, inputs = built(name, setting)
    with pytest.raises(StreamError, match=problem):
        Emulator(edited(program, **changes))(inputs)


@both_families
def test_a_table_must_not_be_loaded_under_a_running_operation(setting):
    program, inputs = built("LOGISTIC", setting)
    *commands, stop = commands_of(program)
    Emulator(with_commands(program, [*commands, ("OP_KERNEL_WAIT", 0), ("OP_DMA_START", 0), stop]))(inputs)
    with pytest.raises(StreamError, match="KERNEL_WAIT is missing"):
        Emulator(with_commands(program, [*commands, ("OP_DMA_START", 0), stop]))


@both_families
def test_an_output_may_replace_its_input_only_element_for_element(setting):
    program, _ = built("QUANTIZE", setting)
    program = replace(program, scratch=program.scratch + 32)
    Emulator(edited(program, IFM_BASE0=16, OFM_BASE0=16))
    with pytest.raises(StreamError, match="overwrites an input"):
        Emulator(edited(program, IFM_BASE0=16, OFM_BASE0=32))


def test_an_endless_loop_ends(monkeypatch):
    monkeypatch.setattr(stream, "WORK_LIMIT", 1 << 26)
    program, inputs = built("WHILE_LOOP", U85)
    with pytest.raises(StreamError, match="loop does not end"):
        Emulator(with_commands(program, [("OP_BRANCH", 0), ("OP_STOP", 0)]))(inputs)


@both_families
def test_a_stream_that_is_cut_short_is_refused(setting):
    program, _ = built("CONV2D", setting)
    for length in range(len(program.command_stream)):
        with pytest.raises(StreamError):
            Emulator(replace(program, command_stream=program.command_stream[:length]))


@pytest.mark.parametrize("filling", [b"\0", b"\xff", b"\x55"])
def test_weights_that_end_velas_decoder_do_not_end_this_process(filling):
    program, inputs = built("CONV2D", U55)
    expected = Emulator(program)(inputs)
    with pytest.raises(StreamError, match="weight stream"):
        Emulator(replace(program, weights=filling * len(program.weights)))(inputs)
    assert np.array_equal(Emulator(program)(inputs), expected)


def damaged(program, rng):
    """Mostly within the bits that a command may have, since the others are refused at once."""
    commands = commands_of(program)
    allowed = dict(COMMAND_SETS[unwrap(program.command_stream)[0].family].values())
    for position in rng.integers(len(commands), size=rng.integers(1, 4)):
        name, value = commands[position]
        bit = 1 << int(rng.integers(allowed[name].bit_length() or 1))
        commands[position] = name, int(rng.choice([value ^ bit, value ^ bit, value + 1, value - 1, 0])) & allowed[name]
    weights = bytearray(program.weights)
    if weights and rng.random() < 0.1:
        weights[rng.integers(len(weights))] ^= 1 << rng.integers(8)
    return replace(with_commands(program, commands), weights=bytes(weights))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("setting", [U55, U65, U85], ids=["u55", "u65", "u85"])
def test_random_damage_gives_a_result_or_a_stream_error(setting, monkeypatch):
    monkeypatch.setattr(stream, "WORK_LIMIT", 1 << 26)
    rng, tried, finished = np.random.default_rng(0), 0, 0
    for name in tosa_graphs.builders(setting.family):
        program, inputs = built(name, setting)
        for _ in range(15):
            tried += 1
            with suppress(StreamError):
                Emulator(damaged(program, rng))(inputs)
                finished += 1
    assert 0 < finished < tried
