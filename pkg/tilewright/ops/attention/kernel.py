"""What every attention kernel shares: its tasks, its mask and softmax, and its results."""

from __future__ import annotations

import functools
import math
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

from tilewright.core.arguments import Address, FloatType, Int64
from tilewright.core.kernel import Cost, Kernel, Launch, Workspace
from tilewright.core.tile import VECTOR_BYTES, OperandTile
from tilewright.core.traits import Size
from tilewright.dtypes import BFLOAT16, FLOAT16, DType
from tilewright.hardware import Gpu
from tilewright.ops.attention.combine import (
    AttentionCombine,
    Partials,
    ResultArguments,
    result_arguments,
    strided,
)
from tilewright.ops.attention.cost import Pace, best_schedule
from tilewright.ops.attention.problem import MAX_LENGTH, AttentionProblem
from tilewright.ops.attention.scheduler import MAX_TASKS, OrderArguments, TaskOrder

HEAD_DIMS = (64, 128, 256)
SMALLEST_NORMAL = 2.0**-126


@dataclass(frozen=True)
class AttentionArguments(OrderArguments, ResultArguments):
    seq_q: int
    seq_k: int
    kv_start: Address | None
    kv_start_bytes: Int64
    kv_end: Address | None
    kv_end_bytes: Int64
    first_end: int
    follows_kv_end: int  # whether first_end counts from there
    window: int
    scale_log2: float
    scale_sign: float
    sinks: Address | None
    sinks_bytes: Int64
    sinks_type: FloatType | None
    out_split_bytes: Int64
    lse_split_bytes: Int64


@dataclass(frozen=True)
class PointerArguments(AttentionArguments):
    """For kernels that compute their own addresses."""

    type: FloatType
    qk_dim: int
    q: Address
    q_batch_bytes: Int64
    q_head_bytes: Int64
    q_row_bytes: Int64
    q_col_bytes: Int64
    k: Address
    k_batch_bytes: Int64
    k_head_bytes: Int64
    k_row_bytes: Int64
    k_col_bytes: Int64
    v: Address
    v_batch_bytes: Int64
    v_head_bytes: Int64
    v_row_bytes: Int64
    v_col_bytes: Int64


def _mask_arguments(problem: AttentionProblem) -> dict[str, Any]:
    follows_kv_end = problem.causal == "bottom_right"
    arguments: dict[str, Any] = {
        "seq_q": problem.q.rows,
        "seq_k": problem.k.rows,
        "first_end": problem.first_end - follows_kv_end * problem.k.rows,
        "follows_kv_end": follows_kv_end,
        "window": problem.window or 2 * MAX_LENGTH,
    }
    for name, bounds in (("kv_start", problem.kv_start), ("kv_end", problem.kv_end)):
        arguments |= {name: bounds and bounds.address, f"{name}_bytes": bounds and bounds.byte_stride}
    return arguments


def _softmax_arguments(problem: AttentionProblem) -> dict[str, Any]:
    scale, sinks = problem.scale, problem.sinks
    vanishes = abs(scale) < SMALLEST_NORMAL
    return {
        "scale_log2": 1.0 if vanishes else abs(scale) * math.log2(math.e),
        "scale_sign": 0.0 if vanishes else math.copysign(1.0, scale),
        "sinks": sinks and sinks.address,
        "sinks_bytes": sinks and sinks.byte_stride,
        "sinks_type": sinks and FloatType.of(sinks.dtype),
    }


@dataclass(frozen=True)
class AttentionKernel(Kernel[AttentionProblem]):
    op = "attention"

    tile_m: Size  # rows of Q
    tile_n: Size  # keys in a step

    @abstractmethod
    def pace(self, problem: AttentionProblem, gpu: Gpu) -> Pace: ...

    def pack_gqa_heads(self, problem: AttentionProblem) -> int:
        return problem.gqa_group

    def blocks(self, order: TaskOrder, gpu: Gpu) -> int:
        return order.tasks

    def operand_arguments(self, problem: AttentionProblem) -> dict[str, Any]:
        return {
            "type": FloatType.of(problem.q.dtype),
            "qk_dim": problem.q.cols,
            **strided("q", problem.q),
            **strided("k", problem.k),
            **strided("v", problem.v),
        }

    @property
    def auxiliaries(self) -> tuple[AttentionCombine]:
        return (AttentionCombine(self.arch),)

    def unsplit(self, problem: AttentionProblem) -> TaskOrder:
        return TaskOrder(problem, self.tile_m, self.tile_n, self.pack_gqa_heads(problem))

    def refusals(self, problem: AttentionProblem) -> Iterator[str]:
        order = self.unsplit(problem)
        if max(order.tasks, order.row_tiles * self.tile_m) > MAX_TASKS:
            yield "it has 2^31 tiles or more, or as many queries for one head of keys"

    def cost(self, problem: AttentionProblem, gpu: Gpu) -> Cost:
        return best_schedule(self.unsplit(problem), gpu, self.pace(problem, gpu)).cost

    def launches(self, problem: AttentionProblem, gpu: Gpu, workspace: Workspace) -> list[Launch]:
        order = best_schedule(self.unsplit(problem), gpu, self.pace(problem, gpu)).order
        if order.splits == 1:
            return [self._launch(problem, order, gpu)]
        partials = Partials.reserve(problem, order.splits, workspace)
        attend = self._launch(partials.first, order, gpu, *partials.strides)
        return [attend, self.auxiliaries[0].combining(partials)]

    def _launch(
        self,
        problem: AttentionProblem,
        order: TaskOrder,
        gpu: Gpu,
        out_split_bytes: int = 0,
        lse_split_bytes: int = 0,
    ) -> Launch:
        fields = {
            **order.arguments(gpu),
            **self.operand_arguments(problem),
            **_mask_arguments(problem),
            **_softmax_arguments(problem),
            **result_arguments(problem),
            "out_split_bytes": out_split_bytes,
            "lse_split_bytes": lse_split_bytes,
        }
        return Launch(self, self.arguments(**fields), self.blocks(order, gpu))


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
