"""What a GEMM on mma.sync should cost, and into how many splits its K is best cut."""

from __future__ import annotations

from typing import NamedTuple

from tilewright.core.cost import CONSTANTS, SCHEDULERS, SHARED_BYTES_PER_CLOCK, overlapped, start_seconds
from tilewright.core.kernel import Cost
from tilewright.core.matrices import Matrices
from tilewright.core.tile import VECTOR_BYTES, WARP_THREADS, OperandTile, ceil_div
from tilewright.gemm.kernel import Gemm
from tilewright.gemm.problem import MatmulProblem
from tilewright.gemm.raster import RasterOrder, Schedule
from tilewright.gemm.split_k_reduce import reduce_seconds
from tilewright.hardware import MMA_SYNC, Gpu

LOOP_INSTRUCTIONS = 16  # of the loop's own, in each k-block
# Blackwell's model was fitted and this one was not. Where memory bounds both, this would win by optimism.
BESIDE_TCGEN05 = 1.5
# A split shorter than this, in bytes of one row, spends more on its partial sums than it can gain.
SHORTEST_SPLIT_BYTES = 256


class Block(NamedTuple):
    """A kernel's cost terms, for one k-block."""

    math_registers: int  # of a thread
    mma_k: int | None  # the depth of one MMA; None without tensor cores
    instructions: float  # of one warp, but for global loads
    fragment_bytes: float  # that the block reads from shared memory
    stages_in_flight: float
    load_registers: int = 0


def _traffic(loads: str, tile: OperandTile, operand: Matrices) -> tuple[float, float, float]:
    """Of loading one tile: instructions of whole warps, bytes through shared memory and L1, which are one
    memory, and round trips to L2 for which the warps stand still."""
    vectors = tile.nbytes / WARP_THREADS / VECTOR_BYTES
    if loads != "ld":
        return vectors if loads == "cp" else 0, tile.nbytes, 0
    if operand.has_vectors:
        return 2 * vectors, 2 * tile.nbytes, 0.5
    # Single elements are packed as they arrive, so they cannot be on their way during the MMAs.
    elements = tile.rows * tile.cols
    return elements / WARP_THREADS, tile.nbytes + elements * VECTOR_BYTES, 1


def least_seconds(gemm: Gemm, problem: MatmulProblem, gpu: Gpu) -> float:
    """If every SM had an even share, and no tile had padding."""
    math_seconds = problem.flops / (_flops_per_clock(gemm.cost_terms, gpu) * gpu.sms * gpu.clock)
    return start_seconds(gpu) + overlapped(
        math_seconds, problem.nbytes / CONSTANTS[MMA_SYNC].dram_bandwidth(gpu)
    )


def _flops_per_clock(block: Block, gpu: Gpu) -> float:
    return gpu.mma_sync_flops_per_clock * block.mma_k / 16 if block.mma_k else gpu.fma_flops_per_clock


def best_schedule(gemm: Gemm, problem: MatmulProblem, gpu: Gpu, may_split: bool) -> Schedule:
    """K is split only to give every SM one block, or as many as it holds."""
    (batch, m, n, k), loop, block, constants = (
        problem.sizes,
        gemm.mainloop,
        gemm.cost_terms,
        CONSTANTS[MMA_SYNC],
    )
    warps, resident = loop.warps, loop.resident_blocks(gemm, gpu.shared_bytes)
    traffic = _traffic(gemm.loader.loads, loop.a, problem.a), _traffic(gemm.loader.loads, loop.b, problem.b)
    loads, passed_bytes, stalls = map(sum, zip(*traffic, strict=True))
    math_clocks = 2 * loop.tile_m * loop.tile_n * loop.tile_k / _flops_per_clock(block, gpu)
    issue_clocks = (warps * block.instructions + 4 * loads) / SCHEDULERS
    arithmetic = max(math_clocks, issue_clocks) / constants.tensor_efficiency + issue_clocks / 16
    # Rows past the edge are filled in with zeros, not fetched.
    rows, cols = min(m, loop.tile_m), min(n, loop.tile_n)
    loaded = (rows * problem.a.dtype.size + cols * problem.b.dtype.size) * loop.tile_k

    def k_block(blocks: int) -> tuple[float, str]:
        """Its clocks on an SM that holds that many blocks, and what bounds them."""
        each = blocks * warps / SCHEDULERS
        busy = min(each, 1) * (1 if each >= 2 else constants.lone_warp_efficiency)
        limits = {
            "arithmetic": blocks * arithmetic / busy,
            "shared memory": blocks * (block.fragment_bytes + passed_bytes) / SHARED_BYTES_PER_CLOCK,
            "loads into each SM": blocks * loaded / constants.sm_load_bytes_per_clock,
            "load latency": constants.load_latency_clocks / block.stages_in_flight,
        }
        clocks = (
            overlapped(*limits.values()) + constants.barrier_clocks + stalls * constants.load_latency_clocks
        )
        return clocks, max(limits, key=limits.__getitem__)

    def in_splits_of(k_blocks: int) -> Schedule:
        splits = ceil_div(all_k_blocks, k_blocks)
        order = RasterOrder.over(batch * splits, m, n, loop.tile_m, loop.tile_n, gpu.sms * resident)
        stored = rows * cols * (problem.c.dtype.size if splits == 1 else 4)

        # A wave pays for one epilogue, since each block's hides behind the others' main loops.
        full_waves, last = divmod(ceil_div(order.tiles, gpu.sms) - 1, resident)
        ends = constants.tile_clocks + stored / constants.sm_store_bytes_per_clock
        clocks, sm_bound = k_block(last + 1)
        sm_clocks = k_blocks * clocks + ends
        if full_waves:
            clocks, sm_bound = k_block(resident)
            sm_clocks += full_waves * (k_blocks * clocks + ends)

        sm = sm_clocks / gpu.clock
        l2 = order.tiles * (k_blocks * loaded + stored) / constants.l2_bandwidth(gpu)
        dram = order.dram_bytes(problem, gpu.l2_bytes * constants.usable_l2) / constants.dram_bandwidth(gpu)
        seconds = start_seconds(gpu) + overlapped(sm, max(l2, dram))
        seconds += reduce_seconds(problem, gpu, splits) if splits > 1 else 0
        seconds *= BESIDE_TCGEN05 if gemm.arch.family == "tcgen05" and block.mma_k else 1
        bound = sm_bound if sm >= max(l2, dram) else "L2" if l2 >= dram else "DRAM"
        cost = Cost(seconds, order.tiles / (gpu.sms * resident), bound)
        return Schedule(cost, order, splits, k_blocks if splits > 1 else 0)

    all_k_blocks = max(1, ceil_div(k, loop.tile_k))
    tiles = batch * ceil_div(m, loop.tile_m) * ceil_div(n, loop.tile_n)
    most = k * problem.a.dtype.size // SHORTEST_SPLIT_BYTES if may_split and problem.batches[1] == 1 else 1
    wanted = {1, min(most, gpu.sms // tiles) or 1, min(most, gpu.sms * resident // tiles) or 1}
    schedules = (in_splits_of(ceil_div(all_k_blocks, splits)) for splits in sorted(wanted))
    return min(schedules, key=lambda schedule: schedule.cost.seconds)
