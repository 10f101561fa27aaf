"""Attention on mma.sync and cp.async. With one warp, it is every GPU's decoding kernel."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from tilewright.core.cost import SCHEDULERS, SHARED_BYTES_PER_CLOCK, overlapped
from tilewright.core.mma import FRAGMENT_ROWS, Instruction
from tilewright.core.tile import WARP_THREADS
from tilewright.core.traits import Size, trait
from tilewright.dtypes import FLOAT32
from tilewright.hardware import MMA_SYNC, RESERVED_SHARED_BYTES, Gpu
from tilewright.ops.attention.cost import ATTENTION_CONSTANTS, EXPONENTIALS_PER_CLOCK, MEMORY, Pace
from tilewright.ops.attention.kernel import TensorCoreAttention
from tilewright.ops.attention.problem import AttentionProblem

# Of a thread's 255 registers, for the accumulators S and O.
ACCUMULATOR_REGISTERS = 176
# An SM's registers hold this many warps that use all of theirs.
RESIDENT_WARPS = 8


@dataclass(frozen=True)
class MmaSyncAttention(TensorCoreAttention):
    template = "attention/mma_sync.cu.j2"
    async_copy = True

    warps: Size

    @property
    @trait
    def single_warp(self) -> bool:
        """A block of one warp cannot show a missing __syncthreads, so it does not stand for the others."""
        return self.warps == 1

    @property
    @trait
    def col_warps(self) -> int:
        """How many warps have the same rows, and share out their columns."""
        return max(self.warps * FRAGMENT_ROWS // self.tile_m, 1) if self.is_wide else 1

    @property
    def slots(self) -> int:
        """Each holds a tile of K or of V."""
        return self.stages if self.is_wide else 2 * self.stages

    @property
    def name(self) -> str:
        return f"{self.stem}_w{self.warps}"

    @property
    def instruction(self) -> Instruction:
        return Instruction(self.dtype.short, "f32", 16)

    @property
    def threads(self) -> int:
        return self.warps * WARP_THREADS

    @property
    def shared_bytes(self) -> int:
        partial_s = self.col_warps * self.tile_m * self.tile_n * FLOAT32.size * self.is_wide
        # The task comes last, padded to the tiles' alignment.
        return self.q.nbytes + self.slots * self.k.nbytes + partial_s + 8 * self.k.swizzle_bytes

    def violations(self) -> Iterator[str]:
        yield from super().violations()
        fragments, rest = divmod(self.tile_m * self.col_warps, self.warps * FRAGMENT_ROWS)
        if rest:
            yield f"{self.tile_m} rows do not make fragments of {FRAGMENT_ROWS} for {self.warps} warps"
        if self.slots < 2:
            yield "one tile is loaded while another is read, which takes two slots"
        if fragments * (self.head_dim_v // self.col_warps + self.tile_n) // 2 > ACCUMULATOR_REGISTERS:
            yield f"{self.tile_m}x{self.tile_n} scores would spill"

    def resident_blocks(self, shared_bytes: int) -> int:
        by_shared = (shared_bytes + RESERVED_SHARED_BYTES) // (self.shared_bytes + RESERVED_SHARED_BYTES)
        return min(by_shared, RESIDENT_WARPS // self.warps)

    def pace(self, problem: AttentionProblem, gpu: Gpu) -> Pace:
        constants = ATTENTION_CONSTANTS[MMA_SYNC]
        # All of K and V is read for each warp's rows, after it was written once.
        shared_bytes = self.q.nbytes + (self.warps // self.col_warps + 1) * (self.k.nbytes + self.v.nbytes)
        clocks = overlapped(
            self.step_flops / gpu.mma_sync_flops_per_clock / constants.efficiency,
            self.tile_m * self.tile_n / EXPONENTIALS_PER_CLOCK,
            shared_bytes / SHARED_BYTES_PER_CLOCK,
        )
        lone_clocks = clocks * max(1, SCHEDULERS / self.warps / constants.lone_warp_efficiency)
        tiles_in_flight = self.slots - 1
        return Pace(
            self.resident_blocks(gpu.shared_bytes),
            clocks,
            max(lone_clocks, 2 * MEMORY.load_latency_clocks / tiles_in_flight),
            constants,
        )
