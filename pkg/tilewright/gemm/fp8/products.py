"""The products that apply an fp8 matmul's scales, one for each main loop."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from tilewright.core.arguments import Arguments
from tilewright.core.matrices import Strided
from tilewright.core.mma import Instruction
from tilewright.core.tile import WARP_THREADS, round_up
from tilewright.dtypes import FLOAT8_E4M3, FLOAT32
from tilewright.gemm.cost import Tiling
from tilewright.gemm.fp8 import SCALE_BLOCK, ScaledMatmulProblem
from tilewright.gemm.kernel import Gemm, Product
from tilewright.gemm.mma_sync_cost import Block

# Integer instructions issue at half rate, and widening a register takes nine.
WIDENING_ISSUE_SLOTS = 16
# Estimates of the time for which promotion idles the tensor cores: with another consumer, and without.
PROMOTION_IDLES, LONE_PROMOTION_IDLES = 0.15, 0.8


@dataclass(frozen=True)
class ScaleArguments(Arguments):
    """A row is one of the operand's rows, or a block of them. A column is a k-block."""

    scale_a: Strided
    scale_b: Strided
    blockwise: bool


class ScaledProduct(Product):
    dtypes, scaled, arguments = (FLOAT8_E4M3,), True, ScaleArguments

    def values(self, gemm: Gemm, problem: ScaledMatmulProblem) -> ScaleArguments:
        return ScaleArguments(Strided.of(problem.scale_a), Strided.of(problem.scale_b), problem.blockwise)


class ScaledMmaSync(ScaledProduct):
    def instruction(self, gemm: Gemm) -> Instruction:
        """Before Ada there is no fp8 MMA, so it widens to float16 in registers."""
        return (
            Instruction("f16", "f32", 16) if gemm.arch.capability < (8, 9) else Instruction("e4m3", "f32", 32)
        )

    def violations(self, gemm: Gemm) -> Iterator[str]:
        if gemm.layout != "nt":
            yield "ldmatrix cannot transpose bytes"
        if gemm.tile_k != SCALE_BLOCK or SCALE_BLOCK % gemm.mainloop.warp_n:
            yield f"a k-block must be one block of {SCALE_BLOCK}, and a warp's columns lie within one"

    def cost_terms(self, gemm: Gemm, terms: Block) -> Block:
        """Each k-block has sums of its own, and a scale for each of the lane's rows."""
        loop, instruction = gemm.mainloop, self.instruction(gemm)
        fragment_registers = (loop.warp_m + loop.warp_n) * loop.tile_k // 4 // WARP_THREADS
        widening = fragment_registers * WIDENING_ISSUE_SLOTS if instruction.inputs == "f16" else 0
        return terms._replace(
            mma_k=instruction.k,
            math_registers=terms.math_registers + loop.lane_sums + loop.warp_m // 8 + 8,
            instructions=terms.instructions + loop.lane_sums + loop.warp_m // 2 + widening,
        )


class ScaledWgmma(ScaledProduct):
    """A stage also holds a scale for each row and column of the tile."""

    promotes = True

    def shared_bytes(self, gemm: Gemm) -> int:
        scale_bytes = FLOAT32.size * (gemm.tile_m + gemm.tile_n)
        return int(gemm.stages) * round_up(scale_bytes, gemm.mainloop.alignment)

    def violations(self, gemm: Gemm) -> Iterator[str]:
        if gemm.mainloop.swapped or gemm.tile_k != SCALE_BLOCK or SCALE_BLOCK % gemm.tile_n:
            yield f"a k-block has one scale for B, so tile_k is {SCALE_BLOCK}, and tile_n divides it"
        if gemm.mainloop.pingpong:
            yield "ping-pong would leave the tensor cores idle during each promotion"
        if gemm.mainloop.consumers > 2 and gemm.tile_n > 64:
            yield "three consumers have no registers for a k-block's sums beside their accumulators"

    def cost_terms(self, gemm: Gemm, terms: Tiling) -> Tiling:
        return terms._replace(
            stage_bytes=terms.stage_bytes + FLOAT32.size * gemm.tile_m,
            idle_fraction=PROMOTION_IDLES if gemm.mainloop.consumers > 1 else LONE_PROMOTION_IDLES,
        )


@dataclass(frozen=True)
class ScaledTcgen05(ScaledProduct):
    promotes: bool = False  # only block scales need it, so the others have variants without

    def suffix(self, gemm: Gemm) -> str:
        return "block" * self.promotes

    def violations(self, gemm: Gemm) -> Iterator[str]:
        if self.promotes and (gemm.tile_k != SCALE_BLOCK or gemm.tile_n.bit_count() != 1):
            yield f"a k-block has one scale a block, so tile_k is {SCALE_BLOCK}, and tile_n a power of two"
        if self.promotes and gemm.mainloop.mma_n > 128 and gemm.mainloop.consumers == 1:
            yield "a lone consumer has no registers to take from the others"

    def refusals(self, gemm: Gemm, problem: ScaledMatmulProblem) -> Iterator[str]:
        if problem.blockwise != self.promotes:
            yield f"it takes {'only' if self.promotes else 'no'} block scales"

    def cost_terms(self, gemm: Gemm, terms: Tiling) -> Tiling:
        """Consumers that promote are needed at every k-block, and sometimes hand an accumulator back late."""
        return terms._replace(idle_fraction=PROMOTION_IDLES, hides_epilogue=False) if self.promotes else terms
