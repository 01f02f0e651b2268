"""Reads the CSV files of one or more runs."""

import csv
import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from .cases import SUITES, Case

Row = dict[str, str]


@dataclass
class Cell:
    """One case, and each library's figures for it."""

    case: Case
    rows: dict[str, Row] = field(default_factory=dict)
    floor: float = 0
    bf16: "Cell | None" = None  # The same model and size with the default options.

    def time(self, library: str) -> float:
        """NaN, which every ratio inherits, if it was not run or failed."""
        return _time(self.rows.get(library, {}))

    @property
    def best(self) -> float:
        """The fastest peer. Asking for FP8 only permits it, so a 16-bit time counts there too."""
        times = [self.time(library) for library in self.rows if library != "moe4"]
        times += [self.bf16.best] if self.bf16 else []
        return min((time for time in times if not math.isnan(time)), default=math.nan)


def case_key(row: Row) -> tuple[str, str, str, str]:
    return row["suite"], row["model"], row["variant"], row["tokens"]


def _time(row: Row) -> float:
    return float(row["microseconds"]) if row and not row.get("failure") else math.nan


def read_rows(paths: Iterable[Path]) -> list[Row]:
    rows = [row for path in paths for row in csv.DictReader(path.read_text().splitlines())]
    gpus = sorted({row["gpu"] for row in rows})
    if len(gpus) != 1:
        raise SystemExit(f"the files must have figures of one GPU, but have: {gpus}")
    return rows


def cells_of(rows: Iterable[Row]) -> dict[str, list[Cell]]:
    """A case's last row counts, except that each peer is given its fastest version."""
    cells = {
        (suite, case.setup.model, case.variant, str(case.tokens)): Cell(case)
        for suite, cases in SUITES.items()
        for case in cases
    }
    latest = {}
    for row in rows:
        version = "" if row["library"] == "moe4" else row["version"]
        latest[case_key(row), row["library"], version] = row
    for (key, library, _), row in latest.items():
        cell = cells[key]
        if math.isnan(cell.time(library)) or _time(row) < cell.time(library):
            cell.rows[library] = row
        # A peer that runs NVFP4 shapes as MXFP4 has a lower floor of its own.
        cell.floor = max(float(row["floor"] or 0), cell.floor)
    suites: dict[str, list[Cell]] = {suite: [] for suite in SUITES}
    for (suite, *rest), cell in cells.items():
        if suite not in ("bf16", "wider"):
            cell.bf16 = cells["bf16", rest[0], rest[1], rest[2]]
        if cell.rows:
            suites[suite].append(cell)
    return suites
