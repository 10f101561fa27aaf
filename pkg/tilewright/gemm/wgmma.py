"""Hopper's main loop: templates/gemm/wgmma_kernel.cu.j2."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from tilewright.core.mma import MMA_M
from tilewright.core.tile import BARRIER_BYTES, WARPGROUP_THREADS
from tilewright.core.traits import arithmetic_trait
from tilewright.gemm.cost import Tiling
from tilewright.gemm.kernel import Gemm, Mainloop

# The pipeline has two barriers a stage. These are ping-pong's two and the epilogue's.
OTHER_BARRIERS = 3
# By number of consumers: a thread's registers, less what addresses and the epilogue need.
ACCUMULATOR_REGISTERS = {1: 128, 2: 160, 3: 96}


@dataclass(frozen=True)
class Wgmma(Mainloop):
    family = name = "wgmma"

    pingpong: bool = False
    swap: bool = False  # even though its tile is tall enough not to

    @property
    @arithmetic_trait
    def swapped(self) -> bool:
        return self.swap or super().swapped

    @property
    def consumers(self) -> int:
        """Warpgroups. Each takes 64 rows, or 128 of the tallest tile; in ping-pong, each takes whole tiles.

        A tile for decode is so narrow that one warpgroup outruns memory.
        """
        if self.tile_m < MMA_M:
            return 1
        return 2 if self.pingpong or self.mma_m == 4 * MMA_M else self.mma_m // MMA_M

    @property
    def widths(self) -> range:
        """Those to which stream-K may narrow the MMA's N. Here it is part of the opcode."""
        return range(self.mma_n, self.mma_n + 1, 16)

    def suffix(self, gemm: Gemm) -> str:
        down, across = gemm.scheduler.cluster
        return f"c{down}x{across}{'_pingpong' * self.pingpong}" * gemm.scheduler.persistent

    def threads(self, gemm: Gemm) -> int:
        return (1 + self.consumers) * WARPGROUP_THREADS

    def shared_bytes(self, gemm: Gemm) -> int:
        return self.stages * self.stage_bytes + (2 * self.stages + OTHER_BARRIERS) * BARRIER_BYTES

    def shape_violations(self) -> Iterator[str]:
        if self.mma_m not in (64, 128, 192, 256) or self.mma_n not in range(16, 257, 16):
            yield "wgmma takes 64, 128, 192 or 256 rows here, and a multiple of 16 columns up to 256"
        if self.tile_k * self.dtype.size % 128:
            yield "a k-block must be a multiple of 128 bytes, a whole swizzle"

    def violations(self, gemm: Gemm) -> Iterator[str]:
        if self.dtype.size != 2 and self.layout != "nt":
            yield "wgmma transposes only 16-bit operands"
        mmas_each = self.mma_m // MMA_M // (1 if self.pingpong else self.consumers)
        if mmas_each * self.mma_n // 2 > ACCUMULATOR_REGISTERS[self.consumers]:
            yield f"a {self.tile_m}x{self.tile_n} accumulator would spill"
        if self.pingpong and not gemm.scheduler.persistent:
            yield "ping-pong needs a second tile"

    def cost_terms(self, gemm: Gemm, terms: None) -> Tiling:
        return Tiling.of(
            self,
            mma_flops=self.tile_m * self.tile_n * self.tile_k * self.dtype.size,
            # Every 64 rows of A read all of B again.
            shared_read_bytes=self.a.nbytes + self.b.nbytes * self.mma_m / MMA_M,
            hides_epilogue=self.pingpong,
        )
