"""What a grouped matmul should cost, with the tiles that a uniform router makes."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from tilewright.core.cost import CONSTANTS, overlapped, start_seconds
from tilewright.core.kernel import Cost
from tilewright.core.matrices import Matrices
from tilewright.core.tile import ceil_div, round_up
from tilewright.dtypes import FLOAT32
from tilewright.gemm.cost import HEAD_START_SECONDS, k_block_clocks
from tilewright.gemm.problem import MatmulProblem
from tilewright.hardware import Gpu
from tilewright.ops.grouped_matmul.expert_sort import sorting_blocks
from tilewright.ops.grouped_matmul.problem import GroupedProblem

# Estimates. The share of an expert's weights that DRAM gives again, if blocks must share them through L2.
REREAD_SHARE = 0.15
# The time of stores that threads issue, over that of TMA's.
THREAD_STORE_SLOWNESS = 1.5
# The share of the SMs whose loads keep DRAM busy.
SATURATING_SMS = 0.85
# SwiGLU takes an exponential and a reciprocal, of which an SM computes 16 a clock.
SWIGLU_CLOCKS = 2 / 16


def tile_heights(rows: int, tile_m: int, step: int, evenly: bool) -> Iterator[tuple[int, int]]:
    """Of an expert with that many rows: what a tile multiplies, and how many such tiles it has."""
    tiles = ceil_div(rows, tile_m)
    height = round_up(ceil_div(rows, tiles), step) if evenly else tile_m
    yield height, tiles - 1
    yield round_up(rows - (tiles - 1) * height, step), 1


def expected_tiles(
    problem: GroupedProblem, tile_m: int, step: int, evenly: bool = False
) -> Mapping[int, float]:
    """How many rows of tiles there are of each height."""
    return _expected_tiles(problem.slots, problem.experts, problem.active_experts, tile_m, step, evenly)


@functools.lru_cache(maxsize=64)
def _expected_tiles(
    slots: int, experts: int, active: float, tile_m: int, step: int, evenly: bool
) -> Mapping[int, float]:
    """An expert's count is binomial, here taken as normal. A spread beyond a tile would change nothing."""
    mean = slots / max(experts, 1)
    spread = min(math.sqrt(mean * (1 - 1 / max(experts, 1))), tile_m)
    least, most = (max(1, math.ceil(min(mean + side * spread, slots) / step)) for side in (-4, 4))
    tiles: dict[int, float] = defaultdict(float)
    at_least = max(active, 1)
    for steps in range(least, most + 1):
        beyond = (
            experts * math.erfc((steps * step + 0.5 - mean) / spread / math.sqrt(2)) / 2
            if steps < most
            else 0
        )
        for height, count in tile_heights(steps * step, tile_m, step, evenly):
            if count:
                tiles[height] += count * (at_least - beyond)
        at_least = beyond
    return dict(tiles)


def rows_multiplied(gemm: Any, problem: GroupedProblem) -> float:
    """Padding included."""
    return sum(
        height * count for height, count in expected_tiles(problem, gemm.tile_m, gemm.row_step).items()
    )


def row_tiles_per_expert(problem: GroupedProblem, tile_m: int) -> float:
    """The mean over the experts that have rows."""
    return max(1, sum(expected_tiles(problem, tile_m, tile_m).values()) / max(problem.active_experts, 1))


