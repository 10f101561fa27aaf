"""The epilogues that apply SwiGLU if asked, and scatter the rows."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

from tilewright.core.arguments import Arguments, MapSpec
from tilewright.core.matrices import StridedFloats
from tilewright.core.mma import FRAGMENT_ROWS
from tilewright.core.tile import WARPGROUP_WARPS, Tile, tma_refusals
from tilewright.gemm.kernel import Epilogue, Gemm, Product
from tilewright.gemm.loaders import vector_refusals
from tilewright.ops.grouped_matmul.problem import GroupedProblem
from tilewright.ops.grouped_matmul.rows import RoutingWeights, Rows
from tilewright.ops.grouped_matmul.weighted_sum import has_vectors


@dataclass(frozen=True)
class ScatterArguments(Arguments):
    out: Rows
    has_vectors: bool
    bias: StridedFloats | None  # a row for each expert
    weights: RoutingWeights | None
    gated: bool
    clears: bool  # the rows that have no expert


class Scatter(Epilogue):
    """On mma.sync it takes any strides, through a stage that the main loop has left."""

    arguments: ClassVar[type[Arguments]] = ScatterArguments

    def values(self, gemm: Gemm, problem: GroupedProblem) -> ScatterArguments:
        out = Rows.of(problem.out, problem, by_slot=problem.scatters)
        bias = problem.bias and StridedFloats.of(problem.bias)
        # Within a layer, nothing reads the rows that have no expert.
        clears = not (problem.gated or problem.mixture)
        weights = RoutingWeights.like_result(problem) if problem.mixture else None
        return ScatterArguments(out, has_vectors(problem.out), bias, weights, problem.gated, clears)


@dataclass(frozen=True)
class BoxScatterArguments(ScatterArguments):
    map: MapSpec | None
    has_map: bool


class BoxScatter(Scatter):
    """On wgmma and tcgen05 each consumer warp has boxes of its own, and stores only whole vectors."""

    arguments = BoxScatterArguments

    def box(self, gemm: Gemm) -> Tile:
        """It divides half a tile, which is what SwiGLU leaves."""
        return Tile(gemm.dtype, FRAGMENT_ROWS, math.gcd(64, gemm.tile_n // 2))

    def tma_stores(self, gemm: Gemm) -> bool:
        """They pay where the MMAs' own warps store. On tcgen05 the second box would only cost a stage."""
        return bool(gemm.mainloop.family == "wgmma")

    def pass_cols(self, gemm: Gemm) -> int:
        return 2 * self.box(gemm).cols

    def shared_bytes(self, gemm: Gemm) -> int:
        boxes = int(gemm.mainloop.consumers) * WARPGROUP_WARPS * (2 if self.tma_stores(gemm) else 1)
        return boxes * self.box(gemm).nbytes

    def refusals(self, gemm: Gemm, problem: GroupedProblem) -> Iterator[str]:
        return vector_refusals(problem.out)

    def stores_by_tma(self, gemm: Gemm, problem: GroupedProblem) -> bool:
        is_sorted = not (problem.scatters or problem.groups.few_ids)
        return self.tma_stores(gemm) and is_sorted and not tma_refusals(problem.out)

    def values(self, gemm: Gemm, problem: GroupedProblem) -> BoxScatterArguments:
        spec = self.box(gemm).tensor_map(problem.out, (1, 1)) if self.stores_by_tma(gemm, problem) else None
        return BoxScatterArguments(**vars(super().values(gemm, problem)), map=spec, has_map=spec is not None)


class HalvesProduct(Product):
    """On tcgen05 a pass is two loads from TMEM: for SwiGLU, one of gates and one of their partners."""

    def tmem_load_cols(self, pass_cols: int) -> int:
        return pass_cols // 2
