"""What the cost models share: one table of constants for each family of tensor-core instructions."""

from __future__ import annotations

import math
from typing import NamedTuple

from tilewright.hardware import MMA_SYNC, Gpu

SHARED_BYTES_PER_CLOCK = 128  # 32 banks of 4 bytes
SCHEDULERS = 4  # of an SM, each with its own tensor core


class Constants(NamedTuple):
    """Efficiencies are shares of the peak. A constant is an estimate unless its table says more."""

    launch_seconds: float  # what an empty kernel adds to a stream: look it up by the GPU's family
    first_load_clocks: float  # from there to the first stage's data
    tensor_efficiency: float  # a GPU under load does not hold its boost clock
    dram_efficiency: float
    l2_efficiency: float
    load_latency_clocks: float  # from a stage's release to its next data
    sm_load_bytes_per_clock: float
    sm_store_bytes_per_clock: float
    tile_clocks: float  # finding a tile, and draining its MMAs

    auxiliary_seconds: float = 2e-6  # the launch of a kernel that prepares or finishes another's work
    usable_l2: float = 0.5  # data that both halves of L2 read is held twice

    # Clusters.
    cluster_seconds: float = 0.3e-6  # added to the launch
    dsmem_latency_clocks: float = 400  # one hop between the blocks of a cluster
    dsmem_bytes_per_clock: float = 16
    drift: float = 0.6  # the share of their merged L2 reads that blocks without multicast lose after a wave

    # Loops whose warps both load and multiply.
    lone_warp_efficiency: float = 0.88  # a scheduler with one warp has nothing to issue while that one waits
    barrier_clocks: float = 40  # of each k-block

    def l2_bandwidth(self, gpu: Gpu) -> float:
        return gpu.l2_bytes_per_clock * gpu.clock * self.l2_efficiency

    def dram_bandwidth(self, gpu: Gpu) -> float:
        return gpu.dram_bandwidth * self.dram_efficiency


# Fitted means by `benchmarks.cost_model --fit`, to cuBLAS's published latencies for 400 shapes.
_WGMMA = Constants(
    # Fitted for an H100 SXM.
    launch_seconds=1.88e-6,
    tensor_efficiency=0.916,
    dram_efficiency=0.889,
    l2_efficiency=1.0,
    # Estimates, for TMA.
    first_load_clocks=1100,
    load_latency_clocks=1100,
    sm_load_bytes_per_clock=64,
    sm_store_bytes_per_clock=40,
    tile_clocks=250,
)
CONSTANTS = {
    "wgmma": _WGMMA,
    # These four are fitted for a B200.
    "tcgen05": _WGMMA._replace(
        launch_seconds=1.27e-6, tensor_efficiency=0.882, dram_efficiency=0.816, l2_efficiency=0.955
    ),
    # Estimates, for loads and stores that threads issue. `benchmarks.cost_model --gpu a100` checks them.
    MMA_SYNC: Constants(
        launch_seconds=3.5e-6,
        first_load_clocks=0,  # the estimate of the launch includes them
        tensor_efficiency=0.9,
        dram_efficiency=0.85,
        l2_efficiency=0.6,
        load_latency_clocks=900,
        sm_load_bytes_per_clock=48,
        sm_store_bytes_per_clock=24,
        tile_clocks=600,
    ),
}


def start_seconds(gpu: Gpu) -> float:
    """Until a GEMM has its first stage. It is the same for every kernel on one GPU."""
    constants = CONSTANTS[gpu.family]
    return constants.launch_seconds + constants.first_load_clocks / gpu.clock


def overlapped(first: float, second: float, third: float = 0, fourth: float = 0) -> float:
    """The time of things that run side by side: the longest, and a little more as others come near it."""
    return math.pow(first**6 + second**6 + third**6 + fourth**6, 1 / 6)
