"""Keeps a worker going until every row is measured or time is up, and saves what it finds as it comes."""

from __future__ import annotations

import contextlib
import math
import time

from tilewright.errors import Error
from tilewright.measure.supervisor import Lost, supervise
from tilewright.measure.tuning import accuracy, worker
from tilewright.measure.tuning.worker import Dropped, Job, Skipped, Started, Timed
from tilewright.runtime import measurements
from tilewright.runtime.measurements import Key, Measurements, Result


class Campaign:
    def __init__(self, job: Job, seconds: float = math.inf) -> None:
        self._job, self._deadline = job, time.monotonic() + seconds
        self.pending = 0
        self.skipped: dict[str, str] = {}  # the cause, by row
        self.dropped: list[Key] = []

    def run(self) -> None:
        while self._run_worker():
            pass
        if self.pending:
            print(f"time is up with {self.pending} rows to go; another run resumes here")
        print(*accuracy.report(self._job.shortlist(self._gpu), self._known), sep="\n")
        if self._known.results:
            print(f"the results are in {self._job.folder / self._known.file_name}")

    def _run_worker(self) -> bool:
        """Whether another is needed."""
        with contextlib.closing(supervise(worker.work, self._job, set(self.skipped))) as messages:
            for message in messages:
                self._take(_blame(message) if isinstance(message, Lost) else message)
                if time.monotonic() > self._deadline:
                    return False
        return self.pending > 0

    def _take(self, message: Started | Dropped | Timed | Skipped) -> None:
        match message:
            case Started(gpu, pending):
                self._gpu, self.pending = gpu, pending
                self._known: Measurements = measurements.load_gpu([self._job.folder], gpu)
                print(f"{pending} rows to time on {gpu.identity}", flush=True)
            case Dropped(key, outcome):
                self.dropped.append(key)
                self._save({key: Result(outcome=outcome)})
                print(f"dropped {key.variant} on {key.problem}: {outcome}", flush=True)
            case Timed(contest, results):
                self.pending -= 1
                self._save(results)
                if results:
                    best = min(results, key=results.__getitem__)
                    print(f"{contest!s:<64} {results[best].median_us:10.1f} us  {best.variant}", flush=True)
            case Skipped(contest, cause):
                self.pending -= 1
                self.skipped[str(contest)] = cause
                print(f"skipped {contest}, through no fault of a kernel: {cause}", flush=True)

    def _save(self, results: dict[Key, Result]) -> None:
        for key, result in results.items():
            self._known.record(key, result)
        self._known.save(self._job.folder)


def _blame(lost: Lost) -> Dropped | Skipped:
    """A kernel can hang its process but not kill it: that takes the machine, or a bug on the host."""
    task = lost.doing.what
    if task is None:
        raise Error(f"the GPU cannot be used ({lost.cause}); what had finished is kept")
    if lost.hung and task.candidate:
        return Dropped(task.candidate, f"hung: {lost.cause}")
    return Skipped(task.contest, lost.cause)
