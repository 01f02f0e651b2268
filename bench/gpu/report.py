"""Write tables.md and speed.svg from the CSV files of one GPU. This needs no GPU."""

import argparse
import math
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

from .cases import MODELS, PEERS
from .plot import NAMES, write_plot
from .results import Cell, Row, case_key, cells_of, read_rows

Suites = Mapping[str, Sequence[Cell]]
Quantity = Callable[[Cell], float]


def table(header: Sequence[object], rows: Iterable[Sequence[object]], labels: int = 1) -> str:
    """Markdown, with all but the first `labels` columns to the right. Nothing if it has no rows."""
    body = list(rows)
    rule = ["---"] * labels + ["--:"] * (len(header) - labels)
    lines = (f"| {' | '.join(map(str, row))} |" for row in (header, rule, *body))
    return "\n".join(lines) if body else ""


def number(value: float, digits: int = 2) -> str:
    return "" if math.isnan(value) else f"{value:.{digits}f}"


def microseconds(value: float) -> str:
    return number(value, 1 if value < 100 else 0)


def time_text(cell: Cell, library: str) -> str:
    failed = cell.rows.get(library, {}).get("failure")
    return "failed" if failed else microseconds(cell.time(library))


def label(cell: Cell) -> list[object]:
    return [f"{cell.case.setup.model} {cell.case.variant}".strip(), cell.case.tokens]


def _bf16(cell: Cell) -> Cell:
    return cell.bf16 or cell


def _limit(cell: Cell) -> float:
    return 1.6 * cell.floor + 8


def summary(suites: Suites) -> str:
    """Geometric means, each with the number of cells that it covers where some lack a figure."""

    def row(title: str, cells: Sequence[Cell]) -> list[object]:
        def speedups(of: Quantity) -> list[float]:
            ratios = (of(cell) / cell.time("moe4") for cell in cells)
            return [ratio for ratio in ratios if not math.isnan(ratio)]

        def mean(ratios: Sequence[float]) -> str:
            count = "" if len(ratios) == len(cells) else f" ({len(ratios)} cells)"
            return number(statistics.geometric_mean(ratios)) + count if ratios else ""

        best = speedups(lambda cell: cell.best)
        return [
            title,
            len(cells),
            mean(best),
            number(min(best, default=math.nan)),
            mean(speedups(lambda cell: _bf16(cell).best)),
            mean(speedups(lambda cell: _bf16(cell).time("marlin"))),
            mean([1 / ratio for ratio in speedups(lambda cell: cell.floor)]),
        ]

    groups = {
        "16-bit activations": suites["bf16"],
        "FP8 activations": suites["fp8"],
        "FP8, from 1024 tokens": [cell for cell in suites["fp8"] if cell.case.tokens >= 1024],
        '`backend="sm80"`': suites["sm80"],
        "Wider workloads": suites["wider"],
    }
    groups = {
        title: [cell for cell in cells if "moe4" in cell.rows] for title, cells in groups.items()
    }
    header = ["", "cells", "best ÷ moe4", "at worst", "best 16-bit ÷ moe4", "Marlin ÷ moe4"]
    return table([*header, "moe4 ÷ floor"], (row(*group) for group in groups.items() if group[1]))


def by_model(cells: Sequence[Cell], against: str, baseline: Quantity) -> str:
    tables = []
    for model in MODELS:
        own = [cell for cell in cells if cell.case.setup.model == model]
        rows = [
            *(
                [name, *(time_text(cell, library) for cell in own)]
                for library, name in NAMES.items()
            ),
            ["floor", *(microseconds(cell.floor) for cell in own)],
            [f"{against} ÷ moe4", *(number(baseline(cell) / cell.time("moe4")) for cell in own)],
        ]
        header = [f"{model}, tokens", *(cell.case.tokens for cell in own)]
        tables.append(table(header, (row for row in rows if any(row[1:]))))
    return "\n\n".join(filter(None, tables))


def wider(cells: Sequence[Cell]) -> str:
    def row(cell: Cell) -> list[object]:
        time = cell.time("moe4")
        misses = {"the limit": time > _limit(cell), "best": time > cell.best}
        return [
            *label(cell),
            *(time_text(cell, library) for library in (*PEERS, "moe4")),
            *map(microseconds, (cell.floor, _limit(cell))),
            number(cell.best / time),
            ", ".join(name for name, missed in misses.items() if missed),
        ]

    names = [NAMES[library] for library in (*PEERS, "moe4")]
    header = ["", "tokens", *names, "floor", "1.6 floor + 8", "best ÷ moe4", "moe4 is over"]
    return table(header, map(row, cells))


