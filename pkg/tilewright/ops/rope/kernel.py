"""The kernel of tw.rope: templates/rope/heads.cu.j2."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated

from tilewright.core.arguments import Arguments, FastDivmod
from tilewright.core.kernel import Launch, SlowPath, Workspace
from tilewright.core.kv_cache import CacheArguments, Indices
from tilewright.core.pieces import PieceRows, VectorOrGeneral, ceil_log2, why_no_pieces
from tilewright.core.sizes import largest, smallest
from tilewright.core.tile import VECTOR_BYTES, ceil_div
from tilewright.hardware import Gpu
from tilewright.ops.rope import LANE_ELEMENTS, RopeProblem, Section

# About as many as an SM runs at once. A thread takes several heads only when there would be more.
RESIDENT_THREADS = 640


@dataclass(frozen=True)
class SectionArguments(Arguments):
    tokens: PieceRows
    norm: PieceRows | None
    cache: CacheArguments | None
    first_block: int
    heads: int
    cols: int
    rotary: int
    team_lanes: FastDivmod
    teams_per_token: FastDivmod


@dataclass(frozen=True)
class RopeArguments(Arguments):
    sections: Annotated[Sequence[SectionArguments], 3]
    section_ends: Annotated[Sequence[int], 2]
    cos_sin: PieceRows
    table_rows: int
    positions: Indices
    slots: Indices | None
    tokens: int
    heads_each: int
    interleaved: bool
    inverse_cols: float
    eps: float


def _team_lanes(section: Section) -> int:
    """A norm's shuffles need a power of two."""
    lanes = sum(
        ceil_div(cols, LANE_ELEMENTS) for cols in (section.rotary, section.read_cols - section.rotary)
    )
    return 1 << ceil_log2(lanes) if section.norm else lanes


@dataclass(frozen=True)
class Rope(VectorOrGeneral[RopeProblem]):
    op = "rope"
    template = "rope/heads.cu.j2"
    arguments = RopeArguments
    most_heads_each = 4

    @property
    def shared_bytes(self) -> int:
        return 0 if self.is_general else self.threads * self.most_heads_each * 2 * VECTOR_BYTES

    def refusals(self, problem: RopeProblem) -> Iterator[str]:
        if self.is_general:
            return
        yield from self.vector_refusals([section.tokens for section in problem.sections])
        small = [problem.cos_sin, *(section.norm for section in problem.sections if section.norm)]
        if fault := why_no_pieces([*small, *problem.caches]):
            yield fault.cause
        if problem.cos_sin.cols % LANE_ELEMENTS:
            yield f"the {problem.cos_sin.cols} channels that turn are no multiple of {LANE_ELEMENTS}"

    def slow_path(self, problem: RopeProblem) -> SlowPath | None:
        return why_no_pieces([*(section.tokens for section in problem.sections), *problem.caches])

    def launches(self, problem: RopeProblem, gpu: Gpu, workspace: Workspace) -> list[Launch]:
        lanes = problem.tokens * sum(section.heads * _team_lanes(section) for section in problem.sections)
        heads_each = smallest(largest(ceil_div(lanes, gpu.sms * RESIDENT_THREADS), 1), self.most_heads_each)
        teams = [ceil_div(section.heads, heads_each) for section in problem.sections]
        blocks = (
            ceil_div(problem.tokens * count * _team_lanes(section), self.threads)
            for section, count in zip(problem.sections, teams, strict=True)
        )
        starts = [0, *itertools.accumulate(blocks)]
        sections = [
            SectionArguments(
                tokens=PieceRows.of(section.tokens),
                norm=PieceRows.of(section.norm) if section.norm else None,
                cache=CacheArguments.of(section.write) if section.write else None,
                first_block=start,
                heads=section.heads,
                cols=section.read_cols,
                rotary=section.rotary,
                team_lanes=FastDivmod.of(_team_lanes(section)),
                teams_per_token=FastDivmod.of(count),
            )
            for section, count, start in zip(problem.sections, teams, starts, strict=False)
        ]
        arguments = RopeArguments(
            sections=sections,
            section_ends=[*starts, starts[-1]][1:3],
            cos_sin=PieceRows.of(problem.cos_sin),
            table_rows=problem.cos_sin.rows,
            positions=Indices.of(problem.positions),
            slots=Indices.of(problem.slots) if problem.slots else None,
            tokens=problem.tokens,
            heads_each=heads_each,
            interleaved=problem.interleaved,
            inverse_cols=1 / problem.sections[0].tokens.cols,
            eps=problem.eps,
        )
        return [Launch(self, arguments, starts[-1])]
