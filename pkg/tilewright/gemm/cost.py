"""What a GEMM on wgmma or tcgen05 should cost: its waves, against its L2 and DRAM traffic."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple, cast

from tilewright.core.cost import CONSTANTS, SHARED_BYTES_PER_CLOCK, Constants, overlapped, start_seconds
from tilewright.core.kernel import Cost, Workspace
from tilewright.core.tile import ceil_div
from tilewright.gemm.epilogues import ClusterReduce
from tilewright.gemm.kernel import Gemm, Mainloop
from tilewright.gemm.problem import MatmulProblem
from tilewright.gemm.raster import RasterOrder, Schedule
from tilewright.gemm.split_k_reduce import partial_sums, reduce_seconds
from tilewright.hardware import Gpu

# A shorter split spends more on its partial sums than it can gain.
SHORTEST_SPLIT_K_BLOCKS = 4
# What the next kernel gains if an SM has room for its block: it is set up, and has prefetched weights,
# before this one ends. This is the gain that has been published for programmatic dependent launch.
HEAD_START_SECONDS = 0.6e-6
# An estimate. A producer warp that decodes has no load in flight meanwhile, and reads half a row of a panel.
DECODING_DRAM_SLOWNESS = 1.05


class Tiling(NamedTuple):
    """A kernel's cost terms, for one block and one k-block."""

    family: str
    tile_m: int
    tile_n: int
    tile_k: int
    stages: int
    stage_bytes: int  # TMA writes whole tiles, zeros included
    cta_group: tuple[int, int]  # the blocks that share each MMA, down and across the result
    mma_flops: int  # weighted by how much longer they take than 16-bit ones
    shared_read_bytes: float
    hides_epilogue: bool  # the next tile's MMAs run beside it
    idle_fraction: float = 0.0  # of the tensor cores' time, added to it
    fill_clocks: float = 0  # of the producer's own work on a stage, which adds to the loads' latency
    decodes: bool = False  # its producer warps load quantised weights themselves

    @classmethod
    def of(cls, loop: Mainloop, **others: Any) -> Tiling:
        down, across = (1, loop.cta_group) if loop.swapped else (loop.cta_group, 1)
        sizes = loop.tile_m // down, loop.tile_n // across, loop.tile_k, loop.stages
        return cls(loop.family, *sizes, loop.stage_bytes, (down, across), **others)

    @property
    def flops(self) -> int:
        return 2 * self.tile_m * self.tile_n * self.tile_k

    def dram_slowness(self, imbalance: float) -> float:
        """When one SM has more tiles than the others, the last SMs cannot keep DRAM busy.

        TMA's queue takes up some of that slack. Warps that decode take up none, here or on mma.sync.
        """
        imbalance = imbalance if imbalance < 2 else 2
        return DECODING_DRAM_SLOWNESS * imbalance if self.decodes else math.sqrt(imbalance)

    def clipped(self, problem: MatmulProblem) -> tuple[int, int, int]:
        """The bytes that it fetches of A and of B, and the values that it stores.

        Rows past the edge are filled in with zeros, not fetched.
        """
        _, m, n, k = problem.sizes
        rows, cols, depth = min(m, self.tile_m), min(n, self.tile_n), min(k, self.tile_k)
        return rows * depth * problem.a.dtype.size, cols * depth * problem.b.dtype.size, rows * cols


class LastWave(NamedTuple):
    """Of the busiest block, where stream-K has cut that wave's tiles."""

    k_blocks: int
    pieces: int  # each is stored as float32


@functools.cache
def k_block_clocks(
    tiling: Tiling, constants: Constants, flops_per_clock: int, blocks: int = 1
) -> tuple[float, str]:
    """Its clocks on an SM that holds that many blocks, and what bounds them."""
    mma_clocks = tiling.mma_flops / flops_per_clock
    limits = {
        "tensor cores": mma_clocks * (1 + tiling.idle_fraction) / constants.tensor_efficiency,
        "shared memory": tiling.shared_read_bytes / SHARED_BYTES_PER_CLOCK,
        "loads into each SM": tiling.stage_bytes / constants.sm_load_bytes_per_clock,
        # Consumers hold one stage, and a second until its MMA is known to have ended.
        "load latency": (constants.load_latency_clocks + tiling.fill_clocks) / (tiling.stages - 1.5) / blocks,
    }
    return overlapped(*limits.values()), max(limits, key=limits.__getitem__)


