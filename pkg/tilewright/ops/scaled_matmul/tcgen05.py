"""Blackwell's matmuls in fp8: the same templates, with gemm/epilogue/tmem_scales.cuh."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from tilewright.gemm.matmul_tcgen05 import SplitTcgen05Matmul, Tcgen05Matmul
from tilewright.gemm.problem import MatmulProblem
from tilewright.gemm.tcgen05 import Tcgen05Kernel
from tilewright.ops.scaled_matmul.problem import SCALE_BLOCK, ScaledMatmulProblem
from tilewright.ops.scaled_matmul.scales import ScaledKernel, ScaledPersistentArguments, ScaledSplitArguments


@dataclass(frozen=True)
class _Scaled(ScaledKernel, Tcgen05Kernel):
    """Only block scales need promotion, so those of rows, columns and tensors have variants without it."""

    scaled = True

    blockwise: bool = False

    @property
    def promotes(self) -> bool:
        return self.blockwise

    @property
    def suffix(self) -> str:
        return super().suffix + "_block" * self.blockwise  # type: ignore[safe-super]

    def violations(self) -> Iterator[str]:
        if self.blockwise and (self.tile_k != SCALE_BLOCK or self.tile_n.bit_count() != 1):
            yield f"a step has one scale a block, so tile_k is {SCALE_BLOCK}, and tile_n a power of two"
        if self.blockwise and self.mma_n > 128 and self.consumers == 1:
            yield "a lone consumer has no registers to take from the others"
        yield from super().violations()

    def refusals(self, problem: MatmulProblem) -> Iterator[str]:
        assert isinstance(problem, ScaledMatmulProblem)
        if problem.blockwise != self.blockwise:
            yield f"it takes {'only' if self.blockwise else 'no'} block scales"
        yield from super().refusals(problem)


@dataclass(frozen=True)
class ScaledTcgen05Matmul(_Scaled, Tcgen05Matmul):
    arguments = ScaledPersistentArguments


@dataclass(frozen=True)
class ScaledSplitTcgen05Matmul(_Scaled, SplitTcgen05Matmul):
    arguments = ScaledSplitArguments
