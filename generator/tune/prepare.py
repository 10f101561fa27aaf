"""make shortlist: compiles the variants that the model likes best on each workload row. It needs no GPU."""

from __future__ import annotations

import heapq
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from generator import BuildError, commandline
from generator.compile import compiler
from generator.compile.publish import publish
from generator.compile.toolchain import Toolchain
from generator.select import shipping, tuner
from generator.select.evidence import Today
from generator.tune import shortlist
from tilewright import registry
from tilewright.core.kernel import Kernel, Problem
from tilewright.errors import Error
from tilewright.hardware import Arch, Gpu, best_arch, tuning_target
from tilewright.measure.tuning.shortlist import Contest, shuffled_order
from tilewright.measure.workload import Entry
from tilewright.runtime import measurements
from tilewright.runtime.cuda.device import get_device
from tilewright.runtime.measurements import Key

# For each row: the model's best of the whole space, and its best of those that ship.
FROM_SPACE, FROM_SHIPPED = 6, 3


def contests_for(
    entries: Sequence[Entry],
    space: Sequence[Kernel[Any]],
    shipped: Sequence[Kernel[Any]],
    gpu: Gpu,
    failed: Collection[Key] = (),
) -> Iterator[Contest]:
    """A variant that has `failed` on a row stays a candidate there, since only a pass there mends it."""
    # A row is timed as a whole, so its time belongs to a problem only if it has no other.
    rows = {entry.problems[0]: entry for entry in entries if len(entry.problems) == 1}
    names = {kernel.name for kernel in space}
    retries = {
        problem: {key.variant for key in failed if key.problem == problem.key} & names for problem in rows
    }
    chosen = dict.fromkeys([*tuner.thin(list(rows), {}), *filter(retries.get, rows)])
    for problem in sorted(chosen, key=shuffled_order):
        incumbents = _best(problem, shipped, gpu, FROM_SHIPPED)
        if candidates := sorted({*incumbents, *_best(problem, space, gpu, FROM_SPACE), *retries[problem]}):
            yield Contest(rows[problem].op, str(rows[problem].row), candidates, incumbents)


def _best(problem: Problem, kernels: Iterable[Kernel[Any]], gpu: Gpu, count: int) -> list[str]:
    able = (kernel for kernel in kernels if kernel.refusal(problem, gpu) is None)
    priced = ((kernel.cost(problem, gpu).seconds, kernel.name) for kernel in able)
    return [name for _, name in heapq.nsmallest(count, priced)]


def prepare(
    targets: dict[Arch, Gpu], entries: Sequence[Entry], measured: Path, tools: Toolchain, output: Path
) -> str:
    known = measurements.load([measured]).values()
    contests, wanted = {}, set()
    for arch, gpu in targets.items():
        groups = (group for space in registry.spaces().values() for group in space.valid_groups(arch))
        space = [kernel for group in groups for kernel in group]
        shipped = shipping.decide(arch, entries, known, today=Today(tools), refuse_failed=False).kernels
        failed = [key for one in known for key, failure in one.failures().items() if not failure.mended_by]
        contests[arch.name] = list(contests_for(entries, space, shipped, gpu, failed))
        names = {name for contest in contests[arch.name] for name in contest.candidates}
        wanted |= {kernel for kernel in (*space, *shipped) if kernel.name in names}
    if not wanted:
        raise BuildError("no kernel takes any row of this workload, so there is nothing to time")
    wanted |= {auxiliary for kernel in wanted for auxiliary in kernel.auxiliaries}

    publish(output, compiler.compile_all(wanted, tools), tools)
    shortlist.save_contests(output, contests)
    return f"{len(wanted)} candidates for {sum(map(len, contests.values()))} rows are in {output}"


def _local_gpu() -> Gpu | None:
    try:
        return get_device(0).gpu
    except Error:
        return None


def _targets(archs: Sequence[Arch], are_named: bool) -> dict[Arch, Gpu]:
    """The named architectures; or else that of this machine's GPU; or else all."""
    gpu = _local_gpu()
    native = gpu and best_arch(archs, gpu.capability)
    chosen = [native] if native and not are_named else archs
    return {arch: gpu if gpu and arch is native else tuning_target(arch) for arch in chosen}


def main() -> None:
    options = commandline.parser_for(__doc__).parse_args()
    tools, archs, entries = commandline.choices_of(options)
    targets = _targets(archs, bool(options.archs))
    print(prepare(targets, entries, options.measurements, tools, shortlist.DEFAULT))


if __name__ == "__main__":
    commandline.run(main)
