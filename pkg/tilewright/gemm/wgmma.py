"""What every kernel on Hopper's main loop shares: templates/gemm/wgmma_kernel.cu.j2."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from tilewright.core.mma import MMA_M
from tilewright.core.tile import BARRIER_BYTES, round_up
from tilewright.gemm.base import TmaKernel
from tilewright.gemm.cost import Tiling

# The ring has two barriers a stage; these are the turns' and the epilogue's.
OTHER_BARRIERS = 3

# By number of consumers: a thread's registers, less what addresses and the epilogue need.
ACCUMULATOR_REGISTERS = {1: 128, 2: 160, 3: 96}


@dataclass(frozen=True)
class WgmmaKernel(TmaKernel):
    family = "wgmma"

    @cached_property
    def shared_bytes(self) -> int:
        barriers = (2 * self.stages + OTHER_BARRIERS) * BARRIER_BYTES
        return round_up(self.stages * (self.a.nbytes + self.b.nbytes) + self.epilogue_bytes + barriers, 1024)

    def loop_violations(self, consumers_per_tile: int, a_slices: int = 1, b_slices: int = 1) -> Iterator[str]:
        yield from self.stage_violations()
        if self.dtype.size != 2 and self.layout != "nt":
            yield "wgmma transposes only 16-bit operands"
        if self.mma_m not in (64, 128, 192, 256) or self.mma_n not in range(16, 257, 16):
            yield "wgmma takes 64, 128, 192 or 256 rows here, and a multiple of 16 columns up to 256"
            return
        fragments = self.mma_m // MMA_M // consumers_per_tile
        if fragments * self.mma_n // 2 > ACCUMULATOR_REGISTERS[self.consumers]:
            yield f"a {self.tile_m}x{self.tile_n} accumulator would spill"
        yield from self.a.violations(a_slices)
        yield from self.b.violations(b_slices)

    @cached_property
    def tiling(self) -> Tiling:
        return Tiling(
            self.tile_m,
            self.tile_n,
            self.tile_k,
            self.stages,
            mma_flops=self.tile_m * self.tile_n * self.tile_k * self.dtype.size,
            # Every 64 rows of A read all of B again.
            shared_read_bytes=self.a.nbytes + self.b.nbytes * self.mma_m / MMA_M,
            # A lone consumer leaves the tensor cores idle while it promotes.
            idle_fraction=(0.15 if self.consumers > 1 else 0.8) if self.promotes else 0.0,
        )
