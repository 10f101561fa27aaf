"""Compiles and gates the variants of a name with this machine's nvcc, and picks rows that suit them.

It runs on the source whose templates and descriptions are to be used: a checkout's, or the bundle's.
"""

from __future__ import annotations

import argparse
import difflib
import json
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from generator import WORKLOADS, BuildError, commandline
from generator.compile import compiler, sass, toolchain
from generator.compile.compiled import Compiled
from generator.compile.publish import publish
from tilewright import registry
from tilewright.core.kernel import Kernel, Problem, Workspace
from tilewright.hardware import Gpu
from tilewright.measure import workload
from tilewright.runtime.cuda.device import get_device
from tilewright.runtime.library import Library

FINDINGS = "rebuilt.json"
MOST_VARIANTS, MOST_LISTED, ROWS_EACH = 4, 40, 4


def names_matching(text: str, names: Collection[str]) -> list[str]:
    if text in names:
        return [text]
    matching = sorted(name for name in names if text in name)
    if not matching:
        nearest = difflib.get_close_matches(text, names, n=5, cutoff=0)
        raise BuildError("\n  ".join([f"no variant has {text!r} in its name; the nearest are", *nearest]))
    if len(matching) > MOST_VARIANTS:
        problem = (
            f"{len(matching)} variants have {text!r} in their names; name {MOST_VARIANTS} at most, such as"
        )
        raise BuildError("\n  ".join([problem, *matching[:MOST_LISTED]]))
    return matching


class Advisor:
    """The cost model's view of the default workload, on this GPU."""

    def __init__(self, space: Sequence[Kernel[Any]], gpu: Gpu) -> None:
        self._space, self._gpu = space, gpu
        entries = (entry for entry in workload.read([WORKLOADS]) if len(entry.problems) == 1)
        self._rows = {entry.problems[0]: f"{entry.op} {entry.row}" for entry in entries}

    def _takes(self, kernel: Kernel[Any], problem: Problem) -> bool:
        return kernel.op == problem.op and not kernel.refusal(problem, self._gpu)

    def _launches(self, owner: Kernel[Any], problem: Problem, kernel: Kernel[Any]) -> bool:
        launches = (
            owner.launches(problem, self._gpu, Workspace(slot=0)) if self._takes(owner, problem) else []
        )
        return any(launch.kernel == kernel for launch in launches)

    def _best(self, problem: Problem) -> Kernel[Any] | None:
        able = (kernel for kernel in self._space if self._takes(kernel, problem))
        return min(able, key=lambda kernel: kernel.cost(problem, self._gpu).seconds, default=None)

    def checker_of(self, kernel: Kernel[Any]) -> Kernel[Any]:
        """Itself; or, for an auxiliary kernel, a variant that launches it in one of the cases of `check`."""
        for owner in (one for one in self._space if kernel in one.auxiliaries):
            calls = registry.samples_of(owner.op).cases(owner, self._gpu)
            problems = (problem for call in calls for problem in call.lower().problems)
            if any(self._launches(owner, problem, kernel) for problem in problems):
                return owner
        return kernel

    def owner_of(self, kernel: Kernel[Any]) -> Kernel[Any]:
        """Itself; or, for an auxiliary kernel, a variant that launches it on some row, if there is one."""
        for problem in () if kernel in self._space else self._rows:
            if (best := self._best(problem)) and self._launches(best, problem, kernel):
                return best
        return self.checker_of(kernel)

    def rows_for(self, kernel: Kernel[Any], owner: Kernel[Any]) -> list[str]:
        """Of those that launch it, the ones on which its owner comes nearest to the best of the space."""
        lags = {}
        for problem, row in self._rows.items():
            if self._launches(owner, problem, kernel):
                own, best = (
                    one.cost(problem, self._gpu).seconds for one in (owner, self._best(problem) or owner)
                )
                lags[row] = own / best, -problem.flops
        return sorted(lags, key=lags.__getitem__)[:ROWS_EACH]


def counts_of(compiled: Compiled) -> str:
    loop = sass.main_loop(compiled.code)
    in_loop = f", main loop of {loop} other instructions" if loop else ""
    return f"{compiled.kernel.name}: {compiled.registers} registers{in_loop}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("names", nargs="+")
    parser.add_argument("--bundled", type=Path, required=True, help="the bundle's cubins, for their GPUs")
    parser.add_argument("--output", type=Path, required=True, help="the folder to replace")
    parser.add_argument("--cache", type=Path, required=True)
    options = parser.parse_args()
    gpu = get_device(0).gpu
    arch = Library(options.bundled).arch_for(gpu)
    space = [one for op in registry.spaces().values() for group in op.valid_groups(arch) for one in group]
    known = {one.name: one for kernel in space for one in (kernel, *kernel.auxiliaries)}
    named = [known[name] for text in options.names for name in names_matching(text, known)]
    advisor = Advisor(space, gpu)
    owners = {kernel: advisor.owner_of(kernel) for kernel in named}

    tools = toolchain.installed_toolchain()
    compiled = compiler.compile_all([*owners.values(), *map(advisor.checker_of, named)], tools, options.cache)
    publish(options.output, compiled, tools)
    findings = {
        "toolchain": tools.name,
        "named": [kernel.name for kernel in owners],
        "variants": sorted({owner.name for owner in owners.values()}),
        "rows": list(dict.fromkeys(row for pair in owners.items() for row in advisor.rows_for(*pair))),
        "machine_codes": {one.kernel.name: one.machine_code for one in compiled},
        "counts": list(map(counts_of, compiled)),
    }
    (options.output / FINDINGS).write_text(json.dumps(findings), encoding="utf-8")


if __name__ == "__main__":
    commandline.run(main)
