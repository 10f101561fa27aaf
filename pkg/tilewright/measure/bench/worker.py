"""The process that meets the GPU: checks our result and each peer's, then times them in turns."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from tilewright.errors import DriverError, UnsupportedError
from tilewright.hardware import Gpu
from tilewright.measure import timing
from tilewright.measure.bench import rivals
from tilewright.measure.bench.results import OURS, Comparison, roofline_microseconds
from tilewright.measure.case import WrongResult
from tilewright.measure.supervisor import Doing
from tilewright.measure.timing import Effort, Replayable, Rotation, Stream
from tilewright.measure.workload import Entry
from tilewright.runtime.cuda.device import Device, get_device
from tilewright.runtime.launch_plan import make_plan

# A peer rounds in its own way, so it need only show that it computes the same thing.
PEER_TOLERANCE = 0.03
PATIENCE_SECONDS = 60


def read_events(stream: Stream, graph: Replayable, name: str) -> float:
    return stream.microseconds(graph.replay)


class Job(NamedTuple):
    output: Path
    effort: Effort = Effort()
    rivals_for: Callable[[Entry], Mapping[str, rivals.Rival]] = rivals.through_torch
    clock: Callable[[Stream, Replayable, str], float] = read_events


def work(job: Job, entries: Sequence[Entry]) -> Iterator[Gpu | Doing | Comparison]:
    """A Comparison for each entry in order. It ends early after an error of the driver."""
    device = get_device(0)
    yield device.gpu
    job.rivals_for(entries[0])  # the first import of a framework is slow, and is not the row's to answer for
    with device.current():
        stream = Stream()
        for entry in entries:
            yield Doing(entry, PATIENCE_SECONDS)
            try:
                yield _compare(entry, job, device, stream)
            except UnsupportedError as error:
                yield Comparison.of(entry, declined={OURS: str(error)})
            except WrongResult as error:
                yield Comparison.of(entry, failure=f"wrong: {error}")
            except DriverError as error:
                yield Comparison.of(entry, failure=str(error))
                return


def _compare(entry: Entry, job: Job, device: Device, stream: Stream) -> Comparison:
    call = entry.row.call()
    kernels = list(make_plan(call, device.gpu).kernels)
    rotation = Rotation(call, device, job.effort)
    declined = {}
    with contextlib.ExitStack() as cleanup:

        def enter(graph: Replayable, tolerance: float) -> Replayable:
            cleanup.callback(graph.close)
            rotation.rehearse(stream, graph)
            rotation.case.judge(tolerance)
            return graph

        graphs = {OURS: enter(rotation.capture(stream), 0)}
        for name, rival in job.rivals_for(entry).items():
            try:
                graphs[name] = enter(rival(rotation, stream), PEER_TOLERANCE)
            except Exception as error:
                declined[name] = (str(error).strip() or type(error).__name__).splitlines()[0]

        samples: dict[str, list[float]] = {name: [] for name in graphs}
        for name in timing.interleave(list(graphs), job.effort.rounds):
            samples[name].append(job.clock(stream, graphs[name], name) / len(rotation.calls))

    results = {name: timing.summarise(times) for name, times in samples.items()}
    return Comparison.of(
        entry,
        kernels=kernels,
        roofline_us=roofline_microseconds(call, device.gpu),
        median_us={name: result.median_us for name, result in results.items()},
        spread_us={name: result.spread_us for name, result in results.items()},
        declined=declined,
    )
