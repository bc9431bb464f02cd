"""Reads and validates Vela's .ini files. Vela itself passes over whatever it does not understand."""

import configparser
import math
from collections.abc import Callable
from importlib.resources import files
from pathlib import Path

from armc.config_files import nearest, read_text
from armc.errors import InputError

Section = dict[str, str]

SYSTEM_CONFIG, MEMORY_MODE = "System_Config", "Memory_Mode"
MEMORIES = ("Sram", "Dram", "OnChipFlash", "OffChipFlash")
AREAS = ("const_mem_area", "arena_mem_area", "cache_mem_area")


def _one_of(*choices: str) -> Callable[[str], str]:
    def parse(value: str) -> str:
        for choice in choices:
            if choice.lower() == value.lower():
                return choice
        raise ValueError(f"cannot be '{value}'; {nearest(value, choices)}")

    return parse


def _number(kind: type, least: float, most: float) -> Callable[[str], str]:
    def parse(value: str) -> str:
        try:
            number = float(value)
        except ValueError:
            number = math.nan
        if not least <= number <= most or kind(number) != number:
            wanted = "a whole number" if kind is int else "a number"
            raise ValueError(f"must be {wanted} from {least:g} to {most:g}, not '{value}'")
        return str(kind(number))

    return parse


_TIMINGS = {
    "clock_scale": _number(float, 1e-4, 100),
    **dict.fromkeys(["burst_length", "ports_used"], _number(int, 1, 65536)),
    **dict.fromkeys(["read_latency", "write_latency", "max_reads", "max_writes"], _number(int, 0, 65536)),
}
_PARSERS = {
    SYSTEM_CONFIG: {
        "core_clock": _number(float, 1e5, 1e11),
        **dict.fromkeys(["axi0_port", "axi1_port"], _one_of(*MEMORIES)),
        **{f"{memory}_{timing}": parse for memory in MEMORIES for timing, parse in _TIMINGS.items()},
    },
    MEMORY_MODE: {**dict.fromkeys(AREAS, _one_of("Axi0", "Axi1")), "arena_cache_size": _number(int, 0, 2**40)},
}


def parse_setting(kind: str, key: str, value: str) -> tuple[str, str]:
    """The key and value as Vela spells them, or a ValueError."""
    for known, parse in _PARSERS[kind].items():
        if known.lower() == key.lower():
            try:
                return known, parse(value)
            except ValueError as error:
                raise ValueError(f"{known} {error}") from None
    raise ValueError(f"unknown key '{key}'; {nearest(key, _PARSERS[kind])}")


class _CaseKeepingParser(configparser.ConfigParser):
    def optionxform(self, optionstr: str) -> str:
        return optionstr


class VelaIni:
    """Arm's sections, and those of a vendor's file, which replace any of the same name."""

    def __init__(self, path: Path | None = None) -> None:
        arm = Path(str(files("ethosu.config_files") / "Arm" / "vela.ini"))
        self.path = path or arm
        self._own = _read_sections(self.path)
        self._sections = _read_sections(arm) | self._own

    def own_names(self, kind: str) -> list[str]:
        return _names(self._own, kind)

    def section(self, kind: str, name: str, heirs: tuple[str, ...] = ()) -> tuple[str, Section]:
        """The section's own spelling of `name`, and its settings, inherited ones included."""
        names = {known.lower(): known for known in _names(self._sections, kind)}
        if name.lower() not in names:
            where = f"{self.path}: [{kind}.{heirs[-1]}] inherits from an " if heirs else ""
            what = kind.replace("_", " ").lower()
            raise InputError(f"{where}unknown {what} '{name}'; {nearest(name, names.values())}")
        name = names[name.lower()]
        if name in heirs:
            raise InputError(f"{self.path}: [{kind}.{name}] inherits from itself")
        inherited: Section = {}
        own: Section = {}
        for key, value in self._sections[f"{kind}.{name}"].items():
            if key.lower() == "inherit":
                _, inherited = self.section(kind, value.removeprefix(f"{kind}."), (*heirs, name))
                continue
            try:
                own.update([parse_setting(kind, key, value)])
            except ValueError as error:
                raise InputError(f"{self.path}: [{kind}.{name}]: {error}") from None
        return name, inherited | own


def _names(sections: dict[str, Section], kind: str) -> list[str]:
    return [title.removeprefix(f"{kind}.") for title in sections if title.startswith(f"{kind}.")]


def _read_sections(path: Path) -> dict[str, Section]:
    parser = _CaseKeepingParser(interpolation=None, inline_comment_prefixes=(";", "#"))
    try:
        # To configparser an indented line would continue the value above it.
        parser.read_file(map(str.strip, read_text(path).split("\n")), source=path.name)
    except configparser.Error as error:
        raise InputError(f"{path} is not a Vela .ini in UTF-8: {' '.join(str(error).split())[:200]}") from None
    sections = {}
    for title in parser.sections():
        kind, dot, name = (part.strip() for part in title.partition("."))
        if dot and kind not in _PARSERS:
            raise InputError(f"{path}: [{title}] is no kind of section that Vela has; {nearest(kind, _PARSERS)}")
        sections[kind + dot + name] = dict(parser[title])
    return sections
