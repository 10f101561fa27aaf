"""The epilogues that apply SwiGLU if asked, and scatter the rows."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from tilewright.core.arguments import Arguments
from tilewright.core.matrices import StridedFloats
from tilewright.core.mma import FRAGMENT_ROWS
from tilewright.core.tile import WARPGROUP_WARPS, Tile
from tilewright.gemm.kernel import Epilogue, Gemm, Product
from tilewright.gemm.loaders import vector_refusals
from tilewright.ops.grouped_matmul.loaders import RowArguments
from tilewright.ops.grouped_matmul.problem import GroupedProblem
from tilewright.ops.grouped_matmul.weighted_sum import has_vectors


@dataclass(frozen=True)
class ScatterArguments(Arguments):
    out: RowArguments
    has_vectors: bool
    bias: StridedFloats | None  # a row for each expert
    gated: bool
    clears: bool  # the rows that have no expert


class Scatter(Epilogue):
    """On mma.sync it takes any strides, through a stage that the main loop has left."""

    arguments = ScatterArguments

    def values(self, gemm: Gemm, problem: GroupedProblem) -> ScatterArguments:
        out = RowArguments.of(problem.out, problem, by_slot=problem.scatters)
        bias = problem.bias and StridedFloats.of(problem.bias)
        # Within a layer, nothing reads the rows that have no expert.
        clears = not (problem.gated or problem.mixture)
        return ScatterArguments(out, has_vectors(problem.out), bias, problem.gated, clears)


class BoxScatter(Scatter):
    """On wgmma and tcgen05 each consumer warp has a box of its own, and stores only whole vectors."""

    def box(self, gemm: Gemm) -> Tile:
        """It divides half a tile, which is what SwiGLU leaves."""
        return Tile(gemm.dtype, FRAGMENT_ROWS, 64 if gemm.tile_n % 128 == 0 else 32)

    def pass_cols(self, gemm: Gemm) -> int:
        return 2 * self.box(gemm).cols

    def shared_bytes(self, gemm: Gemm) -> int:
        return int(gemm.mainloop.consumers) * WARPGROUP_WARPS * self.box(gemm).nbytes

    def refusals(self, gemm: Gemm, problem: GroupedProblem) -> Iterator[str]:
        return vector_refusals(problem.out)


class HalvesProduct(Product):
    """On tcgen05 a pass is two loads from TMEM: for SwiGLU, one of gates and one of their partners."""

    def tmem_load_cols(self, pass_cols: int) -> int:
        return pass_cols // 2
