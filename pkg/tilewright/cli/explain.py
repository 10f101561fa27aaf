"""Shows which kernel runs a workload row, and why."""

from __future__ import annotations

import argparse

from tilewright import registry
from tilewright.core.kernel import Problem, Workspace
from tilewright.core.row import Row
from tilewright.errors import ShapeError
from tilewright.hardware import GPUS, Gpu, gpu_named, tuning_target
from tilewright.runtime import library, selection, slow_paths
from tilewright.runtime.availability import is_available
from tilewright.runtime.cuda.device import get_device

RUNNERS_UP = 4


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "op",
        choices=registry.workload_samples(),
        help="linear is a matmul, and moe a grouped_matmul with form=moe",
    )
    parser.add_argument("cells", nargs="*", metavar="column=value", help="such as m=16 n=4096 dtype=bfloat16")
    parser.add_argument("--gpu", help=f"{', '.join(GPUS)} or one from GPUS=; by default this machine's first")


def run(options: argparse.Namespace) -> int:
    from tilewright.measure.workload import problems_of

    row = _parse(registry.workload_samples()[options.op].row, options.cells)
    problems = problems_of(row)
    gpu = gpu_named(options.gpu, library.shipped().gpus) if options.gpu else _default_gpu()
    print(f"{options.op} {row} on {gpu.identity}")
    if local := selection.local_tuning_of(library.shipped(), gpu):
        print(local, *(f"  {name} is barred: {failure}" for name, failure in local.barred.items()), sep="\n")
    for problem in problems:
        _explain(problem, gpu)
    return 0


def _parse(row: type[Row], words: list[str]) -> Row:
    cells: dict[str, str] = {}
    for word in words:
        column, equals, value = word.partition("=")
        if not equals or column.lower() not in row.columns() or column.lower() in cells:
            raise ShapeError(f"{word!r} must be column=value, once for any of {', '.join(row.columns())}")
        cells[column.lower()] = value
    return row.parse(cells)


def _default_gpu() -> Gpu:
    if is_available():
        return get_device(0).gpu
    archs = library.shipped().archs
    return (
        GPUS["h100"]
        if any(arch.runs_on(GPUS["h100"].capability) for arch in archs)
        else tuning_target(archs[0])
    )


def _explain(problem: Problem, gpu: Gpu) -> None:
    shipped = library.shipped()
    variants = shipped.variants(shipped.arch_for(gpu)).values()
    best, *others = selection.rank(problem, gpu, variants)
    for launch in best.variant.kernel.launches(problem, gpu, Workspace(0)):
        kernel = launch.kernel
        print(f"runs {kernel.name}: {launch.blocks} blocks of {kernel.threads} threads")
    if not best.price.is_modelled:
        print(f"because it is the fastest measured on {gpu.product}: {best.price.microseconds:.1f} us")
    else:
        print(
            f"because it is the fastest modelled of the {1 + len(others)} shipped variants that can take it"
        )
    for choice in (best, *others[:RUNNERS_UP]):
        name, (seconds, waves, bound) = choice.variant.kernel.name, choice.price.cost
        print(f"  {name:<50} modelled {seconds * 1e6:9.1f} us {waves:7.2f} waves, bound by {bound}")
    if slow := slow_paths.find(problem, gpu, best, variants):
        label = "PerformanceWarning" if slow_paths.is_sizeable(problem, best) else "too small for a warning"
        print(f"{label}: it {slow_paths.describe(slow, best)}")
