"""What the file that TILEWRIGHT_MEASUREMENTS names says of one GPU and of the installed kernels."""

from __future__ import annotations

import functools
import warnings
from collections import defaultdict
from collections.abc import Collection, Iterable
from pathlib import Path

from tilewright.core.kernel import Problem
from tilewright.errors import Error
from tilewright.hardware import Gpu
from tilewright.runtime import measurements
from tilewright.runtime.library import MEASUREMENTS_VARIABLE, Library, Timing, Variant


class LocalTuning:
    """A line counts only on the GPU and for the machine code that it was taken from."""

    def __init__(self, path: Path, library: Library, gpu: Gpu) -> None:
        self.source = f"{MEASUREMENTS_VARIABLE}={path}"
        self.barred: dict[str, str] = {}  # each variant's failure, by its name
        self.unapplied = ""  # what does not count, and why
        self._microseconds: dict[str, dict[str, float]] = defaultdict(dict)  # by problem, then variant
        try:
            found = measurements.load_file(path)
        except Error as error:
            raise Error(f"{MEASUREMENTS_VARIABLE}: {error}") from None
        if found.gpu == gpu.identity:
            self._apply(found, library.variants(library.arch_for(gpu)))
        else:
            self.unapplied = f"it was measured on {found.gpu}, and is not applied to {gpu.identity}"

    def _apply(self, found: measurements.Measurements, variants: dict[str, Variant]) -> None:
        named = {key.variant for key in found.results} & variants.keys()
        codes = {name: measurements.codes_of(variants[name]) for name in named}
        current = set()
        # Backwards, so that a line of format 2 overrules the same code's line of format 1.
        for key, result in sorted(found.results.items(), reverse=True):
            if key.code in codes.get(key.variant, ()):
                current.add((key.problem, key.variant))
                if result.ok:
                    self._microseconds[key.problem][key.variant] = result.median_us
                else:
                    self.barred[key.variant] = f"{result.outcome} on {key.problem}"
        # Nothing is amiss where a line has been measured again, or is of a candidate that never shipped.
        stale = sum(
            (key.problem, key.variant) not in current
            and (key.variant in variants or key.problem not in self._microseconds)
            for key in found.results
        )
        if stale:
            self.unapplied = (
                f"{stale} of its {len(found.results)} lines are for other machine code, and are not applied"
            )

    @property
    def timed_problems(self) -> Collection[str]:
        return self._microseconds

    def timing(self, problem: Problem, among: Iterable[Variant]) -> Timing | None:
        """The fastest of these that was timed on the problem."""
        times = self._microseconds.get(problem.key, {})
        timed = (Timing(name, times[name]) for one in among if (name := one.kernel.name) in times)
        return min(timed, key=lambda timing: timing.microseconds, default=None)

    def __str__(self) -> str:
        applied = f"{len(self._microseconds)} problem(s) timed, {len(self.barred)} variant(s) barred"
        return "; ".join(filter(None, [f"{self.source}: {applied}", self.unapplied]))


@functools.cache
def load(path: Path, library: Library, gpu: Gpu) -> LocalTuning:
    tuning = LocalTuning(path, library, gpu)
    if tuning.unapplied:
        advice = "run `python -m tilewright tune` with this wheel on this GPU"
        warnings.warn(f"{tuning.source}: {tuning.unapplied}; {advice}", RuntimeWarning, stacklevel=1)
    return tuning
