"""What a model is compiled for: an Ethos-U in its memory system, or plain TOSA."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from armc.backends.ethos_u.boards import Board, Sdk, load_board
from armc.backends.ethos_u.vela_ini import AREAS, MEMORY_MODE, SYSTEM_CONFIG, Section, VelaIni, parse_setting
from armc.config_files import Document, nearest
from armc.errors import InputError


@dataclass(frozen=True)
class Family:
    mac_counts: tuple[int, ...]
    bus_bytes: int  # the width of one AXI port
    # ExecuTorch's defaults, because firmware is built to match them.
    macs: int
    system_config: str
    memory_mode: str


FAMILIES = {
    "u55": Family((32, 64, 128, 256), 8, 128, "Ethos_U55_High_End_Embedded", "Shared_Sram"),
    "u65": Family((256, 512), 16, 256, "Ethos_U65_High_End", "Dedicated_Sram_384KB"),
    "u85": Family((128, 256, 512, 1024, 2048), 16, 256, "Ethos_U85_SYS_DRAM_Mid", "Sram_Only"),
}
NPUS = {f"ethos-{name}-{macs}": (name, macs) for name, family in FAMILIES.items() for macs in family.mac_counts}
ALIASES = {f"ethos-{name}": f"ethos-{name}-{family.macs}" for name, family in FAMILIES.items()}
ALIASES |= {"tosa-1.0+int": "tosa-int", "tosa-1.0+fp": "tosa-fp"}
NAMES = (*NPUS, "tosa-int", "tosa-fp")


@dataclass(frozen=True)
class Target:
    name: str
    family: str | None = None  # None for plain TOSA
    macs: int = 0
    system_config: str | None = None
    memory_mode: str | None = None
    clock_hz: float = 0.0
    weight_bytes_per_cycle: float = 0.0  # the bandwidth of the memory that holds the weights
    arena_cache_size: int | None = None  # the memory mode's bound on the SRAM that Vela may use
    dedicated_sram: bool = False  # scratch is in external memory, and SRAM holds the fast scratch
    weights_in_sram: bool = False  # as in Sram_Only, where the whole .pte must lie there
    vela_ini: str = field(default="", repr=False)
    board: str | None = None
    sram_budget: int | None = None
    flash_budget: int | None = None
    container: str | None = None  # what the board's SDK loads
    sdk: Sdk | None = field(default=None, compare=False)

    @property
    def integer(self) -> bool:
        return self.name != "tosa-fp"

    @property
    def default_profile(self) -> str:
        return self.family or self.name


def list_targets() -> list[Target]:
    return [resolve_target(name) for name in NAMES]


def resolve_target(
    name: str | None,
    *,
    board: str | None = None,
    system_config: str | None = None,
    memory_mode: str | None = None,
    vela_config: Path | None = None,
) -> Target:
    """Options take precedence over the board, and the board over ExecuTorch's defaults."""
    if board is not None:
        return _board_target(load_board(board), name, system_config, memory_mode, vela_config)
    if name is None:
        raise InputError("no target: add --target (such as ethos-u85) or --board; `armc targets` lists both")
    name = _canonical(name)
    if name not in NPUS:
        if system_config or memory_mode or vela_config:
            raise InputError(f"{name} has no NPU: leave out --system-config, --memory-mode and --vela-config")
        return Target(name)
    ini = VelaIni(vela_config)
    if vela_config and not system_config:
        system_config = _only_system_config(ini)
    family = FAMILIES[NPUS[name][0]]
    system = ini.section(SYSTEM_CONFIG, system_config or family.system_config)
    return _npu_target(name, *system, *ini.section(MEMORY_MODE, memory_mode or family.memory_mode))


def _canonical(name: str) -> str:
    spelling = name.strip().lower().replace("_", "-")
    spelling = ALIASES.get(spelling, spelling)
    if spelling not in NAMES:
        raise InputError(f"unknown target '{name}'; {nearest(name, [*ALIASES, *NAMES])}")
    return spelling


def _only_system_config(ini: VelaIni) -> str | None:
    """Arm's default must not silently stand in for the timings that a vendor's file was given for."""
    names = ini.own_names(SYSTEM_CONFIG)
    if len(names) > 1:
        raise InputError(f"{ini.path} has several system configs; add --system-config with one of {', '.join(names)}")
    if not names and not ini.own_names(MEMORY_MODE):
        raise InputError(f"{ini.path} has no [{SYSTEM_CONFIG}.NAME] or [{MEMORY_MODE}.NAME] section")
    return names[0] if names else None


