"""Hopper's matmul variants, for every dtype."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace

from tilewright.core.space import Group
from tilewright.dtypes import BFLOAT16, FLOAT8_E4M3, FLOAT16, FLOAT32
from tilewright.gemm.matmul_wgmma import WgmmaMatmul
from tilewright.gemm.matmul_wgmma_split import SplitWgmmaMatmul
from tilewright.gemm.space import FEWEST_STAGES, LAYOUTS, both_dtypes, deepest, splits
from tilewright.hardware import Arch
from tilewright.ops.scaled_matmul.wgmma import ScaledSplitWgmmaMatmul, ScaledWgmmaMatmul

CLUSTERS = ((1, 1), (2, 1), (1, 2))


def _persistent(template: WgmmaMatmul, narrowest: int, widest: int = 256) -> Iterator[WgmmaMatmul]:
    shapes = itertools.product((64, 128, 192, 256), range(narrowest, widest + 1, narrowest))
    for (tile_m, tile_n), (cluster_m, cluster_n), pingpong in itertools.product(
        shapes, CLUSTERS, (False, True)
    ):
        # Smaller tiles are the split kernel's.
        if tile_m * tile_n >= 64 * 64 and not (pingpong and tile_m > 128):
            choices = {"cluster_m": cluster_m, "cluster_n": cluster_n, "pingpong": pingpong}
            yield deepest(replace(template, tile_m=tile_m, tile_n=tile_n, **choices))  # type: ignore[arg-type]


def matmul_candidates(arch: Arch) -> Iterator[Group]:
    for layout in LAYOUTS:
        # A narrower N-major panel would make TMA fetch less than a cache line at a time.
        narrowest = 16 if layout[1] == "t" else 64
        persistent = WgmmaMatmul(arch, BFLOAT16, layout, 128, 128, 64, FEWEST_STAGES)
        yield from map(both_dtypes, _persistent(persistent, narrowest))
        split = SplitWgmmaMatmul(arch, BFLOAT16, layout, 64, 64, 64, FEWEST_STAGES)
        yield from (
            both_dtypes(one) for one in splits(split, (64, 128)) if layout[0] == "n" or not one.swapped
        )
    yield from (
        (one,) for one in _persistent(WgmmaMatmul(arch, FLOAT32, "nt", 128, 128, 32, FEWEST_STAGES), 64)
    )
    yield from (
        (one,) for one in splits(SplitWgmmaMatmul(arch, FLOAT32, "nt", 64, 64, 32, FEWEST_STAGES), (32,))
    )


def matmul_baseline(arch: Arch) -> Iterator[Group]:
    for layout in LAYOUTS:
        yield both_dtypes(WgmmaMatmul(arch, BFLOAT16, layout, 128, 256, 64, stages=4, cluster_m=2))
    yield both_dtypes(SplitWgmmaMatmul(arch, BFLOAT16, "nt", 16, 64, 128, stages=5))
    yield (WgmmaMatmul(arch, FLOAT32, "nt", 128, 256, 32, stages=4, cluster_m=2),)
    # The preset "balanced".
    for layout in LAYOUTS[:2]:
        yield (WgmmaMatmul(arch, FLOAT16, layout, 128, 128, 64, stages=3),)


def scaled_candidates(arch: Arch) -> Iterator[Group]:
    choices = (arch, FLOAT8_E4M3, "nt", 128, 128, 128, FEWEST_STAGES)
    yield from ((one,) for one in _persistent(ScaledWgmmaMatmul(*choices), narrowest=32, widest=128))
    yield from ((one,) for one in splits(ScaledSplitWgmmaMatmul(*choices), (128,)))


def scaled_baseline(arch: Arch) -> Iterator[Group]:
    yield (ScaledWgmmaMatmul(arch, FLOAT8_E4M3, "nt", 128, 128, 128, stages=6, cluster_m=2),)
