"""The loaders that gather rows of x, and take a tile of weights in two halves.

The halves are neighbours, or for a GLU a gate's columns and their partners. So a GLU needs no variants.
Where those are interleaved along the weights' contiguous axis, no copy can part them, and the epilogue does.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

from tilewright.core.arguments import Arguments, MapSpec, Pair
from tilewright.core.matrices import Matrices, Strided
from tilewright.core.mma import FRAGMENT_ROWS, MMA_M
from tilewright.core.nominal import nominal
from tilewright.core.tile import VECTOR_BYTES, WARPGROUP_WARPS, OperandTile, tma_refusals
from tilewright.gemm.kernel import Gemm, Loader, Mainloop
from tilewright.gemm.loaders import LOADERS, copy_violations, vector_refusals
from tilewright.gemm.mma_sync_cost import Block
from tilewright.ops.grouped_matmul.cost import row_tiles_per_expert
from tilewright.ops.grouped_matmul.problem import GroupedProblem
from tilewright.ops.grouped_matmul.rows import Rows

# A gather keeps the distance to each row as a signed 32-bit count of chunks.
GATHER_REACH_BYTES = VECTOR_BYTES << 31
# The most tiles of rows that an expert may have on average, for its weights to count as read once.
READ_ONCE_TILES = 1.05


@dataclass(frozen=True)
class GroupedPointerArguments(Arguments):
    x: Rows
    half_distance: int  # from the first half to the second in rows of the weights, if they are neighbours
    interleaved: bool
    weights: Strided  # the outer batch stride leads from the first half to the second
    half_rows: Pair  # that lie within the weights, from the start of each half on


@dataclass(frozen=True)
class GroupedTmaArguments(Arguments):
    x: Rows
    half_distance: int
    interleaved: bool
    weights: MapSpec
    sorted_x: MapSpec | None
    read_once: bool  # the weights, which L2 should then evict first


def _half_cols(loop: Mainloop) -> int:
    return loop.tile_n // loop.cta_group // 2


def _parted(gemm: Gemm, problem: GroupedProblem) -> Matrices | None:
    """The weights as Glu.halves gives them, unless a tile's halves are neighbours."""
    if problem.glu is None or (problem.interleaved and gemm.layout == "nn"):
        return None
    return problem.glu.halves(problem.weights)


class GroupedLoader(Loader):
    @staticmethod
    @functools.cache
    def half(loop: Mainloop) -> OperandTile:
        """Of one block's weights."""
        return OperandTile.of(loop.dtype, _half_cols(loop), loop.tile_k, k_major=loop.layout == "nt")

    def _half_refusals(self, gemm: Gemm, problem: GroupedProblem) -> Iterator[str]:
        is_ragged = problem.out.cols * gemm.dtype.size % VECTOR_BYTES
        if _parted(gemm, problem) and gemm.layout == "nn" and is_ragged:
            yield f"the halves of {problem.weights.name} do not start on multiples of {VECTOR_BYTES} bytes"


@dataclass(frozen=True)
class GroupedPointerLoader(GroupedLoader):
    """On mma.sync."""

    arguments = GroupedPointerArguments

    loads: str  # "cp", or "ld" for operands of any strides and alignment

    @property
    def layout_name(self) -> str:  # type: ignore[override]
        return LOADERS[self.loads].layout_name

    def violations(self, gemm: Gemm) -> Iterator[str]:
        half = self.half(gemm.mainloop)
        if self.loads not in ("cp", "ld"):
            yield "loads must be cp or ld"
        elif not half.k_major and half.cols * half.dtype.size != 128:
            yield "each half of a transposed tile must be one cache line wide"
        else:
            yield from LOADERS[self.loads].violations(gemm)
            yield from copy_violations(gemm, half)

    def refusals(self, gemm: Gemm, problem: GroupedProblem) -> Iterator[str]:
        if gemm.async_copy:
            yield from vector_refusals(gemm.mainloop.b.stored(problem.weights), problem.x)
            yield from self._half_refusals(gemm, problem)

    def cost_terms(self, gemm: Gemm, terms: Block) -> Any:
        return LOADERS[self.loads].cost_terms(gemm, terms)

    def values(self, gemm: Gemm, problem: GroupedProblem) -> GroupedPointerArguments:
        weights, distance = problem.weights, _half_cols(gemm.mainloop)
        if halves := _parted(gemm, problem):
            rows = Pair(halves.rows, halves.rows)
        else:
            halves = weights._replace(batch_strides=(weights.batch_strides[0], distance * weights.row_stride))
            rows = Pair(weights.rows, weights.rows - distance)
        x = Rows.of(problem.x, problem, by_slot=problem.gathers)
        return GroupedPointerArguments(x, distance, problem.interleaved, Strided.of(halves), rows)


