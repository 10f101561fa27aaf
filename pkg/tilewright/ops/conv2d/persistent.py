"""The convolutions of Hopper and Blackwell: templates/conv2d/wgmma.cu.j2 and tcgen05.cu.j2."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from tilewright.core.arguments import Arguments
from tilewright.core.kernel import Cost, Launch, Workspace
from tilewright.core.tile import ceil_div
from tilewright.gemm.matmul_tcgen05 import Tcgen05Matmul
from tilewright.gemm.matmul_wgmma import WgmmaMatmul
from tilewright.gemm.mma_sync_cost import sum_seconds
from tilewright.gemm.split_k import SplitSum, in_parts
from tilewright.hardware import Gpu
from tilewright.ops.conv2d.kernel import ConvKernel, ImplicitMatmul

# A shorter part spends more on its partial sums than it can gain.
SHORTEST_PART_STEPS = 4


@dataclass(frozen=True)
class PartsArguments(Arguments):
    part_steps: int


@dataclass(frozen=True)
class PersistentConv(ConvKernel):
    """A small image has few tiles and long windows. The dense kernel never splits K, so this one does.

    Pairs of blocks are for many tiles, and do not.
    """

    own_arguments = (PartsArguments,)

    def _schedule(self, product: ImplicitMatmul, gpu: Gpu) -> tuple[Cost, int]:
        """The cost, and the steps of a part, or 0 if K is best left whole."""
        whole = self.dense.cost(product, gpu)
        steps = product.a.cols // self.tile_k
        most_parts = min(int(1 / whole.waves), steps // SHORTEST_PART_STEPS)
        if most_parts < 2 or self.dense.cluster_blocks > 1:
            return whole, 0
        part_steps = ceil_div(steps, most_parts)
        parts, k = ceil_div(steps, part_steps), part_steps * self.tile_k
        short = dataclasses.replace(product, a=product.a._replace(cols=k), b=product.b._replace(cols=k))
        split = self.dense.cost(in_parts(short, parts, Workspace(0)), gpu)
        seconds = split.seconds + sum_seconds(product, gpu, parts)
        return (split._replace(seconds=seconds), part_steps) if seconds < whole.seconds else (whole, 0)

    def product_cost(self, product: ImplicitMatmul, gpu: Gpu) -> Cost:
        return self._schedule(product, gpu)[0]

    def product_launches(
        self, product: ImplicitMatmul, gpu: Gpu, workspace: Workspace
    ) -> tuple[list[Launch], dict[str, Any]]:
        _, part_steps = self._schedule(product, gpu)
        if not part_steps:
            return self.dense.launches(product, gpu, workspace), {"part_steps": 0}
        parts = ceil_div(product.a.cols, part_steps * self.tile_k)
        partial = in_parts(product, parts, workspace)
        summing = SplitSum(self.arch).adding(product, partial.c.address, parts)
        return [*self.dense.launches(partial, gpu, workspace), summing], {"part_steps": part_steps}


@dataclass(frozen=True)
class WgmmaConv(PersistentConv):
    template = "conv2d/wgmma.cu.j2"

    pingpong: bool = False

    @cached_property
    def dense(self) -> WgmmaMatmul:
        return WgmmaMatmul(self.arch, self.dtype, "nt", *self.sizes, pingpong=self.pingpong)


@dataclass(frozen=True)
class Tcgen05Conv(PersistentConv):
    template = "conv2d/tcgen05.cu.j2"

    @cached_property
    def dense(self) -> Tcgen05Matmul:
        return Tcgen05Matmul(self.arch, self.dtype, "nt", *self.sizes)
