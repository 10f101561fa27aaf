"""The products of operands that have no scales."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tilewright.core.mma import Instruction
from tilewright.core.tile import WARP_THREADS
from tilewright.core.traits import Arithmetic
from tilewright.dtypes import FLOAT16, FLOAT32, DType
from tilewright.gemm.kernel import Gemm, Product
from tilewright.gemm.mma_sync_cost import LOOP_INSTRUCTIONS, Block
from tilewright.hardware import MMA_SYNC


@dataclass(frozen=True)
class Mma(Product):
    """On the tensor cores, straight into the accumulator."""

    fp16_accumulate: Arithmetic[bool] = False

    def precision(self, dtype: DType) -> str:
        return "fp16" if self.fp16_accumulate else super().precision(dtype)

    def instruction(self, gemm: Gemm) -> Instruction:
        inputs = "tf32" if gemm.tf32 else gemm.dtype.short
        return Instruction(inputs, "f16" if self.fp16_accumulate else "f32", gemm.cost_terms.mma_k)

    def cost_terms(self, gemm: Gemm, terms: Any) -> Any:
        """Unless TMA has rounded them to tf32, a warp rounds each register of its fragments."""
        if not gemm.tf32 or gemm.tma:
            return terms
        loop = gemm.mainloop
        registers = (loop.warp_m + loop.warp_n) * loop.tile_k // WARP_THREADS
        each = 1 if gemm.arch.capability >= (9, 0) else 2
        return terms._replace(instructions=terms.instructions + each * registers)

    def violations(self, gemm: Gemm) -> Iterator[str]:
        if self.fp16_accumulate and (gemm.dtype is not FLOAT16 or gemm.mainloop.family != MMA_SYNC):
            yield "only float16 operands on mma.sync can have float16 accumulators"


class Fma(Product):
    """True float32, without tensor cores. A lane holds a 4th of its warp's rows and an 8th of its columns."""

    dtypes = (FLOAT32,)

    def precision(self, dtype: DType) -> str:
        return "strict"

    def cost_terms(self, gemm: Gemm, terms: Block) -> Block:
        """A lane loads four of K at a time. Even as a broadcast, 16 bytes a lane take two passes."""
        loop = gemm.mainloop
        lane_values = loop.warp_m // 4 + loop.warp_n // 8
        return terms._replace(
            math_registers=loop.lane_sums + 2 * 4 * lane_values,
            mma_k=None,
            instructions=loop.tile_k * (loop.lane_sums + lane_values / 4) + LOOP_INSTRUCTIONS,
            fragment_bytes=loop.warps * loop.tile_k / 4 * lane_values * 256,
        )
