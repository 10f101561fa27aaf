"""Keeps a worker going until every row is measured or time is up, and saves what it finds as it comes."""

from __future__ import annotations

import contextlib
import math
import time
from collections import deque
from pathlib import Path

from tilewright.errors import Error
from tilewright.hardware import Gpu
from tilewright.measure import timing
from tilewright.measure.progress import Progress
from tilewright.measure.supervisor import Lost, supervise
from tilewright.measure.tuning import accuracy, worker
from tilewright.measure.tuning.worker import Dropped, Job, Skipped, Timed
from tilewright.runtime import measurements
from tilewright.runtime.cuda.device import get_device
from tilewright.runtime.measurements import Key, Measurements, Result


class Campaign:
    def __init__(self, job: Job, seconds: float = math.inf) -> None:
        self._deadline = time.monotonic() + seconds
        self._gpu = gpu = get_device(job.device).gpu
        if clock := job.clock or timing.clock_for(gpu):
            self._job = job._replace(clock=clock)
        else:
            self._job = job._replace(effort=timing.CHECK_ONLY, patience_seconds=math.inf)
        self._known = known_on(gpu, job.folder, job.file_name)
        self._shortlist = shortlist = job.shortlist(gpu)
        self._to_go = deque(one for one in shortlist.contests if worker.pending(shortlist, one, self._known))
        self.skipped: dict[str, str] = {}  # the cause, by row
        self.dropped: list[Key] = []

    @property
    def pending(self) -> int:
        return len(self._to_go)

    def run(self) -> None:
        job = self._job
        if job.file_name:
            self._known.save(job.folder, job.file_name)  # a file that cannot be written costs no GPU time
        if not job.clock:
            print(f"{timing.why_untimed(self._gpu)}, and nothing is kept")
        print(
            f"{self.pending} rows to {'time' if job.clock else 'check'} on {self._gpu.identity}", flush=True
        )
        with Progress(self.pending) as progress:
            while self._to_go and time.monotonic() < self._deadline:
                self._run_worker(progress)
        if self.pending:
            print(f"time is up with {self.pending} rows to go; another run resumes here")
        if job.clock and self._known.results:
            print(*accuracy.report(self._shortlist, self._known), sep="\n")
            print(f"the results are in {job.folder / (job.file_name or self._known.file_name)}")

    def _run_worker(self, progress: Progress) -> None:
        with contextlib.closing(
            supervise(worker.work, self._job, list(self._to_go), self._known)
        ) as messages:
            for message in messages:
                self._take(_blame(message) if isinstance(message, Lost) else message, progress)
                if time.monotonic() > self._deadline:
                    return

    def _take(self, message: Dropped | Timed | Skipped, progress: Progress) -> None:
        match message:
            case Dropped(key, outcome):
                self.dropped.append(key)
                self._save({key: Result(outcome=outcome)})
                progress.say(f"dropped {key.variant} on {key.problem}: {outcome}")
            case Timed(contest, results):
                self._to_go.remove(contest)
                self._save(results)
                best = min(results, key=results.__getitem__, default=None)
                untimed = "no candidate is left" if self._job.clock else "checked"
                found = f"{results[best].median_us:10.1f} us  {best.variant}" if best else untimed
                progress.say(f"{contest!s:<64} {found}", finished=1)
            case Skipped(contest, cause):
                self._to_go.remove(contest)
                self.skipped[str(contest)] = cause
                progress.say(f"skipped {contest}, through no fault of a kernel: {cause}", finished=1)

    def _save(self, results: dict[Key, Result]) -> None:
        for key, result in results.items():
            self._known.record(key, result)
        if self._job.clock:
            self._known.save(self._job.folder, self._job.file_name)


def known_on(gpu: Gpu, folder: Path, file_name: str = "") -> Measurements:
    """What a run goes on from. A named file that holds anything else is refused, as saving would lose it."""
    if not file_name:
        return measurements.load_gpu([folder], gpu)
    path = folder / file_name
    if not path.exists() or (path.is_file() and not path.stat().st_size):
        return Measurements(gpu.identity, gpu.capability)
    if (found := measurements.load_file(path)).gpu != gpu.identity:
        raise Error(f"{path} was measured on {found.gpu}, and this is {gpu.identity}: name another file")
    return found


def _blame(lost: Lost) -> Dropped | Skipped:
    """A kernel can hang its process but not kill it: that takes the machine, or a bug on the host."""
    task = lost.doing.what
    if task is None:
        raise Error(f"the GPU cannot be used ({lost.cause}); what had finished is kept")
    if lost.hung and task.candidate:
        return Dropped(task.candidate, f"hung: {lost.cause}")
    return Skipped(task.contest, lost.cause)
