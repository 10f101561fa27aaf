"""Attention on Hopper: templates/attention/wgmma.cu.j2, and wgmma_wide.cu.j2 for heads over 256."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from tilewright.core.arguments import MapSpec
from tilewright.core.cost import overlapped
from tilewright.core.mma import FRAGMENT_ROWS, MMA_M
from tilewright.core.tile import WARPGROUP_THREADS, tma_refusals
from tilewright.dtypes import FLOAT32
from tilewright.hardware import KIB, Gpu
from tilewright.ops.attention.cost import ATTENTION_CONSTANTS, EXPONENTIALS_PER_CLOCK, Pace
from tilewright.ops.attention.problem import AttentionProblem
from tilewright.ops.attention.tma import TmaAttention, TmaAttentionArguments


class Registers(NamedTuple):
    producer: int
    consumer: int


# By number of consumers.
REGISTERS = {2: Registers(40, 232), 3: Registers(32, 160)}
# What a consumer needs besides S, P and O.
OTHER_REGISTERS = 32


@dataclass(frozen=True)
class WgmmaAttentionArguments(TmaAttentionArguments):
    out_map: MapSpec | None  # whose box is one warp's rows
    out_batches: int  # in the map: 1 for packed sequences, and 0 if there is no map


@dataclass(frozen=True)
class WgmmaAttention(TmaAttention):
    arguments = WgmmaAttentionArguments
    template = "attention/wgmma.cu.j2"
    family = "wgmma"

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
        return self.stage_bytes(tasks=self.tile_m // FRAGMENT_ROWS)

    def violations(self) -> Iterator[str]:
        yield from super().violations()
        if self.tile_m % MMA_M or self.consumers not in REGISTERS:
            yield "ping-pong takes two or three warpgroups of 64 rows"
        elif self.head_dim_v // 2 + self.tile_n * 3 // 4 + OTHER_REGISTERS > self.registers.consumer:
            yield f"{self.tile_m}x{self.tile_n} scores would spill"

    def own_arguments(self, problem: AttentionProblem) -> dict[str, Any]:
        heads = self.pack_gqa_heads(problem)
        is_box = self.tile_m % heads == 0 and 0 in (heads % FRAGMENT_ROWS, FRAGMENT_ROWS % heads)
        # The result is staged in one tile of K and one of V.
        has_map = is_box and self.tile_m <= 2 * self.tile_n and not tma_refusals(problem.out)
        out_map = self.packed_map(problem.out, problem, FRAGMENT_ROWS) if has_map else None
        return super().own_arguments(problem) | {
            "out_map": out_map,
            "out_batches": out_map.extents[-1] if out_map else 0,
        }

    def pace(self, problem: AttentionProblem, gpu: Gpu) -> Pace:
        constants = ATTENTION_CONSTANTS[self.family]
        mma_clocks = self.step_flops / gpu.tensor_flops_per_clock
        exponential_clocks = self.tile_m * self.tile_n / EXPONENTIALS_PER_CLOCK
        clocks = overlapped(mma_clocks, exponential_clocks) / constants.efficiency
        return Pace(1, clocks, clocks, constants)


@dataclass(frozen=True)
class WideWgmmaAttention(TmaAttention):
    template = "attention/wgmma_wide.cu.j2"
    family = "wgmma"

    @property
    def threads(self) -> int:
        return 3 * WARPGROUP_THREADS

    @property
    def shared_bytes(self) -> int:
        message = self.tile_m * self.tile_n * self.dtype.size + WARPGROUP_THREADS * 2 * FLOAT32.size
        # The barriers come last, padded to the tiles' alignment.
        return self.q.nbytes + self.stages * self.k.nbytes + message + KIB

    def violations(self) -> Iterator[str]:
        yield from super().violations()
        if self.tile_m != MMA_M or not self.is_wide:
            yield f"its two warpgroups share {MMA_M} rows of a wide head"

    def pace(self, problem: AttentionProblem, gpu: Gpu) -> Pace:
        constants = ATTENTION_CONSTANTS[self.family]
        clocks = self.step_flops / gpu.tensor_flops_per_clock / constants.efficiency
        return Pace(1, clocks, clocks, constants)
