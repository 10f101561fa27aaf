"""A gated linear layer as its kernels take it."""

from __future__ import annotations

import functools
import operator
from dataclasses import dataclass, fields, replace

from tilewright.core.matrices import Matrices
from tilewright.gemm.problem import MatmulProblem


@dataclass(frozen=True)
class GatedProblem(MatmulProblem):
    """c = activation(a @ b.T) * (a @ up.T). To schedulers and costs, it is one product with both weights."""

    up: Matrices

    @classmethod
    def of(cls, gates: MatmulProblem, up: Matrices) -> GatedProblem:
        return cls(**{field.name: getattr(gates, field.name) for field in fields(gates)}, up=up)

    @property
    def op(self) -> str:
        return "gated_linear"

    def nominal(self, tile_m: int) -> MatmulProblem:
        return replace(super().nominal(tile_m), up=self.up._replace(rows=operator.index(self.up.rows)))  # type: ignore[call-arg]

    @functools.cached_property
    def sizes(self) -> tuple[int, int, int, int]:
        return self.batches[0] * self.batches[1], self.a.rows, 2 * self.b.rows, self.a.cols

    @functools.cached_property
    def operand_bytes(self) -> tuple[int, ...]:
        a, b, c = (operand.nbytes(self.batches) for operand in (self.a, self.b, self.c))
        return a, 2 * b, c
