"""The convolution variants that the tuner chooses from."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from tilewright.core.space import Group, Space
from tilewright.dtypes import BFLOAT16
from tilewright.gemm.epilogues import StagedStore, TmaStore
from tilewright.gemm.kernel import Mainloop
from tilewright.gemm.mma_sync import MmaSync
from tilewright.gemm.schedulers import Raster
from tilewright.gemm.space import MMA, ONE_BLOCK_BYTES, both_dtypes, fast_loads
from tilewright.gemm.tcgen05 import Tcgen05
from tilewright.gemm.wgmma import Wgmma
from tilewright.hardware import MMA_SYNC, Arch
from tilewright.ops.conv2d.kernel import Conv2d
from tilewright.ops.conv2d.loaders import GatherLoader, Im2colLoader

# Geometries that ship, by family, each in both dtypes. The wheel's size sets the limit.
GEOMETRIES = {MMA_SYNC: 3, "wgmma": 4, "tcgen05": 3}

# tile_m, tile_n, warps_m, warps_n
MMA_SYNC_TILES = ((128, 128, 2, 2), (128, 256, 2, 4), (256, 128, 4, 2), (64, 128, 2, 2), (64, 64, 2, 2))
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


def _group(arch: Arch, loop: Mainloop, loads: str = "tma") -> Group:
    """A small image has few tiles and long windows, so every variant may split K."""
    loader = Im2colLoader() if loads == "tma" else GatherLoader()
    epilogue = StagedStore() if loop.family == MMA_SYNC else TmaStore()
    return both_dtypes(Conv2d(arch, loop, Raster(split_k=True), loader, MMA, epilogue))


def _candidates(arch: Arch) -> Iterator[Group]:
    if arch.family == "wgmma":
        for m, n, stages, pingpong in WGMMA_TILES:
            yield _group(arch, Wgmma(BFLOAT16, "nt", m, n, 64, stages, pingpong))
    elif arch.family == "tcgen05":
        for m, n, stages in TCGEN05_TILES:
            yield _group(arch, Tcgen05(BFLOAT16, "nt", m, n, 64, stages))
    else:
        for (m, n, *warps), k, stages in itertools.product(MMA_SYNC_TILES, (32, 64), (3, 4)):
            group = _group(arch, MmaSync(BFLOAT16, "nt", m, n, k, stages, *warps), fast_loads(arch))
            # With so few variants, each must fit every GPU of its architecture.
            if group[0].shared_bytes <= ONE_BLOCK_BYTES:
                yield group


def _baseline(arch: Arch) -> list[Group]:
    # A gather takes any geometry, so it alone makes every valid problem run. Its tile is a stem's.
    stem = MmaSync(BFLOAT16, "nt", 128, 64, 32, 4, 2, 2)
    return [
        _group(arch, stem, "cp"),
        _group(arch, stem) if fast_loads(arch) == "tma" else next(_candidates(arch)),
    ]


SPACE = Space(_candidates, _baseline, lambda arch: GEOMETRIES[arch.family] - len(_baseline(arch)))
