"""The last kernel of split-KV: templates/attention/combine.cu.j2."""

from __future__ import annotations

from dataclasses import dataclass

from tilewright.core.arguments import Address, Arguments, FastDivmod
from tilewright.core.kernel import AuxiliaryKernel, Launch
from tilewright.core.sizes import smallest
from tilewright.core.tile import WARP_THREADS, ceil_div
from tilewright.hardware import Gpu
from tilewright.ops.attention.arguments import Partials, ResultArguments
from tilewright.ops.attention.scheduler import Records, TaskOrder

# A warp takes a segment of a row: a wide one up to this many splits, and else a narrow one.
FEW_SPLITS, WIDE_COLS, NARROW_COLS = 8, 128, 16
RESIDENT_BLOCKS = 8


@dataclass(frozen=True)
class CombineArguments(Arguments):
    result: ResultArguments
    heads: FastDivmod
    sequences: Address | None  # if the device dealt the work
    count: int  # of sequences
    seq_q: int  # if it did not, of each of them
    splits: int


@dataclass(frozen=True)
class AttentionCombine(AuxiliaryKernel):
    op = "attention"
    template = "attention/combine.cu.j2"
    arguments = CombineArguments

    @property
    def name(self) -> str:
        return f"attention_{self.arch.short}_combine"

    def combining(self, order: TaskOrder, partials: Partials, records: Records | None, gpu: Gpu) -> Launch:
        problem = order.problem
        arguments = CombineArguments(
            result=ResultArguments.of(problem, partials),
            heads=FastDivmod.of(problem.heads),
            sequences=records and records.sequences,
            count=records.length if records else problem.batch,
            seq_q=problem.q.rows,
            splits=order.splits,
        )
        # The warps stride over the segments, so the grid need not be exact.
        rows = problem.heads * problem.q.rows * (1 if problem.query_starts else problem.batch)
        cols = NARROW_COLS if records or order.splits > FEW_SPLITS else WIDE_COLS
        blocks = ceil_div(rows * ceil_div(problem.v.cols, cols) * WARP_THREADS, self.threads)
        return Launch(self, arguments, smallest(blocks, RESIDENT_BLOCKS * gpu.sms))
