"""Attention in float32 FMAs, which takes every problem: templates/attention/fma.cu.j2."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from tilewright.core.kernel import SlowPath
from tilewright.core.mma import FRAGMENT_ROWS
from tilewright.core.storage import first_fault, past_limits, why_no_map, why_no_vectors, why_ragged
from tilewright.core.tile import WARP_THREADS, ceil_div
from tilewright.dtypes import FLOAT32
from tilewright.hardware import Gpu
from tilewright.ops.attention.cost import ATTENTION_CONSTANTS, MEMORY, Pace
from tilewright.ops.attention.kernel import AttentionKernel
from tilewright.ops.attention.problem import MLA_HEADS, AttentionProblem

ROW_PADDING = 4
RESIDENT_BLOCKS = 2


@dataclass(frozen=True)
class FmaAttention(AttentionKernel):
    template = "attention/fma.cu.j2"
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

    def slow_path(self, problem: AttentionProblem) -> SlowPath:
        arrays = (problem.q, problem.k, problem.v, problem.out)
        for matrices, widest in zip((problem.q, problem.v), MLA_HEADS, strict=True):
            if matrices.cols > widest:
                cause = f"{matrices.name} has heads of {matrices.cols}, and the fast kernels' heads hold "
                cause += f"at most {widest}"
                cure = "no fast kernel exists yet for such heads, so leave this layer to another library"
                return SlowPath("wide heads", cause, cure)
        if problem.q.dtype is FLOAT32:
            cause = "q is float32, and the fast kernels take only float16 and bfloat16"
            return SlowPath("float32", cause, "convert q, k and v to one of those")
        return first_fault((why_no_vectors, why_ragged, why_no_map), arrays) or past_limits(arrays[:3])

    def pace(self, problem: AttentionProblem, gpu: Gpu) -> Pace:
        constants = ATTENTION_CONSTANTS["fma"]
        passes, chunks = ceil_div(problem.v.cols, self.width), ceil_div(problem.q.cols, self.depth)
        flops = 2 * self.tile_m * self.tile_n * passes * (chunks * self.depth + self.width)
        clocks = flops / gpu.fma_flops_per_clock / constants.efficiency
        latency_clocks = passes * (chunks + 1) * MEMORY.load_latency_clocks
        return Pace(RESIDENT_BLOCKS, clocks, clocks + latency_clocks, constants)
