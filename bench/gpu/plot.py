"""The plot of each library's time over the floor."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from .cases import MODELS
from .results import Cell

NAMES = {
    "marlin": "Marlin",
    "triton_kernels": "triton_kernels",
    "humming": "Humming",
    "flashinfer": "FlashInfer",
    "moe4": "moe4",
}
_COLOURS = ("#e69f00", "#009e73", "#cc79a7", "#56b4e9", "black")
_ROWS = {"bf16": "16-bit activations", "fp8": "FP8 activations"}


def write_plot(suites: Mapping[str, Sequence[Cell]], gpu: str, path: Path) -> None:
    figure = Figure(figsize=(13, 5.6), layout="constrained")
    grid = figure.subplots(len(_ROWS), len(MODELS), sharex=True, sharey=True)
    for row, (suite, title) in zip(grid, _ROWS.items(), strict=True):
        row[0].set_ylabel(f"{title}\ntime ÷ floor")
        for axes, model in zip(row, MODELS, strict=True):
            cells = [
                cell for cell in suites[suite] if cell.case.setup.model == model and cell.floor
            ]
            tokens = [cell.case.tokens for cell in cells]
            for (library, name), colour in zip(NAMES.items(), _COLOURS, strict=True):
                ratios = [cell.time(library) / cell.floor for cell in cells]
                width = 2.4 if library == "moe4" else 1.2
                axes.plot(tokens, ratios, ".-", label=name, color=colour, linewidth=width)
            axes.set_xscale("log", base=2)
            axes.set_xticks([1, 16, 256, 4096], ["1", "16", "256", "4096"])
            axes.grid(alpha=0.3)
    grid[0][0].set_ylim(bottom=1)
    for top, bottom, model in zip(*grid, MODELS, strict=True):
        top.set_title(model)
        bottom.set_xlabel("tokens")
    figure.suptitle(f"One MoE layer on an {gpu}: lower is faster")
    figure.legend(handles=grid[0][0].lines, loc="outside lower center", ncols=len(NAMES))
    # The same figures then give the same file.
    with matplotlib.rc_context({"svg.hashsalt": "moe4", "svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None})
