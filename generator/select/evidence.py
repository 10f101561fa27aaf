"""Which stored measurements hold for today's kernels."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from generator.compile import compiler
from generator.compile.render import TEMPLATES, render
from generator.compile.toolchain import Toolchain, toolchain_for
from tilewright.core.kernel import Kernel
from tilewright.runtime.library import Timing
from tilewright.runtime.measurements import BY_SOURCE, Measurements, code_of, source_of


class Today(NamedTuple):
    """How kernels are built now, and so which hashes a line of measurements must have to be of them."""

    tools: Toolchain | None = None  # by default, CUDA 13's
    cache: Path = compiler.CACHE
    templates: Path = TEMPLATES

    def codes(self, kernels: Iterable[Kernel[Any]]) -> dict[str, str]:
        """By name. It compiles them; one that no longer builds has none."""
        launched = {kernel.name: (kernel, *kernel.auxiliaries) for kernel in kernels}
        if not launched:
            return {}
        each = {kernel for some in launched.values() for kernel in some}
        found = compiler.machine_codes(each, self.tools or toolchain_for("13"), self.cache, self.templates)
        return {
            name: code_of(found[kernel] for kernel in some)
            for name, some in launched.items()
            if all(kernel in found for kernel in some)
        }

    def sources(self, kernels: Iterable[Kernel[Any]]) -> dict[str, str]:
        return {
            kernel.name: source_of(
                render(one, self.templates).digest for one in (kernel, *kernel.auxiliaries)
            )
            for kernel in kernels
        }


TODAY = Today()


class Evidence:
    """One GPU's results for these kernels.

    A timing counts only for the code that it was taken from. A failure counts against any code of its
    variant, until a run mends it, and against the code that failed for good.
    """

    def __init__(
        self, measurements: Measurements, kernels: Iterable[Kernel[Any]], today: Today = TODAY
    ) -> None:
        by_name = {kernel.name: kernel for kernel in kernels}
        results = {key: result for key, result in measurements.results.items() if key.variant in by_name}
        # Only a variant with a line that depends on its code is compiled.
        open_questions = [key for key, result in results.items() if result.ok or result.mended_by]
        hashes = (
            today.codes({by_name[key.variant] for key in open_questions if BY_SOURCE not in key.code}),
            today.sources({by_name[key.variant] for key in open_questions if BY_SOURCE in key.code}),
        )

        self.gpu = measurements.gpu
        self.microseconds: dict[str, dict[str, float]] = defaultdict(dict)  # by problem, then variant
        self.failures: dict[str, str] = {}  # by variant
        self.stale = 0  # timings of other code, which no newer one has replaced
        for key, result in results.items():
            codes = [found[key.variant] for found in hashes if key.variant in found]
            if not result.ok:
                if key.code in codes or not result.mended_by:
                    self.failures[key.variant] = f"{result.outcome} on {key.problem} ({self.gpu})"
            elif timing := measurements.timing(key.problem, key.variant, codes):
                self.microseconds[key.problem][key.variant] = timing.median_us
            else:
                self.stale += 1

    def winners(self, shipped: set[str]) -> dict[str, Timing]:
        found = {}
        for problem, times in self.microseconds.items():
            if present := [(time, name) for name, time in times.items() if name in shipped]:
                time, name = min(present)
                found[problem] = Timing(name, time)
        return found
