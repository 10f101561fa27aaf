"""Arrays with something for each slot or position, as templates/grouped_matmul/rows.cuh reads them."""

from __future__ import annotations

from dataclasses import dataclass

from tilewright.core.arguments import Address, Arguments, FastDivmod, FloatType, Int64
from tilewright.core.matrices import Matrices
from tilewright.dtypes import FLOAT32
from tilewright.ops.grouped_matmul.problem import GroupedProblem


@dataclass(frozen=True)
class RowTable(Arguments):
    address: Address
    top_k: FastDivmod
    token_bytes: Int64
    choice_bytes: Int64


def _by_slot(table: Matrices) -> tuple[Address, FastDivmod, Int64, Int64]:
    token_bytes, choice_bytes, _, _ = table.byte_strides
    return table.address, FastDivmod.of(max(table.cols, 1)), token_bytes, choice_bytes


@dataclass(frozen=True)
class Rows(RowTable):
    """Of x or of the result."""

    col_bytes: Int64
    by_slot: bool

    @classmethod
    def of(cls, rows: Matrices, problem: GroupedProblem, by_slot: bool) -> Rows:
        token, col, choice, _ = rows.byte_strides
        top_k = max(problem.top_k, 1) if by_slot else 1
        return cls(rows.address, FastDivmod.of(top_k), token, choice, col, by_slot)


@dataclass(frozen=True)
class ExpertIds(RowTable):
    wide: bool
    experts: int

    @classmethod
    def of(cls, problem: GroupedProblem) -> ExpertIds | None:
        ids = problem.groups.ids
        return ids and cls(*_by_slot(ids), ids.dtype.size == 8, problem.experts)


@dataclass(frozen=True)
class RoutingWeights(RowTable):
    type: FloatType

    @classmethod
    def by_slot(cls, problem: GroupedProblem) -> RoutingWeights | None:
        weights = problem.groups.weights
        return weights and cls(*_by_slot(weights), FloatType.of(weights.dtype))

    @classmethod
    def like_result(cls, problem: GroupedProblem) -> RoutingWeights | None:
        """Stored in the order of the result's rows, so that loading one waits for no other load."""
        if (arrays := problem.groups.sorted) and arrays.weights:
            return cls(arrays.weights, FastDivmod.of(1), Int64(FLOAT32.size), Int64(0), FloatType.FLOAT32)
        return cls.by_slot(problem)
