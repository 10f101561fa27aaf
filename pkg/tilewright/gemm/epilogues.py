"""The epilogues in templates/gemm/epilogue: where the result goes, and what happens to it on the way."""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum
from typing import Any

from tilewright.core.arguments import Arguments, FastDivmod, MapSpec
from tilewright.core.matrices import Matrices, StridedFloats
from tilewright.core.mma import FRAGMENT_ROWS
from tilewright.core.sizes import cached
from tilewright.core.tile import VECTOR_BYTES, WARPGROUP_WARPS, Tile, ceil_div, round_up, tma_refusals
from tilewright.dtypes import BFLOAT16, DType
from tilewright.gemm.kernel import Epilogue, Gemm
from tilewright.gemm.problem import ACTIVATIONS, MatmulProblem

Activation = IntEnum("Activation", [(name or "identity").upper() for name in ACTIVATIONS], start=0)  # type: ignore[misc]


@dataclass(frozen=True)
class OutputArguments(Arguments):
    """What output.cuh reads, in every epilogue."""

    out: StridedFloats
    bias: StridedFloats | None
    activation: Activation
    residual: StridedFloats | None
    multiplies: bool
    has_vectors: bool  # the rows of `out` start on 16 bytes
    residual_has_vectors: bool

    @classmethod
    def of(cls, problem: MatmulProblem, **others: Any) -> OutputArguments:
        bias, residual = (one and StridedFloats.of(one) for one in (problem.bias, problem.residual))
        return cls(
            StridedFloats.of(problem.c),
            bias,
            Activation[(problem.activation or "identity").upper()],
            residual,
            problem.multiplies,
            problem.c.has_vectors,
            residual is not None and not _has_odd_residual(problem),
            **others,
        )


@cached
def _is_whole_vectors(array: Matrices) -> bool:
    """Of 16-bit elements, in rows that start and end on 16 bytes."""
    return array.dtype.size == 2 and array.has_vectors and array.cols * 2 % VECTOR_BYTES == 0


def _has_odd_residual(problem: MatmulProblem) -> bool:
    """One that lanes must load an element at a time."""
    return problem.residual is not None and (problem.multiplies or not _is_whole_vectors(problem.residual))


def _by_vectors(problem: MatmulProblem) -> bool:
    return _is_whole_vectors(problem.c) and not _has_odd_residual(problem)


class StagedStore(Epilogue):
    """On mma.sync: each warp turns its sums into whole rows, in a stage that the main loop has left."""

    arguments = OutputArguments

    def values(self, gemm: Gemm, problem: MatmulProblem) -> Arguments:
        return OutputArguments.of(problem)


class StorePath(IntEnum):
    PLAIN_TMA = 0  # only rounded to the type of the store's box
    FUSED_TMA = 1  # with bias, activation and a residual of whole vectors, to either 16-bit type
    DIRECT = 2  # with all three, for any types, strides and alignment


@dataclass(frozen=True)
class TmaStoreArguments(OutputArguments):
    map: MapSpec | None
    path: StorePath
    # Of one block's tile, whose residual is prefetched.
    tile_rows: int
    tile_cols: FastDivmod


