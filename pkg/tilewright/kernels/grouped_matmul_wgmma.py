"""Hopper's grouped matmul: templates/grouped_matmul/wgmma.cu.j2."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from tilewright.hardware import Gpu
from tilewright.kernels.grouped import GroupedArguments, GroupedKernel
from tilewright.kernels.matmul_wgmma import WgmmaMatmul
from tilewright.kernels.sync_loaders import CHUNK_BYTES, LOADERS
from tilewright.kernels.tile import OperandTile, Tile, tma_refusals
from tilewright.kernels.wgmma import MMA_M, STRIP_ROWS, WARPGROUP_WARPS
from tilewright.ops.grouped_matmul import GroupedProblem
from tilewright.runtime.arguments import MapSpec

# A gather keeps the distance to each row as a signed 32-bit count of chunks.
GATHER_REACH_BYTES = CHUNK_BYTES << 31


@dataclass(frozen=True)
class GroupedWgmmaArguments(GroupedArguments):
    weights: MapSpec
    sorted_x: MapSpec | None


@dataclass(frozen=True)
class GroupedWgmma(GroupedKernel):
    """Even with one row in 64, wgmma takes weights several times faster than DRAM gives them."""

    template = "grouped_matmul/wgmma.cu.j2"
    arguments = GroupedWgmmaArguments
    tma = async_copy = True
    promotes = False
    blocks_per_sm = 1

    pingpong: bool = False

    @cached_property
    def dense(self) -> WgmmaMatmul:
        sizes = self.tile_m, self.tile_n, self.tile_k, self.stages
        return WgmmaMatmul(self.arch, self.dtype, self.layout, *sizes, pingpong=self.pingpong)

    @property
    def b(self) -> OperandTile:
        return self.dense.b

    @property
    def mma_n(self) -> int:
        return self.tile_n

    @property
    def consumers(self) -> int:
        return self.dense.consumers

    @property
    def store_box(self) -> Tile:
        """It divides half a tile, which is what SwiGLU leaves."""
        return Tile(self.dtype, STRIP_ROWS, 64 if self.tile_n % 128 == 0 else 32)

    @cached_property
    def shared_bytes(self) -> int:
        boxes = self.consumers * WARPGROUP_WARPS * self.store_box.nbytes
        return self.dense.shared_bytes - self.dense.epilogue_bytes + boxes

    def resident_blocks(self, gpu: Gpu) -> int:
        return self.blocks_per_sm

    def violations(self) -> Iterator[str]:
        if self.tile_m not in (MMA_M, 2 * MMA_M) or self.tile_n % 64:
            yield "a tile has 64 or 128 rows, and a multiple of 64 columns"
            return
        if self.stages < WARPGROUP_WARPS:
            yield f"the producer's warps fill a stage each, which takes {WARPGROUP_WARPS}"
        yield from self.dense.loop_violations(1 if self.pingpong else self.consumers)
        yield from super().violations()

    def refusals(self, problem: GroupedProblem) -> Iterator[str]:
        yield from super().refusals(problem)
        yield from tma_refusals(self.half.stored(problem.weights))
        if problem.experts == 0 or (problem.experts > 1 and problem.weights.batch_strides[0] == 0):
            yield f"a tensor map needs each expert of {problem.weights.name} in a place of its own"
        yield from self.half_refusals(problem)
        x = problem.x
        yield from LOADERS["cp"].refusals(x) if problem.gathers else tma_refusals(x)
        reach = abs(x.row_stride) * x.rows + abs(x.batch_strides[0]) * problem.top_k
        if problem.gathers and reach * self.dtype.size >= GATHER_REACH_BYTES:
            yield f"{x.name} spans {GATHER_REACH_BYTES >> 30} GiB or more"
        yield from LOADERS["cp"].refusals(problem.out)

    def loader_values(self, problem: GroupedProblem) -> dict[str, Any]:
        return {
            "weights": self.half.tensor_map(self.half.stored(problem.weights), (problem.experts, 1)),
            "sorted_x": None if problem.gathers else self.a.tensor_map(problem.x, (1, 1)),
        }
