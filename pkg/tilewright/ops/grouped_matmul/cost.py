"""What a grouped matmul should cost: that of a dense batch with as many tiles as uniform ids make."""

from __future__ import annotations

import math

from tilewright.core.cost import CONSTANTS
from tilewright.core.kernel import Cost, Kernel
from tilewright.core.matrices import Matrices
from tilewright.gemm.problem import MatmulProblem
from tilewright.hardware import Gpu
from tilewright.ops.grouped_matmul.expert_sort import sorting_blocks
from tilewright.ops.grouped_matmul.problem import GroupedProblem

# An estimate: the share of an expert's weights that DRAM gives again, if blocks must share them through L2.
REREAD_SHARE = 0.15


def row_tiles_per_expert(problem: GroupedProblem, tile_m: int) -> float:
    """The mean over the experts that have rows. An expert's count is binomial, here taken as normal."""
    if problem.experts <= 1 or problem.slots <= tile_m:
        return max(1, math.ceil(problem.slots / tile_m))
    mean = problem.slots / problem.experts
    spread = math.sqrt(mean * (1 - 1 / problem.experts))
    if spread > tile_m:
        return mean / tile_m + 0.5
    certain = max(1, math.floor((mean - 4 * spread) / tile_m))
    overflows = (
        math.erfc((tiles * tile_m + 0.5 - mean) / spread / math.sqrt(2)) / 2
        for tiles in range(certain, math.ceil((mean + 4 * spread) / tile_m))
    )
    return certain + sum(overflows) * problem.experts / problem.active_experts


def grouped_cost(problem: GroupedProblem, gpu: Gpu, dense: Kernel[MatmulProblem], tile_m: int) -> Cost:
    """Of the matmul alone. Some experts have one row of tiles more than the others."""
    row_tiles = row_tiles_per_expert(problem, tile_m)
    fewer, share_with_more = divmod(row_tiles, 1)
    seconds, waves, bound = dense.cost(_as_batch(problem, tile_m, int(fewer)), gpu)
    if share_with_more > 0.01:
        more = dense.cost(_as_batch(problem, tile_m, int(fewer) + 1), gpu)
        seconds += share_with_more * (more.seconds - seconds)
    shared_bytes = min(row_tiles - 1, 1) * problem.active_experts * problem.weights.nbytes((1, 1))
    return Cost(seconds + REREAD_SHARE * shared_bytes / gpu.dram_bandwidth, waves, bound)


def auxiliary_seconds(problem: GroupedProblem, gpu: Gpu) -> float:
    """Of sorting the ids, in one launch or two, and of the weighted sum that ends a layer."""
    launches = (min(sorting_blocks(problem), 2) if problem.sorts else 0) + (problem.mixture is not None)
    nbytes = problem.out.nbytes((problem.top_k, 1)) + problem.mixture.nbytes((1, 1)) if problem.mixture else 0
    return launches * CONSTANTS[gpu.family].auxiliary_seconds + nbytes / gpu.dram_bandwidth


def _as_batch(problem: GroupedProblem, tile_m: int, row_tiles: int) -> MatmulProblem:
    experts = max(1, round(problem.active_experts))
    m = min(max(problem.slots // experts, (row_tiles - 1) * tile_m + 1), row_tiles * tile_m)
    n, k = max(1, problem.weights.rows), max(1, problem.weights.cols)

    def batch(like: Matrices, rows: int, cols: int) -> Matrices:
        return like._replace(rows=rows, cols=cols, batch_strides=(8 * rows * cols, 0))

    a, b, c = batch(problem.x, m, k), batch(problem.weights, n, k), batch(problem.out, m, n)
    return MatmulProblem(a, b, c, None, (experts, 1), None, "strict")