class TmaStore(Epilogue):
    """Each consumer warp sends its rows box by box, through buffers of its own."""

    arguments = TmaStoreArguments
    warp_bytes = 4096
    halves = 1  # of the accumulator's columns, which meet in each column of the result

    def pass_cols(self, gemm: Gemm) -> int:
        """From TMEM, 32 of a row fill two sectors, and more would lengthen the activations' code."""
        cols: int = gemm.mainloop.mma_n
        return min(32 * self.halves, cols & -cols) if gemm.mainloop.family == "tcgen05" else cols

    def box(self, gemm: Gemm) -> Tile:
        one_pass = Tile(_box_dtype(gemm), FRAGMENT_ROWS, self.pass_cols(gemm) // self.halves)
        return Tile(one_pass.dtype, FRAGMENT_ROWS, one_pass.atom_cols)

    def shared_bytes(self, gemm: Gemm) -> int:
        return int(gemm.mainloop.consumers) * WARPGROUP_WARPS * self.warp_bytes

    def path(self, gemm: Gemm, problem: MatmulProblem) -> StorePath:
        c = problem.c
        # TMA would overrun a row that does not end on 16 bytes.
        if not _by_vectors(problem) or tma_refusals(c):
            return StorePath.DIRECT
        plain = c.dtype is _box_dtype(gemm) and not (problem.bias or problem.activation or problem.residual)
        return StorePath.PLAIN_TMA if plain and self.halves == 1 else StorePath.FUSED_TMA

    def slowness(self, gemm: Gemm, problem: MatmulProblem) -> float:
        extras = (problem.activation not in (None, "relu")) + (problem.residual is not None)
        return (_SLOWNESS[self.path(gemm, problem)] + extras) / self.halves

    def values(self, gemm: Gemm, problem: MatmulProblem) -> Arguments:
        path = self.path(gemm, problem)
        spec = None if path is StorePath.DIRECT else self.box(gemm).tensor_map(problem.c, problem.batches)
        rows, cols = gemm.tile_m // gemm.mainloop.cta_group, FastDivmod.of(gemm.tile_n)
        return TmaStoreArguments.of(problem, map=spec, path=path, tile_rows=rows, tile_cols=cols)


# Estimates. An activation adds as much as a plain store takes, and so does a residual.
_SLOWNESS = {StorePath.PLAIN_TMA: 1.0, StorePath.FUSED_TMA: 1.3, StorePath.DIRECT: 2.0}


def _box_dtype(gemm: Gemm) -> DType:
    dtype: DType = gemm.mainloop.dtype
    return dtype if dtype.size == 2 else BFLOAT16


@dataclass(frozen=True)
class ClusterReduceArguments(OutputArguments):
    by_vectors: bool  # PieceStore can take the result and the residual


class ClusterReduce(Epilogue):
    """The end of cluster split-K: the blocks add up their accumulators through DSMEM, a piece at a time."""

    arguments = ClusterReduceArguments
    most_splits = 8  # the largest portable cluster
    halves = 1  # of the accumulator's rows, which meet in each piece of the result

    def piece_cols(self, gemm: Gemm) -> int:
        cols = gemm.mainloop.mma_n
        return 32 if cols > 64 and cols % 32 == 0 else 16

    def pieces(self, gemm: Gemm) -> int:
        loop = gemm.mainloop
        return int(loop.mma_m // self.halves // FRAGMENT_ROWS * loop.mma_n // self.piece_cols(gemm))

    def shared_bytes(self, gemm: Gemm) -> int:
        slots = max(round_up(self.pieces(gemm), splits) for splits in range(1, self.most_splits + 1))
        return slots * self.halves * FRAGMENT_ROWS * self.piece_cols(gemm) * 4

    def tail_clocks(self, gemm: Gemm, problem: MatmulProblem | None = None) -> dict[int, float]:
        """By splits, the stall clocks of the busiest warp after its last MMA: see benchmarks/host/tails.py.

        The time that the partial sums and the result take on their way comes on top.
        """
        warps, pieces = gemm.mainloop.consumers * WARPGROUP_WARPS, self.pieces(gemm)
        squares, held = self.piece_cols(gemm) // 16, pieces * self.halves / warps
        # What each of a piece's 16x16 squares takes, beyond a plain store of whole vectors.
        extra = 0
        if problem:
            extra = 25 * (problem.bias is not None) + 55 * (problem.residual is not None)
            extra += 90 * (problem.activation not in (None, "relu")) + 120 * (not _by_vectors(problem))
        sending, each_piece = 160 + held * (50 + 12 * squares), 140 + (55 + extra) * squares
        each_split = 12 + 16 * squares * self.halves
        clocks = {
            splits: sending + ceil_div(pieces, splits * warps) * (each_piece + splits * each_split)
            for splits in range(1, self.most_splits + 1)
        }
        if self.halves == 1 and (not problem or (_by_vectors(problem) and not problem.activation)):
            clocks[1] = 150 + (22 + extra) * held * squares  # straight from the accumulators
        return clocks

    def values(self, gemm: Gemm, problem: MatmulProblem) -> Arguments:
        return ClusterReduceArguments.of(problem, by_vectors=_by_vectors(problem))
