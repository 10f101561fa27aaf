"""The persistent attention kernels, which a producer feeds by TMA: Hopper's and Blackwell's."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

from tilewright.core.arguments import Arguments, MapSpec, Pair
from tilewright.core.matrices import Matrices
from tilewright.core.sizes import smallest
from tilewright.core.tile import BARRIER_BYTES, box_map, round_up, tma_refusals
from tilewright.dtypes import FLOAT8_E4M3
from tilewright.hardware import Gpu
from tilewright.ops.attention.arguments import AttentionArguments, KvSource
from tilewright.ops.attention.kernel import TensorCoreAttention
from tilewright.ops.attention.problem import AttentionProblem

TASK_BYTES = 80  # see task.cuh
# A swizzle repeats every eight rows, and a box must start where it does.
FEWEST_BOX_ROWS = 8
# A task starts where a box does. Under a window, a taller box would often add a step.
MOST_BOX_ROWS, MOST_BOX_ROWS_IN_WINDOW = 128, 16
# PackGQA may leave one in so many of a tile's rows unused.
IDLE_ROWS = 16


@dataclass(frozen=True)
class QkvMaps(Arguments):
    q: MapSpec
    q_batches: int
    k: KvSource
    v: KvSource
    kv_is_fp8: bool
    gathers: bool  # by cp.async, and then the rest is unused
    k_map: MapSpec | None
    v_map: MapSpec | None
    box_rows: int
    # The maps' numbers of heads and of sequences or pages, in which a broadcast axis counts as 1.
    k_distinct: Pair
    v_distinct: Pair


@dataclass(frozen=True)
class TmaAttentionArguments(AttentionArguments):
    qkv: QkvMaps


@dataclass(frozen=True)
class TmaAttention(TensorCoreAttention):
    arguments: ClassVar[type[TmaAttentionArguments]] = TmaAttentionArguments
    tma = async_copy = True
    family: ClassVar[str]

    @property
    def name(self) -> str:
        return f"{self.stem}_{self.family}"

    def stage_bytes(self, tasks: int = 0) -> int:
        """The tiles, their barriers, and so many copies of the task."""
        # `full` and `empty` for each tile of Q, K and V, and `ragged_v`.
        barriers = 2 * (self.query_tiles + 2 * self.stages) + 1
        tiles = self.query_tiles * self.q.nbytes + self.stages * (self.k.nbytes + self.v.nbytes)
        return round_up(tiles + barriers * BARRIER_BYTES + tasks * TASK_BYTES, 8 * self.k.swizzle_bytes)

    def violations(self) -> Iterator[str]:
        yield from super().violations()
        yield from self.k.violations()
        if self.arch.family != self.family:
            yield f"{self.arch} has no {self.family}"
        if self.stages < 2:
            yield "K is loaded a step ahead of V, which takes two stages"

    def refusals(self, problem: AttentionProblem) -> Iterator[str]:
        yield from super().refusals(problem)
        yield from tma_refusals(problem.q)
        if problem.heads > 1 and not problem.q.batch_strides[0]:
            yield "q is broadcast over its heads, and a tensor map cannot have a stride of 0"

    def pack_gqa_heads(self, problem: AttentionProblem) -> int:
        """TMA loads a tile of Q as one box, so the tile must hold the same heads of each of its queries.

        Where sequences may be decoding, it is worth leaving a few rows unused to hold a whole group.
        """
        group, rows = problem.gqa_group, self.q.rows
        if not problem.query_starts:
            return math.gcd(group, rows)
        return next(
            n for n in range(min(group, rows), 0, -1) if group % n == 0 and rows % n * IDLE_ROWS <= rows
        )

    def task_rows(self, problem: AttentionProblem) -> int:
        """With no more queries than sequences, a taller box would only load the queries of the next ones."""
        heads = self.pack_gqa_heads(problem)
        is_decode = problem.query_starts and not problem.batch_invariant and problem.q.rows <= problem.batch
        return self.query_tiles * (heads if is_decode else self.q.rows - self.q.rows % heads)

    def blocks(self, tasks: int, gpu: Gpu) -> int:
        return smallest(tasks, gpu.sms)

    def box_rows(self, problem: AttentionProblem) -> int:
        """The keys in a box, which must lie in one page. 0 if TMA cannot load K and V."""
        has_no_pages = problem.page_table and problem.page_table.pages == 0
        if (
            problem.k.dtype is FLOAT8_E4M3
            or has_no_pages
            or tma_refusals(problem.k)
            or tma_refusals(problem.v)
        ):
            return 0
        if not problem.page_table:
            return self.tile_n
        rows = math.gcd(
            problem.k.rows, self.tile_n, MOST_BOX_ROWS_IN_WINDOW if problem.window else MOST_BOX_ROWS
        )
        return rows if rows >= FEWEST_BOX_ROWS else 0

    def key_alignment(self, problem: AttentionProblem) -> int:
        return (self.box_rows(problem) or 1) if problem.page_table else 1

    def own_arguments(self, problem: AttentionProblem) -> dict[str, Any]:
        rows, batches = self.box_rows(problem), problem.kv_batches
        k_map, v_map = (
            box_map(source, batches, rows, self.k.atom_cols, self.k.swizzle_bytes) if rows else None
            for source in (problem.k, problem.v)
        )
        q = self.packed_map(problem.q, problem, self.task_rows(problem) // self.query_tiles)
        maps = QkvMaps(
            q=q,
            q_batches=q.extents[-1],
            k=KvSource.of(problem.k),
            v=KvSource.of(problem.v),
            kv_is_fp8=problem.k.dtype is FLOAT8_E4M3,
            gathers=not rows,
            k_map=k_map,
            v_map=v_map,
            box_rows=rows,
            k_distinct=Pair(*problem.k.distinct(batches)),
            v_distinct=Pair(*problem.v.distinct(batches)),
        )
        return {"qkv": maps}

    def packed_map(self, source: Matrices, problem: AttentionProblem, rows: int) -> MapSpec:
        """PackGQA by TMA: with heads as the axis before queries, a box of so many rows is in packed order."""
        plain = self.q.tensor_map(source, (problem.heads, problem.batch))
        cols, queries, heads, batch = plain.extents
        query_bytes, head_bytes, batch_bytes = plain.byte_strides
        packed = min(self.pack_gqa_heads(problem), rows)
        return plain._replace(
            extents=(cols, heads, queries, batch),
            byte_strides=(head_bytes, query_bytes, batch_bytes),
            box=(plain.box[0], packed, rows // packed, 1),
        )
