"""--rebuild: from an edit in the checkout to that variant compiled, gated, checked and timed."""

from __future__ import annotations

import json
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import tilewright
from generator import BUILD, ROOT
from gpu_check import rebuild, steps
from gpu_check.machine import Finished, Machine
from gpu_check.steps import MEASURED, PASSED, SKIPPED, Outcome, Step, by_status
from tilewright.measure.bench.results import OURS_WITHOUT_PDL

BUNDLED_PACKAGE = Path(tilewright.__file__).parent


class Tree:
    """A copy of the project's source, as a package that has the bundle's C modules and a few kernels."""

    def __init__(self, root: Path, work: Path, cache: Path) -> None:
        self.root, self.work, self._cache = root, work, cache
        self._package = work / "site/tilewright"
        self.findings: dict[str, Any] = {}  # what rebuild.py says of the kernels

    def on(self, machine: Machine) -> Machine:
        return machine.using(self.root, self._package.parent)

    def rebuild(self, machine: Machine, names: Sequence[str]) -> Finished:
        shutil.rmtree(self._package, ignore_errors=True)
        shutil.copytree(
            self.root / "pkg/tilewright", self._package, ignore=shutil.ignore_patterns("__pycache__")
        )
        for module in BUNDLED_PACKAGE.rglob("*.so"):
            shutil.copy(module, self._package / module.relative_to(BUNDLED_PACKAGE))
        cubins = self._package / "cubins"
        options = ("--bundled", BUNDLED_PACKAGE / "cubins", "--output", cubins, "--cache", self._cache)
        finished = self.on(machine).python("gpu_check.rebuild", *options, "--", *names)
        if finished.status == 0:
            self.findings = json.loads((cubins / rebuild.FINDINGS).read_text(encoding="utf-8"))
        return finished


class Round:
    """The bundle's own source is compiled by the same nvcc, so that only the edit sets the two apart."""

    def __init__(self, checkout: Path, names: Sequence[str]) -> None:
        self._names, cache = names, checkout / "build/cache/kernels"
        self._edited, self._unedited = (
            Tree(checkout, BUILD / "edited", cache),
            Tree(ROOT, BUILD / "unedited", cache),
        )

    def steps(self) -> list[Step]:
        return [
            Step("rebuild", self.rebuild, 1, is_vital=True),
            Step("variants", self.check, 1, is_vital=True),
            Step("chain", lambda machine: steps.probe("chain", self._edited.on(machine)), 0.1, is_vital=True),
            Step("benchmark", self.benchmark, 1, is_vital=True),
            Step("unedited", self.compare, 1),
        ]

    def rebuild(self, machine: Machine) -> Outcome:
        finished = self._edited.rebuild(machine, self._names)
        if finished.status != 0:
            return by_status(finished, detail=finished.output.strip())
        found = self._edited.findings
        return Outcome(
            PASSED, "\n  ".join([f"compiled by {found['toolchain']}, and gated", *found["counts"]])
        )

    def check(self, machine: Machine) -> Outcome:
        machine = self._edited.on(machine)
        machine.variants = self._edited.findings["named"]
        return steps.variants(machine)

    def _bench(self, tree: Tree, machine: Machine, folder: Path, *options: str) -> Outcome:
        found = self._edited.findings
        if not (rows := machine.rows or [f"--row={row}" for row in found["rows"]]):
            return Outcome(SKIPPED, "it takes no row of the default workload: give one with --row")
        pins = (f"--variant={name}" for name in found["variants"])
        return steps.bench(tree.on(machine), folder, *rows, *pins, *options)

    def benchmark(self, machine: Machine) -> Outcome:
        status, detail = self._bench(self._edited, machine, machine.results, "--fresh")
        times = describe_times(machine.results) if status == MEASURED else ()
        return Outcome(status, "\n  ".join([detail, *times]))

    def compare(self, machine: Machine) -> Outcome:
        edited, unedited = self._edited, self._unedited
        if unedited.rebuild(machine, edited.findings["variants"]).status != 0:
            return Outcome(SKIPPED, "the bundle's source does not build that variant")
        if unedited.findings["machine_codes"] == edited.findings["machine_codes"]:
            return Outcome(SKIPPED, "the bundle's source compiles to the very same machine code")
        # Its results stay in the unpacked bundle, so only the first round has to time it.
        folder = unedited.work / "bench"
        status, detail = self._bench(unedited, machine, folder)
        times = describe_times(folder, edited=machine.results) if status == MEASURED else ()
        return Outcome(status, "\n  ".join([detail, *unedited.findings["counts"], *times]))


def _medians(folder: Path) -> dict[str, dict[str, float]]:
    rows = steps.bench_results(folder).get("rows", [])
    return {
        f"{row['op']} {row['row']} on {row['variant']}": row["median_us"] for row in rows if row["median_us"]
    }


def describe_times(folder: Path, edited: Path | None = None) -> Iterator[str]:
    """A line for each row. Given the edited variant's results too, it says how much faster that is."""
    others = _medians(edited) if edited else {}
    for row, medians in _medians(folder).items():
        line = f"{row}: " + ", ".join(f"{who} {us:.1f} us" for who, us in medians.items())
        if row in others:
            speed = medians[OURS_WITHOUT_PDL] / others[row][OURS_WITHOUT_PDL]
            line += f"; the edit is {speed:.3f}x as fast, without PDL"
        yield line