class _Memory:
    """One kernel's traffic through L2 and DRAM, which runs beside the SMs' work."""

    def __init__(
        self, problem: MatmulProblem, gpu: Gpu, tiling: Tiling, l2_read_bytes: float, dram_bytes: float
    ) -> None:
        batch, m, n, _ = problem.sizes
        constants = CONSTANTS[tiling.family]
        l2_bytes = l2_read_bytes + problem.operand_bytes[2]
        self._l2 = l2_bytes / constants.l2_bandwidth(gpu)
        self._even_dram = dram_bytes / constants.dram_bandwidth(gpu)
        down, across = tiling.cta_group
        self._mean_tiles = batch * max(down, m / tiling.tile_m) * max(across, n / tiling.tile_n) / gpu.sms
        self._slowness = tiling.dram_slowness
        self._fixed = start_seconds(gpu)
        self._clock = gpu.clock

    def beside(self, sm_clocks: float, most_tiles: float) -> tuple[float, str | None]:
        """The whole time, and which memory bounds it if the SMs do not."""
        dram = self._even_dram * self._slowness(most_tiles / self._mean_tiles)
        sm, l2 = sm_clocks / self._clock, self._l2
        bound = None if sm > l2 and sm > dram else "L2" if l2 > dram else "DRAM"
        return self._fixed + overlapped(sm, l2, dram), bound


def least_seconds(problem: MatmulProblem, gpu: Gpu, tiling: Tiling, tiles: float, blocks: int = 1) -> float:
    """If the busiest SM has that many tiles: its main loops, beside one even pass over the arrays."""
    constants = CONSTANTS[tiling.family]
    clocks, _ = k_block_clocks(tiling, constants, gpu.tensor_flops_per_clock, blocks)
    main_loops = tiles * problem.a.cols / tiling.tile_k * clocks / gpu.clock
    return start_seconds(gpu) + overlapped(main_loops, problem.nbytes / constants.dram_bandwidth(gpu))


