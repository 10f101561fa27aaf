"""How far the model's picks were from the fastest variants measured."""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from tilewright.measure.tuning.shortlist import Contest, Shortlist
from tilewright.runtime.measurements import Measurements

WORST_SHOWN = 5


class Verdict(NamedTuple):
    contest: Contest
    pick: str  # the model's first choice
    winner: str
    loss: float  # the pick's measured time over the winner's
    shipped_loss: float | None  # likewise, for its first choice among the shipped variants
    error: float  # of the pick's modelled time, relative to its measured one


def verdicts(shortlist: Shortlist, known: Measurements) -> Iterator[Verdict]:
    for contest in shortlist.contests:
        candidates = shortlist.candidates(contest)
        if times := {key: found.median_us for key in candidates if (found := shortlist.timing(key, known))}:
            pick, winner = next(iter(times)), min(times, key=times.__getitem__)
            shipped = next((key for key in times if key.variant in contest.shipped), None)
            modelled = candidates[pick].kernel.cost(contest.problem(), shortlist.gpu).seconds * 1e6
            yield Verdict(
                contest,
                pick.variant,
                winner.variant,
                times[pick] / times[winner],
                None if shipped is None else times[shipped] / times[winner],
                abs(modelled / times[pick] - 1),
            )


def report(shortlist: Shortlist, known: Measurements) -> Iterator[str]:
    by_op: dict[str, list[Verdict]] = defaultdict(list)
    for verdict in verdicts(shortlist, known):
        by_op[verdict.contest.op].append(verdict)
    for op, some in sorted(by_op.items()):
        yield f"{op}: {len(some)} rows timed on {known.gpu}. Over the fastest candidate,"
        yield f"  the model's pick took {_spread([one.loss for one in some])}"
        if losses := [one.shipped_loss for one in some if one.shipped_loss]:
            yield f"  its pick among the shipped variants took {_spread(losses)}"
        yield f"  its times were off by {statistics.median(one.error for one in some):.0%} (median)"
        for one in sorted(some, key=lambda one: -one.loss)[:WORST_SHOWN]:
            if one.pick != one.winner:
                yield f"    {one.loss:.2f}x at {one.contest.cells}: {one.pick} lost to {one.winner}"


def _spread(losses: list[float]) -> str:
    return f"{statistics.geometric_mean(losses):.3f}x (geometric mean), {max(losses):.2f}x at worst"
