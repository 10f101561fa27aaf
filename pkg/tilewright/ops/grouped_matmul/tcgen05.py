"""Blackwell's grouped matmul: templates/grouped_matmul/tcgen05.cu.j2."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from tilewright.core.mma import MMA_M
from tilewright.core.tile import WARPGROUP_THREADS, WARPGROUP_WARPS
from tilewright.gemm.matmul_tcgen05 import Tcgen05Matmul
from tilewright.ops.grouped_matmul.tma import GroupedTma


@dataclass(frozen=True)
class GroupedTcgen05(GroupedTma):
    template = "grouped_matmul/tcgen05.cu.j2"
    scaled = False
    # A gather takes as long as several steps. With three in flight, the tensor cores would wait for them.
    leading_warps = 2 * WARPGROUP_WARPS

    @cached_property
    def dense(self) -> Tcgen05Matmul:
        sizes = self.tile_m, self.tile_n, self.tile_k, self.stages
        return Tcgen05Matmul(self.arch, self.dtype, self.layout, *sizes)

    @property
    def paired(self) -> bool:
        return self.dense.paired

    @property
    def mma_blocks(self) -> int:
        return self.dense.mma_blocks

    @property
    def mma_m(self) -> int:
        return self.tile_m

    @property
    def accumulators(self) -> int:
        return self.dense.accumulators

    @property
    def load_cols(self) -> int:
        """A box of the result: for SwiGLU, one load is of gates and the other of their partners."""
        return self.store_box.cols

    @property
    def pass_cols(self) -> int:
        return 2 * self.load_cols

    @property
    def loading_warps(self) -> int:
        """The last leading warp issues the MMAs."""
        return min(self.leading_warps - 1, self.stages)

    @property
    def threads(self) -> int:
        return (self.leading_warps // WARPGROUP_WARPS + self.consumers) * WARPGROUP_THREADS

    def violations(self) -> Iterator[str]:
        if self.tile_m not in (MMA_M, 2 * MMA_M, 4 * MMA_M) or self.tile_n not in range(64, 257, 64):
            yield "a tile has 64, 128 or 256 rows, and a multiple of 64 columns up to 256"
            return
        yield from self.dense.stage_violations()
        yield from super().violations()
