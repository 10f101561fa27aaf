"""What attention should cost, and how many splits of split-KV make it cheapest.

The constants are estimates. None was fitted to a timing.
"""

from __future__ import annotations

from typing import NamedTuple

from tilewright.core.cost import overlapped
from tilewright.core.kernel import Cost
from tilewright.core.tile import ceil_div
from tilewright.dtypes import FLOAT32
from tilewright.gemm.mma_sync_cost import (
    DRAM_EFFICIENCY,
    L2_EFFICIENCY,
    LAUNCH_SECONDS,
    SECOND_LAUNCH_SECONDS,
    SM_LOAD_BYTES_PER_CLOCK,
)
from tilewright.hardware import Gpu
from tilewright.ops.attention.scheduler import TaskOrder

# While only the busiest SMs still load, they cannot keep DRAM full: this share of their excess is lost.
TAIL_LOSS = 0.3
EXPONENTIALS_PER_CLOCK = 16


class Pace(NamedTuple):
    """A kernel, as far as its cost goes."""

    resident: int  # blocks on one SM
    step_clocks: float  # on an SM that its blocks keep busy
    lone_step_clocks: float  # on an SM that it has to itself
    task_clocks: float  # to start and finish one
    exposed_clocks: float = 0  # once, with nothing beside them


class Schedule(NamedTuple):
    cost: Cost
    order: TaskOrder


def best_schedule(whole: TaskOrder, gpu: Gpu, pace: Pace) -> Schedule:
    """Keys are split only so as to give every SM the same number of blocks, or just under."""
    # A call's first plan prices some twenty splits, so all that they share is worked out here.
    problem, tiles, steps = whole.problem, whole.tasks, whole.sampled_steps()
    mean_steps, most_steps = sum(steps) / len(steps), max(*steps, whole.steps(whole.row_tiles - 1))
    sms, slots = gpu.sms, gpu.sms * pace.resident
    step_bytes = whole.tile_n * (problem.k.cols + problem.v.cols) * problem.k.dtype.size
    step_clocks = max(pace.step_clocks, step_bytes / SM_LOAD_BYTES_PER_CLOCK)
    all_steps = tiles * mean_steps
    fixed_seconds = LAUNCH_SECONDS + pace.exposed_clocks / gpu.clock
    l2_seconds = all_steps * step_bytes / (gpu.l2_bytes_per_clock * gpu.clock * L2_EFFICIENCY)
    dram_seconds = problem.nbytes / (gpu.dram_bandwidth * DRAM_EFFICIENCY)
    partial_seconds = 2 * whole.packs * whole.rows * problem.v.cols * FLOAT32.size / gpu.dram_bandwidth

    def price(splits: int) -> tuple[float, int, tuple[float, float, float]]:
        tasks, longest = tiles * splits, ceil_div(most_steps, splits)
        # Steps of the SM and of the block that end last. The last wave has the shortest tasks.
        shortest = max(0.0, 2 * mean_steps / splits - longest)
        of_sm = max(longest, (all_steps + -tasks % sms * shortest) / sms)
        of_slot = max(longest, (all_steps + -tasks % slots * shortest) / slots)

        chain_clocks = of_slot * pace.lone_step_clocks + ceil_div(tasks, slots) * pace.task_clocks
        sm_seconds = max(of_sm * step_clocks, chain_clocks) / gpu.clock
        excess = of_sm * sms / all_steps - 1 if all_steps else 0.0
        times = (sm_seconds, l2_seconds, dram_seconds * (1 + TAIL_LOSS * excess))
        combine_seconds = SECOND_LAUNCH_SECONDS + splits * partial_seconds if splits > 1 else 0
        return fixed_seconds + overlapped(*times) + combine_seconds, splits, times

    even = {min(blocks * sms // tiles, most_steps) or 1 for blocks in range(1, 2 * pace.resident + 1)}
    seconds, splits, times = min(map(price, {1, *even}))
    bound = ("the SMs", "L2", "DRAM")[times.index(max(times))]
    return Schedule(Cost(seconds, tiles * splits / slots, bound), whole._replace(splits=splits))
