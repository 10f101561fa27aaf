"""The persistent attention kernels, which one warp feeds by TMA: Hopper's and Blackwell's."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

from tilewright.core.arguments import Arguments, MapSpec, Pair
from tilewright.core.sizes import smallest
from tilewright.core.tile import BARRIER_BYTES, round_up, tma_refusals
from tilewright.hardware import Gpu
from tilewright.ops.attention.arguments import AttentionArguments
from tilewright.ops.attention.kernel import TensorCoreAttention
from tilewright.ops.attention.problem import AttentionProblem
from tilewright.ops.attention.scheduler import TaskOrder


@dataclass(frozen=True)
class QkvMaps(Arguments):
    q: MapSpec
    k: MapSpec
    v: MapSpec
    # The maps' numbers of heads and of sequences, in which a broadcast axis counts as 1.
    k_distinct: Pair
    v_distinct: Pair


@dataclass(frozen=True)
class TmaAttentionArguments(AttentionArguments):
    qkv: QkvMaps


@dataclass(frozen=True)
class TmaAttention(TensorCoreAttention):
    arguments = TmaAttentionArguments
    tma = async_copy = True
    family: ClassVar[str]

    @property
    def name(self) -> str:
        return f"{self.stem}_{self.family}"

    @property
    def stage_bytes(self) -> int:
        # `full` and `empty` for each tile of Q, K and V, and `ragged_v`.
        barriers = 2 * (self.query_tiles + 2 * self.stages) + 1
        return round_up(self.tile_bytes + barriers * BARRIER_BYTES, 1024)

    def violations(self) -> Iterator[str]:
        yield from super().violations()
        yield from self.k.violations()
        if self.arch.family != self.family:
            yield f"{self.arch} has no {self.family}"
        if self.stages < 2:
            yield "K is loaded a step ahead of V, which takes two stages"

    def refusals(self, problem: AttentionProblem) -> Iterator[str]:
        yield from super().refusals(problem)
        for matrices in (problem.q, problem.k, problem.v):
            yield from tma_refusals(matrices)
        batches = (problem.heads, problem.batch)
        if problem.q.distinct(batches) != batches:
            yield "q is broadcast, and a tensor map cannot have a stride of 0"

    def pack_gqa_heads(self, problem: AttentionProblem) -> int:
        """TMA loads a tile of Q as one box, so the tile must hold the same heads of each of its queries."""
        return math.gcd(problem.gqa_group, self.q.rows)

    def blocks(self, order: TaskOrder, gpu: Gpu) -> int:
        return smallest(order.tasks, gpu.sms)

    def qkv_arguments(self, problem: AttentionProblem) -> QkvMaps:
        kv_batches = (problem.kv_heads, problem.batch)
        return QkvMaps(
            q=self._packed_queries(problem),
            k=self.k.tensor_map(problem.k, kv_batches),
            v=self.v.tensor_map(problem.v, kv_batches),
            k_distinct=Pair(*problem.k.distinct(kv_batches)),
            v_distinct=Pair(*problem.v.distinct(kv_batches)),
        )

    def _packed_queries(self, problem: AttentionProblem) -> MapSpec:
        """PackGQA by TMA: with heads as the axis before queries, a box arrives in packed order."""
        plain = self.q.tensor_map(problem.q, (problem.heads, problem.batch))
        cols, queries, heads, batch = plain.extents
        query_bytes, head_bytes, batch_bytes = plain.byte_strides
        packed = self.pack_gqa_heads(problem)
        return plain._replace(
            extents=(cols, heads, queries, batch),
            byte_strides=(head_bytes, query_bytes, batch_bytes),
            box=(plain.box[0], packed, self.q.rows // packed, 1),
        )
