"""How evenly a linear layer's MMAs fall on the SMs, and whether decode leaves room for the next kernel."""

from __future__ import annotations

import random
import statistics
from collections.abc import Iterator
from typing import Any

from benchmarks.host.figure import Figure
from generator import WORKLOADS
from tilewright.core.kernel import Workspace
from tilewright.core.tile import ceil_div
from tilewright.hardware import GPUS, Gpu
from tilewright.measure import workload
from tilewright.ops.matmul.samples import MatmulRow
from tilewright.runtime import library, selection

TARGETS = {"h100": 1.12, "b200": 1.15}
FEWEST_ROWS, MOST_ROWS, SIZES_PER_WEIGHT = 129, 1024, 8
DECODE_ROWS, MOST_WITHOUT_ROOM = 64, 7


def linear_rows() -> list[Any]:
    rows: list[Any] = [
        entry.row for entry in workload.read([WORKLOADS / "matmul.csv"]) if entry.op == "matmul"
    ]
    return [row for row in rows if row.layout == "nt" and row.batch == 1 and row.dtype.size == 2]


def pick(row: MatmulRow, gpu: Gpu) -> tuple[Any, Any]:
    shipped, (problem,) = library.shipped(), row.call().lower().problems
    variants = shipped.variants(shipped.arch_for(gpu)).values()
    return selection.rank(problem, gpu, variants)[0].variant.kernel, problem


def busiest_over_even_share(row: MatmulRow, gpu: Gpu) -> float:
    kernel, problem = pick(row, gpu)
    return float(kernel.scheduler.busiest_flops(kernel, problem, gpu) * gpu.sms / problem.flops)


def prefill() -> Iterator[Figure]:
    """The busiest SM's MMAs over an even share of the useful ones, m from 129 to 1024 (counted in plans)"""
    rows, rng = linear_rows(), random.Random(0)
    tuned = [row for row in rows if FEWEST_ROWS <= row.m <= MOST_ROWS]
    # Routers have too few columns to share out, and a head sees only the rows that are sampled.
    weights = sorted(
        {
            (row.n, row.k)
            for row in rows
            if row.m <= DECODE_ROWS and 1024 <= row.n < 100_000 and row.dtype.short == "bf16"
        }
    )
    others = [
        MatmulRow(m=rng.randint(FEWEST_ROWS, MOST_ROWS), n=n, k=k) for n, k in weights * SIZES_PER_WEIGHT
    ]
    for name, most in TARGETS.items():
        untuned_mean, tuned_mean = (
            statistics.geometric_mean(busiest_over_even_share(row, GPUS[name]) for row in some)
            for some in (others, tuned)
        )
        subject = f"{name}, geometric mean of {len(others)} random m on language models' layers"
        yield Figure(subject, f"{untuned_mean:.3f}", f"at most {most}", untuned_mean <= most)
        yield Figure(f"{name}, the same of the default workload's {len(tuned)} rows", f"{tuned_mean:.3f}")


def decode() -> Iterator[Figure]:
    """The default workload's linear layers of up to 64 rows, on an H100 (counted in plans)"""
    gpu = GPUS["h100"]
    kernels = [pick(row, gpu)[0] for row in linear_rows() if row.m <= DECODE_ROWS]
    large = sum(kernel.blocks_per_sm < 2 for kernel in kernels)
    subject = "rows whose block leaves no room for the next kernel's"
    yield Figure(
        subject, f"{large} of {len(kernels)}", f"at most {MOST_WITHOUT_ROOM}", large <= MOST_WITHOUT_ROOM
    )

    kernel, problem = pick(MatmulRow(m=1, n=6144, k=4096), gpu)
    (launch,) = kernel.launches(problem, gpu, Workspace(0))
    rounds = ceil_div(launch.blocks, gpu.sms * kernel.blocks_per_sm)
    yield Figure("rounds of blocks for m=1, n=6144, k=4096", str(rounds), "at most 2", rounds <= 2)