class GroupedTmaLoader(GroupedLoader):
    """On wgmma and tcgen05."""

    loads = "tma"
    arguments: ClassVar[type[Arguments]] = GroupedTmaArguments

    def producer_warps(self, gemm: Gemm) -> int:
        """A gather takes as long as several of tcgen05's k-blocks. With three in flight, it would wait."""
        return WARPGROUP_WARPS * (2 if gemm.mainloop.family == "tcgen05" else 1)

    def loading_warps(self, gemm: Gemm) -> int:
        """They take the k-blocks in turn. On tcgen05, the last producer warp issues the MMAs."""
        warps = self.producer_warps(gemm)
        return min(warps - 1, int(gemm.stages)) if gemm.mainloop.family == "tcgen05" else warps

    def x_tile(self, gemm: Gemm) -> OperandTile:
        tile: OperandTile = gemm.mainloop.b if gemm.mainloop.swapped else gemm.mainloop.a
        return tile

    def x_box_rows(self, gemm: Gemm) -> int:
        """A tile loads only the boxes that hold rows of its expert."""
        rows = self.x_tile(gemm).rows
        return max(FRAGMENT_ROWS, rows // 4) if gemm.mainloop.swapped or rows <= MMA_M else MMA_M

    def violations(self, gemm: Gemm) -> Iterator[str]:
        if gemm.tile_n % MMA_M or self.x_tile(gemm).rows not in (16, 32, 64, 128, 256):
            yield f"a block's tile has a power of two of rows from 16 on, and a multiple of {MMA_M} columns"
        if gemm.layout == "nn" and self.half(gemm.mainloop).swizzle_bytes < 128:
            yield "each half of a transposed tile needs rows of whole cache lines"
        if gemm.stages < self.loading_warps(gemm):
            yield f"the loading warps fill a stage each, which takes {self.loading_warps(gemm)}"
        yield from LOADERS["tma"].violations(gemm)

    def refusals(self, gemm: Gemm, problem: GroupedProblem) -> Iterator[str]:
        weights = problem.weights
        yield from tma_refusals(self.half(gemm.mainloop).stored(weights))
        if problem.experts == 0 or (problem.experts > 1 and weights.batch_strides[0] == 0):
            yield f"a tensor map needs each expert of {weights.name} in a place of its own"
        yield from self._half_refusals(gemm, problem)
        yield from self.x_refusals(problem)

    def x_refusals(self, problem: GroupedProblem) -> Iterator[str]:
        x = problem.x
        yield from vector_refusals(x) if problem.gathers else tma_refusals(x)
        reach = abs(x.row_stride) * x.rows + abs(x.batch_strides[0]) * problem.top_k
        if problem.gathers and reach * x.dtype.size >= GATHER_REACH_BYTES:
            yield f"{x.name} spans {GATHER_REACH_BYTES >> 30} GiB or more"

    def sorted_x(self, gemm: Gemm, problem: GroupedProblem) -> MapSpec | None:
        x = self.x_tile(gemm)
        return None if problem.gathers else x.tensor_map(problem.x, (1, 1), x.rows // self.x_box_rows(gemm))

    def values(self, gemm: Gemm, problem: GroupedProblem) -> Arguments:
        half, sorted_x = self.half(gemm.mainloop), self.sorted_x(gemm, problem)
        halves = _parted(gemm, problem)
        if halves and problem.interleaved:
            weights, distance = half.tensor_map(halves, (problem.experts, 2)), 0
        else:
            weights = half.tensor_map(half.stored(problem.weights), (problem.experts, 1))
            distance = halves.rows if halves else _half_cols(gemm.mainloop)
        read_once = row_tiles_per_expert(nominal(problem), gemm.tile_m) <= READ_ONCE_TILES
        rows = Rows.of(problem.x, problem, by_slot=problem.gathers)
        return GroupedTmaArguments(rows, distance, problem.interleaved, weights, sorted_x, read_once)