def _board_target(
    document: Document[Board], name: str | None, system_config: str | None, memory_mode: str | None, ini: Path | None
) -> Target:
    board = document.value

    @contextmanager
    def blame(*keys: str, unless: object = None) -> Iterator[None]:
        try:
            yield
        except (InputError, ValueError) as error:
            raise InputError(str(error)) if unless else document.error(keys, str(error)) from None

    with blame("target"):
        npu = _canonical(board.target)
        if npu not in NPUS:
            raise InputError(f"a board's target is an Ethos-U, not {npu}")
    family = FAMILIES[NPUS[npu][0]]
    if name is not None and _canonical(name) != npu and name.lower() != f"ethos-{NPUS[npu][0]}":
        raise InputError(f"the board {document.path.stem} has an {npu}, not an {name}; leave out --target")

    with blame("vela_config", unless=ini):
        path = ini or (document.path.parent / board.vela_config if board.vela_config else None)
        sections = VelaIni(path)
        chosen = system_config or board.system_config or (_only_system_config(sections) if path else None)
    system_name, system = document.path.stem, Section()
    if chosen or not board.timings:
        with blame("system_config", unless=system_config):
            system_name, system = sections.section(SYSTEM_CONFIG, chosen or family.system_config)
    if not system_config and not ini:
        for key, value in board.timings.items():
            with blame("timings", key):
                system.update([parse_setting(SYSTEM_CONFIG, key, str(value))])
    with blame("memory_mode", unless=memory_mode):
        mode = sections.section(MEMORY_MODE, memory_mode or board.memory_mode or family.memory_mode)
    with blame("timings", unless=system_config or memory_mode):
        target = _npu_target(npu, system_name, system, *mode)
    target = replace(target, sram_budget=board.sram, flash_budget=board.flash)
    return replace(target, board=document.path.stem, container=board.container, sdk=board.sdk)


def _npu_target(name: str, system_name: str, system: Section, mode_name: str, mode: Section) -> Target:
    family, macs = NPUS[name]

    def setting(section: Section, key: str) -> str:
        if key not in section:
            owner = f"system config {system_name}" if section is system else f"memory mode {mode_name}"
            raise InputError(f"the {owner} does not set {key}")
        return section[key]

    weights, arena, cache = (setting(system, f"{setting(mode, area).lower()}_port") for area in AREAS)
    scales = {memory: float(setting(system, f"{memory}_clock_scale")) for memory in (weights, arena, cache)}
    if arena.endswith("Flash") or cache.endswith("Flash"):
        raise InputError(
            f"the memory mode {mode_name} would put activations in the flash of {system_name}; "
            "add --memory-mode Shared_Sram"
        )
    ports = int(system.get(f"{weights}_ports_used", 1))
    return Target(
        name=name,
        family=family,
        macs=macs,
        system_config=system_name,
        memory_mode=mode_name,
        clock_hz=float(setting(system, "core_clock")),
        weight_bytes_per_cycle=scales[weights] * ports * FAMILIES[family].bus_bytes,
        arena_cache_size=int(mode["arena_cache_size"]) if "arena_cache_size" in mode else None,
        dedicated_sram=arena != cache,
        weights_in_sram=weights == "Sram",
        vela_ini=_vela_ini(family, macs, system, mode),
    )


def _vela_ini(family: str, macs: int, system: Section, mode: Section) -> str:
    cores = 2 if (family, macs) == ("u65", 512) else 1
    # Vela takes the bus width from the start of the system config's name, so a vendor's own name would double a U55's.
    title = f"Ethos_{family.upper()}"
    sections: dict[str, Section] = {
        "architecture": {"macs": str(macs // cores), "cores": str(cores)},
        "vela": {"system_config_name": title, "memory_mode_name": title},
        f"{SYSTEM_CONFIG}.{title}": system,
        f"{MEMORY_MODE}.{title}": mode,
    }
    return "".join(
        f"[{name}]\n" + "".join(f"{key}={value}\n" for key, value in section.items())
        for name, section in sections.items()
    )
