"""Time moe4 and the installed peers on a GPU, check each result, and write tables and a plot."""

import argparse
import multiprocessing
import sys
from pathlib import Path

from . import measure
from .cases import PEERS, SUITES, Case

LIBRARIES = ("moe4", *PEERS)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m bench.gpu", description=__doc__)
    add = parser.add_argument
    models = sorted({case.setup.model for cases in SUITES.values() for case in cases})
    add("csv", type=Path, help="rows are appended, and a case's last one counts")
    add("--suites", nargs="+", choices=SUITES, default=list(SUITES), help="default: all")
    add("--libraries", nargs="+", choices=LIBRARIES, default=LIBRARIES, help="default: all")
    add("--models", nargs="+", choices=models, default=models, help="keep only these models' cases")
    add("--tokens", nargs="+", type=int, help="keep only the cases of these sizes")
    add("--budget", type=float, default=250, help="milliseconds to time a case (default: 250)")
    add("--terabytes", type=float, default=3.12, help="the floor's TB/s (default: an H100's 3.12)")
    add("--teraflops", type=float, default=800, help="the floor's 16-bit TFLOP/s (default: 800)")
    add("--report", type=Path, metavar="FOLDER", help="then write the tables and the plot there")
    return parser.parse_args()


def suits_peers(case: Case) -> bool:
    return case.setup.backend is None and not case.setup.batch_invariant


def main() -> int:
    arguments = parse_arguments()
    settings = measure.Settings(
        arguments.csv, arguments.budget, arguments.terabytes, arguments.teraflops
    )
    cases = [
        (suite, case)
        for suite in arguments.suites
        for case in SUITES[suite]
        if case.setup.model in arguments.models
        and case.tokens in (arguments.tokens or [case.tokens])
    ]
    if not cases:
        sys.exit("no case of those suites has those models and token counts")
    arguments.csv.parent.mkdir(parents=True, exist_ok=True)
    failed = []
    for library in arguments.libraries:
        own = [(suite, case) for suite, case in cases if library == "moe4" or suits_peers(case)]
        if not own:
            continue
        # Forking shares the seconds that importing torch takes. This process never starts CUDA.
        process = multiprocessing.get_context("fork").Process(
            target=measure.run, args=(library, own, settings)
        )
        process.start()
        process.join()
        if process.exitcode:
            failed.append(library)
    if failed:
        print("Not every case passed:", ", ".join(failed), file=sys.stderr)
    if arguments.report and arguments.csv.exists():
        from . import report  # Only now: it needs matplotlib.

        report.write([arguments.csv], arguments.report)
    return "moe4" in failed


if __name__ == "__main__":
    sys.exit(main())
