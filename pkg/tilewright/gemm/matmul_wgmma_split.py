"""The Hopper matmul for few tiles, as in decode: templates/matmul/wgmma_split.cu.j2."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from tilewright.core.mma import MMA_M
from tilewright.gemm.cluster_split_k import SplitKernel
from tilewright.gemm.wgmma import WgmmaKernel


@dataclass(frozen=True)
class SplitWgmmaMatmul(WgmmaKernel, SplitKernel):
    template = "matmul/wgmma_split.cu.j2"
    pingpong = False

    @property
    def consumers(self) -> int:
        """A swapped tile is so narrow that one warpgroup outruns memory."""
        return 1 if self.swapped or self.tile_m == MMA_M else 2

    def violations(self) -> Iterator[str]:
        yield from self.loop_violations(self.consumers)
        yield from super().violations()
