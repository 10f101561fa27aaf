"""The persistent Hopper matmul: templates/matmul/wgmma.cu.j2."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import Any, ClassVar

from tilewright.dtypes import BFLOAT16
from tilewright.hardware import Gpu
from tilewright.kernels.banded_order import MAX_PATCHES, BandedArguments, BandedOrder
from tilewright.kernels.matmul_model import persistent_cost
from tilewright.kernels.tile import TMA_ALIGNMENT, Tile, ceil_div, tma_refusals
from tilewright.kernels.wgmma import MMA_M, STRIP_ROWS, WARPGROUP_WARPS, WgmmaArguments, WgmmaKernel
from tilewright.ops.matmul import MatmulProblem
from tilewright.runtime.arguments import MapSpec
from tilewright.runtime.kernel import Cost, Launch, Workspace

STAGING_BYTES_PER_WARP = 4096


class StoreRoute(IntEnum):
    """See tma_store_epilogue.cuh."""

    PLAIN_TMA = 0
    FUSED_TMA = 1
    DIRECT = 2


# How long each takes, against the plain one; an activation adds as much again.
_EPILOGUE_WEIGHTS = {StoreRoute.PLAIN_TMA: 1.0, StoreRoute.FUSED_TMA: 1.3, StoreRoute.DIRECT: 2.0}


@dataclass(frozen=True)
class PersistentArguments(WgmmaArguments, BandedArguments):
    c: MapSpec | None
    route: int
    steps: int


@dataclass(frozen=True)
class WgmmaMatmul(WgmmaKernel):
    template = "matmul/wgmma.cu.j2"
    arguments: ClassVar[Any] = PersistentArguments
    blocks_per_sm = 1

    cluster_m: int = 1
    cluster_n: int = 1
    pingpong: bool = False

    @property
    def suffix(self) -> str:
        return f"c{self.cluster_m}x{self.cluster_n}{'_pingpong' * self.pingpong}"

    @property
    def consumers(self) -> int:
        """Each takes 64 rows, or 128 of the tallest tile; in ping-pong, each takes whole tiles."""
        return 2 if self.pingpong or self.tile_m == 4 * MMA_M else max(1, self.tile_m // MMA_M)

    @cached_property
    def store_box(self) -> Tile:
        dtype = self.dtype if self.dtype.size == 2 else BFLOAT16
        return Tile(dtype, STRIP_ROWS, Tile(dtype, STRIP_ROWS, self.tile_n).swizzle_bytes // dtype.size)

    @property
    def store_boxes(self) -> int:
        return STAGING_BYTES_PER_WARP // self.store_box.nbytes

    @property
    def epilogue_bytes(self) -> int:
        return self.consumers * WARPGROUP_WARPS * STAGING_BYTES_PER_WARP

    def violations(self) -> Iterator[str]:
        # Two blocks always fit a pair of SMs; larger clusters would leave some SMs of a GPC idle.
        if (self.cluster_m, self.cluster_n) not in ((1, 1), (2, 1), (1, 2)):
            yield "a cluster must have one block or two"
        elif self.swapped:
            yield f"tile_m must be at least {MMA_M}"
        else:
            yield from self.loop_violations(
                1 if self.pingpong else self.consumers, self.cluster_n, self.cluster_m
            )
            yield from super().violations()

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

    def order(self, problem: MatmulProblem, gpu: Gpu) -> BandedOrder:
        batch, m, n, _ = problem.sizes
        slots = max(1, gpu.sms // (self.cluster_m * self.cluster_n))
        return BandedOrder.over(
            batch, m, n, self.tile_m * self.cluster_m, self.tile_n * self.cluster_n, slots
        )

    def cost(self, problem: MatmulProblem, gpu: Gpu) -> Cost:
        weight = _EPILOGUE_WEIGHTS[self.route(problem)] + (problem.activation not in (None, "relu"))
        return persistent_cost(problem, gpu, self.tiling, self.order(problem, gpu), self.pingpong, weight)

    def launches(self, problem: MatmulProblem, gpu: Gpu, workspace: Workspace) -> list[Launch]:
        order, route = self.order(problem, gpu), self.route(problem)
        arguments = self.arguments(
            c=None if route is StoreRoute.DIRECT else self.store_box.tensor_map(problem.c, problem.batches),
            route=route,
            steps=ceil_div(problem.a.cols, self.tile_k),
            **self.loop_arguments(problem, a_slices=self.cluster_n, b_slices=self.cluster_m),
            **order.arguments(inner_batches=problem.batches[0]),
        )
        cluster_blocks = self.cluster_m * self.cluster_n
        return [Launch(self, arguments, order.clusters * cluster_blocks, cluster_blocks)]
