"""Keeps a worker going until every row is compared or time is up, and saves what it finds as it comes."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import time
from collections import Counter, deque
from collections.abc import Generator, Sequence

from tilewright.errors import DriverError
from tilewright.measure import timing
from tilewright.measure.bench import matches, report, worker
from tilewright.measure.bench.results import OURS, Comparison, Results, saved_in
from tilewright.measure.bench.worker import FRAMEWORK, Fault, Job, Match
from tilewright.measure.progress import Progress
from tilewright.measure.supervisor import Lost, supervise
from tilewright.measure.tuning.shortlist import shuffled_order
from tilewright.measure.workload import Entry
from tilewright.runtime.cuda.device import get_device

# Each crash of a peer costs a new worker, so after this many it sits out its op's other rows. So does a hang.
MOST_CRASHES = 2


def run(
    job: Job,
    workload: Sequence[Entry],
    seconds: float = math.inf,
    variants: Sequence[str] = (),
    fresh: bool = False,
) -> Results:
    """Unless `fresh`, a row that has passed in the output folder under the same conditions is not run."""
    deadline, device = time.monotonic() + seconds, get_device(job.device)
    if clock := job.clock or timing.clock_for(device.gpu):
        job, remark = job._replace(clock=clock), ""
    else:
        job = job._replace(effort=timing.CHECK_ONLY, patience_seconds=math.inf)
        remark = timing.why_untimed(device.gpu)
    conditions = matches.describe_conditions(job.effort)
    planned = matches.plan(workload, variants, device, conditions)
    results = Results(device.gpu.identity, len(planned), matches.describe_wheel() | conditions, remark)
    to_go = _resume(results, planned, saved_in(job.output), fresh)
    results.save(job.output)

    if kept := sum(row.checked for row in results.rows):
        print(f"{kept} rows are kept from an earlier run in {job.output}; --fresh takes them again")
    print(remark or report.HEADING, *map(report.line, results.rows), sep="\n", flush=True)
    places = {match.planned.key: place for place, match in enumerate(planned)}
    try:
        with (
            Progress(len(to_go)) as progress,
            contextlib.closing(_compare(job, to_go, deadline, progress)) as rows,
        ):
            for row in rows:
                results.rows = sorted([*results.rows, row], key=lambda one: places[one.key])
                results.save(job.output)
                progress.say(report.line(row), finished=1)
    finally:
        report.save(results, job.output)
    if to_go:
        print(f"time is up with {len(to_go)} rows to go")
    return results


def _resume(results: Results, planned: Sequence[Match], saved: list[Comparison], fresh: bool) -> deque[Match]:
    """Gives `results` every saved row, as one of its own or as an earlier one. Returns what is left to do."""
    newest = {} if fresh else {row.key: row for row in saved}
    to_go, resumed = [], set()
    for match in planned:
        if (row := newest.get(match.planned.key)) and row.checked:
            results.rows.append(dataclasses.replace(row, name=match.planned.name))
            resumed.add(id(row))
        elif match.planned.kernels:
            to_go.append(match)
        else:
            results.rows.append(match.planned)
    results.earlier = [row for row in saved if id(row) not in resumed and (row.kernels or row.failure)]
    return deque(sorted(to_go, key=lambda match: shuffled_order(match.entry.problems[0])))


def _compare(
    job: Job, to_go: deque[Match], deadline: float, progress: Progress
) -> Generator[Comparison, None, None]:
    """Takes each finished match off `to_go`. After a fault, a new worker goes on without the culprit."""
    crashes: Counter[tuple[str, str]] = Counter()
    while to_go and time.monotonic() < deadline:
        progress.show(to_go[0].planned.title)
        with contextlib.closing(supervise(worker.work, job, list(to_go))) as messages:
            for message in messages:
                if isinstance(message, Comparison):
                    to_go.popleft()
                    yield message
                    if not to_go or time.monotonic() > deadline:
                        return
                    progress.show(to_go[0].planned.title)
                    continue
                who, cause = _blame(message)
                if who == OURS:
                    yield dataclasses.replace(to_go.popleft().planned, failure=cause)
                    continue
                culprit = who, to_go[0].entry.op
                crashes[culprit] += MOST_CRASHES if isinstance(message, Lost) and message.hung else 1
                _excuse(to_go, who, cause, for_good=crashes[culprit] >= MOST_CRASHES)


def _excuse(to_go: deque[Match], who: str, cause: str, for_good: bool) -> None:
    """From the first match, or from all of its op."""
    op = to_go[0].entry.op
    for place, (entry, row) in enumerate(list(to_go)):
        if place == 0 or (for_good and (entry.op == op or who == FRAMEWORK)):
            excuse = {who: f"on an earlier row, {cause}" if place else cause}
            to_go[place] = Match(entry, dataclasses.replace(row, declined=excuse | row.declined))


def _blame(message: Lost | Fault) -> Fault:
    if isinstance(message, Fault):
        return message
    if message.doing.what is None:
        raise DriverError(f"the GPU cannot be used ({message.cause}); what had finished is kept")
    return Fault(message.doing.what, f"{'hung' if message.hung else 'crashed'}: {message.cause}")
