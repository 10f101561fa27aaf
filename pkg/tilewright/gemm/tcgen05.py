"""What every kernel on Blackwell's main loop shares: templates/gemm/tcgen05_kernel.cu.j2."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

from tilewright.core.mma import MMA_M
from tilewright.core.tile import BARRIER_BYTES, WARPGROUP_WARPS, round_up
from tilewright.gemm.base import TmaKernel
from tilewright.gemm.cost import Tiling

TMEM_LANES, TMEM_COLUMNS = 128, 512
# Each ring has two barriers a place. These are the pair's last one, the epilogue's, and TMEM's address.
OTHER_BARRIERS = 3


@dataclass(frozen=True)
class Tcgen05Kernel(TmaKernel):
    family = "tcgen05"
    scaled: ClassVar[bool] = False
    leading_warps: ClassVar[int] = WARPGROUP_WARPS

    @property
    @abstractmethod
    def accumulators(self) -> int:
        """That take turns in TMEM."""

    @property
    def tmem_columns(self) -> int:
        """They are allocated in powers of two."""
        return max(32, 1 << (self.accumulators * self.mma_n - 1).bit_length())

    @property
    def load_cols(self) -> int:
        """What leaves TMEM at a time. Promotion holds two such loads beside the whole tile."""
        return min(32, self.pass_cols) if self.promotes else self.pass_cols

    @property
    def paired(self) -> bool:
        """TMEM has a lane for each row, so a taller tile takes two blocks."""
        return self.mma_m > TMEM_LANES

    @property
    def mma_blocks(self) -> int:
        return 2 if self.paired else 1

    @property
    def consumers(self) -> int:
        return self.mma_m // self.mma_blocks // MMA_M

    @cached_property
    def shared_bytes(self) -> int:
        barriers = (2 * self.stages + 2 * self.accumulators + OTHER_BARRIERS) * BARRIER_BYTES
        return round_up(self.stages * (self.a.nbytes + self.b.nbytes) + self.epilogue_bytes + barriers, 1024)

    def violations(self) -> Iterator[str]:
        if self.mma_m not in (64, 128, 256) or self.mma_n not in range(16, 257, 16):
            yield "tcgen05 takes 64, 128 or 256 rows here, and a multiple of 16 columns up to 256"
            return
        yield from self.stage_violations()
        if self.load_cols.bit_count() != 1:
            yield f"a load from TMEM takes a power of two of columns, not {self.load_cols}"
        for tile in (self.a, self.b):
            yield from tile.violations()
            if self.tf32 and not tile.k_major and tile.swizzle_bytes != 128:
                yield "tcgen05 transposes float32 only in panels of 128 bytes"
        yield from super().violations()

    @cached_property
    def tiling(self) -> Tiling:
        return Tiling(
            self.tile_m // self.mma_blocks,
            self.tile_n,
            self.tile_k,
            self.stages,
            # An MMA of 64 rows leaves half of the tensor cores idle.
            mma_flops=TMEM_LANES * self.mma_n * self.tile_k * self.dtype.size,
            shared_read_bytes=self.a.nbytes + self.b.nbytes,
            # Consumers that promote sometimes hand an accumulator back late.
            idle_fraction=0.15 if self.promotes else 0.0,
            family=self.family,
            mma_blocks=self.mma_blocks,
        )
