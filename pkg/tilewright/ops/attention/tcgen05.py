"""Attention on datacentre Blackwell and Thor: templates/attention/tcgen05.cu.j2."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from tilewright.core.cost import SCHEDULERS, overlapped
from tilewright.core.tile import BARRIER_BYTES, WARP_THREADS, WARPGROUP_THREADS, round_up
from tilewright.core.traits import trait
from tilewright.hardware import Gpu
from tilewright.ops.attention.cost import ATTENTION_CONSTANTS, EXPONENTIALS_PER_CLOCK, Pace
from tilewright.ops.attention.problem import AttentionProblem
from tilewright.ops.attention.tma import TmaAttention

TMEM_LANES, TMEM_COLUMNS = 128, 512
# Each tile of queries has four barriers, and two StatsBuffers of a barrier and three floats a row.
STATS_BYTES = 6 * BARRIER_BYTES + 2 * TMEM_LANES * 3 * 4


@dataclass(frozen=True)
class Tcgen05Attention(TmaAttention):
    template = "attention/tcgen05.cu.j2"
    family = "tcgen05"

    @property
    @trait
    def query_tiles(self) -> int:
        return max(self.tile_m // TMEM_LANES, 1)

    @property
    def threads(self) -> int:
        return (self.query_tiles + 2) * WARPGROUP_THREADS

    @property
    def shared_bytes(self) -> int:
        return round_up(self.stage_bytes() + self.query_tiles * STATS_BYTES + 4, 8 * self.k.swizzle_bytes)

    @property
    def polynomial_period(self) -> int:
        """One exponential in this many is a polynomial. A smaller head has less MMA time to hide the rest."""
        return 4 if self.head_dim > 64 else 3

    def violations(self) -> Iterator[str]:
        yield from super().violations()
        if self.q.rows != TMEM_LANES or self.query_tiles > 2:
            yield f"each of one or two tiles of queries has a row in each of TMEM's {TMEM_LANES} lanes"
        if self.tile_n % 32 or self.tile_n > 128:
            yield "a thread holds up to four chunks of 32 scores"
        if self.tile_n + self.query_tiles * (self.tile_n // 2 + self.head_dim_v) > TMEM_COLUMNS:
            yield f"S, P and O need more than TMEM's {TMEM_COLUMNS} columns"

    def pace(self, problem: AttentionProblem, gpu: Gpu) -> Pace:
        constants = ATTENTION_CONSTANTS[self.family]
        mma_clocks = self.step_flops / gpu.tensor_flops_per_clock
        scores = self.tile_m * self.tile_n
        exponential_clocks = scores * (1 - 1 / self.polynomial_period) / EXPONENTIALS_PER_CLOCK
        issue_clocks = scores * constants.instructions_per_score / (SCHEDULERS * WARP_THREADS)
        clocks = overlapped(mma_clocks, exponential_clocks, issue_clocks) / constants.efficiency
        return Pace(1, clocks, clocks, constants)
