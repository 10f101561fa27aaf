"""Attention on Hopper: templates/attention/wgmma.cu.j2."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from tilewright.hardware import Gpu
from tilewright.kernels.attention import AttentionArguments, TensorCoreAttention
from tilewright.kernels.attention_model import EXPONENTIALS_PER_CLOCK, Pace
from tilewright.kernels.attention_order import TaskOrder
from tilewright.kernels.matmul_model import overlapped
from tilewright.kernels.tile import round_up, tma_refusals
from tilewright.kernels.wgmma import BARRIER_BYTES, MMA_M, WARPGROUP_THREADS
from tilewright.ops.attention import AttentionProblem
from tilewright.runtime.arguments import MapSpec, Pair

# FlashAttention-3's published rate, as a share of the peak.
TENSOR_EFFICIENCY = 0.68
TASK_CLOCKS = 2000


class Registers(NamedTuple):
    producer: int
    consumer: int


# By number of consumers.
REGISTERS = {2: Registers(40, 232), 3: Registers(32, 160)}
# What a consumer needs besides its sums, scores and weights.
OTHER_REGISTERS = 32


@dataclass(frozen=True)
class WgmmaAttentionArguments(AttentionArguments):
    q: MapSpec
    k: MapSpec
    v: MapSpec
    k_distinct: Pair
    v_distinct: Pair


@dataclass(frozen=True)
class WgmmaAttention(TensorCoreAttention):
    template = "attention/wgmma.cu.j2"
    arguments = WgmmaAttentionArguments
    tma = async_copy = True

    @property
    def name(self) -> str:
        return f"{self.stem}_wgmma"

    @property
    def consumers(self) -> int:
        return self.tile_m // MMA_M

    @property
    def registers(self) -> Registers:
        return REGISTERS[self.consumers]

    @property
    def threads(self) -> int:
        return (1 + self.consumers) * WARPGROUP_THREADS

    @property
    def shared_bytes(self) -> int:
        # Two for Q and for each tile of K and V, and one for a ragged V.
        barriers = 2 * (1 + 2 * self.stages) + 1
        return round_up(self.tile_bytes + barriers * BARRIER_BYTES, 1024)

    def violations(self) -> Iterator[str]:
        yield from super().violations()
        yield from self.k.violations()
        if self.arch.family != "wgmma":
            yield f"{self.arch} has no wgmma"
        if self.stages < 2:
            yield "K is loaded a step ahead of V, which takes two stages"
        if self.tile_m % MMA_M or self.consumers not in REGISTERS:
            yield "ping-pong takes two or three warpgroups of 64 rows"
        elif self.head_dim // 2 + self.tile_n * 3 // 4 + OTHER_REGISTERS > self.registers.consumer:
            yield f"{self.tile_m}x{self.tile_n} scores would spill"

    def refusals(self, problem: AttentionProblem) -> Iterator[str]:
        yield from super().refusals(problem)
        for matrices in (problem.q, problem.k, problem.v):
            yield from tma_refusals(matrices)
        batches = (problem.heads, problem.batch)
        if problem.q.distinct(batches) != batches:
            yield "q is broadcast, and a tensor map cannot have a stride of 0"

    def packed_heads(self, problem: AttentionProblem) -> int:
        """A tile of Q is one box, of whole queries."""
        return math.gcd(problem.group, self.tile_m)

    def blocks(self, order: TaskOrder, gpu: Gpu) -> int:
        return min(order.tasks, gpu.sms)

    def pace(self, problem: AttentionProblem, gpu: Gpu) -> Pace:
        mma_clocks = self.step_flops / gpu.tensor_flops_per_clock
        exponential_clocks = self.tile_m * self.tile_n / EXPONENTIALS_PER_CLOCK
        clocks = overlapped(mma_clocks, exponential_clocks) / TENSOR_EFFICIENCY
        return Pace(1, clocks, clocks, TASK_CLOCKS)

    def operand_arguments(self, problem: AttentionProblem) -> dict[str, Any]:
        kv_batches = (problem.kv_heads, problem.batch)
        return {
            "q": self._packed_queries(problem),
            "k": self.k.tensor_map(problem.k, kv_batches),
            "v": self.v.tensor_map(problem.v, kv_batches),
            "k_distinct": Pair(*problem.k.distinct(kv_batches)),
            "v_distinct": Pair(*problem.v.distinct(kv_batches)),
        }

    def _packed_queries(self, problem: AttentionProblem) -> MapSpec:
        """With heads as the axis before queries, TMA does the packing."""
        plain = self.q.tensor_map(problem.q, (problem.heads, problem.batch))
        cols, queries, heads, batch = plain.extents
        query_bytes, head_bytes, batch_bytes = plain.byte_strides
        packed = self.packed_heads(problem)
        return plain._replace(
            extents=(cols, heads, queries, batch),
            byte_strides=(head_bytes, query_bytes, batch_bytes),
            box=(plain.box[0], packed, self.tile_m // packed, 1),
        )
