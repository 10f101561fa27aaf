"""Hopper's grouped matmul: templates/grouped_matmul/wgmma.cu.j2."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from tilewright.core.mma import MMA_M
from tilewright.core.tile import WARPGROUP_WARPS
from tilewright.gemm.matmul_wgmma import WgmmaMatmul
from tilewright.ops.grouped_matmul.tma import GroupedTma


@dataclass(frozen=True)
class GroupedWgmma(GroupedTma):
    template = "grouped_matmul/wgmma.cu.j2"

    pingpong: bool = False

    @cached_property
    def dense(self) -> WgmmaMatmul:
        sizes = self.tile_m, self.tile_n, self.tile_k, self.stages
        return WgmmaMatmul(self.arch, self.dtype, self.layout, *sizes, pingpong=self.pingpong)

    @property
    def loading_warps(self) -> int:
        return WARPGROUP_WARPS

    def violations(self) -> Iterator[str]:
        if self.tile_m not in (MMA_M, 2 * MMA_M) or self.tile_n % 64:
            yield "a tile has 64 or 128 rows, and a multiple of 64 columns"
            return
        yield from self.dense.loop_violations(1 if self.pingpong else self.consumers)
        yield from super().violations()
