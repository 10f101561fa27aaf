"""The Hopper matmuls in fp8: the same templates, with PromotedProduct of wgmma_products.cuh."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from tilewright.gemm.matmul_wgmma import WgmmaMatmul
from tilewright.gemm.matmul_wgmma_split import SplitWgmmaMatmul
from tilewright.gemm.wgmma import WgmmaKernel
from tilewright.ops.scaled_matmul.problem import SCALE_BLOCK
from tilewright.ops.scaled_matmul.scales import ScaledKernel, ScaledPersistentArguments, ScaledSplitArguments


class _Scaled(ScaledKernel, WgmmaKernel):
    @property
    def promotes(self) -> bool:
        return True

    def loop_violations(self, consumers_per_tile: int, a_slices: int = 1, b_slices: int = 1) -> Iterator[str]:
        yield from super().loop_violations(consumers_per_tile, a_slices, b_slices)
        if self.swapped or self.tile_k != SCALE_BLOCK or SCALE_BLOCK % self.tile_n:
            yield f"a step has one scale for B, so tile_k is {SCALE_BLOCK}, and tile_n divides it"
        if consumers_per_tile < self.consumers:
            yield "ping-pong would leave the tensor cores idle during each promotion"
        if self.mma_m * self.mma_n > 128 * SCALE_BLOCK:
            yield "two sets of accumulators would spill"


@dataclass(frozen=True)
class ScaledWgmmaMatmul(_Scaled, WgmmaMatmul):
    arguments = ScaledPersistentArguments


@dataclass(frozen=True)
class ScaledSplitWgmmaMatmul(_Scaled, SplitWgmmaMatmul):
    arguments = ScaledSplitArguments
