"""What a tiled matmul should cost: its waves on the SMs, against its traffic through L2 and DRAM."""

from __future__ import annotations

from typing import NamedTuple

from tilewright.hardware import Gpu
from tilewright.kernels.banded_order import BandedOrder
from tilewright.kernels.tile import ceil_div
from tilewright.ops.matmul import MatmulProblem
from tilewright.runtime.kernel import Cost


class Constants(NamedTuple):
    """docs/tuning.md says which of these were fitted, and to what."""

    launch_seconds: float = 2.6e-6
    tensor_efficiency: float = 0.84  # a GPU under load does not hold its boost clock
    dram_efficiency: float = 0.88
    l2_efficiency: float = 0.6
    load_latency_clocks: float = 1100  # from a stage's release to its next data
    sm_load_bytes_per_clock: float = 56
    sm_store_bytes_per_clock: float = 40
    tile_clocks: float = 250  # draining the MMA pipeline, and finding the next tile
    cluster_seconds: float = 0.3e-6
    usable_l2: float = 0.5  # data that both halves of L2 read is held twice


constants = Constants()

SHARED_BYTES_PER_CLOCK = 128


def overlapped(first: float, second: float, third: float = 0, fourth: float = 0) -> float:
    """The time of things that run side by side: the longest, and a little more as others come near it."""
    return float((first**4 + second**4 + third**4 + fourth**4) ** 0.25)


class Tiling(NamedTuple):
    """A kernel, as far as its cost goes."""

    tile_m: int
    tile_n: int
    tile_k: int
    stages: int
    cluster_m: int
    cluster_n: int
    mma_clocks: float  # per step, at the peak rate
    shared_read_bytes: float  # per step


def persistent_cost(problem: MatmulProblem, gpu: Gpu, tiling: Tiling, order: BandedOrder) -> Cost:
    _, m, n, k = problem.sizes
    cluster_blocks = tiling.cluster_m * tiling.cluster_n
    steps = ceil_div(k, tiling.tile_k)
    waves = ceil_div(order.patches, order.clusters)

    # Rows past the edge are filled in with zeros, not fetched.
    a_bytes = min(m, tiling.tile_m) * tiling.tile_k * problem.a.dtype.size
    b_bytes = min(n, tiling.tile_n) * tiling.tile_k * problem.b.dtype.size
    step_limits = {
        "tensor cores": tiling.mma_clocks / constants.tensor_efficiency,
        "shared memory": tiling.shared_read_bytes / SHARED_BYTES_PER_CLOCK,
        "loads into each SM": (a_bytes + b_bytes) / constants.sm_load_bytes_per_clock,
        # Consumers hold one stage, and a second until its MMA is known to have ended.
        "load latency": constants.load_latency_clocks / max(tiling.stages - 1.5, 0.5),
    }
    stored_bytes = min(m, tiling.tile_m) * min(n, tiling.tile_n) * problem.c.dtype.size
    epilogue = constants.tile_clocks + stored_bytes / constants.sm_store_bytes_per_clock
    sm_seconds = waves * (steps * overlapped(*step_limits.values()) + epilogue) / gpu.clock

    # Blocks of the first wave run in step, so their requests for one line merge on the way to L2 whether or
    # not they multicast. Later they drift apart, and only multicast shares a read.
    multicast = a_bytes / tiling.cluster_n + b_bytes / tiling.cluster_m
    merged = min(a_bytes / 2 + b_bytes, a_bytes + b_bytes / 2)
    reads = order.clusters * min(merged, multicast) + (order.patches - order.clusters) * multicast
    l2_bytes = reads * cluster_blocks * steps + problem.c.nbytes(problem.batches)
    l2_seconds = l2_bytes / (gpu.l2_bytes_per_clock * gpu.clock * constants.l2_efficiency)
    dram_seconds = dram_bytes(problem, gpu, order) / (gpu.dram_bandwidth * constants.dram_efficiency)

    limits = {
        max(step_limits, key=step_limits.__getitem__): sm_seconds,
        "L2": l2_seconds,
        "DRAM": dram_seconds,
    }
    fixed = constants.launch_seconds + (constants.cluster_seconds if cluster_blocks > 1 else 0)
    return Cost(
        fixed + overlapped(sm_seconds, max(l2_seconds, dram_seconds)),
        order.patches * cluster_blocks / gpu.sms,
        max(limits, key=limits.__getitem__),
    )


def dram_bytes(problem: MatmulProblem, gpu: Gpu, order: BandedOrder) -> float:
    """Each band reads all of B, and each wave along a band reads the band's A, unless they stay in L2."""
    _, m, n, k = problem.sizes
    l2_bytes = gpu.l2_bytes * constants.usable_l2
    band_bytes = min(m, order.band_rows * order.patch_m) * k * problem.a.dtype.size
    b_bytes = n * k * problem.b.dtype.size
    a_passes = 1.0 if band_bytes <= l2_bytes else max(1, order.band_rows * order.cols / order.clusters)
    b_passes = 1.0 if band_bytes + b_bytes <= l2_bytes else order.rows / order.band_rows
    b_passes = min(b_passes, max(1, order.rows * order.cols / order.clusters))
    a, b, c = (operand.nbytes(problem.batches) for operand in (problem.a, problem.b, problem.c))
    return a * a_passes + b * b_passes + c
