"""The Hopper matmuls in fp8: the same templates, with PromotedProduct of wgmma_products.cuh."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tilewright.dtypes import FLOAT8_E4M3
from tilewright.kernels.matmul_wgmma import PersistentArguments, WgmmaMatmul
from tilewright.kernels.matmul_wgmma_split import SplitArguments, SplitWgmmaMatmul
from tilewright.kernels.wgmma import WgmmaKernel
from tilewright.ops.matmul import MatmulProblem
from tilewright.ops.scaled_matmul import SCALE_BLOCK, ScaledMatmulProblem
from tilewright.runtime.arguments import Address, Arguments, Int64


@dataclass(frozen=True)
class ScaleArguments(Arguments):
    scale_a: Address
    scale_a_row_bytes: Int64
    scale_a_step_bytes: Int64
    scale_b: Address
    scale_b_col_bytes: Int64  # to the next column, or block of them
    scale_b_step_bytes: Int64
    blockwise: int


@dataclass(frozen=True)
class ScaledPersistentArguments(PersistentArguments, ScaleArguments):
    pass


@dataclass(frozen=True)
class ScaledSplitArguments(SplitArguments, ScaleArguments):
    pass


class _Scaled(WgmmaKernel):
    op = "scaled_matmul"
    dtypes = (FLOAT8_E4M3,)
    promotes = True

    def loop_violations(self, consumers_per_tile: int, a_slices: int = 1, b_slices: int = 1) -> Iterator[str]:
        yield from super().loop_violations(consumers_per_tile, a_slices, b_slices)
        if self.swapped or self.tile_k != SCALE_BLOCK or SCALE_BLOCK % self.tile_n:
            yield f"a step has one scale for B, so tile_k is {SCALE_BLOCK}, and tile_n divides it"
        if consumers_per_tile < self.consumers:
            yield "ping-pong would leave the tensor cores idle during each promotion"
        if self.mma_m * self.mma_n > 128 * SCALE_BLOCK:
            yield "two sets of accumulators would spill"

    def loop_arguments(self, problem: MatmulProblem, a_slices: int = 1, b_slices: int = 1) -> dict[str, Any]:
        assert isinstance(problem, ScaledMatmulProblem)
        scale_a, scale_b = problem.scale_a, problem.scale_b
        return {
            **super().loop_arguments(problem, a_slices, b_slices),
            "scale_a": scale_a.address,
            "scale_a_row_bytes": scale_a.row_stride * scale_a.dtype.size,
            "scale_a_step_bytes": scale_a.col_stride * scale_a.dtype.size,
            "scale_b": scale_b.address,
            "scale_b_col_bytes": scale_b.row_stride * scale_b.dtype.size,
            "scale_b_step_bytes": scale_b.col_stride * scale_b.dtype.size,
            "blockwise": problem.blockwise,
        }


@dataclass(frozen=True)
class ScaledWgmmaMatmul(_Scaled, WgmmaMatmul):
    arguments = ScaledPersistentArguments


@dataclass(frozen=True)
class ScaledSplitWgmmaMatmul(_Scaled, SplitWgmmaMatmul):
    arguments = ScaledSplitArguments
