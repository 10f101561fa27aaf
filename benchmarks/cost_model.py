"""Compares the cost model of a GPU's family with published cuBLAS latencies, and fits its constants.

The table is a CSV file, gzipped or not, with the columns m, n, k and latency_us of bfloat16 linear layers.
"""

from __future__ import annotations

import argparse
import csv
import gzip
import itertools
import random
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tilewright import registry
from tilewright.core.cost import CONSTANTS, Constants
from tilewright.core.kernel import Kernel, Problem
from tilewright.dtypes import BFLOAT16
from tilewright.hardware import ARCHS, Arch, Gpu, gpu_named
from tilewright.ops.matmul.kernel import Matmul
from tilewright.ops.matmul.samples import MatmulRow
from tilewright.runtime import library, selection

FITTED = ("launch_seconds", "tensor_efficiency", "dram_efficiency", "l2_efficiency")
FIT_SHAPES, TEST_SHAPES = 400, 1000
# While fitting, a shape's best variant is sought among those that were best at the start.
SHORTLIST = 6
# The last m of each band, and how many of its shapes are priced.
BANDS, BAND_SHAPES = (16, 64, 128, 256, 512, 1024, 4096, 32768), 200


class Shape(NamedTuple):
    m: int
    problem: Problem
    seconds: float
    kernels: list[Kernel[Any]]


def read_table(path: Path) -> list[tuple[int, int, int, float]]:
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt") as file:
        table = {
            (int(row["m"]), int(row["n"]), int(row["k"])): float(row["latency_us"]) * 1e-6
            for row in csv.DictReader(file)
        }
    rows = [(*sizes, seconds) for sizes, seconds in sorted(table.items())]
    random.Random(0).shuffle(rows)
    return rows


def arch_of(gpu: Gpu) -> Arch:
    return ARCHS[gpu.target]


def problem_of(m: int, n: int, k: int) -> Problem:
    return MatmulRow(m=m, n=n, k=k).call().lower().problems[0]


def shortlisted(rows: Sequence[tuple[int, int, int, float]], gpu: Gpu) -> list[Shape]:
    groups = registry.spaces()["matmul"].valid_groups(arch_of(gpu))
    kernels = [one for one, *_ in groups if isinstance(one, Matmul) and one.mainloop.family == gpu.family]
    kernels = [kernel for kernel in kernels if kernel.layout == "nt" and kernel.dtype is BFLOAT16]
    shapes = []
    for m, n, k, seconds in rows:
        problem = problem_of(m, n, k)
        able: list[Kernel[Any]] = [kernel for kernel in kernels if kernel.refusal(problem, gpu) is None]
        able.sort(key=lambda kernel: kernel.cost(problem, gpu).seconds)
        shapes.append(Shape(m, problem, seconds, able[:SHORTLIST]))
    return shapes


def ratios(shapes: Sequence[Shape], gpu: Gpu) -> Any:
    """The best modelled time over the measured one."""
    best = (min(kernel.cost(shape.problem, gpu).seconds for kernel in shape.kernels) for shape in shapes)
    return np.fromiter(best, float) / [shape.seconds for shape in shapes]


def fit(shapes: Sequence[Shape], gpu: Gpu) -> None:
    """Coordinate descent on the mean absolute logarithm of the ratio. No efficiency may pass 1."""

    def loss(constants: Constants) -> float:
        CONSTANTS[arch_of(gpu).family] = constants
        return float(np.abs(np.log(ratios(shapes, gpu))).mean())

    best = CONSTANTS[arch_of(gpu).family]
    for step in (1.2, 1.2, 1.1, 1.05, 1.05, 1.02, 1.02, 1.01):
        for name in FITTED:
            values = (min(getattr(best, name) * factor, 1.0) for factor in (1, step, 1 / step))
            best = min((best._replace(**{name: value}) for value in values), key=loss)
    CONSTANTS[arch_of(gpu).family] = best


def print_picks(rows: Sequence[tuple[int, int, int, float]], gpu: Gpu) -> None:
    variants = library.shipped().variants(arch_of(gpu)).values()
    print("the shipped pick's modelled time over cuBLAS's timed one")
    for before, last in itertools.pairwise((0, *BANDS)):
        band = [row for row in rows if before < row[0] <= last][:BAND_SHAPES]
        found = [
            selection.rank(problem_of(m, n, k), gpu, variants)[0].price.cost.seconds / timed
            for m, n, k, timed in band
        ]
        if found:
            print(
                f"  m from {before + 1:4} to {last:5}, {len(found)} shapes: "
                f"geometric mean {statistics.geometric_mean(found):.2f}, median {np.median(found):.2f}"
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path)
    parser.add_argument("--gpu", default="h100")
    parser.add_argument("--fit", action="store_true", help="fit the constants first, and print them")
    options = parser.parse_args()
    gpu, rows = gpu_named(options.gpu), read_table(options.table)

    if options.fit:
        fit(shortlisted(rows[:FIT_SHAPES], gpu), gpu)
        fitted = CONSTANTS[arch_of(gpu).family]
        print(*(f"{name} = {getattr(fitted, name):.3g}" for name in FITTED), sep="\n")
    held_out = shortlisted(rows[FIT_SHAPES : FIT_SHAPES + TEST_SHAPES], gpu)
    found, m = ratios(held_out, gpu), np.array([shape.m for shape in held_out])
    print(f"modelled against cuBLAS timed on {gpu.name}, on shapes that no fit uses")
    for label, chosen in (("all", m > 0), ("m <= 128", m <= 128), ("m > 128", m > 128)):
        errors = np.abs(found[chosen] - 1)
        print(
            f"  {label:<9}{len(errors):5} shapes: median error {np.median(errors):.1%}, "
            f"90th percentile {np.quantile(errors, 0.9):.1%}, median ratio {np.median(found[chosen]):.2f}"
        )
    print_picks(rows[FIT_SHAPES:], gpu)


if __name__ == "__main__":
    main()
