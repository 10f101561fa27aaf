"""The second kernel of split-K: templates/gemm/split_k_reduce.cu.j2."""

from __future__ import annotations

from dataclasses import dataclass, replace

from tilewright.core.arguments import Address, Arguments, FastDivmod
from tilewright.core.cost import CONSTANTS
from tilewright.core.kernel import AuxiliaryKernel, Launch, Workspace
from tilewright.core.tile import ceil_div
from tilewright.gemm.epilogues import OutputArguments
from tilewright.gemm.problem import MatmulProblem, float32_like
from tilewright.hardware import MMA_SYNC, Gpu

VECTOR = 4  # sums in one load


@dataclass(frozen=True)
class SplitKReduceArguments(Arguments):
    m: int
    n: int
    epilogue: OutputArguments
    partial_sums: Address
    splits: int
    vectors: int
    vectors_per_row: FastDivmod
    rows: FastDivmod
    inner_batches: FastDivmod


def partial_sums(problem: MatmulProblem, splits: int, workspace: Workspace) -> MatmulProblem:
    """What the first kernel computes: bare float32 sums, with the splits as the outer batch axis."""
    batches = problem.sizes[0], splits
    sums = float32_like(problem.c, batches, workspace)
    return replace(problem, c=sums, bias=None, activation=None, residual=None, batches=batches)


def reduce_seconds(problem: MatmulProblem, gpu: Gpu, splits: int) -> float:
    """Its loads are plain ones on every GPU, so it has the constants of mma.sync."""
    (batch, m, n, _), constants = problem.sizes, CONSTANTS[MMA_SYNC]
    latency = ceil_div(splits, 4) * constants.load_latency_clocks / 3 / gpu.clock
    return (
        constants.auxiliary_seconds + latency + 4 * (splits + 1) * batch * m * n / constants.l2_bandwidth(gpu)
    )


@dataclass(frozen=True)
class SplitKReduce(AuxiliaryKernel):
    op = "matmul"
    template = "gemm/split_k_reduce.cu.j2"
    arguments = SplitKReduceArguments

    @property
    def name(self) -> str:
        return f"matmul_{self.arch.short}_split_sum"

    def adding(self, partial: MatmulProblem, problem: MatmulProblem) -> Launch:
        batch, m, n, _ = problem.sizes
        arguments = SplitKReduceArguments(
            m,
            n,
            OutputArguments.of(problem),
            partial_sums=partial.c.address,
            splits=partial.batches[1],
            vectors=batch * m * ceil_div(n, VECTOR),
            vectors_per_row=FastDivmod.of(ceil_div(n, VECTOR)),
            rows=FastDivmod.of(m),
            inner_batches=FastDivmod.of(problem.batches[0]),
        )
        return Launch(self, arguments, ceil_div(arguments.vectors, self.threads))
