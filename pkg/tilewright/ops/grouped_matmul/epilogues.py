"""The epilogues that apply a GLU if asked, and scatter the rows."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

from tilewright.core.arguments import Arguments, MapSpec
from tilewright.core.matrices import StridedFloats
from tilewright.core.mma import FRAGMENT_ROWS, MMA_M
from tilewright.core.tile import WARP_THREADS, WARPGROUP_WARPS, Tile, tma_refusals
from tilewright.dtypes import BFLOAT16, FLOAT32
from tilewright.gemm.kernel import Epilogue, Gemm
from tilewright.gemm.loaders import vector_refusals
from tilewright.ops.grouped_matmul.glu import Glu, GluArguments
from tilewright.ops.grouped_matmul.problem import GroupedProblem
from tilewright.ops.grouped_matmul.rows import RoutingWeights, Rows


@dataclass(frozen=True)
class ScatterArguments(Arguments):
    out: Rows
    has_vectors: bool
    bias: StridedFloats | None  # a row for each expert; up's is the outer batch stride beyond the gate's
    weights: RoutingWeights | None
    gated: bool
    is_swiglu: bool  # with nothing added, which has a shorter path
    glu: GluArguments | None
    alternates: bool  # a tile's columns, between gate and up
    clears: bool  # the rows that have no expert


class Scatter(Epilogue):
    """On mma.sync it takes any strides, through a stage that the main loop has left."""

    arguments: ClassVar[type[Arguments]] = ScatterArguments

    def stores_by_tma(self, gemm: Gemm, problem: GroupedProblem) -> bool:
        return False

    def values(self, gemm: Gemm, problem: GroupedProblem) -> ScatterArguments:
        out = Rows.of(problem.out, problem, by_slot=problem.scatters)
        bias, glu = problem.bias, problem.glu
        if bias and glu:
            bias = glu.halves(bias.transposed).transposed
        alternates = problem.interleaved and gemm.layout == "nn"
        # Within a layer, nothing reads the rows that have no expert.
        clears = not (problem.gated or problem.mixture)
        weights = RoutingWeights.like_result(problem) if problem.mixture else None
        return ScatterArguments(
            out=out,
            has_vectors=problem.out.has_vectors,
            bias=bias and StridedFloats.of(bias),
            weights=weights,
            gated=problem.gated,
            is_swiglu=glu == Glu(interleaved=problem.interleaved) and not (bias or alternates),
            glu=glu and GluArguments.of(glu),
            alternates=alternates,
            clears=clears,
        )


@dataclass(frozen=True)
class BoxScatterArguments(ScatterArguments):
    map: MapSpec | None
    has_map: bool


class BoxScatter(Scatter):
    """On wgmma each consumer warp has two boxes of its own, and stores only whole vectors."""

    arguments = BoxScatterArguments

    def box(self, gemm: Gemm) -> Tile:
        """It divides half a tile, which is what a GLU leaves."""
        return Tile(
            gemm.dtype if gemm.dtype.size == 2 else BFLOAT16, FRAGMENT_ROWS, math.gcd(64, gemm.tile_n // 2)
        )

    def shared_bytes(self, gemm: Gemm) -> int:
        return 2 * _consumer_warps(gemm) * self.box(gemm).nbytes

    def violations(self, gemm: Gemm) -> Iterator[str]:
        if gemm.tile_m not in (MMA_M, 2 * MMA_M):
            yield f"a tile has {MMA_M} or {2 * MMA_M} rows"

    def refusals(self, gemm: Gemm, problem: GroupedProblem) -> Iterator[str]:
        return vector_refusals(problem.out)

    def stores_by_tma(self, gemm: Gemm, problem: GroupedProblem) -> bool:
        is_sorted = not (problem.scatters or problem.groups.few_ids)
        return is_sorted and not tma_refusals(problem.out)

    def values(self, gemm: Gemm, problem: GroupedProblem) -> BoxScatterArguments:
        spec = self.box(gemm).tensor_map(problem.out, (1, 1)) if self.stores_by_tma(gemm, problem) else None
        return BoxScatterArguments(**vars(super().values(gemm, problem)), map=spec, has_map=spec is not None)


class SwappedScatter(Scatter):
    """Where the weights are the MMAs' rows. It transposes a step of tokens at a time, and adds up split-K."""

    warp_tokens = 4  # of a step, that each consumer warp stores

    def pass_cols(self, gemm: Gemm) -> int:
        return min(int(gemm.tile_m), self.warp_tokens * _consumer_warps(gemm))

    def shared_bytes(self, gemm: Gemm) -> int:
        """Two steps, and the routing weights."""
        steps = 2 * self.pass_cols(gemm) * int(gemm.tile_n // gemm.mainloop.cta_group)
        return (steps + _consumer_warps(gemm) * (WARP_THREADS + self.warp_tokens)) * FLOAT32.size

    def violations(self, gemm: Gemm) -> Iterator[str]:
        # Each lane of a warp finds the place of one token.
        has_steps = gemm.mainloop.family == "tcgen05" and not gemm.scheduler.may_split  # type: ignore[attr-defined]
        most = (WARP_THREADS if has_steps else self.warp_tokens) * _consumer_warps(gemm)
        if gemm.tile_n // gemm.mainloop.cta_group > 2 * MMA_M:
            yield f"a block has at most {2 * MMA_M} weights"
        elif gemm.tile_m > most or gemm.tile_m.bit_count() != 1:
            yield f"the rows of such a tile are a power of two up to {most}"

    def refusals(self, gemm: Gemm, problem: GroupedProblem) -> Iterator[str]:
        return vector_refusals(problem.out)


def _consumer_warps(gemm: Gemm) -> int:
    return int(gemm.mainloop.consumers) * WARPGROUP_WARPS
