"""Checks each row of a workload, and times it beside the peers that are installed."""

from __future__ import annotations

import argparse
from pathlib import Path

from tilewright.cli import _rows


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        default=Path("tilewright-bench"),
        metavar="FOLDER",
        help="by default %(default)s; a run resumes from it",
    )
    _rows.add_arguments(parser, patience_seconds=120)
    parser.add_argument(
        "--variant",
        action="append",
        default=[],
        help="in place of the loader's choice, on the rows that it takes",
    )
    parser.add_argument("--fresh", action="store_true", help="also run the rows that have results")


def run(options: argparse.Namespace) -> int:
    from tilewright.measure.bench import campaign, report
    from tilewright.measure.bench.worker import Job

    _rows.prepare_process()
    folder = options.output
    job = Job(folder, _rows.effort_of(options), patience_seconds=options.patience, device=options.device)
    results = campaign.run(job, _rows.entries_of(options), options.seconds, options.variant, options.fresh)
    print("", report.markdown(results), sep="\n")
    plotted = f", and its plot in {folder / 'bench.svg'}" if (folder / "bench.svg").exists() else ""
    print(f"that report is in {folder / 'bench.md'}{plotted}")
    return 1 if any(row.failure for row in results.rows) else 0
