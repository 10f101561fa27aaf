"""The process that meets the GPU: checks our result and each peer's, then times them in turns."""

from __future__ import annotations

import contextlib
import dataclasses
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from tilewright.errors import DriverError
from tilewright.measure import timing
from tilewright.measure.bench import rivals
from tilewright.measure.bench.results import OURS, OURS_IN_16_BITS, OURS_WITHOUT_PDL, Comparison
from tilewright.measure.case import WrongResult
from tilewright.measure.supervisor import Doing
from tilewright.measure.timing import Effort, Replayable, Rotation, Stream
from tilewright.measure.workload import Entry
from tilewright.runtime import binder, library
from tilewright.runtime.cuda import streams
from tilewright.runtime.cuda.device import Device, get_device

# A peer rounds in its own way, so it need only show that it computes the same thing.
PEER_TOLERANCE = 0.03
# Whatever goes wrong in finding a row's peers is laid to this name, and excuses them all.
FRAMEWORK = "torch"


class Job(NamedTuple):
    output: Path
    effort: Effort = Effort()
    rivals_for: Callable[[Entry, Device], Mapping[str, rivals.Rival]] = rivals.through_torch
    clock: timing.Clock | None = None  # by default the GPU's events
    patience_seconds: float = 120  # some peers compile at their first call
    device: int = 0


class Match(NamedTuple):
    """One row, on which we meet its peers."""

    entry: Entry
    planned: Comparison  # its `declined` names the peers that must not run


class Fault(NamedTuple):
    """The worker can use the GPU no further, through the doing of one library."""

    who: str
    cause: str


def work(job: Job, matches: Sequence[Match]) -> Iterator[Doing | Comparison | Fault]:
    """A Comparison for each match in order, unless a Fault ends it. With no clock it only checks."""
    device = get_device(job.device)
    with device.current():
        stream = Stream()
        for match in matches:
            who = OURS
            try:
                for message in _compare(match, job, device, stream):
                    who = message.what if isinstance(message, Doing) else who
                    yield message
            except WrongResult as error:
                yield dataclasses.replace(match.planned, failure=_reason(error))
            except Exception as error:
                yield Fault(who, _reason(error))
                return


def _compare(match: Match, job: Job, device: Device, stream: Stream) -> Iterator[Doing | Comparison]:
    def doing(who: str) -> Doing:
        return Doing(OURS if who == OURS_WITHOUT_PDL else who, job.patience_seconds)

    def enter(name: str, graph: Replayable, tolerance: float) -> None:
        cleanup.callback(_close, graph)
        rotation.rehearse(stream, graph)
        rotation.case.judge(tolerance)
        graphs[name] = graph

    def twin(rotation: Rotation, stream: Stream) -> Replayable:
        kept.append(rotation.dequantized())
        return kept[-1].capture(stream, pdl=False)

    yield doing(OURS)
    entry, planned = match
    variants, declined = library.shipped().variants_on(device), dict(planned.declined)
    rotation = Rotation(entry.row.call(), device, job.effort)
    graphs: dict[str, Replayable] = {}
    kept: list[Rotation] = []  # whose arrays a graph reads
    with contextlib.ExitStack() as cleanup:
        if binder.pdl_is_on() and any(variants[name].kernel.pdl for name in planned.kernels):
            enter(OURS, rotation.capture(stream, variants.get(planned.variant)), 0)
        enter(OURS_WITHOUT_PDL, rotation.capture(stream, variants.get(planned.variant), pdl=False), 0)

        yield doing(FRAMEWORK)
        found = job.rivals_for(entry, device) if job.clock and FRAMEWORK not in declined else {}
        if rotation.call.packings:
            found = {OURS_IN_16_BITS: twin, **found}
        for name in (name for name in found if name not in declined):
            yield doing(name)
            try:
                enter(name, found[name](rotation, stream), PEER_TOLERANCE)
            except rivals.BrokenCapture:
                raise
            except Exception as error:
                # This raises if the peer's kernel has faulted, which ends the process's use of the GPU.
                streams.synchronize(device)
                declined[name] = _reason(error)

        samples: dict[str, list[float]] = defaultdict(list)
        for name in timing.interleave(list(graphs), job.effort.rounds):
            assert job.clock
            yield doing(name)
            samples[name].append(job.clock(stream, graphs[name], name) / len(rotation.calls))

    results = {name: timing.summarise(times) for name, times in samples.items()}
    yield dataclasses.replace(
        planned,
        checked=True,
        median_us={name: result.median_us for name, result in results.items()},
        spread_us={name: result.spread_us for name, result in results.items()},
        declined=declined,
    )


def _close(graph: Replayable) -> None:
    """After a fault this fails too, and its error would hide the first."""
    with contextlib.suppress(DriverError, RuntimeError):
        graph.close()


def _reason(error: Exception) -> str:
    if isinstance(error, WrongResult):
        return f"wrong: {error}"
    if isinstance(error, ModuleNotFoundError) and error.name:
        return f"{error.name} is not installed"
    return (str(error).strip() or type(error).__name__).splitlines()[0][:240]
