"""The scheduler in templates/grouped_matmul/scheduler.cuh: the grid, and the launches around it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tilewright.core.arguments import Address, Arguments, FastDivmod, Int64
from tilewright.core.checks import MAX_EXTENT
from tilewright.core.kernel import Cost, Launch, Workspace
from tilewright.core.nominal import nominal
from tilewright.core.sizes import largest, smallest
from tilewright.core.tile import VECTOR_BYTES, ceil_div
from tilewright.gemm.cost import SHORTEST_SPLIT_K_BLOCKS
from tilewright.gemm.kernel import Gemm, Scheduler
from tilewright.gemm.loaders import PREFETCH_BYTES
from tilewright.hardware import MMA_SYNC, RESERVED_SHARED_BYTES, Gpu, resident_clusters
from tilewright.ops.grouped_matmul import cost
from tilewright.ops.grouped_matmul.expert_sort import ExpertSort
from tilewright.ops.grouped_matmul.problem import GroupedProblem
from tilewright.ops.grouped_matmul.rows import ExpertIds
from tilewright.ops.grouped_matmul.weighted_sum import WeightedSum

# A cluster lies within one GPC, and larger ones would leave more of its SMs idle than they fill.
MOST_SPLITS = 4


@dataclass(frozen=True)
class NextWeights(Arguments):
    """What the blocks prefetch into L2: the start of their expert's weights, in a share for each."""

    address: Address
    expert_bytes: Int64
    shares: FastDivmod
    share_bytes: int


@dataclass(frozen=True)
class GroupArguments(Arguments):
    groups: int
    ends: Address | None
    ends_stride: Int64
    experts: Address | None
    order: Address | None
    ids: ExpertIds | None
    few_ids: bool
    col_tiles: FastDivmod
    block_cols: int  # of the result
    splits: FastDivmod
    k_blocks: int  # in each split
    longer_splits: int  # these come first, and take one k-block more
    next_weights: NextWeights | None


