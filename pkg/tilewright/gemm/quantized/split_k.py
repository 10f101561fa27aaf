"""Into how many splits a decode kernel cuts K, what it then costs, and its launches: see split_k.cuh."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from tilewright.core.cost import CONSTANTS, overlapped, start_seconds
from tilewright.core.kernel import Cost, Launch, Workspace
from tilewright.core.mma import FRAGMENT_ROWS
from tilewright.core.nominal import nominal
from tilewright.core.quantized import PANEL, STRIP_ROWS, Quantized
from tilewright.core.tile import ceil_div, round_up
from tilewright.dtypes import FLOAT32
from tilewright.gemm.cost import busiest_blocks
from tilewright.gemm.kernel import Gemm
from tilewright.gemm.problem import MatmulProblem
from tilewright.gemm.quantized.decode import TILE_M, TILE_N, WARPS, CutArguments
from tilewright.gemm.schedulers import ClusterSplitK
from tilewright.hardware import MMA_SYNC, MOST_CLUSTER_BLOCKS, Gpu, resident_clusters

# Of a warp in a k-block, but for its MMAs, counted in the disassembly.
INSTRUCTIONS = {"int4": 280, "mxfp4": 355, "nvfp4": 365, "fp8": 350}
# Estimates. The share of its scheduler's clocks in which a warp issues, alone and beside another.
ISSUE_SHARES = {1: 0.55, 2: 0.8}
UNHIDDEN_SHARE = 0.25  # of the decoding, during which the tensor cores wait
# Between cuts that cost about the same, an even one depends less on these estimates.
MOST_EVEN, UNEVEN_SHARE = 1.2, 0.03
MOST_WORKSPACE_SPLITS = 16
MOST_SPLIT_BLOCKS = 16  # for each SM, which are by then as even as a split can make them
SHORTEST_SPLIT_K_BLOCKS = 2


class Tiles(NamedTuple):
    """The work of one launch."""

    dtype: Quantized
    number: int
    most: int  # whatever the experts' ids
    rows: float  # of x, in a typical tile
    dram_bytes: float
    cols: int = TILE_N


def has_clusters(gemm: Gemm) -> bool:
    return gemm.arch.capability >= (9, 0)


def best_split(gemm: Gemm, tiles: Tiles, gpu: Gpu, may_split: bool) -> tuple[Cost, int]:
    dtype, loop, constants = tiles.dtype, gemm.mainloop, CONSTANTS[MMA_SYNC]
    resident, rows = (
        loop.resident_blocks(gemm, gpu.shared_bytes),
        round_up(math.ceil(tiles.rows), FRAGMENT_ROWS),
    )
    loaded = tiles.cols * (PANEL * dtype.bits / 8 + dtype.strip_bytes / STRIP_ROWS) + tiles.rows * PANEL * 2
    instructions = INSTRUCTIONS[dtype.format] + rows * PANEL / 64
    math_clocks = 2 * rows * TILE_N * PANEL / gpu.mma_sync_flops_per_clock / constants.tensor_efficiency

    def k_block(blocks: int) -> tuple[float, str]:
        """Its clocks on an SM that holds that many blocks, and what bounds them."""
        limits = {
            "decoding": blocks * instructions / ISSUE_SHARES[blocks],
            "arithmetic": blocks * (math_clocks + instructions * UNHIDDEN_SHARE),
            "loads into each SM": blocks * loaded / constants.sm_load_bytes_per_clock,
            "load latency": constants.load_latency_clocks / (loop.stages - 1),
        }
        return overlapped(*limits.values()), max(limits, key=limits.__getitem__)

    limits = {blocks: k_block(blocks) for blocks in range(1, resident + 1)}
    l2 = tiles.number * dtype.panels * loaded / CONSTANTS[gpu.family].l2_bandwidth(gpu)
    dram = tiles.dram_bytes / CONSTANTS[gpu.family].dram_bandwidth(gpu)

    def cost_with(splits: int) -> tuple[Cost, int]:
        at_once = resident_clusters(gpu, resident)[splits] if has_clusters(gemm) else 0
        blocks = (
            busiest_blocks(tiles.number, at_once, resident)
            if at_once
            else ceil_div(tiles.number * splits, gpu.sms)
        )
        k_blocks, together = blocks * ceil_div(dtype.panels, splits), min(blocks, resident)
        clocks, sm_bound = limits[together]
        rounds = ceil_div(blocks, resident)
        sm = (k_blocks * clocks / together + rounds * constants.tile_clocks) / gpu.clock
        # DRAM is kept busy only while all the SMs ask.
        imbalance = min(2, k_blocks * gpu.sms / (tiles.number * dtype.panels))
        memory = max(l2, dram * imbalance)
        seconds = start_seconds(gpu) + overlapped(sm, memory)
        if splits > 1:
            sums = splits * tiles.rows * TILE_N * FLOAT32.size
            if has_clusters(gemm):
                seconds += constants.cluster_seconds + 2 * constants.dsmem_latency_clocks / gpu.clock
            else:
                seconds += constants.auxiliary_seconds
            seconds += 2 * tiles.number * sums / constants.l2_bandwidth(gpu)
        seconds *= 1 + UNEVEN_SHARE * (imbalance > MOST_EVEN)
        bound = sm_bound if sm >= memory else "L2" if l2 >= memory else "DRAM"
        return Cost(seconds, tiles.number * splits / (gpu.sms * resident), bound), splits

    # A cluster lies within one GPC, and a Blackwell as small as Thor may have none of eight SMs.
    most = (4 if gpu.sms <= 32 else MOST_CLUSTER_BLOCKS) if has_clusters(gemm) else MOST_WORKSPACE_SPLITS
    most = min(most, dtype.panels // SHORTEST_SPLIT_K_BLOCKS, MOST_SPLIT_BLOCKS * gpu.sms // tiles.most)
    return min(map(cost_with, range(1, max(most * may_split, 1) + 1)))


def split_launches(
    gemm: Gemm, splits: int, launch_with: Callable[[int], Launch], workspace: Workspace
) -> list[Launch]:
    """`launch_with` gives the launch that has a cluster of so many splits for each tile."""
    first = launch_with(splits)
    if splits == 1 or has_clusters(gemm):
        return [first]
    sums = workspace.reserve(first.blocks * TILE_M * TILE_N * FLOAT32.size)

    def with_sums(launch: Any, added_splits: int) -> Launch:
        cut = replace(launch.arguments.product, partial_sums=sums, added_splits=added_splits)
        return Launch(gemm, replace(launch.arguments, product=cut), launch.blocks)

    return [with_sums(first, 0), with_sums(launch_with(1), splits)]


class QuantizedSplitK(ClusterSplitK):
    def suffix(self, gemm: Gemm) -> str:
        return ""

    def violations(self, gemm: Gemm) -> Iterator[str]:
        return iter(())

    def least_seconds(self, gemm: Gemm, problem: MatmulProblem, gpu: Gpu) -> float:
        return start_seconds(gpu)

    def _best(self, gemm: Gemm, problem: Any, gpu: Gpu, ask: bool = False) -> tuple[Cost, int]:
        return self._best_cut(gemm, problem, gpu)[:2]

    def _best_cut(self, gemm: Gemm, problem: Any, gpu: Gpu) -> tuple[Cost, int, int]:
        """With the splits, and the columns that each tile leaves spare."""
        (batch, m, n, _), (x, weights, _) = problem.sizes, problem.operand_bytes
        row_tiles = batch * ceil_div(m, TILE_M)

        def best_with(spare_cols: int) -> tuple[Cost, int, int]:
            cols = TILE_N - spare_cols
            col_tiles = ceil_div(n, cols)
            # Neighbours differ along the shorter side, whose operand is read again unless it stays in L2.
            again, passes = (x, col_tiles) if row_tiles <= col_tiles else (weights, row_tiles)
            rereads = (passes - 1) * again * (again > gpu.l2_bytes * CONSTANTS[MMA_SYNC].usable_l2)
            number, rows = row_tiles * col_tiles, batch * m / row_tiles
            tiles = Tiles(problem.b.dtype, number, number, rows, problem.nbytes + rereads, cols)
            return *best_split(gemm, tiles, gpu, may_split=not problem.batch_invariant), spare_cols

        # Every warp of a gated tile has columns in both halves.
        may_narrow = row_tiles == 1 and n > TILE_N and not hasattr(problem, "up")
        return min(map(best_with, (0, TILE_N // WARPS) if may_narrow else (0,)))

    def launches(self, gemm: Gemm, problem: MatmulProblem, gpu: Gpu, workspace: Workspace) -> list[Launch]:
        _, splits, spare_cols = self._best_cut(gemm, nominal(problem, TILE_M), gpu)

        def launch_with(splits: int) -> Launch:
            launch: Any = self.launch(gemm, problem, splits, spare_cols)
            arguments = replace(launch.arguments, product=CutArguments(spare_cols))
            return Launch(gemm, arguments, launch.blocks, splits)

        return split_launches(gemm, splits, launch_with, workspace)
