"""make bench: `python -m tilewright bench --fresh`, on the build's workload, with a table in plain text."""

from __future__ import annotations

import argparse
import math
from pathlib import Path

from generator import BUILD, commandline
from tilewright import files
from tilewright.measure.bench import report
from tilewright.measure.bench.campaign import run
from tilewright.measure.bench.worker import Job
from tilewright.measure.timing import Effort


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--workload", default="", help="CSV files, or folders of them")
    parser.add_argument("--output", type=Path, default=BUILD / "bench", help="a folder")
    parser.add_argument("--seconds", type=float, default=math.inf, help="start no row after this long")
    parser.add_argument("--effort", type=int, nargs=2, default=Effort(), metavar=("ROUNDS", "CALLS"))
    options = parser.parse_args()
    job = Job(options.output, Effort(*options.effort))
    results = run(job, commandline.entries_of(options.workload), options.seconds, fresh=True)
    summary = report.summary(results)
    table = [report.HEADING, *map(report.line, results.rows), "", *summary]
    files.write_file(job.output / "bench.txt", "\n".join(table) + "\n")
    print("", *summary, f"the results are in {job.output}", sep="\n")
    return 1 if any(row.failure for row in results.rows) else 0


if __name__ == "__main__":
    commandline.run(main)
