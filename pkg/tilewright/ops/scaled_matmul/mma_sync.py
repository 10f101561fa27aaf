"""The fp8 matmul on the warp-level MMA: templates/scaled_matmul/mma_sync.cu.j2."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tilewright.core.arguments import Address, Arguments, Int64
from tilewright.core.mma import Instruction
from tilewright.core.tile import WARP_THREADS
from tilewright.dtypes import FLOAT8_E4M3, FLOAT32
from tilewright.gemm.mma_sync import SyncArguments, SyncMatmul, joined
from tilewright.gemm.problem import MatmulProblem
from tilewright.ops.scaled_matmul.problem import SCALE_BLOCK, ScaledMatmulProblem

# Integer instructions issue at half rate, and widening a register takes nine.
WIDENING_ISSUE_SLOTS = 16


@dataclass(frozen=True)
class ScaleArguments(Arguments):
    blockwise: int
    has_scales: int
    scale_a: Address
    scale_a_mn_bytes: Int64
    scale_a_k_bytes: Int64
    scale_b: Address
    scale_b_mn_bytes: Int64
    scale_b_k_bytes: Int64


@dataclass(frozen=True)
class SyncScaledMatmul(SyncMatmul):
    op = "scaled_matmul"
    template = "scaled_matmul/mma_sync.cu.j2"
    dtypes = (FLOAT8_E4M3,)

    @property
    def arguments(self) -> type[Arguments]:  # type: ignore[override]
        return joined(SyncArguments, self.loader.arguments, ScaleArguments)

    @property
    def widens(self) -> bool:
        """Whether it converts to float16 in registers, for want of an fp8 MMA."""
        return self.arch.capability < (8, 9)

    @property
    def instruction(self) -> Instruction:
        return Instruction("f16", "f32", 16) if self.widens else super().instruction

    @property
    def _sums(self) -> int:
        return self.warp_m * self.warp_n // WARP_THREADS

    @property
    def math_registers(self) -> int:
        """Each step has sums of its own, and a scale for each of the lane's rows."""
        return super().math_registers + self._sums + self.warp_m // 8 + 8

    def _pipeline_violations(self) -> Iterator[str]:
        yield from super()._pipeline_violations()
        if self.layout != "nt":
            yield "ldmatrix cannot transpose bytes"
        if self.tile_k != SCALE_BLOCK or SCALE_BLOCK % self.warp_n:
            yield f"a step must be one block of {SCALE_BLOCK}, and a warp's columns lie within one"

    def _instructions(self) -> float:
        fragment_registers = (self.warp_m + self.warp_n) * self.tile_k // 4 // WARP_THREADS
        widening = fragment_registers * WIDENING_ISSUE_SLOTS if self.widens else 0
        return super()._instructions() + self._sums + self.warp_m // 2 + widening

    def _values(self, problem: MatmulProblem) -> dict[str, Any]:
        assert isinstance(problem, ScaledMatmulProblem)
        values = super()._values(problem) | {"blockwise": problem.blockwise, "has_scales": problem.a.cols > 0}
        for name, scale in (("scale_a", problem.scale_a), ("scale_b", problem.scale_b)):
            values[name] = scale.address
            values[f"{name}_mn_bytes"] = scale.row_stride * FLOAT32.size
            values[f"{name}_k_bytes"] = scale.col_stride * FLOAT32.size
        return values
