"""The grouped matmul variants that the tuner chooses from. tw.moe runs on the same ones."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from tilewright.core.space import Group, Space
from tilewright.dtypes import BFLOAT16, FLOAT16
from tilewright.hardware import Arch
from tilewright.ops.grouped_matmul.kernel import GroupedKernel
from tilewright.ops.grouped_matmul.mma_sync import GroupedSync
from tilewright.ops.grouped_matmul.tcgen05 import GroupedTcgen05
from tilewright.ops.grouped_matmul.wgmma import GroupedWgmma

LAYOUTS = ("nt", "nn")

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
SYNC_TILES = (
    (128, 128, 32, 3, 2, 2),
    (16, 128, 64, 4, 1, 4),
    (64, 128, 32, 4, 2, 2),
    (128, 256, 32, 4, 2, 4),
    (32, 128, 64, 4, 1, 4),
    (16, 64, 64, 4, 1, 2),
)


def _both_dtypes(kernel: GroupedKernel) -> Group:
    return replace(kernel, dtype=BFLOAT16), replace(kernel, dtype=FLOAT16)


def _fast(arch: Arch, baseline: bool) -> Iterator[Group]:
    for layout in LAYOUTS:
        if arch.family == "wgmma":
            for m, n, stages, pingpong in WGMMA_TILES[: 2 if baseline else None]:
                yield _both_dtypes(GroupedWgmma(arch, BFLOAT16, layout, m, n, 64, stages, pingpong))
        elif arch.family == "tcgen05":
            for m, n, stages in TCGEN05_TILES[layout][: 2 if baseline else None]:
                yield _both_dtypes(GroupedTcgen05(arch, BFLOAT16, layout, m, n, 64, stages))
        else:
            for sizes in SYNC_TILES[: 3 if baseline else None]:
                yield _both_dtypes(GroupedSync(arch, BFLOAT16, layout, *sizes, "cp"))


def _baseline(arch: Arch) -> Iterator[Group]:
    # Synchronous loads take any operands, so this alone makes every valid problem run.
    yield _both_dtypes(GroupedSync(arch, BFLOAT16, "nt", 64, 64, 32, 2, 2, 2, "ld"))
    yield from _fast(arch, baseline=True)


SPACE = Space(lambda arch: _fast(arch, baseline=False), _baseline)
