"""The argument structs that attention's kernels share: one for each part of the CUDA that reads them."""

from __future__ import annotations

import math
from dataclasses import dataclass

from tilewright.core.arguments import Address, Arguments, FloatType, Int64
from tilewright.core.matrices import Strided, StridedFloats
from tilewright.ops.attention.problem import MAX_LENGTH, AttentionProblem, Vector
from tilewright.ops.attention.scheduler import SchedulerArguments

SMALLEST_NORMAL = 2.0**-126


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
    first_end: int  # where query 0's keys end
    follows_kv_end: bool  # whether first_end counts from each sequence's last valid key, or from key 0
    window: int

    @staticmethod
    def of(problem: AttentionProblem) -> MaskArguments:
        follows_kv_end = problem.causal == "bottom_right"
        return MaskArguments(
            kv_start=StridedVector.of(problem.kv_start),
            kv_end=StridedVector.of(problem.kv_end),
            first_end=problem.first_end - follows_kv_end * problem.k.rows,
            follows_kv_end=follows_kv_end,
            window=problem.window or 2 * MAX_LENGTH,
        )


@dataclass(frozen=True)
class SoftmaxArguments(Arguments):
    """The scale is split in two, because the softmax needs a positive one. The mask applies the sign."""

    scale_log2: float
    huge_scale_log2: float  # the next power of two: see kHugeLogit in online_softmax.cuh
    scale_over_huge: float
    scale_sign: float
    sinks: StridedVector | None
    sinks_type: FloatType | None

    @staticmethod
    def of(problem: AttentionProblem) -> SoftmaxArguments:
        scale, sinks = problem.scale, problem.sinks
        vanishes = abs(scale) < SMALLEST_NORMAL
        scale_log2 = 1.0 if vanishes else abs(scale) * math.log2(math.e)
        fraction, exponent = math.frexp(scale_log2)
        return SoftmaxArguments(
            scale_log2=scale_log2,
            huge_scale_log2=2.0**exponent,
            scale_over_huge=fraction,
            scale_sign=0.0 if vanishes else math.copysign(1.0, scale),
            sinks=StridedVector.of(sinks),
            sinks_type=FloatType.of(sinks.dtype) if sinks else None,
        )


@dataclass(frozen=True)
class ResultArguments(Arguments):
    out: StridedFloats
    lse: Strided | None
    v_dim: int
    # From one split's partial results to the next one's, under split-KV.
    out_split_bytes: Int64
    lse_split_bytes: Int64

    @staticmethod
    def of(problem: AttentionProblem, out_split_bytes: int = 0, lse_split_bytes: int = 0) -> ResultArguments:
        return ResultArguments(
            out=StridedFloats.of(problem.out),
            lse=Strided.of(problem.lse) if problem.lse else None,
            v_dim=problem.v.cols,
            out_split_bytes=Int64(out_split_bytes),
            lse_split_bytes=Int64(lse_split_bytes),
        )


@dataclass(frozen=True)
class AttentionArguments(Arguments):
    qkv: Arguments  # how Q, K and V are reached; each subclass names its own struct
    seq_q: int
    seq_k: int
    scheduler: SchedulerArguments
    mask: MaskArguments
    softmax: SoftmaxArguments
    result: ResultArguments


@dataclass(frozen=True)
class QkvPointers(Arguments):
    q: Strided
    k: Strided
    v: Strided
    type: FloatType
    qk_dim: int

    @staticmethod
    def of(problem: AttentionProblem) -> QkvPointers:
        q, k, v = map(Strided.of, (problem.q, problem.k, problem.v))
        return QkvPointers(q, k, v, FloatType.of(problem.q.dtype), problem.q.cols)


@dataclass(frozen=True)
class PointerAttentionArguments(AttentionArguments):
    """For kernels that compute their own addresses."""

    qkv: QkvPointers
