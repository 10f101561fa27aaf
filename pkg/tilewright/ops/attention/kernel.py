"""What every attention kernel shares: how a problem becomes tasks, a cost and launches."""

from __future__ import annotations

import functools
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

from tilewright.core.arguments import Arguments
from tilewright.core.kernel import Cost, Kernel, Launch, Workspace
from tilewright.core.tile import VECTOR_BYTES, OperandTile
from tilewright.core.traits import Size
from tilewright.dtypes import BFLOAT16, FLOAT16, DType
from tilewright.hardware import Gpu
from tilewright.ops.attention.arguments import (
    AttentionArguments,
    MaskArguments,
    PointerAttentionArguments,
    QkvPointers,
    ResultArguments,
    SoftmaxArguments,
)
from tilewright.ops.attention.combine import AttentionCombine, Partials
from tilewright.ops.attention.cost import Pace, best_schedule
from tilewright.ops.attention.problem import AttentionProblem
from tilewright.ops.attention.scheduler import MAX_TASKS, TaskOrder

HEAD_DIMS = (64, 128, 256)


@dataclass(frozen=True)
class AttentionKernel(Kernel[AttentionProblem]):
    op = "attention"
    arguments: ClassVar[type[AttentionArguments]] = PointerAttentionArguments

    tile_m: Size  # rows of Q
    tile_n: Size  # keys in a step

    @abstractmethod
    def pace(self, problem: AttentionProblem, gpu: Gpu) -> Pace: ...

    def pack_gqa_heads(self, problem: AttentionProblem) -> int:
        return problem.gqa_group

    def blocks(self, order: TaskOrder, gpu: Gpu) -> int:
        return order.tasks

    def qkv_arguments(self, problem: AttentionProblem) -> Arguments:
        return QkvPointers.of(problem)

    @property
    def auxiliaries(self) -> tuple[AttentionCombine]:
        return (AttentionCombine(self.arch),)

    def unsplit(self, problem: AttentionProblem) -> TaskOrder:
        return TaskOrder(problem, self.tile_m, self.tile_n, self.pack_gqa_heads(problem))

    def refusals(self, problem: AttentionProblem) -> Iterator[str]:
        order = self.unsplit(problem)
        if order.tasks > MAX_TASKS or order.row_tiles * self.tile_m > MAX_TASKS:
            yield "it has 2^31 tiles or more, or as many queries for one head of keys"

    def cost(self, problem: AttentionProblem, gpu: Gpu) -> Cost:
        return best_schedule(self.unsplit(problem), gpu, self.pace(problem, gpu)).cost

    def launches(self, problem: AttentionProblem, gpu: Gpu, workspace: Workspace) -> list[Launch]:
        typical = problem.nominal()
        splits = best_schedule(self.unsplit(typical), gpu, self.pace(typical, gpu)).order.splits
        order = self.unsplit(problem)._replace(splits=splits)
        if order.splits == 1:
            return [self._launch(order, ResultArguments.of(problem), gpu)]
        partials = Partials.reserve(problem, order.splits, workspace)
        return [self._launch(order, partials.as_result(), gpu), self.auxiliaries[0].combining(partials)]

    def _launch(self, order: TaskOrder, result: ResultArguments, gpu: Gpu) -> Launch:
        problem = order.problem
        arguments = self.arguments(
            qkv=self.qkv_arguments(problem),
            seq_q=problem.q.rows,
            seq_k=problem.k.rows,
            scheduler=order.arguments(gpu),
            mask=MaskArguments.of(problem),
            softmax=SoftmaxArguments.of(problem),
            result=result,
        )
        return Launch(self, arguments, self.blocks(order, gpu))


@dataclass(frozen=True)
class TensorCoreAttention(AttentionKernel):
    """A head smaller than `head_dim` is padded with zeros as it is loaded."""

    query_tiles: ClassVar[int] = 1  # into which a task's rows are cut

    dtype: DType
    head_dim: Size
    stages: Size  # each holds a tile of K and one of V

    @property
    def stem(self) -> str:
        tile = f"{self.tile_m}x{self.tile_n}"
        return f"attention_{self.arch.short}_{self.dtype.short}_d{self.head_dim}_{tile}_s{self.stages}"

    @functools.cached_property
    def q(self) -> OperandTile:
        return OperandTile(self.dtype, self.tile_m // self.query_tiles, self.head_dim, k_major=True)

    @functools.cached_property
    def k(self) -> OperandTile:
        return OperandTile(self.dtype, self.tile_n, self.head_dim, k_major=True)

    @functools.cached_property
    def v(self) -> OperandTile:
        return OperandTile(self.dtype, self.tile_n, self.head_dim, k_major=False)

    @functools.cached_property
    def tile_bytes(self) -> int:
        return self.query_tiles * self.q.nbytes + self.stages * (self.k.nbytes + self.v.nbytes)

    @property
    def step_flops(self) -> int:
        return 4 * self.tile_m * self.tile_n * self.head_dim

    def violations(self) -> Iterator[str]:
        yield from super().violations()
        if self.dtype not in (FLOAT16, BFLOAT16) or self.head_dim not in HEAD_DIMS:
            yield f"there is no {self.dtype} kernel for heads of {self.head_dim}"
        if self.tile_n % 16:
            yield "an MMA takes 16 keys at a time"

    def refusals(self, problem: AttentionProblem) -> Iterator[str]:
        if problem.q.dtype is not self.dtype:
            yield f"q is {problem.q.dtype}, not {self.dtype}"
        if max(problem.q.cols, problem.v.cols) > self.head_dim:
            yield f"its heads hold at most {self.head_dim}"
        yield from super().refusals(problem)
        for matrices in (problem.q, problem.k, problem.v, problem.out):
            whole_vectors = matrices.cols * matrices.dtype.size % VECTOR_BYTES == 0
            if not (matrices.is_row_major and whole_vectors and matrices.row_alignment >= VECTOR_BYTES):
                yield f"{matrices.name} needs contiguous rows that start and end on {VECTOR_BYTES} bytes"
