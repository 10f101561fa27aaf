"""The grouped matmul variants that the tuner chooses from. tw.moe runs on the same ones."""

from __future__ import annotations

from collections.abc import Iterator

from tilewright.core.space import Group, Space
from tilewright.dtypes import BFLOAT16
from tilewright.gemm.kernel import Mainloop
from tilewright.gemm.mma_sync import MmaSync
from tilewright.gemm.space import MMA, both_dtypes
from tilewright.gemm.tcgen05 import Tcgen05
from tilewright.gemm.wgmma import Wgmma
from tilewright.hardware import MMA_SYNC, Arch
from tilewright.ops.grouped_matmul.epilogues import BoxScatter, HalvesProduct, Scatter
from tilewright.ops.grouped_matmul.kernel import GroupedMatmul, GroupScheduler
from tilewright.ops.grouped_matmul.loaders import GroupedPointerLoader, GroupedTmaLoader

# tile_m, tile_n, stages, ping-pong. The first two ship in any case.
WGMMA_TILES = (
    (128, 256, 4, False),
    (64, 128, 8, False),
    (128, 128, 6, True),
    (64, 256, 5, True),
    (64, 64, 12, False),
)
# tile_m, tile_n, stages. The first two ship in any case: a pair's, and the narrowest that the layout allows.
TCGEN05_TILES = {
    "nt": ((256, 256, 6), (64, 64, 13), (64, 128, 9), (128, 128, 6), (128, 256, 4), (256, 128, 8)),
    "nn": ((256, 256, 6), (64, 128, 9), (128, 128, 6), (128, 256, 4), (256, 128, 8)),
}
# tile_m, tile_n, tile_k, stages, warps_m, warps_n. The first three ship in any case.
MMA_SYNC_TILES = (
    (128, 128, 32, 3, 2, 2),
    (16, 128, 64, 4, 1, 4),
    (64, 128, 32, 4, 2, 2),
    (128, 256, 32, 4, 2, 4),
    (32, 128, 64, 4, 1, 4),
    (16, 64, 64, 4, 1, 2),
)


def grouped(arch: Arch, loop: Mainloop, loads: str = "cp") -> GroupedMatmul:
    if loop.family == MMA_SYNC:
        return GroupedMatmul(arch, loop, GroupScheduler(), GroupedPointerLoader(loads), MMA, Scatter())
    product = HalvesProduct() if loop.family == "tcgen05" else MMA
    return GroupedMatmul(arch, loop, GroupScheduler(), GroupedTmaLoader(), product, BoxScatter())


def _fast(arch: Arch, baseline: bool) -> Iterator[Group]:
    for layout in ("nt", "nn"):
        loops: list[Mainloop]
        if arch.family == "wgmma":
            loops = [
                Wgmma(BFLOAT16, layout, m, n, 64, stages, pingpong) for m, n, stages, pingpong in WGMMA_TILES
            ]
        elif arch.family == "tcgen05":
            loops = [Tcgen05(BFLOAT16, layout, m, n, 64, stages) for m, n, stages in TCGEN05_TILES[layout]]
        else:
            loops = [MmaSync(BFLOAT16, layout, *sizes) for sizes in MMA_SYNC_TILES]
        for loop in loops[: 3 if arch.family == MMA_SYNC else 2] if baseline else loops:
            yield both_dtypes(grouped(arch, loop))


def _baseline(arch: Arch) -> Iterator[Group]:
    # Synchronous loads take any operands, so this alone makes every valid problem run.
    yield both_dtypes(grouped(arch, MmaSync(BFLOAT16, "nt", 64, 64, 32, 2, 2, 2), "ld"))
    yield from _fast(arch, baseline=True)


SPACE = Space(lambda arch: _fast(arch, baseline=False), _baseline)
