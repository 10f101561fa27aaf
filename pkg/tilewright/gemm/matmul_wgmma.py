"""The persistent Hopper matmul: templates/matmul/wgmma.cu.j2."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from tilewright.core.mma import MMA_M
from tilewright.gemm.persistent import PersistentKernel
from tilewright.gemm.wgmma import WgmmaKernel


@dataclass(frozen=True)
class WgmmaMatmul(WgmmaKernel, PersistentKernel):
    template = "matmul/wgmma.cu.j2"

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

    @property
    def cluster(self) -> tuple[int, int]:
        return self.cluster_m, self.cluster_n

    @property
    def hides_epilogue(self) -> bool:
        return self.pingpong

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
