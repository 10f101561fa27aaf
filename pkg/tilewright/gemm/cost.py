"""What a tiled matmul should cost on Hopper and Blackwell: its waves, against its L2 and DRAM traffic."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

from tilewright.core.cost import SHARED_BYTES_PER_CLOCK, overlapped
from tilewright.core.kernel import Cost
from tilewright.core.tile import ceil_div
from tilewright.gemm.problem import MatmulProblem
from tilewright.gemm.raster import BandedOrder
from tilewright.hardware import Gpu


class Constants(NamedTuple):
    """docs/performance.md says how the first four were fitted. The others are estimates."""

    launch_seconds: float = 1.88e-6
    tensor_efficiency: float = 0.916  # a GPU under load does not hold its boost clock
    dram_efficiency: float = 0.889
    l2_efficiency: float = 1.0

    drift: float = 0.6  # how much of their merging blocks lose after the first wave
    load_latency_clocks: float = 1100  # from a stage's release to its next data
    sm_load_bytes_per_clock: float = 64
    sm_store_bytes_per_clock: float = 40
    sm_peer_bytes_per_clock: float = 16
    tile_clocks: float = 250  # draining the MMA pipeline, and finding the next tile
    peer_clocks: float = 400  # one hop between the blocks of a cluster
    cluster_seconds: float = 0.3e-6


CONSTANTS = {
    "wgmma": Constants(),
    "tcgen05": Constants(
        launch_seconds=1.27e-6, tensor_efficiency=0.882, dram_efficiency=0.816, l2_efficiency=0.955
    ),
}

USABLE_L2 = 0.5  # data that both halves of L2 read is held twice


class Tiling(NamedTuple):
    """A kernel, as far as its cost goes."""

    tile_m: int
    tile_n: int
    tile_k: int
    stages: int
    mma_flops: int  # per step, weighted by how much longer they take than 16-bit ones
    shared_read_bytes: float  # per step
    idle_fraction: float = 0.0  # of the tensor cores' time, added to it
    family: str = "wgmma"
    mma_blocks: int = 1  # that share each MMA, and each hold only a share of B

    @property
    def constants(self) -> Constants:
        return CONSTANTS[self.family]

    def fetched_bytes(self, problem: MatmulProblem) -> tuple[int, int]:
        """Of A and B in one step. Rows past the edge are filled in with zeros, not fetched."""
        _, m, n, k = problem.sizes
        depth = min(k, self.tile_k) * problem.a.dtype.size
        return min(m, self.tile_m) * depth, min(n, self.tile_n) * depth

    def stored_values(self, problem: MatmulProblem) -> int:
        _, m, n, _ = problem.sizes
        return min(m, self.tile_m) * min(n, self.tile_n)

    def step(self, problem: MatmulProblem, gpu: Gpu, blocks_together: int = 1) -> tuple[float, str]:
        """The clocks that an SM spends on one step, and what bounds them."""
        return _step(self, problem.a.dtype.size, gpu.tensor_flops_per_clock, blocks_together, self.constants)


@functools.cache
def _step(
    tiling: Tiling, element_bytes: int, flops_per_clock: int, blocks_together: int, rates: Constants
) -> tuple[float, str]:
    mma_clocks = tiling.mma_flops / flops_per_clock
    # TMA writes whole tiles, zeros included.
    loaded_bytes = (tiling.tile_m + tiling.tile_n // tiling.mma_blocks) * tiling.tile_k * element_bytes
    limits = {
        "tensor cores": mma_clocks * (1 + tiling.idle_fraction) / rates.tensor_efficiency,
        "shared memory": tiling.shared_read_bytes / SHARED_BYTES_PER_CLOCK,
        "loads into each SM": loaded_bytes / rates.sm_load_bytes_per_clock,
        # Consumers hold one stage, and a second until its MMA is known to have ended.
        "load latency": rates.load_latency_clocks / (tiling.stages - 1.5) / blocks_together,
    }
    return overlapped(*limits.values()), max(limits, key=limits.__getitem__)


class _Memory:
    """One kernel's traffic through L2 and DRAM, which runs beside the SMs' work."""

    def __init__(
        self, problem: MatmulProblem, gpu: Gpu, tiling: Tiling, l2_read_bytes: float, dram_bytes: float
    ) -> None:
        batch, m, n, _ = problem.sizes
        constants = tiling.constants
        l2_bytes = l2_read_bytes + problem.operand_bytes[2]
        self._l2 = l2_bytes / (gpu.l2_bytes_per_clock * gpu.clock * constants.l2_efficiency)
        self._even_dram = dram_bytes / (gpu.dram_bandwidth * constants.dram_efficiency)
        rows = max(tiling.mma_blocks, m / tiling.tile_m)
        self._mean_tiles = batch * rows * max(1, n / tiling.tile_n) / gpu.sms
        self._fixed = constants.launch_seconds + constants.load_latency_clocks / gpu.clock
        self._clock = gpu.clock

    def beside(self, sm_clocks: float, most_tiles: float) -> tuple[float, str | None]:
        """The whole time, and which memory bounds it if the SMs do not."""
        # When one SM has more tiles than the others, the last SMs cannot keep DRAM busy.
        dram = self._even_dram * math.sqrt(min(most_tiles / self._mean_tiles, 2))
        sm, l2 = sm_clocks / self._clock, self._l2
        bound = None if sm > l2 and sm > dram else "L2" if l2 > dram else "DRAM"
        return self._fixed + overlapped(sm, l2, dram), bound


def persistent_cost(
    problem: MatmulProblem,
    gpu: Gpu,
    tiling: Tiling,
    order: BandedOrder,
    hides_epilogue: bool,
    epilogue_weight: float,
) -> Cost:
    constants = tiling.constants
    cluster_m, cluster_n = order.patch_m // tiling.tile_m, order.patch_n // tiling.tile_n
    steps = ceil_div(problem.a.cols, tiling.tile_k)
    waves = ceil_div(order.patches, order.clusters)

    step_clocks, step_bound = tiling.step(problem, gpu)
    main_loop = steps * step_clocks
    stores = 2 * tiling.stored_values(problem) * epilogue_weight / constants.sm_store_bytes_per_clock
    if hides_epilogue:
        # A tile is stored beside the next one's main loop, except at the very end.
        epilogue = constants.tile_clocks + 1.5 * stores
        sm_clocks = main_loop + (waves - 1) * overlapped(main_loop, stores) + epilogue
    else:
        sm_clocks = waves * (main_loop + constants.tile_clocks + stores)

    # Blocks of the first wave run in step, so their requests for one line merge on the way to L2 whether or
    # not they multicast. Later they drift apart, which multicast prevents.
    a_bytes, b_bytes = tiling.fetched_bytes(problem)
    merged = _merged(a_bytes, b_bytes, problem, tiling)
    apart = max(merged, a_bytes / cluster_n + b_bytes / cluster_m)
    reads = order.patches * merged + (order.patches - order.clusters) * (apart - merged) * constants.drift
    l2_bytes = reads * cluster_m * cluster_n * steps

    memory = _Memory(problem, gpu, tiling, l2_bytes, banded_dram_bytes(problem, gpu, order))
    seconds, bound = memory.beside(sm_clocks, waves)
    seconds += constants.cluster_seconds if cluster_m * cluster_n > 1 else 0
    return Cost(seconds, order.patches * cluster_m * cluster_n / gpu.sms, bound or step_bound)


def best_split(
    problem: MatmulProblem, gpu: Gpu, tiling: Tiling, blocks_per_sm: int, most_splits: int
) -> tuple[Cost, int]:
    """For one cluster to a tile: the cost with the best number of blocks in it, and that number."""
    batch, m, n, k = problem.sizes
    constants = tiling.constants
    rows, cols = ceil_div(m, tiling.tile_m), ceil_div(n, tiling.tile_n)
    tiles, steps = batch * rows * cols, ceil_div(k, tiling.tile_k)
    l2_bytes = tiles * steps * _merged(*tiling.fetched_bytes(problem), problem, tiling)
    # The smaller operand is read for each strip of the larger, from L2 if it fits.
    smaller = min(m, n) * k * problem.a.dtype.size
    rereads = 0 if smaller <= gpu.l2_bytes * USABLE_L2 else batch * (max(rows, cols) - 1) * smaller
    step_limits = [tiling.step(problem, gpu, together) for together in range(1, blocks_per_sm + 1)]
    memory = _Memory(problem, gpu, tiling, l2_bytes, problem.nbytes + rereads)
    # Its stores are narrow, and go out piece by piece.
    store_clocks = 8 * tiling.stored_values(problem) / constants.sm_store_bytes_per_clock
    send_clocks = 4 * tiling.tile_m * tiling.tile_n / constants.sm_peer_bytes_per_clock

    def time_with(splits: int) -> tuple[float, int, str]:
        # A cluster lies within one GPC of some 16 SMs, whose odd ones out stay idle.
        sms = gpu.sms if splits <= 2 else gpu.sms * (1 - (splits - 1) / (2 * 16 * blocks_per_sm))
        blocks_each = math.ceil(tiles * splits / sms)
        step_clocks, step_bound = step_limits[min(blocks_each, blocks_per_sm) - 1]
        steps_each = blocks_each * ceil_div(steps, splits)

        ends = constants.tile_clocks + store_clocks / splits
        if splits > 1:
            ends += constants.peer_clocks + send_clocks * (1 - 1 / splits)
        rounds = ceil_div(blocks_each, blocks_per_sm)
        sm_clocks = steps_each * step_clocks + rounds * ends + (rounds - 1) * constants.load_latency_clocks

        seconds, bound = memory.beside(sm_clocks, steps_each / steps)
        return seconds + (constants.cluster_seconds if splits > 1 else 0), splits, bound or step_bound

    # With this many tiles, the SMs are as even as a split could make them.
    choices = 1 if tiles > 16 * gpu.sms else min(most_splits, steps)
    seconds, splits, bound = min(map(time_with, range(1, choices + 1)))
    return Cost(seconds, tiles * splits / gpu.sms, bound), splits


def _merged(a_bytes: float, b_bytes: float, problem: MatmulProblem, tiling: Tiling) -> float:
    """A step's reads from L2 when two neighbouring blocks ask for their common operand together."""
    _, m, n, _ = problem.sizes
    return a_bytes + b_bytes - max(a_bytes * (n > tiling.tile_n), b_bytes * (m > tiling.tile_m)) / 2


def banded_dram_bytes(problem: MatmulProblem, gpu: Gpu, order: BandedOrder) -> float:
    """Each band reads all of B, and each wave along a band reads the band's A, unless they stay in L2."""
    _, m, n, k = problem.sizes
    l2_bytes = gpu.l2_bytes * USABLE_L2
    band_bytes = min(m, order.band_rows * order.patch_m) * k * problem.a.dtype.size
    b_bytes = n * k * problem.b.dtype.size
    a_passes = 1.0 if band_bytes <= l2_bytes else max(1, order.band_rows * order.cols / order.clusters)
    b_passes = 1.0 if band_bytes + b_bytes <= l2_bytes else order.rows / order.band_rows
    b_passes = min(b_passes, max(1, order.rows * order.cols / order.clusters))
    a, b, c = problem.operand_bytes
    return a * a_passes + b * b_passes + c
