"""The variants worth timing on each workload row."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

from tilewright import registry
from tilewright.core.call import Call
from tilewright.core.kernel import Problem
from tilewright.hardware import Gpu
from tilewright.runtime.library import Library, Variant
from tilewright.runtime.measurements import Key, Measurements, Result, codes_of


class Contest(NamedTuple):
    """One row and its candidates."""

    op: str
    cells: str  # as `explain` takes them
    candidates: Sequence[str]
    shipped: Sequence[str]  # those of them that `make generate` keeps

    def __str__(self) -> str:
        return f"{self.op} {self.cells}"

    def call(self) -> Call:
        cells = dict(word.split("=") for word in self.cells.split())
        return registry.workload_samples()[self.op].row.parse(cells).call()

    def problem(self) -> Problem:
        (problem,) = self.call().lower().problems
        return problem


def shuffled_order(problem: Problem) -> bytes:
    """A key to sort by, so that a run which is cut short has seen some of everything."""
    return hashlib.sha256(problem.key.encode()).digest()


class Shortlist:
    """Rows with their candidates, as one GPU sees them."""

    def __init__(self, library: Library, gpu: Gpu, contests: Sequence[Contest]) -> None:
        self.gpu, self.contests = gpu, contests
        self._variants = library.variants(library.arch_for(gpu))

    def candidates(self, contest: Contest) -> dict[Key, Variant]:
        """Those that this GPU can run, in the model's order."""
        problem = contest.problem()
        named = (self._variants[name] for name in contest.candidates)
        able = [variant for variant in named if variant.kernel.refusal(problem, self.gpu) is None]
        able.sort(key=lambda variant: variant.kernel.cost(problem, self.gpu).seconds)
        return {Key(problem.key, one.kernel.name, self.codes(one.kernel.name)[0]): one for one in able}

    def codes(self, name: str) -> tuple[str, str]:
        return codes_of(self._variants[name])

    def timing(self, key: Key, known: Measurements) -> Result | None:
        return known.timing(key.problem, key.variant, self.codes(key.variant))
