"""Which stored measurements still hold for today's kernels."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from generator.compile.render import TEMPLATES, render
from generator.select.measurements import Measurements, source_of
from tilewright.core.kernel import Kernel
from tilewright.runtime.library import Timing


class Evidence:
    """One GPU's results for these kernels, leaving out those taken from other source."""

    def __init__(
        self, measurements: Measurements, kernels: Iterable[Kernel[Any]], templates: Path = TEMPLATES
    ) -> None:
        by_name = {kernel.name: kernel for kernel in kernels}

        @functools.cache
        def source_now(name: str) -> str:
            launched = (by_name[name], *by_name[name].auxiliaries)
            return source_of(render(kernel, templates).digest for kernel in launched)

        self.gpu = measurements.gpu
        self.microseconds: dict[str, dict[str, float]] = defaultdict(dict)  # by problem, then variant
        self.failures: dict[str, str] = {}  # by variant
        self.stale = 0
        for key, result in measurements.results.items():
            if key.variant not in by_name:
                continue
            if key.source != source_now(key.variant):
                self.stale += 1
            elif result.ok:
                self.microseconds[key.problem][key.variant] = result.median_us
            else:
                self.failures[key.variant] = f"{result.outcome} on {key.problem} ({self.gpu})"

    def winners(self, shipped: set[str]) -> dict[str, Timing]:
        found = {}
        for problem, times in self.microseconds.items():
            if present := [(time, name) for name, time in times.items() if name in shipped]:
                time, name = min(present)
                found[problem] = Timing(name, time)
        return found
