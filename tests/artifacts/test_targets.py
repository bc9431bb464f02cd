import random

import pytest
from corrupt import corruptions
from graphs import convolution

from armc.artifacts.description import describe_program
from armc.backends.ethos_u.boards import list_boards
from armc.backends.ethos_u.targets import list_targets, resolve_target
from armc.backends.ethos_u.vela import Vela
from armc.config_files import CONFIGS
from armc.errors import InputError

INI = """\
; Réglages de la carte
[System_Config.Base]
core_clock=400e6
axi0_port=Sram
axi1_port=OffChipFlash
Sram_clock_scale=1.0
OffChipFlash_clock_scale=0.25

[System_Config.Slow]
inherit=System_Config.Base
OffChipFlash_clock_scale=0.125
"""
BOARD = """\
# Carte d'évaluation
target: ethos-u55-64
vela_config: vendor.ini
system_config: Slow
timings:
  core_clock: 200e6
sram: 1.5MiB
flash: 512K
"""
SAVED_AS = {
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "windows-1252": lambda text: text.encode("cp1252"),
    "spacing": lambda text: text.replace("=", " = ").replace(": ", " :   ").replace("\n", " \n\n").encode(),
    "indented": lambda text: text.replace("\nSram", "\n\tSram").encode(),
    "comments": lambda text: text.replace("e6", "e6  # Hz").encode(),
    "letter case": lambda text: text.replace("OffChipFlash", "offchipflash").replace("Slow", "SLOW", 1).encode(),
}


def board(folder, text=BOARD, ini=INI, save=str.encode, **options):
    (folder / "vendor.ini").write_bytes(save(ini))
    (folder / "mine.yaml").write_bytes(save(text))
    return resolve_target(options.pop("name", None), board=str(folder / "mine.yaml"), **options)


@pytest.mark.parametrize(
    ("spelling", "expected"),
    [
        ("ethos-u55", ("ethos-u55-128", "u55", "Ethos_U55_High_End_Embedded", "Shared_Sram", 1.0)),
        ("Ethos-U65", ("ethos-u65-256", "u65", "Ethos_U65_High_End", "Dedicated_Sram_384KB", 3.75)),
        ("ETHOS-U85-512", ("ethos-u85-512", "u85", "Ethos_U85_SYS_DRAM_Mid", "Sram_Only", 32.0)),
        ("TOSA-1.0+INT", ("tosa-int", "tosa-int", None, None, 0)),
        ("TOSA-1.0+FP", ("tosa-fp", "tosa-fp", None, None, 0)),
    ],
)
def test_spellings_and_defaults(spelling, expected):
    t = resolve_target(spelling)
    assert (t.name, t.default_profile, t.system_config, t.memory_mode, t.weight_bytes_per_cycle) == expected
    assert t.integer == (t.name != "tosa-fp")


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("ethos-u85-265", {}, "did you mean 'ethos-u85-256'"),
        ("ethos-u55", {"memory_mode": "Shared_Ram"}, "did you mean 'Shared_Sram'"),
        ("ethos-u55", {"system_config": "Ethos_U55_High_End"}, "did you mean 'Ethos_U"),
        ("ethos-u55", {"memory_mode": "Dedicated_Sram"}, "activations in the flash"),
        ("tosa-int", {"memory_mode": "Shared_Sram"}, "has no NPU"),
        (None, {}, "add --target"),
        (None, {"board": "alif-e8-hq"}, "did you mean 'alif-e8-h"),
        ("ethos-u85", {"board": "openmv-ae3"}, "has an ethos-u55-256"),
    ],
)
def test_bad_options_name_the_remedy(name, options, message):
    with pytest.raises(InputError, match=message):
        resolve_target(name, **options)


def test_vela_compiles_for_every_target_and_board():
    npus = [target for target in list_targets() if target.family]
    assert len(npus) == 11
    for target in [*npus, *(resolve_target(None, board=name) for name in list_boards())]:
        with Vela(target, workers=1) as vela:
            assert describe_program("", 0, vela.submit(convolution(), {}).result()).target == target.name


