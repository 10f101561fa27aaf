"""The second kernel of split-KV: templates/attention/combine.cu.j2."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any, NamedTuple

from tilewright.core.arguments import Address, Arguments, FastDivmod, FloatType, Int64
from tilewright.core.kernel import AuxiliaryKernel, Launch, Workspace
from tilewright.core.matrices import Matrices
from tilewright.core.tile import WARP_THREADS, ceil_div, round_up
from tilewright.dtypes import FLOAT32
from tilewright.ops.attention.problem import AttentionProblem

WARP_COLS = 16


@dataclass(frozen=True)
class ResultArguments(Arguments):
    out: Address
    out_type: FloatType
    out_batch_bytes: Int64
    out_head_bytes: Int64
    out_row_bytes: Int64
    out_col_bytes: Int64
    v_dim: int
    lse: Address | None
    lse_batch_bytes: Int64
    lse_head_bytes: Int64


def strided(name: str, matrices: Matrices) -> dict[str, Any]:
    """An array's address and strides, as arguments."""
    strides = (*matrices.batch_strides, matrices.row_stride, matrices.col_stride)
    named = zip(("head", "batch", "row", "col"), strides, strict=True)
    return {
        name: matrices.address,
        **{f"{name}_{axis}_bytes": stride * matrices.dtype.size for axis, stride in named},
    }


def result_arguments(problem: AttentionProblem) -> dict[str, Any]:
    lse_head, lse_batch = problem.lse.batch_strides if problem.lse else (0, 0)
    return {
        **strided("out", problem.out),
        "out_type": FloatType.of(problem.out.dtype),
        "v_dim": problem.v.cols,
        "lse": problem.lse and problem.lse.address,
        "lse_batch_bytes": lse_batch * FLOAT32.size,
        "lse_head_bytes": lse_head * FLOAT32.size,
    }


class Partials(NamedTuple):
    """Each split's own O and log-sum-exp: dense float32 arrays in the workspace, split after split."""

    whole: AttentionProblem
    splits: int
    out: Address
    lse: Address

    @classmethod
    def reserve(cls, problem: AttentionProblem, splits: int, workspace: Workspace) -> Partials:
        unplaced = cls(problem, splits, Address(0), Address(0))
        out, lse = (workspace.reserve(splits * nbytes) for nbytes in unplaced.strides)
        return cls(problem, splits, out, lse)

    @property
    def rows(self) -> int:
        return self.whole.batch * self.whole.heads * self.whole.q.rows

    @property
    def pitch(self) -> int:
        return round_up(self.whole.v.cols, WARP_COLS)

    @property
    def strides(self) -> tuple[int, int]:
        """Of `out` and `lse`, in bytes from one split to the next."""
        return self.rows * self.pitch * FLOAT32.size, self.rows * FLOAT32.size

    @property
    def first(self) -> AttentionProblem:
        """The problem with the first split's arrays for its results."""
        heads, seq_q = self.whole.heads, self.whole.q.rows

        def dense(address: Address, cols: int, pitch: int) -> Matrices:
            batch_strides = (seq_q * pitch, heads * seq_q * pitch)
            return Matrices("workspace", address, 16, FLOAT32, seq_q, cols, pitch, 1, batch_strides)

        out, lse = dense(self.out, self.whole.v.cols, self.pitch), dense(self.lse, 1, 1)
        return dataclasses.replace(self.whole, out=out, lse=lse)


@dataclass(frozen=True)
class CombineArguments(ResultArguments):
    partial_out: Address
    partial_lse: Address
    splits: int
    rows: Int64
    pitch: Int64
    segments: FastDivmod
    seq_q: FastDivmod
    heads: FastDivmod


@dataclass(frozen=True)
class AttentionCombine(AuxiliaryKernel):
    op = "attention"
    template = "attention/combine.cu.j2"
    arguments = CombineArguments
    cols = WARP_COLS

    @property
    def name(self) -> str:
        return f"attention_{self.arch.short}_combine"

    def combining(self, partials: Partials) -> Launch:
        segments = partials.pitch // self.cols
        arguments = CombineArguments(
            partial_out=partials.out,
            partial_lse=partials.lse,
            splits=partials.splits,
            rows=Int64(partials.rows),
            pitch=Int64(partials.pitch),
            segments=FastDivmod.of(segments),
            seq_q=FastDivmod.of(partials.whole.q.rows),
            heads=FastDivmod.of(partials.whole.heads),
            **result_arguments(partials.whole),
        )
        return Launch(self, arguments, ceil_div(partials.rows * segments * WARP_THREADS, self.threads))
