"""Runs one library's cases, and appends a row for each to a CSV file."""

import csv
import importlib
import sys
import traceback
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from . import timing
from .cases import Case, Setup
from .implementation import Implementation, Moe4, NotOfferedError
from .workload import Batch, batches, least_work, rank_spec, relative_error

COLUMNS = (
    *("suite", "model", "variant", "tokens", "library", "microseconds", "floor", "error"),
    *("host_microseconds", "workspace_mib", "failure", "detail", "version", "gpu", "budget_ms"),
)
PEER_CLASSES = {"marlin": "Marlin", "triton_kernels": "TritonKernels", "humming": "Humming"}
LAUNCH_MICROSECONDS = 1.3


@dataclass(frozen=True)
class Settings:
    csv: Path
    budget_ms: float
    terabytes: float  # A second.
    teraflops: float  # With 16 bits; twice that with FP8.


def error_bound(setup: Setup) -> float:
    if setup.activations == "bf16":
        return 0.01
    return {"mxfp4": 0.05, "nvfp4": 0.065}[rank_spec(setup).format]


def measure(layers: Implementation, case: Case, settings: Settings) -> dict[str, str]:
    work = batches(case, layers.experts.spec)
    if case.router:  # BF16 logits choose a few other experts, so each is checked on its own choice.
        work = [Batch(batch.x, *layers.route(batch.x)) for batch in work]
    calls = [layers.bind(case, copy, batch) for copy, batch in enumerate(work)]
    timer = timing.time_eager if case.eager else timing.time_graph
    microseconds, results = timer(calls, settings.budget_ms)
    error = relative_error(layers.experts, work, results)
    traffic, flops = least_work(case, layers.experts, work)
    teraflops = settings.teraflops * (2 if case.setup.activations == "fp8" else 1)
    floor = max(LAUNCH_MICROSECONDS + traffic / settings.terabytes / 1e6, flops / teraflops / 1e6)
    return {
        "microseconds": f"{microseconds:.1f}",
        "floor": f"{floor:.1f}",
        "error": f"{error:.4f}",
        "host_microseconds": f"{timing.host_microseconds(calls):.1f}" if case.eager else "",
        "workspace_mib": f"{timing.workspace_bytes(calls[0]) / 2**20:.1f}",
        "failure": "" if error <= error_bound(case.setup) else "wrong result",
        "detail": layers.detail(case),
    }


def implementation_of(library: str) -> type[Implementation]:
    if library == "moe4":
        return Moe4
    module = importlib.import_module(f".peers.{library}", __package__)
    found: type[Implementation] = getattr(module, PEER_CLASSES[library])
    return found


def _append(path: Path, row: dict[str, str]) -> None:
    with path.open("a", newline="") as file:
        writer = csv.DictWriter(file, COLUMNS, lineterminator="\n")
        if file.tell() == 0:
            writer.writeheader()
        writer.writerow(row)
    print(*(row[column] for column in COLUMNS[:12] if row.get(column)), sep="  ", flush=True)


def run(library: str, cases: Sequence[tuple[str, Case]], settings: Settings) -> None:
    """The body of a process, since a GPU fault spoils every later call. A failure exits with 1."""
    try:
        implementation = implementation_of(library)
    except ImportError as error:
        sys.exit(f"{library} is skipped: {error}")
    torch.cuda.set_stream(torch.cuda.Stream())
    failed = False
    for setup in dict.fromkeys(case.setup for _, case in cases):
        layers = None
        torch.cuda.empty_cache()
        for suite, case in (pair for pair in cases if pair[1].setup == setup):
            try:
                layers = layers or implementation(setup)
                figures = measure(layers, case, settings)
            except NotOfferedError:
                break
            except Exception as error:
                traceback.print_exc()
                figures = {"failure": repr(error)[:200]}
            failed |= bool(figures["failure"])
            labels = {"suite": suite, "model": setup.model, "variant": case.variant}
            labels |= {"tokens": str(case.tokens), "library": library}
            labels |= {"version": implementation.version, "gpu": torch.cuda.get_device_name()}
            _append(settings.csv, labels | figures | {"budget_ms": f"{settings.budget_ms:g}"})
    sys.exit(failed)
