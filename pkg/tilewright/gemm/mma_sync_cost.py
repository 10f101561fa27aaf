"""What a matmul on mma_sync_loop.cuh should cost, and into how many parts its K is best split."""

from __future__ import annotations

from typing import NamedTuple

from tilewright.core.cost import SCHEDULERS, SHARED_BYTES_PER_CLOCK, overlapped
from tilewright.core.kernel import Cost
from tilewright.core.tile import ceil_div
from tilewright.gemm.cost import banded_dram_bytes
from tilewright.gemm.problem import MatmulProblem
from tilewright.gemm.raster import BandedOrder
from tilewright.hardware import Gpu

LAUNCH_SECONDS = 3.5e-6
SECOND_LAUNCH_SECONDS = 2e-6
MATH_EFFICIENCY = 0.9
LONE_WARP_EFFICIENCY = 0.88
DRAM_EFFICIENCY = 0.85
L2_EFFICIENCY = 0.6
LOAD_LATENCY_CLOCKS = 900
BARRIER_CLOCKS = 40  # of each step
TILE_CLOCKS = 600  # finding a tile, and starting and draining its pipeline
SM_LOAD_BYTES_PER_CLOCK = 48
SM_STORE_BYTES_PER_CLOCK = 24
# Blackwell's model was fitted and this one was not. Where memory bounds both, this would win by optimism.
BESIDE_TCGEN05 = 1.5

# A part shorter than this, in bytes of one row, spends more on its partial sums than it can gain.
SHORTEST_PART_BYTES = 256


class Block(NamedTuple):
    """A kernel, as far as its cost goes. Clocks are those of one step on an SM that it keeps busy."""

    tile_m: int
    tile_n: int
    tile_k: int
    stages_in_flight: float
    warps: int
    resident: int  # blocks on one SM
    math_clocks: float
    shared_bytes_moved: float
    issue_clocks: float
    stalls: float


class Schedule(NamedTuple):
    cost: Cost
    order: BandedOrder
    parts: int
    part_steps: int


def best_schedule(problem: MatmulProblem, gpu: Gpu, block: Block) -> Schedule:
    """K is split only to give every SM one block, or as many as it holds."""
    batch, m, n, k = problem.sizes
    steps = max(1, ceil_div(k, block.tile_k))
    tiles = batch * ceil_div(m, block.tile_m) * ceil_div(n, block.tile_n)
    most = k * problem.a.dtype.size // SHORTEST_PART_BYTES if problem.batches[1] == 1 else 1
    wanted = {1, min(most, gpu.sms // tiles) or 1, min(most, gpu.sms * block.resident // tiles) or 1}
    schedules = (_schedule(problem, gpu, block, steps, ceil_div(steps, parts)) for parts in sorted(wanted))
    return min(schedules, key=lambda schedule: schedule.cost.seconds)


def sum_seconds(problem: MatmulProblem, gpu: Gpu, parts: int) -> float:
    batch, m, n, _ = problem.sizes
    latency = ceil_div(parts, 4) * LOAD_LATENCY_CLOCKS / 3 / gpu.clock
    return SECOND_LAUNCH_SECONDS + latency + 4 * (parts + 1) * batch * m * n / _l2_bandwidth(gpu)


def _l2_bandwidth(gpu: Gpu) -> float:
    return gpu.l2_bytes_per_clock * gpu.clock * L2_EFFICIENCY


def _schedule(problem: MatmulProblem, gpu: Gpu, block: Block, all_steps: int, steps: int) -> Schedule:
    batch, m, n, _ = problem.sizes
    parts = ceil_div(all_steps, steps)
    order = BandedOrder.over(batch * parts, m, n, block.tile_m, block.tile_n, gpu.sms * block.resident)

    # Rows past the edge are filled in with zeros, not fetched.
    rows, cols = min(m, block.tile_m), min(n, block.tile_n)
    loaded = (rows + cols) * block.tile_k * problem.a.dtype.size
    stored = rows * cols * (problem.c.dtype.size if parts == 1 else 4)

    arithmetic = max(block.math_clocks, block.issue_clocks) / MATH_EFFICIENCY + block.issue_clocks / 16

    def wave(blocks: int) -> tuple[float, str]:
        # A scheduler with a single warp has nothing to issue while that one waits.
        each = blocks * block.warps / SCHEDULERS
        busy = min(each, 1) * (1 if each >= 2 else LONE_WARP_EFFICIENCY)
        limits = {
            "arithmetic": blocks * arithmetic / busy,
            "shared memory": blocks * block.shared_bytes_moved / SHARED_BYTES_PER_CLOCK,
            "loads into each SM": blocks * loaded / SM_LOAD_BYTES_PER_CLOCK,
            "load latency": LOAD_LATENCY_CLOCKS / block.stages_in_flight,
        }
        step = overlapped(*limits.values()) + BARRIER_CLOCKS + block.stalls * LOAD_LATENCY_CLOCKS
        # One block's epilogue hides behind the others' main loops.
        clocks = steps * step + TILE_CLOCKS + stored / SM_STORE_BYTES_PER_CLOCK
        return clocks, max(limits, key=limits.__getitem__)

    full_waves, last = divmod(ceil_div(order.patches, gpu.sms) - 1, block.resident)
    sm_clocks, sm_bound = wave(last + 1)
    if full_waves:
        clocks, sm_bound = wave(block.resident)
        sm_clocks += full_waves * clocks

    seconds = {
        sm_bound: sm_clocks / gpu.clock,
        "L2": order.patches * (steps * loaded + stored) / _l2_bandwidth(gpu),
        "DRAM": banded_dram_bytes(problem, gpu, order) / (gpu.dram_bandwidth * DRAM_EFFICIENCY),
    }
    total = LAUNCH_SECONDS + overlapped(seconds[sm_bound], max(seconds["L2"], seconds["DRAM"]))
    if parts > 1:
        total += sum_seconds(problem, gpu, parts)
    cost = Cost(total, order.patches / (gpu.sms * block.resident), max(seconds, key=seconds.__getitem__))
    return Schedule(cost, order, parts, steps)
