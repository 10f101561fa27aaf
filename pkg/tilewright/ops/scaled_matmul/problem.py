"""An fp8 matmul as its kernels take it."""

from __future__ import annotations

from dataclasses import dataclass

from tilewright.core.matrices import Matrices
from tilewright.gemm.problem import MatmulProblem

SCALE_BLOCK = 128


@dataclass(frozen=True)
class ScaledMatmulProblem(MatmulProblem):
    """scale_a is [m, 1] and scale_b [n, 1], with a stride of 0 for a scalar.

    If `blockwise`, they are [m, k / 128] and [n / 128, k / 128] instead.
    """

    scale_a: Matrices
    scale_b: Matrices
    blockwise: bool

    @property
    def op(self) -> str:
        return "scaled_matmul"

    @property
    def key(self) -> str:
        return f"{super().key} scales={'block' if self.blockwise else 'row'}"