@dataclass(frozen=True)
class GroupScheduler(Scheduler):
    """Persistent blocks find their own tiles, since only the device knows the groups' sizes."""

    arguments = GroupArguments

    may_split: bool = False  # K over a cluster, where even the most tiles that any ids make leave SMs idle

    def suffix(self, gemm: Gemm) -> str:
        return "split" * self.may_split

    def blocks_per_sm(self, gemm: Gemm) -> int:
        """Two blocks share DRAM more evenly than two waves, and one leaves room for the next kernel's."""
        fits_twice = 2 * gemm.shared_bytes + RESERVED_SHARED_BYTES <= gemm.arch.shared_bytes
        return 2 if self.may_split and fits_twice else 1

    def auxiliaries(self, gemm: Gemm) -> tuple[ExpertSort, WeightedSum]:
        return ExpertSort(gemm.arch), WeightedSum(gemm.arch)

    def violations(self, gemm: Gemm) -> Iterator[str]:
        if self.may_split and not (gemm.mainloop.swapped and gemm.mainloop.cta_group == 1):
            yield "only a single block's tile with the weights as its rows can be split"

    def refusals(self, gemm: Gemm, problem: GroupedProblem) -> Iterator[str]:
        if most_tiles(gemm, problem) > MAX_EXTENT // 2:
            yield "it may have 2^30 tiles or more"

    def cost(self, gemm: Gemm, problem: GroupedProblem, gpu: Gpu) -> Cost:
        (seconds, waves, bound), _ = self.best_split(gemm, problem, gpu)
        return Cost(seconds + cost.auxiliary_seconds(problem, gpu), waves, bound)

    def best_split(self, gemm: Any, problem: GroupedProblem, gpu: Gpu) -> tuple[Cost, int]:
        """The cost of the matmul alone with the best number of blocks to a tile, and that number."""
        if gemm.mainloop.family == MMA_SYNC:
            return cost.as_dense_batch(gemm, problem, gpu), 1
        choices = [1]
        if self.may_split and not problem.batch_invariant:
            fits, tiles = resident_clusters(gpu, gemm.blocks_per_sm), most_tiles(gemm, problem)
            most = min(MOST_SPLITS, _k_blocks(gemm, problem) // SHORTEST_SPLIT_K_BLOCKS)
            choices += [splits for splits in range(2, most + 1) if tiles <= fits[splits]]

        def cost_with(splits: int) -> tuple[Cost, int]:
            ahead = self._next_weights(gemm, problem, gpu, splits)
            prefetched = ahead.shares.value * ahead.share_bytes * problem.active_experts if ahead else 0
            return cost.warp_specialised(gemm, problem, gpu, splits, prefetched), splits

        return min(map(cost_with, choices))

    def launches(self, gemm: Gemm, problem: GroupedProblem, gpu: Gpu, workspace: Workspace) -> list[Launch]:
        expert_sort, weighted_sum = self.auxiliaries(gemm)
        return [
            *expert_sort.sorting(problem, workspace),
            *self.multiplying(gemm, problem, gpu, workspace),
            *weighted_sum.mixing(problem),
        ]

    def multiplying(
        self, gemm: Gemm, problem: GroupedProblem, gpu: Gpu, workspace: Workspace
    ) -> list[Launch]:
        splits = self.best_split(gemm, nominal(problem), gpu)[1] if self.may_split else 1
        return [self.launch(gemm, problem, gpu, splits)]

    def launch(
        self, gemm: Gemm, problem: GroupedProblem, gpu: Gpu, splits: int, persistent: bool = True
    ) -> Launch:
        groups, blocks = problem.groups, gemm.mainloop.cta_group
        k_blocks, longer_splits = divmod(_k_blocks(gemm, problem), splits)
        arguments = GroupArguments(
            groups=groups.size,
            ends=groups.ends,
            ends_stride=Int64(groups.ends_stride),
            experts=groups.sorted and groups.sorted.experts,
            order=groups.sorted and groups.sorted.order,
            ids=ExpertIds.of(problem),
            few_ids=groups.few_ids,
            col_tiles=FastDivmod.of(problem.col_tiles(gemm.tile_n)),
            block_cols=problem.result_cols(gemm.tile_n) // blocks,
            splits=FastDivmod.of(splits),
            k_blocks=k_blocks,
            longer_splits=longer_splits,
            next_weights=self._next_weights(gemm, nominal(problem), gpu, splits),
        )
        tiles = most_tiles(gemm, problem)
        clusters = smallest(tiles, _tiles_at_once(gemm, gpu)) if persistent else tiles
        return gemm.launch(problem, arguments, clusters, blocks * splits)

    def _next_weights(self, gemm: Gemm, problem: GroupedProblem, gpu: Gpu, splits: int) -> NextWeights | None:
        """Only in a single wave, where the end of every block's tile is the end of the kernel."""
        weights, tiles = problem.next_weights, most_tiles(gemm, problem)
        if not (weights and self.may_split and tiles <= _tiles_at_once(gemm, gpu)):
            return None
        stored = weights if weights.is_row_major else weights.transposed
        if not (stored.has_vectors and stored.row_stride == stored.cols):
            return None
        shares = problem.col_tiles(gemm.tile_n) * splits
        nbytes = min(PREFETCH_BYTES * gpu.sms // (tiles * splits), stored.nbytes((1, 1)) // shares)
        if not (nbytes := nbytes // VECTOR_BYTES * VECTOR_BYTES):
            return None
        _, _, expert_bytes, _ = weights.byte_strides
        return NextWeights(weights.address, expert_bytes, FastDivmod.of(shares), nbytes)


def _k_blocks(gemm: Gemm, problem: GroupedProblem) -> int:
    return max(1, ceil_div(problem.x.cols, gemm.tile_k))


def _tiles_at_once(gemm: Gemm, gpu: Gpu) -> int:
    """That the GPU's resident blocks can take, if K is not split."""
    loop = gemm.mainloop
    return max(1, int(gpu.sms * loop.resident_blocks(gemm, gpu.shared_bytes) // loop.cta_group))


def most_tiles(gemm: Gemm, problem: GroupedProblem) -> int:
    """Whatever the ids: each group may end in a tile of one row."""
    ragged = smallest(problem.experts, problem.slots)
    return largest(1, ragged + (problem.slots - ragged) // int(gemm.tile_m)) * problem.col_tiles(gemm.tile_n)
