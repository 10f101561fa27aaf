"""The process that meets the GPU: checks each candidate's result, then times it."""

from __future__ import annotations

import contextlib
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from tilewright.errors import DriverError
from tilewright.hardware import Gpu
from tilewright.measure import timing
from tilewright.measure.case import WrongResult
from tilewright.measure.supervisor import Doing
from tilewright.measure.timing import Effort, Graph, Rotation, Stream
from tilewright.measure.tuning.shortlist import Contest, Shortlist
from tilewright.runtime.cuda.device import Device, get_device
from tilewright.runtime.library import Variant
from tilewright.runtime.measurements import Key, Measurements, Result

# What a kernel or its launch can cause. Any other error, such as a lack of memory, is the machine's.
KERNEL_FAULT = re.compile(
    "CUDA_ERROR_(ILLEGAL_ADDRESS|ILLEGAL_INSTRUCTION|MISALIGNED_ADDRESS|INVALID_ADDRESS_SPACE|INVALID_PC"
    "|HARDWARE_STACK_ERROR|ASSERT|LAUNCH_FAILED|LAUNCH_OUT_OF_RESOURCES)"
)
# A candidate has hung once it has taken the job's patience, and this many times its modelled time.
SLOWEST_RATIO = 100


class Job(NamedTuple):
    shortlist: Callable[[Gpu], Shortlist]
    folder: Path  # of measurements
    effort: Effort = Effort()
    patience_seconds: float = 10
    clock: timing.Clock | None = None  # by default the GPU's events
    file_name: str = ""  # by default it goes on from every file in the folder, and saves under the GPU's name
    device: int = 0


class Task(NamedTuple):
    """What the worker is busy with."""

    contest: Contest
    candidate: Key | None = None  # if the GPU is running one


class Dropped(NamedTuple):
    key: Key
    outcome: str


class Timed(NamedTuple):
    contest: Contest
    results: dict[Key, Result]


class Skipped(NamedTuple):
    contest: Contest
    cause: str


Message = Doing | Dropped | Timed | Skipped


def pending(shortlist: Shortlist, contest: Contest, known: Measurements) -> dict[Key, Variant]:
    """All the row's sound candidates if any must run, since only times from one sitting compare well.

    Code that has failed is never run again: a race may pass by luck. Other code of its variant runs on the
    row where it failed, even if it has a timing from before.
    """
    failures = known.failures()
    failed_code = {(key.variant, key.code) for key in failures}
    unmended = {(key.problem, key.variant) for key, failure in failures.items() if not failure.mended_by}
    sound = {
        key: variant
        for key, variant in shortlist.candidates(contest).items()
        if failed_code.isdisjoint((key.variant, code) for code in shortlist.codes(key.variant))
    }
    must_run = any(
        (key.problem, key.variant) in unmended or not shortlist.timing(key, known) for key in sound
    )
    return sound if must_run else {}


def work(job: Job, contests: Sequence[Contest], known: Measurements) -> Iterator[Message]:
    """It ends early after an error of the driver, which may be for good. With no clock it only checks."""
    device = get_device(job.device)
    shortlist = job.shortlist(device.gpu)
    with device.current():
        stream = Stream()
        for contest in contests:
            task = Task(contest)
            try:
                for message in _hold(contest, pending(shortlist, contest, known), job, device, stream):
                    if isinstance(message, Doing):
                        task = message.what
                    elif isinstance(message, Dropped):
                        known.record(message.key, Result(outcome=message.outcome))
                    yield message
            except (DriverError, MemoryError) as error:
                fault = KERNEL_FAULT.search(str(error))
                if fault and task.candidate:
                    yield Dropped(task.candidate, f"faulted with {fault[0]}")
                else:
                    yield Skipped(contest, str(error) or "the host is out of memory")
                return


def _hold(
    contest: Contest, candidates: dict[Key, Variant], job: Job, device: Device, stream: Stream
) -> Iterator[Message]:
    on_host = Doing(Task(contest))
    yield on_host
    rotation, problem = Rotation(contest.call(), device, job.effort), contest.problem()
    on_gpu: dict[Key, Doing] = {}
    graphs: dict[Key, Graph] = {}

    with contextlib.ExitStack() as cleanup:
        for key, variant in candidates.items():
            modelled = variant.kernel.cost(problem, device.gpu).seconds * len(rotation.calls)
            on_gpu[key] = Doing(Task(contest, key), job.patience_seconds + SLOWEST_RATIO * modelled)
            device.load(variant)
            yield on_gpu[key]
            graph = cleanup.enter_context(contextlib.closing(rotation.capture(stream, variant)))
            rotation.rehearse(stream, graph)
            yield on_host
            try:
                rotation.case.judge()
                graphs[key] = graph
            except WrongResult as error:
                yield Dropped(key, f"wrong: {error}")

        samples: dict[Key, list[float]] = defaultdict(list)
        for key in timing.interleave(list(graphs), job.effort.rounds):
            assert job.clock
            yield on_gpu[key]
            samples[key].append(job.clock(stream, graphs[key], key) / len(rotation.calls))
        yield on_host
    yield Timed(contest, {key: timing.summarise(times) for key, times in samples.items()})
