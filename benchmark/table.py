"""The benchmark's rows as Markdown."""

from statistics import geometric_mean

# Each cost's heading, unit and digits.
COSTS = {
    "cycles": ("kilocycles", 1000, 1),
    "sram": ("SRAM, KiB", 1024, 1),
    "flash": ("flash, KiB", 1024, 1),
    "seconds": ("compile, s", 1, 1),
}


def ratio(row: dict, key: str) -> float | None:
    return row["peer"][key] / row["armc"][key] if row["peer"].get(key) and row["armc"].get(key) else None


def markdown(rows: list[dict]) -> str:
    has_peer, has_top1 = any(row["peer"] for row in rows), any("top1" in row["armc"] for row in rows)
    headings = ["model", "target", *(heading for heading, _, _ in COSTS.values()), "over bound", "SQNR, dB"]
    headings += ["top-1, % (float)"] * has_top1
    lines = [headings, ["---", "---", *["---:"] * (len(headings) - 2)]]
    lines += [_cells(row)[: len(headings)] for row in rows]
    notes = [note for row in rows for note in _notes(row)]
    if has_peer:
        ratios = [[each for row in rows if (each := ratio(row, key))] for key in COSTS]
        means = [f"**{geometric_mean(column):.2f}x**" if column else "" for column in ratios]
        lines.append(["**geometric mean**", "", *means, "", "", ""][: len(headings)])
        notes.insert(0, "Each cell is armc / the peer. The factor is the peer's cost over armc's, so higher is better.")
    table = [f"| {' | '.join(cells)} |" for cells in lines]
    return "\n".join([*table, "", *(f"- {note}" for note in dict.fromkeys(notes))]).strip()


def _cells(row: dict) -> list[str]:
    def pair(key: str, unit: int = 1, digits: int = 1) -> str:
        sides = filter(None, (row["armc"], row["peer"]))
        return " / ".join(f"{side[key] / unit:,.{digits}f}" if key in side else "-" for side in sides)

    costs = [
        pair(key, unit, digits) + (f" ({factor:.2f}x)" if (factor := ratio(row, key)) else "")
        for key, (_, unit, digits) in COSTS.items()
    ]
    top1 = f"{pair('top1')} ({row['armc']['float_top1']})" if "top1" in row["armc"] else ""
    over = f"{row['armc']['cycles'] / row['armc']['bound']:.1f}x" if row["armc"].get("bound") else "-"
    target = f"{row['target'].removeprefix('ethos-')} {row['memory_mode']}"
    return [row["model"], target, *costs, over, pair("sqnr"), top1]


def _notes(row: dict) -> list[str]:
    notes = [f"{row['model']} was calibrated and judged on noise; add --images DIR."] * row["noise_for_pictures"]
    for key, compiler in (("armc", "armc"), ("peer", "the peer")):
        side, where = row[key], f"{row['model']} on {row['target']}, {row['memory_mode']}: {compiler}"
        if "failed" in side:
            notes.append(f"{where} fails ({side['failed']}).")
        if "not_executed" in side:
            notes.append(f"{where} is judged by its quantized graph, not its stream ({side['not_executed']}).")
        if side.get("cpu_ops"):
            counts = f"{side['partitions']} partitions and {side['cpu_ops']} CPU operators"
            notes.append(f"{where} makes {counts}, whose time is not counted.")
    return notes
