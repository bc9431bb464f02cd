"""The page behind `--html`, whose plotting library is an optional extra."""

from importlib.util import find_spec

from armc.artifacts.manifest import Manifest
from armc.errors import InputError
from armc.pipeline.settings import Settings


def require_page(settings: Settings) -> None:
    """Before the work begins."""
    if settings.target.family is None:
        raise InputError(
            f"--html shows cycles and memory, which need an Ethos-U target, and not {settings.target.name}"
        )
    if find_spec("matplotlib") is None:
        raise InputError("--html needs matplotlib; run: uv pip install matplotlib")


def page_of_build(manifest: Manifest, settings: Settings) -> bytes:
    from armc.pipeline.budgeting.candidates import figures_of
    from armc.report.html import page

    record = manifest.compression
    points = {"exact": record.exact} if record and record.exact else {}
    points["this build"] = record.fitted if record else figures_of(manifest, settings)
    return page({"This build": manifest}, points).encode(errors="replace")
