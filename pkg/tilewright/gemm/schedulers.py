"""The schedulers in templates/gemm/scheduler: what each costs, and the grid that it launches."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tilewright.core.arguments import Arguments, FastDivmod
from tilewright.core.checks import MAX_EXTENT
from tilewright.core.kernel import Cost, Kernel, Launch, Workspace
from tilewright.core.mma import MMA_M
from tilewright.core.nominal import nominal
from tilewright.core.tile import WARPGROUP_THREADS, ceil_div
from tilewright.gemm import cost, mma_sync_cost
from tilewright.gemm.epilogues import ClusterReduce
from tilewright.gemm.kernel import Gemm, Scheduler
from tilewright.gemm.problem import MatmulProblem
from tilewright.gemm.raster import RasterArguments, Schedule
from tilewright.gemm.split_k_reduce import SplitKReduce, partial_sums
from tilewright.hardware import MMA_SYNC, RESERVED_SHARED_BYTES, Gpu, resident_clusters


@dataclass(frozen=True)
class Raster(Scheduler):
    """Persistent blocks take tiles in turn. With split-K, a second kernel adds up the splits."""

    arguments = RasterArguments

    cluster: tuple[int, int] = (1, 1)
    split_k: bool = False  # whether it may, where tiles alone would leave SMs idle

    def auxiliaries(self, gemm: Gemm) -> tuple[Kernel[Any], ...]:
        return (SplitKReduce(gemm.arch),) * self.split_k

    def violations(self, gemm: Gemm) -> Iterator[str]:
        # Two blocks always fit a pair of SMs; larger clusters would leave some SMs of a GPC idle.
        if self.cluster not in ((1, 1), (2, 1), (1, 2)):
            yield "a cluster must have one block or two"
        if gemm.mainloop.swapped:
            yield f"tile_m must be at least {MMA_M}"

    def refusals(self, gemm: Gemm, problem: MatmulProblem) -> tuple[str, ...]:
        return ("it has 2^31 tiles or more",) * (_tiles(gemm, problem) > MAX_EXTENT)

    def schedule(self, gemm: Gemm, problem: MatmulProblem, gpu: Gpu) -> Schedule:
        model = mma_sync_cost if gemm.mainloop.family == MMA_SYNC else cost
        best: Schedule = model.best_schedule(gemm, problem, gpu, self.split_k and not problem.batch_invariant)
        return best

    def least_seconds(self, gemm: Gemm, problem: MatmulProblem, gpu: Gpu) -> float:
        if gemm.mainloop.family == MMA_SYNC:
            return mma_sync_cost.least_seconds(gemm, problem, gpu)
        waves = _tiles(gemm, problem) * gemm.mainloop.cta_group / gpu.sms
        return cost.least_seconds(problem, gpu, gemm.cost_terms, waves if self.split_k else math.ceil(waves))

    def cost(self, gemm: Gemm, problem: MatmulProblem, gpu: Gpu) -> Cost:
        return self.schedule(gemm, problem, gpu).cost

    def busiest_flops(self, gemm: Gemm, problem: MatmulProblem, gpu: Gpu) -> int:
        """Of the MMAs of the SM that has most, padding included. For wgmma and tcgen05."""
        _, order, _, k_blocks = self.schedule(gemm, nominal(problem, gemm.tile_m), gpu)
        k_blocks = k_blocks or ceil_div(problem.a.cols, gemm.tile_k)
        return int(gemm.cost_terms.flops * k_blocks * ceil_div(order.tiles, order.clusters))

    def launches(self, gemm: Gemm, problem: MatmulProblem, gpu: Gpu, workspace: Workspace) -> list[Launch]:
        _, order, splits, k_blocks_per_split = self.schedule(gemm, nominal(problem, gemm.tile_m), gpu)
        arguments = RasterArguments.of(order, problem, gemm.tile_k, k_blocks_per_split)
        grid = order.clusters, self.cluster[0] * self.cluster[1] * gemm.mainloop.cta_group
        if splits == 1:
            return [gemm.launch(problem, arguments, *grid)]
        partial = partial_sums(problem, splits, workspace)
        return [gemm.launch(partial, arguments, *grid), SplitKReduce(gemm.arch).adding(partial, problem)]


@dataclass(frozen=True)
class ClusterSplitKArguments(Arguments):
    splits: FastDivmod
    tiles_across: FastDivmod
    tiles_along: FastDivmod
    inner_batches: FastDivmod
    rows_across: bool
    k_blocks: int  # in each split
    longer_splits: int  # these come first, and take one k-block more


class ClusterSplitK(Scheduler):
    """For few tiles, as in decode: each goes to one cluster, whose size is chosen for each problem."""

    arguments = ClusterSplitKArguments
    persistent = False

    def suffix(self, gemm: Gemm) -> str:
        return "split"

    def blocks_per_sm(self, gemm: Gemm) -> int:
        """With two, one block's loads cover the other's start and end, across kernels too."""
        fits_twice = 2 * gemm.shared_bytes + RESERVED_SHARED_BYTES <= gemm.arch.shared_bytes
        # A thread then has 128 registers, and half of them may hold sums.
        sums = gemm.tile_m * gemm.tile_n * (2 if gemm.product.promotes else 1)
        is_small = gemm.mainloop.consumers == 1 and sums <= 64 * WARPGROUP_THREADS
        return 2 if fits_twice and is_small else 1

    def violations(self, gemm: Gemm) -> Iterator[str]:
        if gemm.mainloop.mma_m > 2 * MMA_M:
            yield f"a tile has at most {2 * MMA_M} of the MMA's rows"

    def refusals(self, gemm: Gemm, problem: MatmulProblem) -> tuple[str, ...]:
        blocks = _tiles(gemm, problem) * ClusterReduce.most_splits
        return ("it has too many tiles for one grid",) * (blocks > MAX_EXTENT)

    def _best(self, gemm: Gemm, problem: MatmulProblem, gpu: Gpu, ask: bool = False) -> tuple[Cost, int]:
        """Asking the driver what fits loads the kernel, so only the one that has been picked does."""
        # A cluster lies within one GPC, and a Blackwell as small as Thor may have none of eight SMs.
        most_splits = 4 if gpu.sms <= 32 and gemm.mainloop.family == "tcgen05" else ClusterReduce.most_splits
        most_splits = 1 if problem.batch_invariant else most_splits
        asked = gpu.occupancy(gemm.name) if ask and gpu.occupancy else None
        fits = asked or resident_clusters(gpu, gemm.blocks_per_sm)
        return cost.best_cluster_split(gemm, problem, gpu, fits[: most_splits + 1])

    def least_seconds(self, gemm: Gemm, problem: MatmulProblem, gpu: Gpu) -> float:
        share, blocks = (
            max(_tiles(gemm, problem) / gpu.sms, 1 / ClusterReduce.most_splits),
            gemm.blocks_per_sm,
        )
        head_start = cost.HEAD_START_SECONDS if blocks > 1 else 0
        return cost.least_seconds(problem, gpu, gemm.cost_terms, share, blocks) - head_start

    def cost(self, gemm: Gemm, problem: MatmulProblem, gpu: Gpu) -> Cost:
        return self._best(gemm, problem, gpu)[0]

    def busiest_flops(self, gemm: Gemm, problem: MatmulProblem, gpu: Gpu) -> int:
        _, splits = self._best(gemm, nominal(problem, gemm.tile_m), gpu)
        fit = resident_clusters(gpu, gemm.blocks_per_sm)[splits]
        blocks = cost.busiest_blocks(_tiles(gemm, problem), fit, gemm.blocks_per_sm)
        return int(gemm.cost_terms.flops * blocks * ceil_div(ceil_div(problem.a.cols, gemm.tile_k), splits))

    def launches(self, gemm: Gemm, problem: MatmulProblem, gpu: Gpu, workspace: Workspace) -> list[Launch]:
        _, splits = self._best(gemm, nominal(problem, gemm.tile_m), gpu, ask=True)
        return [self.launch(gemm, problem, splits)]

    def launch(self, gemm: Gemm, problem: MatmulProblem, splits: int, spare_cols: int = 0) -> Launch:
        like = nominal(problem, gemm.tile_m)
        batch, m, n, k = like.sizes
        rows, cols = ceil_div(m, gemm.tile_m), ceil_div(n, gemm.tile_n - spare_cols)
        if gemm.mainloop.swapped:
            rows, cols = cols, rows
        k_blocks, longer_splits = divmod(ceil_div(k, gemm.tile_k), splits)
        arguments = ClusterSplitKArguments(
            splits=FastDivmod.of(splits),
            tiles_across=FastDivmod.of(min(rows, cols)),
            tiles_along=FastDivmod.of(max(rows, cols)),
            inner_batches=FastDivmod.of(problem.batches[0]),
            rows_across=rows <= cols,
            k_blocks=k_blocks,
            longer_splits=longer_splits,
        )
        return gemm.launch(problem, arguments, batch * rows * cols, splits)


def _tiles(gemm: Gemm, problem: MatmulProblem) -> int:
    batch, m, n, _ = problem.sizes
    return batch * ceil_div(m, gemm.mainloop.tile_m) * ceil_div(n, gemm.mainloop.tile_n)