def invariance(cells: Sequence[Cell]) -> str:
    def row(cell: Cell) -> list[object]:
        ratio = cell.time("moe4") / _bf16(cell).time("moe4")
        return [
            *label(cell),
            time_text(_bf16(cell), "moe4"),
            time_text(cell, "moe4"),
            number(ratio),
        ]

    return table(["", "tokens", "default", "`batch_invariant=True`", "ratio"], map(row, cells))


def column_table(rows: Sequence[Row], column: str) -> str:
    """One column of the CSV: a line for each case, and a place for each library."""
    libraries = (*PEERS, "moe4")
    lines: dict[tuple[str, ...], dict[str, str]] = {}
    for row in rows:
        if row.get(column) and not row["failure"]:
            variant = "FP8" if row["suite"] == "fp8" else row["variant"]
            key = (f"{row['model']} {variant}".strip(), row["tokens"])
            lines.setdefault(key, {})[row["library"]] = row[column]
    body = ([*key, *(line.get(name, "") for name in libraries)] for key, line in lines.items())
    return table(["", "tokens", *(NAMES[library] for library in libraries)], body)


def errors(rows: Sequence[Row]) -> str:
    worst: dict[str, dict[str, float]] = {}
    for row in rows:
        if row.get("error"):
            kind = f"FP8, {row['model']}" if row["suite"] == "fp8" else "16-bit, every model"
            line, error = worst.setdefault(kind, {}), 100 * float(row["error"])
            line[row["library"]] = max(error, line.get(row["library"], 0))
    libraries = (*PEERS, "moe4")
    body = (
        [kind, *(number(line.get(name, math.nan)) for name in libraries)]
        for kind, line in worst.items()
    )
    return table(["", *(NAMES[library] for library in libraries)], body)


def versions(rows: Sequence[Row], suites: Suites) -> str:
    shown = [row for cells in suites.values() for cell in cells for row in cell.rows.values()]
    body = []
    for library, name in NAMES.items():
        for version in dict.fromkeys(row["version"] for row in rows if row["library"] == library):
            timed, used = (
                sum((row["library"], row["version"]) == (library, version) for row in group)
                for group in (rows, shown)
            )
            body.append([name, version, timed, used])
    return table(["", "version", "cases timed", "figures shown"], body, labels=2)


def write(paths: Sequence[Path], folder: Path) -> None:
    rows = read_rows(paths)
    suites = cells_of(rows)
    latest = list({(*case_key(row), row["library"]): row for row in rows}.values())
    largest = [
        row for row in latest if row["tokens"] == "16384" and row["suite"] in ("bf16", "fp8")
    ]
    sections = {
        "Geometric means": summary(suites),
        "16-bit activations, µs": by_model(suites["bf16"], "best", lambda cell: cell.best),
        "FP8 activations, µs": by_model(suites["fp8"], "best", lambda cell: cell.best),
        "The sm80 backend, µs": by_model(
            suites["sm80"], "Marlin", lambda cell: _bf16(cell).time("marlin")
        ),
        "Wider workloads, µs": wider(suites["wider"]),
        "Batch invariance, µs": invariance(suites["invariant"]),
        "Host time of an eager call, µs": column_table(latest, "host_microseconds"),
        "Workspace, MiB": column_table(largest, "workspace_mib"),
        "Largest relative L2 error, %": errors(latest),
        "Versions": versions(rows, suites),
    }
    gpu = rows[0]["gpu"]
    text = [f"# {gpu}", *(f"## {title}\n\n{body}" for title, body in sections.items() if body)]
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "tables.md").write_text("\n\n".join(text) + "\n", encoding="utf-8")
    write_plot(suites, gpu, folder / "speed.svg")


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m bench.gpu.report", description=__doc__)
    parser.add_argument("csv", nargs="+", type=Path, help="oldest first")
    parser.add_argument("--to", type=Path, required=True, metavar="FOLDER")
    arguments = parser.parse_args()
    write(arguments.csv, arguments.to)
