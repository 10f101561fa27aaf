"""What the grouped matmuls of Hopper and Blackwell share: tma_loader.cuh and scatter_epilogue.cuh."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from tilewright.core.arguments import MapSpec
from tilewright.core.mma import FRAGMENT_ROWS, MMA_M
from tilewright.core.tile import VECTOR_BYTES, WARPGROUP_WARPS, OperandTile, Tile, tma_refusals
from tilewright.gemm.loaders import LOADERS
from tilewright.gemm.persistent import PersistentKernel
from tilewright.hardware import Gpu
from tilewright.ops.grouped_matmul.kernel import GroupedArguments, GroupedKernel
from tilewright.ops.grouped_matmul.problem import GroupedProblem

# A gather keeps the distance to each row as a signed 32-bit count of chunks.
GATHER_REACH_BYTES = VECTOR_BYTES << 31


@dataclass(frozen=True)
class GroupedTmaArguments(GroupedArguments):
    weights: MapSpec
    sorted_x: MapSpec | None


@dataclass(frozen=True)
class GroupedTma(GroupedKernel):
    """Even with one row in 64, tensor cores take weights faster than DRAM gives them."""

    arguments = GroupedTmaArguments
    tma = async_copy = True
    promotes = False
    blocks_per_sm = 1

    @property
    @abstractmethod
    def dense(self) -> PersistentKernel: ...

    @property
    @abstractmethod
    def loading_warps(self) -> int:
        """That take the steps in turn."""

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
    def x_box_rows(self) -> int:
        """The shortest tile is for experts with few rows. Whole, it would be mostly other experts' rows."""
        return FRAGMENT_ROWS if self.tile_m == MMA_M else self.a.rows

    @property
    def store_box(self) -> Tile:
        """It divides half a tile, which is what SwiGLU leaves."""
        return Tile(self.dtype, FRAGMENT_ROWS, 64 if self.tile_n % 128 == 0 else 32)

    @cached_property
    def shared_bytes(self) -> int:
        boxes = self.consumers * WARPGROUP_WARPS * self.store_box.nbytes
        return self.dense.shared_bytes - self.dense.epilogue_bytes + boxes

    def resident_blocks(self, gpu: Gpu) -> int:
        return self.blocks_per_sm

    def violations(self) -> Iterator[str]:
        if self.stages < self.loading_warps:
            yield f"the loading warps fill a stage each, which takes {self.loading_warps}"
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
        slices = self.a.rows // self.x_box_rows
        return {
            "weights": self.half.tensor_map(self.half.stored(problem.weights), (problem.experts, 1)),
            "sorted_x": None if problem.gathers else self.a.tensor_map(problem.x, (1, 1), slices),
        }
