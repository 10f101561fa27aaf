"""Attention on Hopper: templates/attention/wgmma.cu.j2."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from tilewright.core.cost import overlapped
from tilewright.core.mma import MMA_M
from tilewright.core.tile import WARPGROUP_THREADS
from tilewright.hardware import Gpu
from tilewright.ops.attention.cost import ATTENTION_CONSTANTS, EXPONENTIALS_PER_CLOCK, Pace
from tilewright.ops.attention.problem import AttentionProblem
from tilewright.ops.attention.tma import TmaAttention


class Registers(NamedTuple):
    producer: int
    consumer: int


# By number of consumers.
REGISTERS = {2: Registers(40, 232), 3: Registers(32, 160)}
# What a consumer needs besides S, P and O.
OTHER_REGISTERS = 32


@dataclass(frozen=True)
class WgmmaAttention(TmaAttention):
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
        return self.stage_bytes

    def violations(self) -> Iterator[str]:
        yield from super().violations()
        if self.tile_m % MMA_M or self.consumers not in REGISTERS:
            yield "ping-pong takes two or three warpgroups of 64 rows"
        elif self.head_dim // 2 + self.tile_n * 3 // 4 + OTHER_REGISTERS > self.registers.consumer:
            yield f"{self.tile_m}x{self.tile_n} scores would spill"

    def pace(self, problem: AttentionProblem, gpu: Gpu) -> Pace:
        constants = ATTENTION_CONSTANTS[self.family]
        mma_clocks = self.step_flops / gpu.tensor_flops_per_clock
        exponential_clocks = self.tile_m * self.tile_n / EXPONENTIALS_PER_CLOCK
        clocks = overlapped(mma_clocks, exponential_clocks) / constants.efficiency
        return Pace(1, clocks, clocks, constants)
