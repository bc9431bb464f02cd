"""The commands that list what armc knows."""

from dataclasses import asdict
from typing import Annotated

from armc.cli import options
from armc.cli.options import flag
from armc.cli.streams import show, show_json, working
from armc.registry import STAGES


def passes(
    as_list: Annotated[bool, flag("--list", "List them, which is also the default.")] = True,
    as_json: options.Json = False,
) -> None:
    """List the passes and the profiles that use them."""
    from armc.backends.ethos_u.targets import FAMILIES
    from armc.pipeline.catalog import builtin_passes
    from armc.pipeline.profile import load_profile
    from armc.report.listings import passes_report

    profiles = {name: load_profile(name).entries() for name in ("tosa-fp", "tosa-int", *FAMILIES)}
    rows = [
        {
            "name": info.name,
            "stage": info.stage,
            "summary": info.summary,
            "options": info.options,
            "profiles": [name for name, entries in profiles.items() if info.name in entries],
        }
        for info in sorted(builtin_passes().values(), key=lambda info: (STAGES.index(info.stage), info.name))
    ]
    return show_json(rows) if as_json else show(passes_report(rows, list(profiles)))


def targets(as_json: options.Json = False) -> None:
    """List the targets and the boards."""
    from armc.artifacts.containers import DEFAULT
    from armc.backends.ethos_u.boards import list_boards
    from armc.backends.ethos_u.targets import ALIASES, list_targets, resolve_target
    from armc.report.listings import targets_report

    fields = ("name", "system_config", "memory_mode", "clock_hz")
    target_rows = [
        {key: getattr(target, key) for key in fields}
        | {"aliases": [alias for alias, name in ALIASES.items() if name == target.name]}
        for target in list_targets()
    ]
    board_rows = [
        {"name": name, "clock_hz": resolve_target(None, board=name).clock_hz}
        | board.model_dump(include={"target", "sram", "flash", "description", "source"})
        | {"container": board.container or DEFAULT}
        for name, board in list_boards().items()
    ]
    if as_json:
        return show_json({"targets": target_rows, "boards": board_rows})
    show(targets_report(target_rows, board_rows))


def ops(
    target: options.Target = None,
    board: options.Board = None,
    profile: options.Profile = None,
    as_json: options.Json = False,
) -> None:
    """List the ATen operators, and whether and how a target runs each."""
    from armc.backends.ethos_u.targets import resolve_target
    from armc.pipeline.profile import load_profile
    from armc.report.listings import operators_report

    chosen = resolve_target(target, board=board)
    with working(quiet=True):
        from armc.pipeline.operators import operator_table

        table = operator_table(chosen, load_profile(profile or chosen.default_profile, chosen.default_profile))
    rows = [asdict(row) for row in table]
    return show_json(rows) if as_json else show(operators_report(rows))
