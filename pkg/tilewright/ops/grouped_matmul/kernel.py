"""The grouped matmul: a dense main loop, between the sorting of a router's ids and a layer's weighted sum."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from tilewright.core.arguments import Address, Arguments, FastDivmod, Int64
from tilewright.core.checks import MAX_EXTENT
from tilewright.core.kernel import Cost, Launch, SlowPath, Workspace
from tilewright.core.sizes import largest, smallest
from tilewright.core.storage import (
    as_stored,
    first_fault,
    past_limits,
    why_no_map,
    why_no_vectors,
    why_ragged,
)
from tilewright.core.tile import ceil_div
from tilewright.dtypes import HALF_DTYPES
from tilewright.gemm.kernel import Gemm, Scheduler
from tilewright.gemm.schedulers import Raster
from tilewright.gemm.space import persistent, warp_level
from tilewright.hardware import Gpu
from tilewright.ops.grouped_matmul.cost import auxiliary_seconds, grouped_cost
from tilewright.ops.grouped_matmul.expert_sort import ExpertSort
from tilewright.ops.grouped_matmul.problem import VECTOR, GroupedProblem
from tilewright.ops.grouped_matmul.rows import ExpertIds
from tilewright.ops.grouped_matmul.weighted_sum import WeightedSum


class GroupedMatmul(Gemm):
    op = "grouped_matmul"

    @property
    def template(self) -> str:  # type: ignore[override]
        return f"grouped_matmul/{self.mainloop.name}.cu.j2"

    @cached_property
    def dense(self) -> Gemm:
        """The same main loop with a dense matmul's policies, whose cost model it borrows."""
        _, loader, product, epilogue = persistent() if self.tma else warp_level(self.loader.loads)
        return Gemm(self.arch, self.mainloop, Raster(split_k=False), loader, product, epilogue)

    def violations(self) -> Iterator[str]:
        if self.dtype not in HALF_DTYPES or self.layout not in ("nt", "nn"):
            yield f"there is no {self.dtype} {self.layout} kernel"
        elif self.tile_k not in (32, 64):
            yield "a gather takes a k-block of 32 or 64"
        else:
            yield from super().violations()

    def slow_path(self, problem: GroupedProblem) -> SlowPath | None:
        if self.async_copy:
            return None
        # In a layer, these are the lengths of rows in the workspace, which only other weights can change.
        sizes = (problem.x.cols, problem.out.cols) if problem.gated or problem.mixture else ()
        if ragged := next((size for size in sizes if size % VECTOR), None):
            cause = f"the experts have a K or I of {ragged}, and the fast kernels need multiples of {VECTOR}"
            return SlowPath("sizes", cause, f"pad gate_up and down with zeros to a multiple of {VECTOR}")
        operands = as_stored(problem.weights), problem.x
        return (
            first_fault((why_no_vectors, why_ragged, why_no_map), operands)
            or first_fault((why_no_vectors, why_ragged), [problem.out])
            or past_limits(operands)
        )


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
    tile_cols: int  # of the result
    k_blocks: int


class GroupScheduler(Scheduler):
    """Persistent blocks find their own tiles, since only the device knows the groups' sizes."""

    arguments = GroupArguments

    def auxiliaries(self, gemm: Gemm) -> tuple[ExpertSort, WeightedSum]:
        return ExpertSort(gemm.arch), WeightedSum(gemm.arch)

    def refusals(self, gemm: Gemm, problem: GroupedProblem) -> Iterator[str]:
        if _most_row_tiles(gemm, problem) * _col_tiles(gemm, problem) > MAX_EXTENT // 2:
            yield "it may have 2^30 tiles or more"

    def cost(self, gemm: Any, problem: GroupedProblem, gpu: Gpu) -> Cost:
        seconds, waves, bound = grouped_cost(problem, gpu, gemm.dense, gemm.tile_m)
        return Cost(seconds + auxiliary_seconds(problem, gpu), waves, bound)

    def launches(self, gemm: Gemm, problem: GroupedProblem, gpu: Gpu, workspace: Workspace) -> list[Launch]:
        groups, loop, col_tiles = problem.groups, gemm.mainloop, _col_tiles(gemm, problem)
        arguments = GroupArguments(
            groups=groups.size,
            ends=groups.ends,
            ends_stride=Int64(groups.ends_stride),
            experts=groups.sorted and groups.sorted.experts,
            order=groups.sorted and groups.sorted.order,
            ids=ExpertIds.of(problem),
            few_ids=groups.few_ids,
            col_tiles=FastDivmod.of(col_tiles),
            tile_cols=_tile_cols(gemm, problem),
            k_blocks=max(1, ceil_div(problem.x.cols, loop.tile_k)),
        )
        slots = max(1, gpu.sms * loop.resident_blocks(gemm, gpu.shared_bytes) // loop.cta_group)
        clusters = smallest(_most_row_tiles(gemm, problem) * col_tiles, slots)
        expert_sort, weighted_sum = self.auxiliaries(gemm)
        return [
            *expert_sort.sorting(problem, workspace),
            gemm.launch(problem, arguments, clusters, loop.cta_group),
            *weighted_sum.mixing(problem),
        ]


def _tile_cols(gemm: Gemm, problem: GroupedProblem) -> int:
    return int(gemm.tile_n) // (2 if problem.gated else 1)


def _col_tiles(gemm: Gemm, problem: GroupedProblem) -> int:
    return max(1, ceil_div(problem.out.cols, _tile_cols(gemm, problem)))


def _most_row_tiles(gemm: Gemm, problem: GroupedProblem) -> int:
    """Whatever the ids: each group may end in a tile of one row."""
    ragged = smallest(problem.experts, problem.slots)
    return largest(1, ragged + (problem.slots - ragged) // int(gemm.tile_m))
