"""The fp8 matmul variants that the tuner chooses from."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from tilewright.core.space import Space
from tilewright.dtypes import FLOAT8_E4M3
from tilewright.gemm import space
from tilewright.gemm.fp8.products import ScaledMmaSync, ScaledTcgen05, ScaledWgmma
from tilewright.gemm.kernel import LAYOUTS
from tilewright.gemm.mma_sync import MmaSync
from tilewright.gemm.space import FEWEST_STAGES, alone, cluster_split_k, persistent, warp_level
from tilewright.gemm.tcgen05 import Tcgen05
from tilewright.gemm.wgmma import Wgmma
from tilewright.hardware import MMA_SYNC, Arch
from tilewright.ops.scaled_matmul.kernel import ScaledMatmul


def _on_mma_sync(arch: Arch, tile: tuple[int, int, int, int], stages: int, loads: str) -> ScaledMatmul:
    loop = MmaSync(FLOAT8_E4M3, "nt", *tile[:2], 128, stages, *tile[2:])
    return ScaledMatmul(arch, loop, *warp_level(loads, ScaledMmaSync()))


def _candidates(arch: Arch) -> Iterator[ScaledMatmul]:
    if arch.family == "wgmma":
        like = ScaledMatmul(
            arch, Wgmma(FLOAT8_E4M3, "nt", 128, 128, 128, FEWEST_STAGES), *persistent(ScaledWgmma())
        )
        yield from space.wgmma_tiles(like, narrowest=32, widest=128)
        yield from space.cluster_split_k_tiles(like, (128,))
    elif arch.family == "tcgen05":
        for layout, blockwise in itertools.product(LAYOUTS, (False, True)):
            loop = Tcgen05(FLOAT8_E4M3, layout, 128, 128, 128, FEWEST_STAGES)
            like = ScaledMatmul(arch, loop, *persistent(ScaledTcgen05(blockwise)))
            yield from space.tcgen05_tiles(like)
            if layout == "nt":
                yield from space.cluster_split_k_tiles(like, (128,))
    else:
        for tile in ((128, 128, 4, 2), *space.SMALL_TILES, *space.DECODE_TILES):
            yield from space.mma_sync_depths(_on_mma_sync(arch, tile, 2, space.fast_loads(arch)))


def _baseline(arch: Arch) -> Iterator[ScaledMatmul]:
    if arch.family == "wgmma":
        for tile_m, stages, cluster in ((256, 3, (1, 2)), (128, 5, (2, 1))):
            loop = Wgmma(FLOAT8_E4M3, "nt", tile_m, 128, 128, stages)
            yield ScaledMatmul(arch, loop, *persistent(ScaledWgmma(), cluster))
    elif arch.family == "tcgen05":
        for product in map(ScaledTcgen05, (False, True)):
            yield ScaledMatmul(arch, Tcgen05(FLOAT8_E4M3, "nt", 256, 256, 128, 6), *persistent(product))
            yield ScaledMatmul(arch, Tcgen05(FLOAT8_E4M3, "nt", 16, 64, 128, 10), *cluster_split_k(product))
    # Synchronous loads take any operands, so this alone makes every valid problem run.
    yield _on_mma_sync(arch, (64, 64, 4, 2), 2, "ld")
    if arch.family == MMA_SYNC:
        yield _on_mma_sync(arch, (128, 128, 4, 2), 3, space.fast_loads(arch))
        yield _on_mma_sync(arch, (16, 64, 1, 2), 4, space.fast_loads(arch))


SPACE = Space(lambda arch: alone(_candidates(arch)), lambda arch: alone(_baseline(arch)))