def test_presets_name_their_source():
    assert all(preset.source and preset.description for preset in list_boards().values())


def test_a_board_builds_on_a_vendors_ini(tmp_path):
    t = board(tmp_path, name="ethos-u55")
    assert (t.name, t.board, t.clock_hz, t.weight_bytes_per_cycle) == ("ethos-u55-64", "mine", 200e6, 1.0)
    assert (t.sram_budget, t.flash_budget) == (1536 * 1024, 512 * 1024)
    assert board(tmp_path, system_config="Base").weight_bytes_per_cycle == 2.0


@pytest.mark.parametrize("save", SAVED_AS.values(), ids=SAVED_AS)
def test_files_read_the_same_however_they_were_saved(tmp_path, save):
    assert board(tmp_path, save=save).vela_ini == board(tmp_path).vela_ini


def test_a_vendors_name_does_not_change_the_u55s_bus_width(tmp_path):
    (tmp_path / "vendor.ini").write_text("[System_Config.Mine]\ninherit=System_Config.Ethos_U55_High_End_Embedded")
    assert resolve_target("ethos-u55", vela_config=tmp_path / "vendor.ini").vela_ini == (
        resolve_target("ethos-u55").vela_ini
    )


def test_several_vendor_configs_need_a_choice(tmp_path):
    (tmp_path / "vendor.ini").write_bytes(INI.encode())
    with pytest.raises(InputError, match="--system-config with one of Base, Slow"):
        resolve_target("ethos-u55", vela_config=tmp_path / "vendor.ini")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("sram:", "sran:", r"mine.yaml:7: unknown key 'sran'; did you mean 'sram'"),
        ("target:", "targt:", r"mine.yaml:2: unknown key 'targt'; did you mean 'target'"),
        ("flash: 512K", "sram: 512K", r"mine.yaml:8: the key 'sram' is given twice"),
        ("512K", "lots", r"mine.yaml:8: flash: 'lots' is not a size"),
        ("u55-64", "u55-65", r"mine.yaml:2: unknown target"),
        (": Slow", ": Slov", r"mine.yaml:4: .* did you mean 'Slow'"),
        ("core_clock: ", "core_clok: ", r"mine.yaml:6: .* did you mean 'core_clock'"),
        ("200e6", "200", r"mine.yaml:6: core_clock must be a number from"),
        ("Sram_clock_scale", "Sram_clock_scal", r"\[System_Config.Base\].* did you mean 'Sram_clock_scale'"),
        ("0.125", "0,125", r"OffChipFlash_clock_scale must be a number"),
        ("=OffChipFlash", "=OffChipFlsh", r"did you mean 'OffChipFlash'"),
        ("=OffChipFlash", "=Dram", r"does not set Dram_clock_scale"),
        ("=System_Config.Base", "=System_Config.Bass", r"inherits from an unknown system config 'Bass'"),
        ("=System_Config.Base", "=System_Config.Slow", r"inherits from itself"),
        ("[System_Config.Slow", "[System_Konfig.Slow", r"did you mean 'System_Config'"),
    ],
)
def test_mistakes_in_files_are_named(tmp_path, old, new, message):
    with pytest.raises(InputError, match=message):
        board(tmp_path, BOARD.replace(old, new), INI.replace(old, new))


def test_corrupt_files_give_only_input_errors(tmp_path):
    rng, refused = random.Random(0), 0
    originals = {"mine.yaml": BOARD, "vendor.ini": INI}
    preset = (CONFIGS / "boards" / "ek-ra8p1.yaml").read_text()
    for name, text in [*originals.items(), ("mine.yaml", preset)]:
        for damaged in corruptions(text.encode(), 100, rng):
            for other, content in originals.items():
                (tmp_path / other).write_bytes(damaged if other == name else content.encode())
            try:
                resolve_target(None, board=str(tmp_path / "mine.yaml"))
            except InputError:
                refused += 1
    assert refused > 150
