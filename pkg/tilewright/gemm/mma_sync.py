"""The main loop in which every warp loads and multiplies: templates/matmul/mma_sync.cu.j2."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from tilewright.core.tile import BARRIER_BYTES, WARP_THREADS, round_up
from tilewright.core.traits import Size
from tilewright.gemm.kernel import Gemm, Mainloop
from tilewright.gemm.mma_sync_cost import LOOP_INSTRUCTIONS, Block
from tilewright.hardware import MMA_SYNC, RESERVED_SHARED_BYTES

SM_REGISTERS, THREAD_REGISTERS = 65536, 255
ADDRESS_REGISTERS = 56
FEWEST_REGISTERS = 136  # with 128, the epilogue spills under some versions of ptxas
MOST_RESIDENT_BLOCKS = 4
# A warp's accumulator leaves through shared memory, in staging tiles of float32.
STAGING_ROWS, STAGING_COLS = 16, 32
MMA_K_BYTES = 32


@dataclass(frozen=True)
class MmaSync(Mainloop):
    family, name = MMA_SYNC, "mma_sync"

    warps_m: Size
    warps_n: Size

    @property
    def warps(self) -> int:
        return self.warps_m * self.warps_n

    @property
    def warp_m(self) -> int:
        return self.tile_m // self.warps_m

    @property
    def warp_n(self) -> int:
        return self.tile_n // self.warps_n

    @property
    def lane_sums(self) -> int:
        return self.warp_m * self.warp_n // WARP_THREADS

    def suffix(self, gemm: Gemm) -> str:
        return f"w{self.warps_m}x{self.warps_n}_{gemm.loader.loads}"

    def threads(self, gemm: Gemm) -> int:
        return self.warps * WARP_THREADS

    def shared_bytes(self, gemm: Gemm) -> int:
        return self.stages * (self.stage_bytes + (BARRIER_BYTES if gemm.tma else 0))

    def resident_blocks(self, gemm: Gemm, shared_bytes: int) -> int:
        block: Block = gemm.cost_terms
        registers = max(block.math_registers + ADDRESS_REGISTERS + block.load_registers, FEWEST_REGISTERS)
        by_registers = SM_REGISTERS // (self.warps * WARP_THREADS * round_up(registers, 8))
        by_shared = (shared_bytes + RESERVED_SHARED_BYTES) // (gemm.shared_bytes + RESERVED_SHARED_BYTES)
        return max(1, min(by_shared, by_registers, MOST_RESIDENT_BLOCKS))

    def shape_violations(self) -> Iterator[str]:
        if self.tile_m % (self.warps_m * STAGING_ROWS) or self.tile_n % (self.warps_n * STAGING_COLS):
            yield f"each warp must have a multiple of {STAGING_ROWS} rows and {STAGING_COLS} columns"
        elif self.tile_k * self.dtype.size not in (64, 128, 256):
            yield "a k-block must be 64, 128 or 256 bytes"

    def violations(self, gemm: Gemm) -> Iterator[str]:
        registers = gemm.cost_terms.math_registers + ADDRESS_REGISTERS
        if registers > min(THREAD_REGISTERS, SM_REGISTERS // gemm.threads):
            yield f"a warp's {self.warp_m}x{self.warp_n} accumulator would spill"
        if self.warps * STAGING_ROWS * STAGING_COLS * 4 > self.stage_bytes:
            yield "the epilogue does not fit in a stage"
        for tile, warp_extent in ((self.a, self.warp_m), (self.b, self.warp_n)):
            if not tile.k_major and (warp_extent.bit_count() != 1 or tile.swizzle_bytes < 128):
                yield "a transposed tile needs rows of whole cache lines, and a power of two for each warp"
            if gemm.tma and tile.dtype.size == 4 and not tile.k_major:
                yield "TMA lacks the swizzle that transposed 32-bit tiles need"

    def cost_terms(self, gemm: Gemm, terms: None) -> Block:
        # ldmatrix cannot transpose 32-bit values, so they take four loads in place of one.
        fragment_loads = sum(
            extent // 16 * (4 if tile.dtype.size == 4 and not tile.k_major else 1)
            for tile, extent in ((self.a, self.warp_m), (self.b, self.warp_n))
        )
        slices, mmas = self.tile_k * self.dtype.size // MMA_K_BYTES, self.warp_m * self.warp_n // 128
        # The fragments of two slices of K are in registers at a time.
        fragment_registers = 2 * (self.warp_m + self.warp_n) * MMA_K_BYTES // 4 // WARP_THREADS
        return Block(
            math_registers=self.lane_sums // (2 if gemm.fp16_accumulate else 1) + fragment_registers,
            mma_k=MMA_K_BYTES // self.dtype.size,
            instructions=slices * (mmas + fragment_loads) + LOOP_INSTRUCTIONS,
            fragment_bytes=self.a.nbytes * self.warps_n + self.b.nbytes * self.warps_m,
            stages_in_flight=self.stages - 1.25,
        )
