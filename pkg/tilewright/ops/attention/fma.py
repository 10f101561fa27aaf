"""Attention in float32 FMAs, which takes every problem: templates/attention/fma.cu.j2."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from tilewright.core.mma import FRAGMENT_ROWS
from tilewright.core.tile import WARP_THREADS, ceil_div
from tilewright.dtypes import FLOAT32
from tilewright.gemm.mma_sync_cost import LOAD_LATENCY_CLOCKS
from tilewright.hardware import Gpu
from tilewright.ops.attention.cost import Pace
from tilewright.ops.attention.kernel import AttentionKernel, PointerArguments
from tilewright.ops.attention.problem import AttentionProblem

ROW_PADDING = 4
RESIDENT_BLOCKS = 2
# It waits on shared memory, and does not load ahead.
FMA_EFFICIENCY = 0.25
TASK_CLOCKS = 4000


@dataclass(frozen=True)
class FmaAttention(AttentionKernel):
    template = "attention/fma.cu.j2"
    arguments = PointerArguments
    stages = 1
    depth, width = 64, 64  # columns of Q and K at a time, and of V

    @property
    def name(self) -> str:
        return f"attention_{self.arch.short}_any_{self.tile_m}x{self.tile_n}_fma"

    @property
    def threads(self) -> int:
        return self.tile_m // FRAGMENT_ROWS * WARP_THREADS

    @property
    def shared_bytes(self) -> int:
        queries_and_keys = (self.tile_m + self.tile_n) * (self.depth + ROW_PADDING)
        return (queries_and_keys + self.tile_n * self.width) * FLOAT32.size

    def violations(self) -> Iterator[str]:
        if (self.tile_m, self.tile_n) != (64, 32):
            yield "the FMA kernel has one tile, 64x32"

    def pace(self, problem: AttentionProblem, gpu: Gpu) -> Pace:
        passes, chunks = ceil_div(problem.v.cols, self.width), ceil_div(problem.q.cols, self.depth)
        flops = 2 * self.tile_m * self.tile_n * passes * (chunks * self.depth + self.width)
        clocks = flops / gpu.fma_flops_per_clock / FMA_EFFICIENCY
        return Pace(
            RESIDENT_BLOCKS, clocks, clocks + passes * (chunks + 1) * LOAD_LATENCY_CLOCKS, TASK_CLOCKS
        )
