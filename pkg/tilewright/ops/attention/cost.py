"""What attention should cost, and how many splits of split-KV make it cheapest."""

from __future__ import annotations

from typing import NamedTuple

from tilewright.core.cost import CONSTANTS, overlapped
from tilewright.core.kernel import Cost
from tilewright.core.tile import ceil_div
from tilewright.dtypes import FLOAT32
from tilewright.hardware import MMA_SYNC, Gpu
from tilewright.ops.attention.scheduler import TaskOrder


class AttentionConstants(NamedTuple):
    """None was fitted to a timing. A constant is an estimate unless its table gives a source."""

    efficiency: float  # of the main loop, as a share of the peak
    task_clocks: float  # to start and finish one task
    exposed_clocks: float = 0  # once in a launch, with nothing to overlap them
    lone_warp_efficiency: float = 1  # of a warp that has a scheduler to itself
    instructions_per_score: float = 0  # of the softmax, where issuing them can be the bound


ATTENTION_CONSTANTS = {
    "wgmma": AttentionConstants(
        efficiency=0.68,  # FlashAttention-3's published rate
        task_clocks=2000,
    ),
    "tcgen05": AttentionConstants(
        efficiency=0.74,  # with this, long heads of 128 run at FlashAttention-4's published rate
        task_clocks=2000,
        exposed_clocks=1000,  # allocating TMEM, and the last P V, which lags a step behind its Q K^T
        instructions_per_score=5,  # counted in the disassembly of the softmax's loop
    ),
    MMA_SYNC: AttentionConstants(
        efficiency=0.72,  # FlashAttention-2's published rate on an A100
        task_clocks=2500,
        lone_warp_efficiency=0.7,  # its tensor core has nothing to run during its softmax
    ),
    "fma": AttentionConstants(
        efficiency=0.25,  # it waits on shared memory, and does not load ahead
        task_clocks=4000,
    ),
}
# Every attention kernel takes the memory system's estimates from this table. The other families' figures were
# fitted to matmuls, and are less cautious.
MEMORY = CONSTANTS[MMA_SYNC]
EXPONENTIALS_PER_CLOCK = 16  # an SM has 16 special function units
# When only the busiest SMs are still loading, they cannot keep DRAM busy. This share of their work above the
# mean is added to DRAM's time. It is an estimate.
TAIL_LOSS = 0.3


class Pace(NamedTuple):
    """All that the model knows of a kernel. A step is one tile of keys."""

    resident: int  # blocks on one SM
    step_clocks: float  # on an SM that its blocks keep busy
    lone_step_clocks: float  # on an SM that it has to itself
    constants: AttentionConstants


class Schedule(NamedTuple):
    cost: Cost
    order: TaskOrder


def best_schedule(whole: TaskOrder, gpu: Gpu, pace: Pace, given_splits: int | None = None) -> Schedule:
    """Unless they are given, it tries one split, and each number that gives all SMs equally many blocks."""
    # A call's first plan prices some twenty splits, so all that they share is worked out here.
    problem, tiles, steps = whole.problem, whole.tasks, whole.sampled_steps()
    mean_steps, most_steps = sum(steps) / len(steps), max(*steps, whole.steps(whole.row_tiles - 1))
    sms, slots = gpu.sms, gpu.sms * pace.resident
    shared, own = CONSTANTS[gpu.family], pace.constants
    step_bytes = whole.tile_n * problem.key_bytes
    step_clocks = max(pace.step_clocks, step_bytes / MEMORY.sm_load_bytes_per_clock)
    all_steps = tiles * mean_steps
    fixed_seconds = shared.launch_seconds + own.exposed_clocks / gpu.clock
    l2_seconds = all_steps * step_bytes / (gpu.l2_bytes_per_clock * gpu.clock * MEMORY.l2_efficiency)
    dram_seconds = problem.nbytes / (gpu.dram_bandwidth * MEMORY.dram_efficiency)
    partial_seconds = 2 * whole.packs * whole.rows * problem.v.cols * FLOAT32.size / gpu.dram_bandwidth

    def price(splits: int) -> tuple[float, int, tuple[float, float, float]]:
        tasks, longest = tiles * splits, ceil_div(most_steps, splits)
        # The steps of the SM that ends last, and of the resident block that does. The last wave, which may be
        # part empty, has the shortest tasks.
        shortest = max(0.0, 2 * mean_steps / splits - longest)
        of_sm = max(longest, (all_steps + -tasks % sms * shortest) / sms)
        of_slot = max(longest, (all_steps + -tasks % slots * shortest) / slots)

        chain_clocks = of_slot * pace.lone_step_clocks + ceil_div(tasks, slots) * own.task_clocks
        sm_seconds = max(of_sm * step_clocks, chain_clocks) / gpu.clock
        excess = of_sm * sms / all_steps - 1 if all_steps else 0.0
        times = (sm_seconds, l2_seconds, dram_seconds * (1 + TAIL_LOSS * excess))
        combine_seconds = shared.auxiliary_seconds + splits * partial_seconds if splits > 1 else 0
        return fixed_seconds + overlapped(*times) + combine_seconds, splits, times

    even = {min(blocks * sms // tiles, most_steps) or 1 for blocks in range(1, 2 * pace.resident + 1)}
    seconds, splits, times = min(map(price, [given_splits] if given_splits else {1, *even}))
    bound = ("the SMs", "L2", "DRAM")[times.index(max(times))]
    if problem.is_dealt_on_device:
        seconds += shared.auxiliary_seconds
    return Schedule(Cost(seconds, tiles * splits / slots, bound), whole._replace(splits=splits))
