"""The grouped matmul on mma.sync: templates/grouped_matmul/mma_sync.cu.j2."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from tilewright.core.arguments import Address, Int64
from tilewright.gemm.mma_sync import SyncMatmul
from tilewright.hardware import Gpu
from tilewright.ops.grouped_matmul.kernel import GroupedArguments, GroupedKernel
from tilewright.ops.grouped_matmul.problem import GroupedProblem


@dataclass(frozen=True)
class GroupedSyncArguments(GroupedArguments):
    x_k_bytes: Int64
    weights: Address
    weight_rows: int
    weights_expert_bytes: Int64
    weights_n_bytes: Int64
    weights_k_bytes: Int64


@dataclass(frozen=True)
class GroupedSync(GroupedKernel):
    template = "grouped_matmul/mma_sync.cu.j2"
    arguments = GroupedSyncArguments
    tma = False

    warps_m: int
    warps_n: int
    loads: str  # "cp", or "ld" for operands of any strides and alignment

    @cached_property
    def dense(self) -> SyncMatmul:
        sizes = self.tile_m, self.tile_n, self.tile_k, self.stages, self.warps_m, self.warps_n
        return SyncMatmul(self.arch, self.dtype, self.layout, *sizes, self.loads)

    @property
    def async_copy(self) -> bool:
        return self.dense.async_copy

    @property
    def shared_bytes(self) -> int:
        return self.dense.shared_bytes

    @property
    def blocks_per_sm(self) -> int:
        return self.dense.blocks_per_sm

    def resident_blocks(self, gpu: Gpu) -> int:
        return self.dense.resident_blocks(gpu.shared_bytes)

    def violations(self) -> Iterator[str]:
        if self.loads not in ("cp", "ld"):
            yield "loads must be cp or ld"
        elif of_dense := list(self.dense.violations()):
            yield from of_dense
        else:
            yield from super().violations()
            if self.half.cols * self.dtype.size != self.half.swizzle_bytes:
                yield "each half of a transposed tile must be one cache line wide"
            yield from self.dense.loader.violations(self.arch, self.half, self.threads)

    def refusals(self, problem: GroupedProblem) -> Iterator[str]:
        yield from super().refusals(problem)
        if self.async_copy:
            yield from self.dense.loader.refusals(self.half.stored(problem.weights))
            yield from self.half_refusals(problem)
            yield from self.dense.loader.refusals(problem.x)

    def loader_values(self, problem: GroupedProblem) -> dict[str, Any]:
        weights, size = problem.weights, self.dtype.size
        return {
            "x_k_bytes": problem.x.col_stride * size,
            "weights": weights.address,
            "weight_rows": weights.rows,
            "weights_expert_bytes": weights.batch_strides[0] * size,
            "weights_n_bytes": weights.row_stride * size,
            "weights_k_bytes": weights.col_stride * size,
        }
