"""A matmul on Hopper or Blackwell for few tiles, as in decode: each goes to a cluster that splits K."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

from tilewright.core.arguments import FastDivmod
from tilewright.core.kernel import Cost, Launch, Workspace
from tilewright.core.mma import FRAGMENT_ROWS, MMA_M
from tilewright.core.tile import ceil_div
from tilewright.gemm.base import TmaArguments, TmaKernel
from tilewright.gemm.cost import best_split
from tilewright.gemm.problem import MatmulProblem
from tilewright.hardware import RESERVED_SHARED_BYTES, Gpu

MAX_BLOCKS = (1 << 31) - 1
PIECE_COLS = 8
PIECE_BYTES = FRAGMENT_ROWS * PIECE_COLS * 4


@dataclass(frozen=True)
class SplitArguments(TmaArguments):
    splits: FastDivmod
    tiles_across: FastDivmod
    tiles_along: FastDivmod
    inner_batches: FastDivmod
    rows_across: int
    steps: int
    longer_splits: int  # these come first, and take one step more


@dataclass(frozen=True)
class SplitKernel(TmaKernel):
    """How many ways K is split is chosen for each problem. With tile_m under 64, A and B swap places."""

    arguments: ClassVar[Any] = SplitArguments
    most_splits = 8  # the largest portable cluster

    @property
    def suffix(self) -> str:
        return "split"

    @property
    def epilogue_bytes(self) -> int:
        return (self.mma_m // FRAGMENT_ROWS * self.mma_n // PIECE_COLS + self.most_splits) * PIECE_BYTES

    @cached_property
    def blocks_per_sm(self) -> int:
        """With two, one block's loads cover the other's start and end, across kernels too."""
        fits_twice = 2 * self.shared_bytes + RESERVED_SHARED_BYTES <= self.arch.shared_bytes
        return 2 if fits_twice and self.consumers == 1 and self.mma_m * self.mma_n <= MMA_M * 64 else 1

    def violations(self) -> Iterator[str]:
        if self.mma_m > 2 * MMA_M:
            yield f"a tile has at most {2 * MMA_M} of the MMA's rows"
        yield from super().violations()

    def refusals(self, problem: MatmulProblem) -> Iterator[str]:
        yield from super().refusals(problem)
        batch, m, n, _ = problem.sizes
        if batch * ceil_div(m, self.tile_m) * ceil_div(n, self.tile_n) * self.most_splits > MAX_BLOCKS:
            yield "it has too many tiles for one grid"

    def most_splits_on(self, gpu: Gpu) -> int:
        return self.most_splits

    def _split(self, problem: MatmulProblem, gpu: Gpu) -> tuple[Cost, int]:
        return best_split(problem, gpu, self.tiling, self.blocks_per_sm, self.most_splits_on(gpu))

    def cost(self, problem: MatmulProblem, gpu: Gpu) -> Cost:
        return self._split(problem, gpu)[0]

    def launches(self, problem: MatmulProblem, gpu: Gpu, workspace: Workspace) -> list[Launch]:
        batch, m, n, k = problem.sizes
        splits = self._split(problem, gpu)[1]
        steps, longer_splits = divmod(ceil_div(k, self.tile_k), splits)
        rows, cols = ceil_div(m, self.tile_m), ceil_div(n, self.tile_n)
        if self.swapped:
            rows, cols = cols, rows
        arguments = self.arguments(
            splits=FastDivmod.of(splits),
            tiles_across=FastDivmod.of(min(rows, cols)),
            tiles_along=FastDivmod.of(max(rows, cols)),
            inner_batches=FastDivmod.of(problem.batches[0]),
            rows_across=rows <= cols,
            steps=steps,
            longer_splits=longer_splits,
            **self.loop_arguments(problem),
        )
        return [Launch(self, arguments, batch * rows * cols * splits, cluster_blocks=splits)]
