"""The second kernel of a matmul whose K was split: templates/gemm/split_k_reduce.cu.j2."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import TypeVar

from tilewright.core.arguments import Address, FastDivmod
from tilewright.core.kernel import AuxiliaryKernel, Launch, Workspace
from tilewright.core.matrices import Matrices
from tilewright.core.tile import ceil_div, round_up
from tilewright.dtypes import FLOAT32
from tilewright.gemm.epilogue import OutputArguments, output_arguments
from tilewright.gemm.problem import MatmulProblem

VECTOR = 4

P = TypeVar("P", bound=MatmulProblem)


@dataclass(frozen=True)
class SplitSumArguments(OutputArguments):
    partial_sums: Address
    parts: int
    vectors: int
    vectors_per_row: FastDivmod
    rows: FastDivmod
    inner_batches: FastDivmod


def _vectors(problem: MatmulProblem) -> int:
    batch, m, n, _ = problem.sizes
    return batch * m * ceil_div(n, VECTOR)


def in_parts(problem: P, parts: int, workspace: Workspace) -> P:
    """What the first kernel computes: bare float32 sums, with the parts as the outer batch axis."""
    batch, m, n, _ = problem.sizes
    pitch = round_up(n, VECTOR)
    address = workspace.reserve(parts * batch * m * pitch * FLOAT32.size)
    sums = Matrices("workspace", address, 16, FLOAT32, m, n, pitch, 1, (m * pitch, batch * m * pitch))
    return dataclasses.replace(problem, c=sums, bias=None, activation=None, batches=(batch, parts))


@dataclass(frozen=True)
class SplitSum(AuxiliaryKernel):
    op = "matmul"
    template = "gemm/split_k_reduce.cu.j2"
    arguments = SplitSumArguments

    @property
    def name(self) -> str:
        return f"matmul_{self.arch.short}_split_sum"

    def adding(self, problem: MatmulProblem, partial_sums: Address, parts: int) -> Launch:
        arguments = SplitSumArguments(
            partial_sums=partial_sums,
            parts=parts,
            vectors=_vectors(problem),
            vectors_per_row=FastDivmod.of(ceil_div(problem.c.cols, VECTOR)),
            rows=FastDivmod.of(problem.c.rows),
            inner_batches=FastDivmod.of(problem.batches[0]),
            **output_arguments(problem),
        )
        return Launch(self, arguments, ceil_div(arguments.vectors, self.threads))
