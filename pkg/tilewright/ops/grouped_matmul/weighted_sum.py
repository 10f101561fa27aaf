"""The last kernel of tw.moe: templates/grouped_matmul/weighted_sum.cu.j2."""

from __future__ import annotations

from dataclasses import dataclass

from tilewright.core.arguments import Address, Arguments, FastDivmod
from tilewright.core.kernel import AuxiliaryKernel, Launch
from tilewright.core.matrices import StridedFloats
from tilewright.core.tile import ceil_div
from tilewright.ops.grouped_matmul.problem import VECTOR, GroupedProblem
from tilewright.ops.grouped_matmul.rows import ExpertIds, RoutingWeights


@dataclass(frozen=True)
class WeightedSumArguments(Arguments):
    rows: Address
    positions: Address | None
    ids: ExpertIds | None
    tokens: int
    top_k: int
    n: int
    vectors_per_row: FastDivmod
    weights: RoutingWeights | None
    residual: StridedFloats | None
    residual_has_vectors: bool  # and is of the result's type
    out: StridedFloats
    has_vectors: bool


@dataclass(frozen=True)
class WeightedSum(AuxiliaryKernel):
    op = "grouped_matmul"
    template = "grouped_matmul/weighted_sum.cu.j2"
    arguments = WeightedSumArguments

    @property
    def name(self) -> str:
        return f"{self.op}_{self.arch.short}_weighted_sum"

    def mixing(self, problem: GroupedProblem) -> list[Launch]:
        out, residual, arrays = problem.mixture, problem.residual, problem.groups.sorted
        if out is None:
            return []
        vectors_per_row = ceil_div(out.cols, VECTOR)
        arguments = WeightedSumArguments(
            rows=problem.out.address,
            positions=arrays and arrays.positions,
            ids=ExpertIds.of(problem),
            tokens=problem.tokens,
            top_k=problem.top_k,
            n=out.cols,
            vectors_per_row=FastDivmod.of(vectors_per_row),
            weights=RoutingWeights.by_slot(problem),
            residual=residual and StridedFloats.of(residual),
            residual_has_vectors=bool(residual and residual.dtype is out.dtype and residual.has_vectors),
            out=StridedFloats.of(out),
            has_vectors=out.has_vectors,
        )
        return [Launch(self, arguments, ceil_div(problem.tokens * vectors_per_row, self.threads))]
