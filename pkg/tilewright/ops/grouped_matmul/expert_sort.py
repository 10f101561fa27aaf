"""The kernel that sorts a router's ids: templates/grouped_matmul/expert_sort.cu.j2."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

from tilewright.core.arguments import Address, Arguments, FastDivmod
from tilewright.core.kernel import AuxiliaryKernel, Launch, Workspace
from tilewright.core.matrices import Strided
from tilewright.core.tile import ceil_div
from tilewright.dtypes import INT32
from tilewright.ops.grouped_matmul.problem import MAX_EXPERTS, GroupedProblem

# Every block adds up the counts of all.
MOST_BLOCKS = 64
SLOTS_PER_THREAD = 4


@dataclass(frozen=True)
class ExpertSortArguments(Arguments):
    ids: Strided
    wide_ids: bool
    m: int
    top_k: FastDivmod
    expert_count: int
    groups: int
    ends: Address
    experts: Address | None
    order: Address | None
    positions: Address | None
    block_counts: Address | None
    only_counts: bool = False


def sorting_blocks(problem: GroupedProblem) -> int:
    """A second launch pays only once one block would need a second round of loads."""
    if problem.slots <= MAX_EXPERTS * SLOTS_PER_THREAD:
        return 1
    return min(ceil_div(problem.slots, MAX_EXPERTS), MOST_BLOCKS)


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
        ids, groups, blocks = problem.ids, problem.groups, sorting_blocks(problem)
        if ids is None:
            return []
        placing = ExpertSortArguments(
            ids=Strided.of(ids),
            wide_ids=ids.dtype.size == 8,
            m=problem.slots,
            top_k=FastDivmod.of(max(problem.top_k, 1)),
            expert_count=problem.experts,
            groups=groups.size,
            ends=groups.ends,
            experts=groups.experts,
            order=groups.order,
            positions=groups.positions,
            block_counts=workspace.reserve(blocks * problem.experts * INT32.size) if blocks > 1 else None,
        )
        counting = [dataclasses.replace(placing, only_counts=True)] if blocks > 1 else []
        return [Launch(self, arguments, blocks) for arguments in (*counting, placing)]
