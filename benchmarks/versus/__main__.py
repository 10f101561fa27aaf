"""make bench: times the kernels that the loader picks beside the fastest peers, on the first GPU."""

from __future__ import annotations

import argparse
import contextlib
import math
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks.versus import worker
from benchmarks.versus.results import HEADING, Comparison, Results
from benchmarks.versus.worker import Job
from generator import BUILD, BuildError, commandline
from generator.inputs.workload import Entry
from generator.tune.shortlist import shuffled_order
from generator.tune.supervisor import Lost, supervise
from generator.tune.timing import Effort
from tilewright.hardware import Gpu


def _findings(job: Job, entries: Sequence[Entry]) -> Iterator[Gpu | Comparison]:
    """A row that loses its worker has failed, and a new worker takes the rest."""
    done = 0
    while done < len(entries):
        with contextlib.closing(supervise(worker.work, job, entries[done:])) as messages:
            for message in messages:
                if isinstance(message, Lost) and message.doing.what is None:
                    raise BuildError(f"the GPU cannot be used ({message.cause})")
                done += not isinstance(message, Gpu)
                yield (
                    Comparison.of(message.doing.what, failure=message.cause)
                    if isinstance(message, Lost)
                    else message
                )


def run(job: Job, workload: Sequence[Entry], seconds: float = math.inf) -> Results:
    deadline = time.monotonic() + seconds
    distinct = {entry.problems: entry for entry in reversed(workload) if entry.problems}
    entries = sorted(distinct.values(), key=lambda entry: shuffled_order(entry.problems[0]))
    if not entries:
        raise BuildError("no row of this workload is of an op that has kernels")
    results = Results("", len(entries))
    print(HEADING, flush=True)
    for finding in _findings(job, entries):
        if isinstance(finding, Gpu):
            results.gpu = finding.identity
            continue
        results.rows.append(finding)
        results.save(job.output)
        print(finding, flush=True)
        if time.monotonic() > deadline:
            break
    print("", *results.conclusions(), f"the results are in {job.output}", sep="\n")
    return results


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--workload", default="", help="CSV files, or folders of them")
    parser.add_argument("--output", type=Path, default=BUILD / "bench", help="a folder")
    parser.add_argument("--seconds", type=float, default=math.inf, help="start no row after this long")
    parser.add_argument("--effort", type=int, nargs=2, default=Effort(), metavar=("ROUNDS", "CALLS"))
    options = parser.parse_args()
    job = Job(options.output, Effort(*options.effort))
    results = run(job, commandline.entries_of(options.workload), options.seconds)
    return 1 if any(row.failure for row in results.rows) else 0


if __name__ == "__main__":
    commandline.run(main)
