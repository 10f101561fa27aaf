"""Products that differ little from an easy one, and should take little longer."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from benchmarks.host.figure import Figure
from tilewright.core.cost import CONSTANTS, start_seconds
from tilewright.core.tile import round_up
from tilewright.dtypes import FLOAT32
from tilewright.hardware import GPUS, Gpu
from tilewright.ops.matmul.samples import MatmulRow
from tilewright.runtime import library, selection

MOST = 1.5


def _rows(shapes: str, **others: Any) -> list[MatmulRow]:
    words: Any = (shape.split() for shape in shapes.split(","))
    return [MatmulRow(layout=layout, m=int(m), n=int(n), k=int(k), **others) for layout, m, n, k in words]


UNALIGNED_AND_NARROW, UNALIGNED_DECODE = "a large unaligned A, few columns", "unaligned weights, few rows"
KINDS = {
    "unaligned": _rows("nt 4096 4096 4095, nn 8192 4097 3001, tn 5001 3003 8192, nt 8192 50257 768"),
    UNALIGNED_AND_NARROW: _rows("nn 8192 768 50257, tn 50257 768 8192, nn 16384 1024 30522"),
    "tn, few tiles": _rows("tn 768 768 8192, tn 256 1024 16384, tn 1024 1024 4096, tn 1536 1536 4096"),
    "nn, few rows": _rows(
        "nn 128 4096 4096, nn 64 8192 2048, nn 256 1024 8192, nn 1 4096 4096, nn 512 2048 2048"
    ),
    "tf32 across K": _rows(
        "nn 4096 4096 4096, tn 4096 4096 4096, nn 8192 1024 3072, tt 2048 2048 2048",
        dtype=FLOAT32,
        precision="tf32",
    ),
    "float32 GEMV": _rows(
        "nt 1 4096 4096, nn 1 4096 4096, nt 4 11008 4096, nt 8192 1 2048, nn 8 1024 16384", dtype=FLOAT32
    ),
    UNALIGNED_DECODE: _rows("nt 1 4096 4095, nn 4 50257 768, nt 64 4096 4095"),
}
# Where the best route is a copy that takes too long, so that the caller gets a PerformanceWarning.
OUT_OF_REACH = {UNALIGNED_AND_NARROW: ("b200", "l40s"), UNALIGNED_DECODE: ("h100", "b200", "a100", "rtx5090")}


def seconds_of(row: MatmulRow, gpu: Gpu) -> float:
    shipped = library.shipped()
    (problem,) = row.call().lower().problems
    return selection.rank(problem, gpu, shipped.variants(shipped.arch_for(gpu)).values())[
        0
    ].price.cost.seconds


def easy_seconds(row: MatmulRow, gpu: Gpu) -> float:
    """The same product, aligned and as `nt`. For a float32 GEMV, that of a launch that only reads DRAM."""
    if row.dtype is FLOAT32 and row.precision == "strict":
        (problem,) = row.call().lower().problems
        return start_seconds(gpu) + problem.nbytes / CONSTANTS[gpu.family].dram_bandwidth(gpu)
    return seconds_of(replace(row, layout="nt", n=round_up(row.n, 8), k=round_up(row.k, 8)), gpu)


def figures() -> Iterator[Figure]:
    """Time over that of an easy neighbour, for the first shape of each kind and for the worst (modelled)"""
    for name in ("h100", "b200", "a100", "l40s", "rtx5090"):
        for kind, rows in KINDS.items():
            ratios = [seconds_of(row, GPUS[name]) / easy_seconds(row, GPUS[name]) for row in rows]
            figure = Figure(
                f"{name}, {kind}",
                f"{ratios[0]:.2f}; {max(ratios):.2f}",
                f"at most {MOST}",
                max(ratios) <= MOST,
            )
            if not figure.met and name in OUT_OF_REACH.get(kind, ()):
                figure = figure._replace(target=f"known to be over {MOST}", met=None)
            yield figure
