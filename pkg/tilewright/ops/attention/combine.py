"""The second kernel of split-KV: templates/attention/combine.cu.j2."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import NamedTuple

from tilewright.core.arguments import Address, Arguments, FastDivmod, Int64
from tilewright.core.kernel import AuxiliaryKernel, Launch, Workspace
from tilewright.core.matrices import Matrices
from tilewright.core.tile import WARP_THREADS, ceil_div, round_up
from tilewright.dtypes import FLOAT32
from tilewright.ops.attention.arguments import ResultArguments
from tilewright.ops.attention.problem import AttentionProblem

WARP_COLS = 16


class Partials(NamedTuple):
    """Each split's own O, row_max and row_sum: dense float32 arrays in the workspace, split after split."""

    whole: AttentionProblem
    splits: int
    out: Address
    stats: Address

    @classmethod
    def reserve(cls, problem: AttentionProblem, splits: int, workspace: Workspace) -> Partials:
        unplaced = cls(problem, splits, Address(0), Address(0))
        out, stats = (workspace.reserve(splits * nbytes) for nbytes in unplaced.strides)
        return cls(problem, splits, out, stats)

    @property
    def rows(self) -> int:
        return self.whole.batch * self.whole.heads * self.whole.q.rows

    @property
    def pitch(self) -> int:
        return round_up(self.whole.v.cols, WARP_COLS)

    @property
    def strides(self) -> tuple[int, int]:
        """Of `out` and `stats`, in bytes from one split to the next."""
        return self.rows * self.pitch * FLOAT32.size, self.rows * 2 * FLOAT32.size

    def as_result(self) -> ResultArguments:
        """What makes the first kernel store its results here."""
        heads, seq_q = self.whole.heads, self.whole.q.rows

        def dense(address: Address, cols: int, pitch: int) -> Matrices:
            batch_strides = (seq_q * pitch, heads * seq_q * pitch)
            return Matrices("workspace", address, 16, FLOAT32, seq_q, cols, pitch, 1, batch_strides)

        out, stats = dense(self.out, self.whole.v.cols, self.pitch), dense(self.stats, 2, 2)
        return ResultArguments.of(dataclasses.replace(self.whole, out=out, lse=stats), *self.strides)


@dataclass(frozen=True)
class CombineArguments(Arguments):
    result: ResultArguments
    partial_out: Address
    partial_stats: Address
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
            result=ResultArguments.of(partials.whole),
            partial_out=partials.out,
            partial_stats=partials.stats,
            splits=partials.splits,
            rows=Int64(partials.rows),
            pitch=Int64(partials.pitch),
            segments=FastDivmod.of(segments),
            seq_q=FastDivmod.of(partials.whole.q.rows),
            heads=FastDivmod.of(partials.whole.heads),
        )
        return Launch(self, arguments, ceil_div(partials.rows * segments * WARP_THREADS, self.threads))
