"""What attention should cost, and into how many parts its keys are best split.

The constants are estimates. None was fitted to a timing.
"""

from __future__ import annotations

import statistics
from typing import NamedTuple

from tilewright.dtypes import FLOAT32
from tilewright.hardware import Gpu
from tilewright.kernels.attention_order import TaskOrder
from tilewright.kernels.matmul_model import overlapped
from tilewright.kernels.tile import ceil_div
from tilewright.runtime.kernel import Cost

LAUNCH_SECONDS = 3e-6
COMBINE_SECONDS = 2.5e-6
DRAM_EFFICIENCY = 0.88
# While only the busiest SMs still load, they cannot keep DRAM full: this share of their excess is lost.
TAIL_LOSS = 0.3
L2_EFFICIENCY = 0.7
SM_LOAD_BYTES_PER_CLOCK = 40
LOAD_LATENCY_CLOCKS = 900
EXPONENTIALS_PER_CLOCK = 16


class Pace(NamedTuple):
    """A kernel, as far as its cost goes."""

    resident: int  # blocks on one SM
    step_clocks: float  # on an SM that its blocks keep busy
    lone_step_clocks: float  # on an SM that it has to itself
    task_clocks: float  # to start and finish one


class Schedule(NamedTuple):
    cost: Cost
    order: TaskOrder


def best_schedule(whole: TaskOrder, gpu: Gpu, pace: Pace) -> Schedule:
    """Keys are split only so as to give every SM the same number of blocks, or just under."""
    steps = whole.sampled_steps()
    mean, longest = statistics.fmean(steps), max(*steps, whole.steps(whole.row_tiles - 1))
    even = (blocks * gpu.sms // whole.tasks for blocks in range(1, 2 * pace.resident + 1))
    orders = (whole._replace(parts=parts) for parts in sorted({max(1, min(n, longest)) for n in (1, *even)}))
    schedules = (Schedule(_cost(order, gpu, pace, mean, longest), order) for order in orders)
    return min(schedules, key=lambda schedule: schedule.cost.seconds)


def _cost(order: TaskOrder, gpu: Gpu, pace: Pace, mean_steps: float, most_steps: int) -> Cost:
    problem, slots = order.problem, gpu.sms * pace.resident
    mean, longest = mean_steps / order.parts, ceil_div(most_steps, order.parts)

    def busiest(workers: int) -> float:
        """Steps of the worker that ends last. With the longest first, the last wave has the shortest."""
        shortest = max(0.0, 2 * mean - longest)
        spare = -order.tasks % workers
        return max(longest, (order.tasks * mean + spare * shortest) / workers)

    step_bytes = order.tile_n * (problem.k.cols + problem.v.cols) * problem.k.dtype.size
    step_clocks = max(pace.step_clocks, step_bytes / SM_LOAD_BYTES_PER_CLOCK)
    chain_clocks = busiest(slots) * pace.lone_step_clocks + ceil_div(order.tasks, slots) * pace.task_clocks
    excess = busiest(gpu.sms) * gpu.sms / (order.tasks * mean) - 1 if mean else 0.0
    times = {
        "the SMs": max(busiest(gpu.sms) * step_clocks, chain_clocks) / gpu.clock,
        "L2": order.tasks * mean * step_bytes / (gpu.l2_bytes_per_clock * gpu.clock * L2_EFFICIENCY),
        "DRAM": problem.nbytes * (1 + TAIL_LOSS * excess) / (gpu.dram_bandwidth * DRAM_EFFICIENCY),
    }
    seconds = LAUNCH_SECONDS + overlapped(*times.values())
    if order.parts > 1:
        part_bytes = order.packs * order.rows * problem.v.cols * FLOAT32.size
        seconds += COMBINE_SECONDS + 2 * order.parts * part_bytes / gpu.dram_bandwidth
    return Cost(seconds, order.tasks / slots, max(times, key=times.__getitem__))
