"""The variants worth timing on each workload row: a library of cubins, with a list of rows beside it."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from generator import BUILD, BuildError, files
from generator.inputs import own_kernels
from generator.select.measurements import Key, Measurements, Result, code_of, source_of
from tilewright import registry
from tilewright.core.call import Call
from tilewright.core.kernel import Problem
from tilewright.hardware import Gpu
from tilewright.runtime.library import Library, Variant

DEFAULT = BUILD / "shortlist"
ROWS = "rows.json"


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


def save_contests(folder: Path, by_arch: Mapping[str, Sequence[Contest]]) -> None:
    files.write_file(folder / ROWS, json.dumps(by_arch, indent=1) + "\n")


class Shortlist:
    """As one GPU sees it."""

    def __init__(self, folder: Path, gpu: Gpu) -> None:
        if not (folder / ROWS).exists():
            raise BuildError(f"there is no shortlist in {folder}: run `make shortlist`")
        own_kernels.adopt_those_beside(folder)
        library = Library(folder)
        if not any(arch.runs_on(gpu.capability) for arch in library.archs):
            raise BuildError(
                f"the shortlist is for {', '.join(map(str, library.archs))}, which {gpu.product} does not "
                "run: run `make shortlist` here, or with this GPU's ARCHS"
            )
        arch = library.arch_for(gpu)
        self.gpu, self._variants = gpu, library.variants(arch)
        rows = json.loads((folder / ROWS).read_text(encoding="utf-8"))[arch.name]
        self.contests = [Contest(*row) for row in rows]

    def candidates(self, contest: Contest) -> dict[Key, Variant]:
        """Those that this GPU can run, in the model's order."""
        problem = contest.problem()
        named = (self._variants[name] for name in contest.candidates)
        able = [variant for variant in named if variant.kernel.refusal(problem, self.gpu) is None]
        able.sort(key=lambda variant: variant.kernel.cost(problem, self.gpu).seconds)
        return {Key(problem.key, one.kernel.name, self.codes(one.kernel.name)[0]): one for one in able}

    def codes(self, name: str) -> tuple[str, str]:
        """What a variant goes by in measurements: its code, and its source for the lines of format 1."""
        kernel = self._variants[name].kernel
        builds = [self._variants[one.name].build for one in (kernel, *kernel.auxiliaries)]
        return code_of(build.machine_code for build in builds), source_of(build.source for build in builds)

    def timing(self, key: Key, known: Measurements) -> Result | None:
        return known.timing(key.problem, key.variant, self.codes(key.variant))
