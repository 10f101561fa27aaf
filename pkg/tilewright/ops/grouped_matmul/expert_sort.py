"""The kernel that sorts a router's ids: templates/grouped_matmul/expert_sort.cu.j2."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

from tilewright.core.arguments import Address, Arguments
from tilewright.core.kernel import AuxiliaryKernel, Launch, Workspace
from tilewright.core.sizes import nominal_size
from tilewright.core.tile import ceil_div
from tilewright.dtypes import INT32
from tilewright.ops.grouped_matmul.problem import MAX_EXPERTS, GroupedProblem
from tilewright.ops.grouped_matmul.rows import ExpertIds, RoutingWeights

# Every block adds up the counts of all.
MOST_BLOCKS = 64
SLOTS_PER_THREAD = 4


@dataclass(frozen=True)
class ExpertSortArguments(Arguments):
    ids: ExpertIds | None
    weights: RoutingWeights | None
    m: int
    groups: int
    ends: Address | None
    experts: Address
    order: Address
    positions: Address
    sorted_weights: Address | None
    block_counts: Address | None
    only_counts: bool = False


def sorting_blocks(problem: GroupedProblem) -> int:
    """A second launch pays only once one block would need a second round of loads."""
    slots = nominal_size(problem.tokens) * problem.top_k
    return 1 if slots <= MAX_EXPERTS * SLOTS_PER_THREAD else min(ceil_div(slots, MAX_EXPERTS), MOST_BLOCKS)


@dataclass(frozen=True)
class ExpertSort(AuxiliaryKernel):
    op = "grouped_matmul"
    template = "grouped_matmul/expert_sort.cu.j2"
    arguments = ExpertSortArguments
    slots_per_thread = SLOTS_PER_THREAD

    @property
    def name(self) -> str:
        return f"{self.op}_{self.arch.short}_route"

    @property
    def threads(self) -> int:
        return MAX_EXPERTS

    @property
    def shared_bytes(self) -> int:
        """A counter for each thread, and two sums for each warp."""
        return (self.threads + 2 * self.threads // 32) * INT32.size

    def sorting(self, problem: GroupedProblem, workspace: Workspace) -> list[Launch]:
        groups = problem.groups
        if not (problem.sorts and groups.sorted):
            return []
        blocks = sorting_blocks(problem)
        counts = workspace.reserve(blocks * problem.experts * INT32.size) if blocks > 1 else None
        placing = ExpertSortArguments(
            ids=ExpertIds.of(problem),
            weights=RoutingWeights.by_slot(problem),
            m=problem.slots,
            groups=groups.size,
            ends=groups.ends,
            experts=groups.sorted.experts,
            order=groups.sorted.order,
            positions=groups.sorted.positions,
            sorted_weights=groups.sorted.weights,
            block_counts=counts,
        )
        counting = [dataclasses.replace(placing, only_counts=True)] if blocks > 1 else []
        return [Launch(self, arguments, blocks) for arguments in (*counting, placing)]
