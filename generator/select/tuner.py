"""Keeps the few variants that between them come close to the best on every problem of a workload."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilewright.core.kernel import Kernel, Problem
from tilewright.core.nominal import nominal
from tilewright.core.space import MOST_TUNED, Group
from tilewright.hardware import MMA_SYNC, Gpu


class Goal(NamedTuple):
    """The tuner stops once the kept variants are this close to the best in the whole space."""

    mean: float = 1.005
    worst: float = 1.05


# By family. For mma.sync the model was fitted to nothing, so its small differences are not worth a cubin.
# Blackwell's has twice the error of Hopper's, so it may stay twice as far.
GOALS = {"wgmma": Goal(), "tcgen05": Goal(1.01, 1.15), MMA_SYNC: Goal(1.02, 1.3)}
# A larger workload is thinned to this many problems for the choice of variants.
MOST_PROBLEMS = 600
# A variant that was not timed on a measured problem is taken to lose by at least this much.
UNMEASURED_PENALTY = 1.1
# How much slower than the best a problem counts while no kept variant takes it.
UNCOVERED = 1e3

Matrix = NDArray[np.float64]
# Microseconds, by problem key and then variant name.
Measured = Mapping[str, Mapping[str, float]]


class Distance(NamedTuple):
    """A workload's time over the best time in the whole space."""

    mean: float  # geometric
    worst: float


class Step(NamedTuple):
    """A kept group, and where the workload stands once it has joined those before it."""

    group: Group
    reason: str
    distance: Distance | None  # None while problems are uncovered, or if there are none
    uncovered: int = 0  # problems that only variants not kept so far can take


@dataclass(frozen=True)
class Selection:
    candidates: int
    steps: list[Step]

    @property
    def kernels(self) -> list[Kernel[Any]]:
        return [kernel for step in self.steps for kernel in step.group]


def seconds_for(problem: Problem, groups: Sequence[Group], gpu: Gpu, measured: Measured) -> Matrix:
    """Each group's time, or infinity. Where there are timings, they overrule and rescale the model."""
    timed = measured.get(problem.key, {}) if measured else {}
    typical = nominal(problem)
    modelled, known = np.full(len(groups), math.inf), np.full(len(groups), math.nan)
    for index, group in enumerate(groups):
        for kernel in group:
            if kernel.refusal(problem, gpu) is None:
                modelled[index] = kernel.cost(typical, gpu).seconds
                known[index] = timed.get(kernel.name, math.nan) * 1e-6
                break
    is_known = ~np.isnan(known)
    if not is_known.any():
        return modelled
    scaled = modelled * np.median(known[is_known] / modelled[is_known])
    return np.where(is_known, known, np.maximum(scaled, np.nanmin(known) * UNMEASURED_PENALTY))


def thin(problems: Sequence[Problem], measured: Measured) -> Counter[Problem]:
    """Distinct problems with their weights. Of too many, one speaks for its neighbours in size."""
    counts = Counter(problems)
    if len(counts) <= MOST_PROBLEMS:
        return counts
    kept = Counter({problem: count for problem, count in counts.items() if problem.key in measured})
    # Keys that differ in more than their numbers need different kernels, so each such kind is thinned apart.
    kinds: dict[str, list[Problem]] = {}
    for problem in sorted(counts.keys() - kept.keys(), key=lambda one: (one.flops, one.key)):
        kinds.setdefault(" ".join(word for word in problem.key.split() if not word[0].isdigit()), []).append(
            problem
        )
    stride = math.ceil(len(counts) / MOST_PROBLEMS)
    for kind in kinds.values():
        for start in range(0, len(kind), stride):
            neighbours = kind[start : start + stride]
            kept[neighbours[len(neighbours) // 2]] = sum(counts[problem] for problem in neighbours)
    return kept


def select(
    problems: Sequence[Problem],
    groups: Sequence[Group],
    required: Mapping[Group, str],
    gpu: Gpu,
    measured: Measured,
    goal: Goal = GOALS["wgmma"],
    most_tuned: int = MOST_TUNED,
) -> Selection:
    """To the `required` groups, adds whichever lowers the geometric mean most, until it is close."""
    groups = list(dict.fromkeys([*required, *groups]))
    counts = thin(problems, measured)
    seconds = np.array([seconds_for(problem, groups, gpu, measured) for problem in counts]).reshape(
        -1, len(groups)
    )
    coverable = np.isfinite(seconds).any(axis=1)
    seconds, weights = seconds[coverable], np.array(list(counts.values()), float)[coverable]
    if not len(seconds):
        return Selection(len(groups), [Step(group, reason, None) for group, reason in required.items()])
    ratios = seconds / seconds.min(axis=1, keepdims=True)
    losses = np.log(np.minimum(ratios, UNCOVERED))
    weights /= weights.sum()

    def distance(kept: Sequence[int]) -> tuple[float, float]:
        best = losses[:, kept].min(axis=1, initial=math.log(UNCOVERED))
        return math.exp(weights @ best), math.exp(best.max())

    def is_close(kept: Sequence[int]) -> bool:
        mean, worst = distance(kept)
        return mean <= goal.mean and worst <= goal.worst

    kept = list(range(len(required)))
    while len(kept) < len(required) + most_tuned and not is_close(kept):
        best = losses[:, kept].min(axis=1, initial=math.log(UNCOVERED))
        kept.append(int((weights @ np.minimum(losses, best[:, None])).argmin()))

    # An early pick is a compromise, which later ones may have made needless.
    for index in kept[len(required) :]:
        others = [other for other in kept if other != index]
        if is_close(others) or distance(others) == distance(kept):
            kept = others

    steps: list[Step] = []
    uncovered, reached = len(ratios), None
    for count, index in enumerate(kept, start=1):
        best = ratios[:, kept[:count]].min(axis=1)
        were_uncovered, uncovered = uncovered, int(np.isinf(best).sum())
        before, reached = (
            reached,
            None if uncovered else Distance(math.exp(weights @ np.log(best)), best.max()),
        )
        if before and reached:
            gain = f"saves {1 - reached.mean / before.mean:.1%}"
        else:
            gain = f"covers {were_uncovered - uncovered} more" if were_uncovered > uncovered else "is faster"
        steps.append(Step(groups[index], required.get(groups[index], gain), reached, uncovered))
    return Selection(len(groups), steps)


def unite(
    first: Selection, second: Selection, problems: Sequence[Problem], gpu: Gpu, measured: Measured
) -> dict[Group, str]:
    """All of the first selection's groups, and those of the second that still win one of its problems."""
    kept = {step.group: step.reason for step in first.steps}
    further = {step.group: step.reason for step in second.steps if step.group not in kept}
    groups = [*kept, *further]
    # Every problem counts here, since thinning could hide the only one that a group wins.
    winners = {groups[seconds_for(one, groups, gpu, measured).argmin()] for one in set(problems) if further}
    return kept | {group: f"{reason} on your rows" for group, reason in further.items() if group in winners}
