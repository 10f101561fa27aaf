"""The argument structs that attention's kernels share: one for each part of the CUDA that reads them."""

from __future__ import annotations

import math
from dataclasses import dataclass

from tilewright.core.arguments import Address, Arguments, FastDivmod, FloatType, Int64
from tilewright.core.kernel import Workspace
from tilewright.core.matrices import Matrices, Strided, StridedFloats
from tilewright.core.tile import VECTOR_BYTES, round_up
from tilewright.dtypes import FLOAT8_E4M3, FLOAT32
from tilewright.ops.attention.problem import MAX_LENGTH, AttentionProblem, Vector
from tilewright.ops.attention.scheduler import SchedulerArguments

LARGEST_FLOAT32 = 3.4e38


@dataclass(frozen=True)
class StridedVector(Arguments):
    address: Address
    stride_bytes: Int64

    @staticmethod
    def of(vector: Vector | None) -> StridedVector | None:
        return StridedVector(vector.address, Int64(vector.byte_stride)) if vector else None


@dataclass(frozen=True)
class MaskArguments(Arguments):
    kv_start: StridedVector | None
    kv_end: StridedVector | None
    bottom_right: bool  # whether the last query is at the last valid key, or the first at key 0
    # How many keys a query sees before its own, and after it.
    left: int
    right: int

    @staticmethod
    def of(problem: AttentionProblem) -> MaskArguments:
        return MaskArguments(
            kv_start=StridedVector.of(problem.kv_start),
            kv_end=StridedVector.of(problem.kv_end),
            bottom_right=problem.causal != "top_left",
            left=problem.window - 1 if problem.window else MAX_LENGTH,
            right=problem.lookahead if problem.causal else MAX_LENGTH,
        )


@dataclass(frozen=True)
class PageArguments(Arguments):
    table: Address
    row_bytes: Int64
    entry_bytes: Int64
    size: FastDivmod  # keys in a page
    count: int  # pages in the pool

    @staticmethod
    def of(problem: AttentionProblem) -> PageArguments | None:
        if not problem.page_table:
            return None
        entries, pages = problem.page_table
        return PageArguments(entries.address, *entries.byte_strides[:2], FastDivmod.of(problem.k.rows), pages)


@dataclass(frozen=True)
class SoftmaxArguments(Arguments):
    """See Scale in task.cuh."""

    scale: float  # in base 2, or under a softcap divided by that
    softcap_log2: float  # 0 if there is none
    k_scale: StridedVector | None
    v_scale: StridedVector | None
    sinks: StridedVector | None
    sinks_type: FloatType | None

    @staticmethod
    def of(problem: AttentionProblem) -> SoftmaxArguments:
        scale = problem.scale / (problem.softcap or math.log(2))
        return SoftmaxArguments(
            scale=math.copysign(min(abs(scale), LARGEST_FLOAT32), scale),
            softcap_log2=(problem.softcap or 0) / math.log(2),
            k_scale=StridedVector.of(problem.k_scale),
            v_scale=StridedVector.of(problem.v_scale),
            sinks=StridedVector.of(problem.sinks),
            sinks_type=FloatType.of(problem.sinks.dtype) if problem.sinks else None,
        )


@dataclass(frozen=True)
class Partials(Arguments):
    """Each split's own O, and its row_max and row_sum: two dense float32 arrays in the workspace."""

    out: Address
    stats: Address
    pitch: int

    @staticmethod
    def reserve(problem: AttentionProblem, rows: int, workspace: Workspace) -> Partials:
        pitch = round_up(problem.v.cols, VECTOR_BYTES // FLOAT32.size)
        out, stats = (workspace.reserve(rows * cols * FLOAT32.size) for cols in (pitch, 2))
        return Partials(out, stats, pitch)


@dataclass(frozen=True)
class ResultArguments(Arguments):
    out: StridedFloats
    lse: Strided | None
    v_dim: int
    partials: Partials | None

    @staticmethod
    def of(problem: AttentionProblem, partials: Partials | None) -> ResultArguments:
        lse = Strided.of(problem.lse) if problem.lse else None
        return ResultArguments(StridedFloats.of(problem.out), lse, problem.v.cols, partials)


@dataclass(frozen=True)
class AttentionArguments(Arguments):
    qkv: Arguments  # how Q, K and V are reached; each subclass names its own struct
    seq_q: int
    seq_k: int
    scheduler: SchedulerArguments
    mask: MaskArguments
    pages: PageArguments | None
    softmax: SoftmaxArguments
    result: ResultArguments


@dataclass(frozen=True)
class KvSource(Arguments):
    array: Strided
    cols: int

    @staticmethod
    def of(matrices: Matrices) -> KvSource:
        return KvSource(Strided.of(matrices), matrices.cols)


@dataclass(frozen=True)
class QkvPointers(Arguments):
    q: Strided
    k: KvSource
    v: KvSource
    type: FloatType
    kv_is_fp8: bool

    @staticmethod
    def of(problem: AttentionProblem) -> QkvPointers:
        q, k, v = Strided.of(problem.q), KvSource.of(problem.k), KvSource.of(problem.v)
        return QkvPointers(q, k, v, FloatType.of(problem.q.dtype), problem.k.dtype is FLOAT8_E4M3)


@dataclass(frozen=True)
class PointerAttentionArguments(AttentionArguments):
    """For kernels that compute their own addresses."""

    qkv: QkvPointers
