"""make bench: times the kernels that the loader picks beside the fastest peers, on the first GPU."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Iterator, Sequence

from tilewright.errors import Error
from tilewright.hardware import Gpu
from tilewright.measure.bench import worker
from tilewright.measure.bench.results import HEADING, Comparison, Results
from tilewright.measure.bench.worker import Job
from tilewright.measure.supervisor import Lost, supervise
from tilewright.measure.tuning.shortlist import shuffled_order
from tilewright.measure.workload import Entry


def _findings(job: Job, entries: Sequence[Entry]) -> Iterator[Gpu | Comparison]:
    """A row that loses its worker has failed, and a new worker takes the rest."""
    done = 0
    while done < len(entries):
        with contextlib.closing(supervise(worker.work, job, entries[done:])) as messages:
            for message in messages:
                if isinstance(message, Lost) and message.doing.what is None:
                    raise Error(f"the GPU cannot be used ({message.cause})")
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
        raise Error("no row of this workload is of an op that has kernels")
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
