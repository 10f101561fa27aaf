"""The epilogues in templates/gemm/epilogue: where the result goes, and what happens to it on the way."""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum
from typing import Any

from tilewright.core.arguments import Arguments, MapSpec
from tilewright.core.matrices import StridedFloats
from tilewright.core.mma import FRAGMENT_ROWS
from tilewright.core.tile import TMA_ALIGNMENT, WARPGROUP_WARPS, Tile, tma_refusals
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

    @classmethod
    def of(cls, problem: MatmulProblem, **others: Any) -> OutputArguments:
        activation = Activation[(problem.activation or "identity").upper()]
        return cls(
            StridedFloats.of(problem.c), problem.bias and StridedFloats.of(problem.bias), activation, **others
        )


@dataclass(frozen=True)
class StagedArguments(OutputArguments):
    has_vectors: bool


class StagedStore(Epilogue):
    """On mma.sync: each warp turns its sums into whole rows, in a stage that the main loop has left."""

    arguments = StagedArguments

    def values(self, gemm: Gemm, problem: MatmulProblem) -> Arguments:
        return StagedArguments.of(problem, has_vectors=problem.c.has_vectors)


class StorePath(IntEnum):
    PLAIN_TMA = 0  # only rounded to the type of the store's box
    FUSED_TMA = 1  # with bias and activation, to either 16-bit type
    DIRECT = 2  # with bias and activation, to any type, strides and alignment


@dataclass(frozen=True)
class TmaStoreArguments(OutputArguments):
    map: MapSpec | None
    path: StorePath


class TmaStore(Epilogue):
    """Each consumer warp sends its rows box by box, through buffers of its own."""

    arguments = TmaStoreArguments
    warp_bytes = 4096

    def pass_cols(self, gemm: Gemm) -> int:
        """From TMEM, 32 of a row fill two sectors, and more would lengthen the activations' code."""
        cols: int = gemm.mainloop.mma_n
        return min(32, cols & -cols) if gemm.mainloop.family == "tcgen05" else cols

    def box(self, gemm: Gemm) -> Tile:
        one_pass = Tile(_box_dtype(gemm), FRAGMENT_ROWS, self.pass_cols(gemm))
        return Tile(one_pass.dtype, FRAGMENT_ROWS, one_pass.atom_cols)

    def shared_bytes(self, gemm: Gemm) -> int:
        return int(gemm.mainloop.consumers) * WARPGROUP_WARPS * self.warp_bytes

    def path(self, gemm: Gemm, problem: MatmulProblem) -> StorePath:
        c = problem.c
        # TMA would overrun a row that does not end on 16 bytes.
        if c.dtype.size != 2 or c.cols * c.dtype.size % TMA_ALIGNMENT or tma_refusals(c):
            return StorePath.DIRECT
        plain = c.dtype is _box_dtype(gemm) and not (problem.bias or problem.activation)
        return StorePath.PLAIN_TMA if plain else StorePath.FUSED_TMA

    def slowness(self, gemm: Gemm, problem: MatmulProblem) -> float:
        return _SLOWNESS[self.path(gemm, problem)] + (problem.activation not in (None, "relu"))

    def values(self, gemm: Gemm, problem: MatmulProblem) -> Arguments:
        path = self.path(gemm, problem)
        spec = None if path is StorePath.DIRECT else self.box(gemm).tensor_map(problem.c, problem.batches)
        return TmaStoreArguments.of(problem, map=spec, path=path)


# Estimates. An activation adds as much as a plain store takes.
_SLOWNESS = {StorePath.PLAIN_TMA: 1.0, StorePath.FUSED_TMA: 1.3, StorePath.DIRECT: 2.0}


def _box_dtype(gemm: Gemm) -> DType:
    dtype: DType = gemm.mainloop.dtype
    return dtype if dtype.size == 2 else BFLOAT16


class ClusterReduce(Epilogue):
    """The end of cluster split-K: the blocks add up their accumulators through DSMEM, 16x8 sums at a time."""

    arguments = OutputArguments
    most_splits = 8  # the largest portable cluster

    def shared_bytes(self, gemm: Gemm) -> int:
        sums: int = gemm.mainloop.mma_m * gemm.mainloop.mma_n
        return 4 * (sums + self.most_splits * FRAGMENT_ROWS * 8)

    def values(self, gemm: Gemm, problem: MatmulProblem) -> Arguments:
        return OutputArguments.of(problem)
