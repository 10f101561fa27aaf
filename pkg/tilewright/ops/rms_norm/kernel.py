"""The kernel of tw.rms_norm: templates/rms_norm/rows.cu.j2."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from tilewright.core.arguments import Arguments, FastDivmod
from tilewright.core.kernel import Launch, SlowPath, Workspace
from tilewright.core.pieces import PIECE_ELEMENTS, PieceRows, VectorOrGeneral, ceil_log2, why_no_pieces
from tilewright.core.sizes import largest, smallest
from tilewright.core.tile import WARP_THREADS, ceil_div
from tilewright.hardware import Gpu
from tilewright.ops.rms_norm import NormProblem


@dataclass(frozen=True)
class NormArguments(Arguments):
    x: PieceRows
    weight: PieceRows | None
    out: PieceRows
    cols: int
    lines: int
    rows: FastDivmod
    inner_batches: FastDivmod
    team_log2: int
    rows_per_block: int
    inverse_cols: float
    eps: float
    weight_offset: float


@dataclass(frozen=True)
class RmsNorm(VectorOrGeneral[NormProblem]):
    op = "rms_norm"
    template = "rms_norm/rows.cu.j2"
    arguments = NormArguments
    # With 1024 threads, an SM has 64 KiB of 16-bit rows in flight: more than a B200's DRAM needs.
    held_pieces = 4

    @property
    def threads(self) -> int:
        """Small blocks cover each other's barrier. The general kernel also takes the widest rows."""
        return 512 if self.is_general else 256

    @property
    def shared_bytes(self) -> int:
        return 4 * self.threads // WARP_THREADS

    def refusals(self, problem: NormProblem) -> Iterator[str]:
        if self.is_general:
            return
        yield from self.vector_refusals(problem.arrays)
        if problem.weight and problem.weight.dtype is not problem.x.dtype:
            yield f"weight is {problem.weight.dtype} and x is {problem.x.dtype}"
        if problem.x.cols > (most := self.threads * self.held_pieces * PIECE_ELEMENTS):
            yield f"its registers hold a row of {most}, not {problem.x.cols}"

    def slow_path(self, problem: NormProblem) -> SlowPath | None:
        return why_no_pieces(problem.arrays)

    def launches(self, problem: NormProblem, gpu: Gpu, workspace: Workspace) -> list[Launch]:
        cols, weight = problem.x.cols, problem.weight
        team_log2 = ceil_log2(min(ceil_div(cols, self.held_pieces * PIECE_ELEMENTS), self.threads))
        # Teams stay idle until every SM has a block.
        rows_per_block = smallest(largest(problem.lines // gpu.sms, 1), self.threads >> team_log2)
        arguments = NormArguments(
            x=PieceRows.of(problem.x),
            weight=PieceRows.of(weight) if weight else None,
            out=PieceRows.of(problem.out),
            cols=cols,
            lines=problem.lines,
            rows=FastDivmod.of(problem.x.rows),
            inner_batches=FastDivmod.of(problem.batches[0]),
            team_log2=team_log2,
            rows_per_block=rows_per_block,
            inverse_cols=1 / cols,
            eps=problem.eps,
            # A weight that is left out reads as 0.
            weight_offset=problem.weight_offset if weight else 1.0,
        )
        return [Launch(self, arguments, ceil_div(problem.lines, rows_per_block))]
