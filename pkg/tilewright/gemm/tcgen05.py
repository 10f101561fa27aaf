"""Blackwell's main loop: templates/gemm/tcgen05_kernel.cu.j2."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from tilewright.core.mma import MMA_M
from tilewright.core.tile import BARRIER_BYTES, WARP_THREADS, WARPGROUP_THREADS
from tilewright.core.traits import arithmetic_trait
from tilewright.gemm.cost import Tiling
from tilewright.gemm.kernel import Gemm, Mainloop

TMEM_LANES, TMEM_COLUMNS = 128, 512
# Beside two for each stage and accumulator: a CTA pair's last one, the epilogue's, and TMEM's address.
OTHER_BARRIERS = 3
# A promoted k-block is short, so more of them wait in TMEM where there is room.
MOST_PROMOTED_K_BLOCKS = 4


@dataclass(frozen=True)
class Tcgen05(Mainloop):
    family = name = "tcgen05"

    swap: bool = False  # even though its tile is tall enough not to

    @property
    @arithmetic_trait
    def swapped(self) -> bool:
        return self.swap or super().swapped

    @property
    def cta_group(self) -> int:
        """TMEM has a lane for each row, so a taller tile takes the 2-CTA MMA."""
        return 2 if self.mma_m > TMEM_LANES else 1

    @property
    def consumers(self) -> int:
        """Warpgroups that take the accumulator from TMEM to the epilogue."""
        return self.mma_m // self.cta_group // MMA_M

    @property
    def widths(self) -> range:
        """Those to which stream-K may narrow the MMA's N, which is an operand."""
        return range(16, self.mma_n + 1, 16)

    def accumulators(self, gemm: Gemm) -> int:
        """That take turns in TMEM. A block with one tile leaves most of TMEM to other blocks."""
        if not gemm.product.promotes:
            return 2 if gemm.scheduler.persistent else 1
        if gemm.scheduler.persistent:
            return min(MOST_PROMOTED_K_BLOCKS, TMEM_COLUMNS // self.mma_n)
        return MOST_PROMOTED_K_BLOCKS if self.mma_n <= 32 else 2

    def tmem_columns(self, gemm: Gemm) -> int:
        """They are allocated in powers of two."""
        return max(32, 1 << (self.accumulators(gemm) * self.mma_n - 1).bit_length())

    def load_cols(self, gemm: Gemm) -> int:
        return gemm.product.tmem_load_cols(gemm.epilogue.pass_cols(gemm))

    def suffix(self, gemm: Gemm) -> str:
        return ("pair" if self.cta_group == 2 else "single") * gemm.scheduler.persistent

    def threads(self, gemm: Gemm) -> int:
        return gemm.loader.producer_warps(gemm) * WARP_THREADS + self.consumers * WARPGROUP_THREADS

    def shared_bytes(self, gemm: Gemm) -> int:
        barriers = 2 * self.stages + 2 * self.accumulators(gemm) + OTHER_BARRIERS
        return self.stages * self.stage_bytes + barriers * BARRIER_BYTES

    def shape_violations(self) -> Iterator[str]:
        if self.mma_m not in (64, 128, 256) or self.mma_n not in range(16, 257, 16):
            yield "tcgen05 takes 64, 128 or 256 rows here, and a multiple of 16 columns up to 256"
        if self.tile_k * self.dtype.size % 128:
            yield "a k-block must be a multiple of 128 bytes, a whole swizzle"

    def violations(self, gemm: Gemm) -> Iterator[str]:
        if self.load_cols(gemm).bit_count() != 1:
            yield f"a load from TMEM takes a power of two of columns, not {self.load_cols(gemm)}"
        if gemm.tf32 and any(not tile.k_major and tile.swizzle_bytes != 128 for tile in (self.a, self.b)):
            yield "tcgen05 transposes float32 only in swizzle atoms of 128 bytes"
        if gemm.scheduler.cluster != (1, 1):
            yield "the 2-CTA MMA takes the place of multicast"
        if gemm.scheduler.persistent:
            return
        if self.mma_n > 128:
            yield "a tile has at most 128 of the MMA's columns"
        # Blocks are placed by their shared memory, and then wait for TMEM, which others hold while they wait
        # for their own clusters.
        elif self.tmem_columns(gemm) / TMEM_COLUMNS > gemm.shared_bytes / gemm.arch.shared_bytes:
            yield "its share of TMEM is larger than that of shared memory, so two clusters could deadlock"

    def cost_terms(self, gemm: Gemm, terms: None) -> Tiling:
        return Tiling.of(
            self,
            # An MMA of 64 rows leaves half of the tensor cores idle.
            mma_flops=TMEM_LANES * self.mma_n * self.tile_k * self.dtype.size,
            shared_read_bytes=self.stage_bytes,
            hides_epilogue=True,
        )
