"""What `bench` and `tune` share: which rows to run, on which GPU, and for how long."""

from __future__ import annotations

import argparse
import io
import math
import signal
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from tilewright.errors import ShapeError

if TYPE_CHECKING:
    from tilewright.measure.timing import Effort
    from tilewright.measure.workload import Entry

BUILT_IN = Path(__file__).parent.parent / "measure/built_in.csv"


def add_arguments(parser: argparse.ArgumentParser, patience_seconds: float) -> None:
    parser.add_argument(
        "workloads",
        nargs="*",
        type=Path,
        metavar="WORKLOAD",
        help="CSV files, or folders of them; by default a built-in set of rows from real models",
    )
    parser.add_argument(
        "--row", action="append", default=[], help='a row in place of a file: "matmul m=16 n=4096 k=4096"'
    )
    parser.add_argument("--op", action="extend", nargs="+", default=[], help="only the rows of these ops")
    parser.add_argument("--device", type=int, default=0)
    parser.add_argument("--seconds", type=seconds, default=math.inf, help="start no row after this long")
    parser.add_argument(
        "--patience",
        type=seconds,
        default=patience_seconds,
        metavar="SECONDS",
        help=f"after which a step has hung; by default {patience_seconds}",
    )
    parser.add_argument(
        "--effort", type=int, nargs=2, metavar=("ROUNDS", "CALLS"), help="of timing, and at most in one graph"
    )


def seconds(text: str) -> float:
    if not float(text) >= 0:
        raise ValueError(text)
    return float(text)


def effort_of(options: argparse.Namespace) -> Effort:
    from tilewright.measure.timing import Effort

    effort = Effort(*options.effort or ())
    if effort.rounds < 2 or effort.most_calls < 1:
        raise ShapeError(
            f"--effort is {effort.rounds} {effort.most_calls}; it needs 2 rounds and 1 call or more"
        )
    return effort


def prepare_process() -> None:
    # As an exception, a termination ends the worker as Ctrl-C does.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # A row's name may hold letters that the terminal's encoding lacks.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def entries_of(options: argparse.Namespace) -> list[Entry]:
    from tilewright.measure import workload

    entries = workload.read(options.workloads or ([] if options.row else [BUILT_IN]))
    entries += map(workload.parse_row, options.row)
    present = dict.fromkeys(entry.op for entry in entries)
    for op in (op for op in options.op if op not in present):
        raise ShapeError(f"--op is {op!r}, and the workload has rows only of {', '.join(present)}")
    return [entry for entry in entries if entry.op in (options.op or present)]