def best_schedule(gemm: Gemm, problem: MatmulProblem, gpu: Gpu, may_split: bool) -> Schedule:
    """Of a persistent kernel. Clusters are for many tiles, so they never split K."""
    loop, whole = gemm.mainloop, _unsplit(gemm, problem, gpu)
    if not may_split or gemm.scheduler.cluster != (1, 1) or loop.cta_group > 1 or problem.batches[1] > 1:
        return whole
    k_blocks = ceil_div(problem.a.cols, loop.tile_k)
    if (most_splits := min(int(1 / whole.cost.waves), k_blocks // SHORTEST_SPLIT_K_BLOCKS)) < 2:
        return whole
    k_blocks_per_split = ceil_div(k_blocks, most_splits)
    splits, k = ceil_div(k_blocks, k_blocks_per_split), k_blocks_per_split * loop.tile_k
    short = replace(problem, a=problem.a._replace(cols=k), b=problem.b._replace(cols=k))
    cost, order, _, _ = _unsplit(gemm, partial_sums(short, splits, Workspace(0)), gpu)
    cost = cost._replace(seconds=cost.seconds + reduce_seconds(problem, gpu, splits))
    return Schedule(cost, order, splits, k_blocks_per_split) if cost.seconds < whole.cost.seconds else whole


def _unsplit(gemm: Gemm, problem: MatmulProblem, gpu: Gpu) -> Schedule:
    (batch, m, n, _), tiling, (down, across) = problem.sizes, gemm.cost_terms, gemm.scheduler.cluster
    down, across = down * tiling.cta_group[0], across * tiling.cta_group[1]
    order = RasterOrder.over(
        batch, m, n, tiling.tile_m * down, tiling.tile_n * across, gpu.sms // (down * across) or 1
    )
    return Schedule(
        persistent_cost(problem, gpu, tiling, order, gemm.epilogue.slowness(gemm, problem)), order
    )


def persistent_cost(
    problem: MatmulProblem,
    gpu: Gpu,
    tiling: Tiling,
    order: RasterOrder,
    epilogue_slowness: float = 1.0,
    cut: LastWave | None = None,
) -> Cost:
    constants = CONSTANTS[tiling.family]
    cluster_m, cluster_n = order.tile_m // tiling.tile_m, order.tile_n // tiling.tile_n
    k_blocks = ceil_div(problem.a.cols, tiling.tile_k)
    waves = ceil_div(order.tiles, order.clusters)

    clocks, sm_bound = k_block_clocks(tiling, constants, gpu.tensor_flops_per_clock)
    a_bytes, b_bytes, stored = tiling.clipped(problem)
    main_loop = k_blocks * clocks
    stores = 2 * stored * epilogue_slowness / constants.sm_store_bytes_per_clock
    last_k_blocks, pieces = cut or (k_blocks, 1)
    piece_stores = 4 * stored / constants.sm_store_bytes_per_clock if cut else 0
    if tiling.hides_epilogue:
        # A tile is stored beside the next one's main loop, except at the very end.
        sm_clocks = (waves - 1) * overlapped(main_loop, stores) + constants.tile_clocks
        sm_clocks += max(last_k_blocks * clocks, (pieces - 1) * piece_stores) + (0 if cut else 1.5 * stores)
    else:
        sm_clocks = (waves - 1) * (
            main_loop + constants.tile_clocks + stores
        ) + pieces * constants.tile_clocks
        sm_clocks += last_k_blocks * clocks + ((pieces - 1) * piece_stores if cut else stores)

    # Blocks of the first wave run in step, so their requests for one line merge on the way to L2 whether or
    # not they multicast. Later they drift apart, which multicast prevents.
    merged = _merged(a_bytes, b_bytes, problem, tiling)
    apart = max(merged, a_bytes / cluster_n + b_bytes / cluster_m)
    reads = order.tiles * merged + (order.tiles - order.clusters) * (apart - merged) * constants.drift
    l2_bytes = reads * cluster_m * cluster_n * k_blocks

    memory = _Memory(
        problem, gpu, tiling, l2_bytes, order.dram_bytes(problem, gpu.l2_bytes * constants.usable_l2)
    )
    seconds, bound = memory.beside(sm_clocks, waves - 1 + last_k_blocks / k_blocks)
    # The last pieces leave only when every load has ended, so memory's time cannot hide them.
    seconds += piece_stores / gpu.clock
    seconds += constants.cluster_seconds if cluster_m * cluster_n > 1 else 0
    return Cost(seconds, order.tiles * cluster_m * cluster_n / gpu.sms, bound or sm_bound)


def best_cluster_split(gemm: Gemm, problem: MatmulProblem, gpu: Gpu, fits: Sequence[int]) -> tuple[Cost, int]:
    """For one cluster to a tile: the cost with the best number of blocks in it, and that number.

    `fits` is indexed by each number that it may take, and says how many such clusters run at once.
    """
    (batch, m, n, k), tiling, blocks_per_sm = problem.sizes, gemm.cost_terms, gemm.blocks_per_sm
    constants = CONSTANTS[tiling.family]
    rows, cols = ceil_div(m, tiling.tile_m), ceil_div(n, tiling.tile_n)
    tiles, k_blocks = batch * rows * cols, ceil_div(k, tiling.tile_k)
    a_bytes, b_bytes, stored = tiling.clipped(problem)
    l2_bytes = tiles * k_blocks * _merged(a_bytes, b_bytes, problem, tiling)
    # The smaller operand is read for each row of tiles of the larger, from L2 if it fits.
    smaller = min(m, n) * k * problem.a.dtype.size
    rereads = 0 if smaller <= gpu.l2_bytes * constants.usable_l2 else batch * (max(rows, cols) - 1) * smaller
    limits = [
        k_block_clocks(tiling, constants, gpu.tensor_flops_per_clock, 1 + others)
        for others in range(blocks_per_sm)
    ]
    memory = _Memory(problem, gpu, tiling, l2_bytes, problem.nbytes + rereads)
    epilogue = cast(ClusterReduce, gemm.epilogue)
    store_clocks = 2 * stored / constants.sm_store_bytes_per_clock
    send_clocks = 4 * tiling.tile_m * tiling.tile_n / constants.dsmem_bytes_per_clock

    tail_clocks = epilogue.tail_clocks(gemm, problem)

    def time_with(splits: int) -> tuple[float, int, str]:
        blocks_each = busiest_blocks(tiles, fits[splits], blocks_per_sm)
        clocks, sm_bound = limits[blocks_each - 1 if blocks_each < blocks_per_sm else -1]
        k_blocks_each, rounds = blocks_each * ceil_div(k_blocks, splits), ceil_div(blocks_each, blocks_per_sm)

        # The tail's instructions run beside its transfers: first between the blocks, then to the result.
        transfers = store_clocks / splits + send_clocks * (1 - 1 / splits)
        tail = overlapped(tail_clocks[splits], transfers)
        tail += constants.dsmem_latency_clocks if splits > 1 else 0
        sm_clocks = k_blocks_each * clocks + rounds * constants.tile_clocks
        sm_clocks += (rounds - 1) * (tail + constants.load_latency_clocks)
        seconds, bound = memory.beside(sm_clocks, k_blocks_each / k_blocks)
        # The last one starts only when every load has ended, so memory's time cannot hide it.
        seconds += tail / gpu.clock
        # A cluster starts only when all its blocks have room, so each round leaves SMs waiting.
        seconds += rounds * constants.cluster_seconds if splits > 1 else 0
        if blocks_per_sm > 1:
            seconds -= HEAD_START_SECONDS * min(1, -tiles * splits % (blocks_per_sm * gpu.sms) / gpu.sms)
        return seconds, splits, bound or sm_bound

    # With this many tiles, the SMs are as even as a split could make them.
    most = 1 if tiles > 16 * gpu.sms else min(len(fits) - 1, k_blocks)
    seconds, splits, bound = min(time_with(splits) for splits in range(1, most + 1) if fits[splits])
    return Cost(seconds, tiles * splits / gpu.sms, bound), splits


def busiest_blocks(tiles: int, fit: int, blocks_per_sm: int) -> int:
    """Of the SM that gets most, if `fit` clusters run at once. A round spreads over the SMs in use."""
    full_rounds, last = divmod(tiles - 1, fit)
    return full_rounds * blocks_per_sm + ceil_div((last + 1) * blocks_per_sm, fit)


def _merged(a_bytes: float, b_bytes: float, problem: MatmulProblem, tiling: Tiling) -> float:
    """A k-block's reads from L2 when two neighbouring blocks ask for their common operand together."""
    _, m, n, _ = problem.sizes
    return a_bytes + b_bytes - max(a_bytes * (n > tiling.tile_n), b_bytes * (m > tiling.tile_m)) / 2