def warp_specialised(
    gemm: Any, problem: GroupedProblem, gpu: Gpu, splits: int, prefetched_bytes: float
) -> Cost:
    """On wgmma and tcgen05, of the matmul alone. What it prefetches comes off the next one's start."""
    loop, whole, constants = gemm.mainloop, gemm.cost_terms, CONSTANTS[gemm.mainloop.family]
    heights = expected_tiles(problem, loop.tile_m, gemm.row_step, loop.swapped)
    row_tiles, col_tiles = sum(heights.values()), problem.col_tiles(loop.tile_n)
    blocks = max(1, round(row_tiles * col_tiles)) * loop.cta_group * splits
    blocks_each = ceil_div(blocks, gpu.sms)  # of the busiest SM
    together = min(blocks_each, gemm.blocks_per_sm)
    k_blocks = ceil_div(problem.x.cols, loop.tile_k * splits)
    x_bytes = gemm.loader.x_tile(gemm).nbytes
    weight_bytes = whole.stage_bytes - x_bytes

    slowness = 1 if gemm.epilogue.stores_by_tma(gemm, problem) else THREAD_STORE_SLOWNESS
    value_clocks = (
        slowness * problem.out.dtype.size / constants.sm_store_bytes_per_clock + problem.gated * SWIGLU_CLOCKS
    )
    row_clocks = value_clocks * problem.result_cols(loop.tile_n) / loop.cta_group / splits
    hides_epilogue = whole.hides_epilogue or together > 1

    tile_clocks = last_stores = l2_bytes = 0.0  # of a block, for the mean tile
    bounds: dict[str, float] = defaultdict(float)
    for height, count in heights.items():
        share, filled = count / row_tiles, height / loop.tile_m
        stage_bytes = weight_bytes + x_bytes * filled
        read_bytes = stage_bytes if loop.family == "tcgen05" else whole.shared_read_bytes * filled
        tiling = whole._replace(
            mma_flops=whole.mma_flops * filled, stage_bytes=stage_bytes, shared_read_bytes=read_bytes
        )
        clocks, bound = k_block_clocks(tiling, constants, gpu.tensor_flops_per_clock, together)
        main_loop, stores = k_blocks * clocks, height * row_clocks
        tile_clocks += share * (
            overlapped(main_loop, stores) if hides_epilogue else main_loop + constants.tile_clocks + stores
        )
        last_stores += share * stores
        bounds[bound] += share * clocks
        # Neighbours that ask for one line together are served once, for as long as they stay in step.
        common = max(
            x_bytes * filled * (col_tiles > 1), weight_bytes * (row_tiles > 1.5 * problem.active_experts)
        )
        l2_bytes += (
            share * k_blocks * (stage_bytes - (loop.cta_group == 1) * (1 - constants.drift) * common / 2)
        )

    sm_clocks = blocks_each * tile_clocks + hides_epilogue * (constants.tile_clocks + last_stores)

    # Resident blocks share DRAM evenly. But a last wave with too few cannot keep it busy.
    last_wave = (blocks - 1) % (gpu.sms * gemm.blocks_per_sm) + 1
    saturating_sms = gpu.sms if whole.decodes else SATURATING_SMS * gpu.sms
    imbalance = 1 + max(0, saturating_sms - last_wave) / blocks
    dram_bytes = problem.nbytes + _reread_bytes(problem, loop.tile_m)
    if problem.gathers and problem.x.nbytes((1, 1)) > gpu.l2_bytes * constants.usable_l2:
        dram_bytes += problem.slots * problem.x.cols * loop.dtype.size - problem.x.nbytes((problem.top_k, 1))
    limits = {
        max(bounds, key=bounds.__getitem__): sm_clocks / gpu.clock,
        "L2": (blocks * l2_bytes + problem.out.nbytes((problem.top_k, 1))) / constants.l2_bandwidth(gpu),
        "DRAM": dram_bytes / constants.dram_bandwidth(gpu) * whole.dram_slowness(imbalance),
    }
    seconds = start_seconds(gpu) + overlapped(*limits.values())
    seconds += constants.cluster_seconds * (loop.cta_group * splits > 1)
    if splits > 1:
        # The reduction starts only when every load has ended, so memory's time cannot hide it.
        sent = min(problem.slots / row_tiles, loop.tile_m) * loop.tile_n * FLOAT32.size
        seconds += (constants.dsmem_latency_clocks + sent / constants.dsmem_bytes_per_clock) / gpu.clock
    if gemm.blocks_per_sm > 1:
        seconds -= HEAD_START_SECONDS * min(1, gemm.blocks_per_sm - last_wave / gpu.sms)
    seconds -= min(prefetched_bytes / constants.dram_bandwidth(gpu), start_seconds(gpu))
    return Cost(seconds, blocks / gpu.sms, max(limits, key=limits.__getitem__))


def as_dense_batch(gemm: Any, problem: GroupedProblem, gpu: Gpu) -> Cost:
    """On mma.sync, of the matmul alone. Some experts have one row of tiles more than the others."""
    fewer, share_with_more = divmod(row_tiles_per_expert(problem, gemm.tile_m), 1)
    seconds, waves, bound = gemm.dense.cost(_as_batch(problem, gemm.tile_m, int(fewer)), gpu)
    if share_with_more > 0.01:
        more = gemm.dense.cost(_as_batch(problem, gemm.tile_m, int(fewer) + 1), gpu)
        seconds += share_with_more * (more.seconds - seconds)
    return Cost(seconds + _reread_bytes(problem, gemm.tile_m) / gpu.dram_bandwidth, waves, bound)


def auxiliary_seconds(problem: GroupedProblem, gpu: Gpu) -> float:
    """Of sorting the ids, in one launch or two, and of the weighted sum that ends a layer."""
    launches = (min(sorting_blocks(problem), 2) if problem.sorts else 0) + (problem.mixture is not None)
    nbytes = problem.out.nbytes((problem.top_k, 1)) + problem.mixture.nbytes((1, 1)) if problem.mixture else 0
    return launches * CONSTANTS[gpu.family].auxiliary_seconds + nbytes / gpu.dram_bandwidth


def _reread_bytes(problem: GroupedProblem, tile_m: int) -> float:
    sharing = min(row_tiles_per_expert(problem, tile_m) - 1, 1) * problem.active_experts
    return REREAD_SHARE * sharing * problem.weights.nbytes((1, 1))


def _as_batch(problem: GroupedProblem, tile_m: int, row_tiles: int) -> MatmulProblem:
    experts = max(1, round(problem.active_experts))
    m = min(max(problem.slots // experts, (row_tiles - 1) * tile_m + 1), row_tiles * tile_m)
    n, k = max(1, problem.weights.rows), max(1, problem.weights.cols)

    def batch(like: Matrices, rows: int, cols: int) -> Matrices:
        return like._replace(rows=rows, cols=cols, batch_strides=(8 * rows * cols, 0))

    a, b, c = batch(problem.x, m, k), batch(problem.weights, n, k), batch(problem.out, m, n)
    return MatmulProblem(a, b, c, None, (experts, 1), None, "strict")
