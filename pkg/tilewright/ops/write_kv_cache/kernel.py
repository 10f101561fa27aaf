"""The kernel of tw.write_kv_cache: templates/write_kv_cache/scatter.cu.j2."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

from tilewright.core.arguments import Arguments, FastDivmod
from tilewright.core.kernel import Launch, SlowPath, Workspace
from tilewright.core.kv_cache import CacheArguments, Indices, Write
from tilewright.core.pieces import PIECE_ELEMENTS, PieceKernel, PieceRows, why_no_pieces
from tilewright.core.tile import ceil_div
from tilewright.hardware import Gpu
from tilewright.ops.write_kv_cache import WriteProblem


@dataclass(frozen=True)
class WriteArguments(Arguments):
    tokens: PieceRows
    cache: CacheArguments
    cols: int
    pieces: int
    pieces_per_head: FastDivmod

    @staticmethod
    def of(write: Write, heads: int) -> WriteArguments:
        tokens, per_head = write.tokens, ceil_div(write.tokens.cols, PIECE_ELEMENTS)
        arrays = PieceRows.of(tokens), CacheArguments.of(write)
        return WriteArguments(*arrays, tokens.cols, tokens.rows * heads * per_head, FastDivmod.of(per_head))


@dataclass(frozen=True)
class ScatterArguments(Arguments):
    writes: Annotated[Sequence[WriteArguments], 2]
    slots: Indices
    heads: FastDivmod
    key_blocks: int


@dataclass(frozen=True)
class Scatter(PieceKernel[WriteProblem]):
    """It waits for memory alone, so it takes its types at run time and one variant serves all."""

    op = "write_kv_cache"
    template = "write_kv_cache/scatter.cu.j2"
    arguments = ScatterArguments

    @property
    def name(self) -> str:
        return f"write_kv_cache_{self.arch.short}_scatter"

    def slow_path(self, problem: WriteProblem) -> SlowPath | None:
        return why_no_pieces([array for write in problem.writes for array in (write.tokens, write.cache)])

    def launches(self, problem: WriteProblem, gpu: Gpu, workspace: Workspace) -> list[Launch]:
        writes = [WriteArguments.of(write, problem.heads) for write in problem.writes]
        blocks = [ceil_div(write.pieces, self.threads) for write in writes]
        arguments = ScatterArguments(
            writes, Indices.of(problem.slots), FastDivmod.of(problem.heads), blocks[0]
        )
        return [Launch(self, arguments, sum(blocks))]
