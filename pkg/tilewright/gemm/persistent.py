"""A persistent matmul on Hopper or Blackwell: the banded order, and stores by TMA."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import Any, ClassVar

from tilewright.core.arguments import MapSpec
from tilewright.core.kernel import Cost, Launch, Workspace
from tilewright.core.mma import FRAGMENT_ROWS
from tilewright.core.tile import TMA_ALIGNMENT, WARPGROUP_WARPS, Tile, ceil_div, tma_refusals
from tilewright.dtypes import BFLOAT16
from tilewright.gemm.base import TmaArguments, TmaKernel
from tilewright.gemm.cost import persistent_cost
from tilewright.gemm.problem import MatmulProblem
from tilewright.gemm.raster import MAX_PATCHES, BandedArguments, BandedOrder
from tilewright.hardware import Gpu

STAGING_BYTES_PER_WARP = 4096


class StoreRoute(IntEnum):
    """See tma_store_epilogue.cuh."""

    PLAIN_TMA = 0
    FUSED_TMA = 1
    DIRECT = 2


# How long each takes, against the plain one; an activation adds as much again.
_EPILOGUE_WEIGHTS = {StoreRoute.PLAIN_TMA: 1.0, StoreRoute.FUSED_TMA: 1.3, StoreRoute.DIRECT: 2.0}


@dataclass(frozen=True)
class PersistentArguments(TmaArguments, BandedArguments):
    c: MapSpec | None
    route: int
    steps: int


@dataclass(frozen=True)
class PersistentKernel(TmaKernel):
    arguments: ClassVar[Any] = PersistentArguments
    blocks_per_sm = 1

    @property
    @abstractmethod
    def cluster(self) -> tuple[int, int]:
        """The tiles, down and across, whose blocks multicast their common operand."""

    @property
    @abstractmethod
    def hides_epilogue(self) -> bool:
        """Whether the next tile's MMAs run beside it."""

    @cached_property
    def store_box(self) -> Tile:
        dtype = self.dtype if self.dtype.size == 2 else BFLOAT16
        return Tile(
            dtype, FRAGMENT_ROWS, Tile(dtype, FRAGMENT_ROWS, self.pass_cols).swizzle_bytes // dtype.size
        )

    @property
    def store_boxes(self) -> int:
        return STAGING_BYTES_PER_WARP // self.store_box.nbytes

    @property
    def epilogue_bytes(self) -> int:
        return self.consumers * WARPGROUP_WARPS * STAGING_BYTES_PER_WARP

    def refusals(self, problem: MatmulProblem) -> Iterator[str]:
        yield from super().refusals(problem)
        batch, m, n, _ = problem.sizes
        if batch * ceil_div(m, self.tile_m) * ceil_div(n, self.tile_n) > MAX_PATCHES:
            yield "it has 2^31 tiles or more"

    def route(self, problem: MatmulProblem) -> StoreRoute:
        c = problem.c
        # TMA would overrun a row that does not end on 16 bytes.
        if c.dtype.size != 2 or c.cols * c.dtype.size % TMA_ALIGNMENT or any(tma_refusals(c)):
            return StoreRoute.DIRECT
        plain = c.dtype is self.store_box.dtype and not (problem.bias or problem.activation)
        return StoreRoute.PLAIN_TMA if plain else StoreRoute.FUSED_TMA

    @cached_property
    def cluster_blocks(self) -> int:
        return math.prod(self.cluster) * self.mma_blocks

    def order(self, problem: MatmulProblem, gpu: Gpu) -> BandedOrder:
        batch, m, n, _ = problem.sizes
        down, across = self.cluster
        slots = max(1, gpu.sms // self.cluster_blocks)
        return BandedOrder.over(batch, m, n, self.tile_m * down, self.tile_n * across, slots)

    def cost(self, problem: MatmulProblem, gpu: Gpu) -> Cost:
        weight = _EPILOGUE_WEIGHTS[self.route(problem)] + (problem.activation not in (None, "relu"))
        return persistent_cost(
            problem, gpu, self.tiling, self.order(problem, gpu), self.hides_epilogue, weight
        )

    def launches(self, problem: MatmulProblem, gpu: Gpu, workspace: Workspace) -> list[Launch]:
        order, route = self.order(problem, gpu), self.route(problem)
        arguments = self.arguments(
            c=None if route is StoreRoute.DIRECT else self.store_box.tensor_map(problem.c, problem.batches),
            route=route,
            steps=ceil_div(problem.a.cols, self.tile_k),
            **self.loop_arguments(problem, a_slices=self.cluster[1], b_slices=self.cluster[0]),
            **order.arguments(inner_batches=problem.batches[0]),
        )
        return [Launch(self, arguments, order.clusters * self.cluster_blocks, self.cluster_blocks)]
