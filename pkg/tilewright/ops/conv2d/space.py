"""The convolution variants that the tuner chooses from."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace

from tilewright.core.space import Group, Space
from tilewright.dtypes import BFLOAT16, HALF_DTYPES
from tilewright.hardware import KIB, MMA_SYNC, Arch
from tilewright.ops.conv2d.kernel import ConvKernel
from tilewright.ops.conv2d.mma_sync import SyncConv
from tilewright.ops.conv2d.persistent import Tcgen05Conv, WgmmaConv

# Geometries that ship, by family, each in both dtypes. The wheel's size sets the limit.
GEOMETRIES = {MMA_SYNC: 3, "wgmma": 4, "tcgen05": 3}

# tile_m, tile_n, warps_m, warps_n
SYNC_TILES = ((128, 128, 2, 2), (128, 256, 2, 4), (256, 128, 4, 2), (64, 128, 2, 2), (64, 64, 2, 2))
# tile_m, tile_n, stages, ping-pong
WGMMA_TILES = (
    (128, 128, 6, True),
    (128, 256, 4, False),
    (256, 128, 4, False),
    (192, 128, 4, False),
    (256, 64, 4, False),
    (256, 64, 4, True),
    (128, 64, 8, True),
    (64, 128, 8, True),
)
# tile_m, tile_n, stages
TCGEN05_TILES = ((128, 128, 6), (256, 256, 6), (256, 128, 8), (256, 64, 9), (128, 256, 4), (128, 64, 8))


def _both_dtypes(kernel: ConvKernel) -> Group:
    return tuple(replace(kernel, dtype=dtype) for dtype in reversed(HALF_DTYPES))


def _sync_loads(arch: Arch) -> str:
    return "tma" if arch.capability >= (9, 0) else "cp"


def _candidates(arch: Arch) -> Iterator[Group]:
    if arch.family == "wgmma":
        for m, n, stages, pingpong in WGMMA_TILES:
            yield _both_dtypes(WgmmaConv(arch, BFLOAT16, m, n, 64, stages, pingpong))
    elif arch.family == "tcgen05":
        for m, n, stages in TCGEN05_TILES:
            yield _both_dtypes(Tcgen05Conv(arch, BFLOAT16, m, n, 64, stages))
    else:
        for (m, n, warps_m, warps_n), k, stages in itertools.product(SYNC_TILES, (32, 64), (3, 4)):
            kernel = SyncConv(arch, BFLOAT16, m, n, k, stages, warps_m, warps_n, _sync_loads(arch))
            # With so few variants, each must fit every GPU of its architecture.
            if kernel.shared_bytes <= 99 * KIB:
                yield _both_dtypes(kernel)


def _baseline(arch: Arch) -> list[Group]:
    # A gather takes any geometry, so this alone makes every valid problem run. Its tile is a stem's.
    gather = SyncConv(arch, BFLOAT16, 128, 64, 32, 4, 2, 2, "cp")
    if arch.family == MMA_SYNC and _sync_loads(arch) == "tma":
        return [_both_dtypes(gather), _both_dtypes(replace(gather, loads="tma"))]
    return [_both_dtypes(gather), next(_candidates(arch))]


SPACE = Space(_candidates, _baseline, lambda arch: GEOMETRIES[arch.family] - len(_baseline(arch)))
