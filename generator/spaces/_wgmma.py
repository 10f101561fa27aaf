"""Hopper's matmul variants, for every dtype."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import TypeVar

from generator.spaces import Group
from tilewright.dtypes import BFLOAT16, FLOAT8_E4M3, FLOAT16, FLOAT32
from tilewright.hardware import RESERVED_SHARED_BYTES, Arch
from tilewright.kernels.matmul_wgmma import WgmmaMatmul
from tilewright.kernels.matmul_wgmma_split import SplitWgmmaMatmul
from tilewright.kernels.scaled_matmul_wgmma import ScaledSplitWgmmaMatmul, ScaledWgmmaMatmul
from tilewright.kernels.wgmma import WgmmaKernel

LAYOUTS = ("nt", "nn", "tn", "tt")
CLUSTERS = ((1, 1), (2, 1), (1, 2))
FEWEST_STAGES, MOST_STAGES = 3, 10

K = TypeVar("K", bound=WgmmaKernel)


def _both_dtypes(kernel: WgmmaKernel) -> Group:
    return replace(kernel, dtype=BFLOAT16), replace(kernel, dtype=FLOAT16)


def _deepest(kernel: K, blocks_per_sm: int = 1) -> K:
    """Shared memory left over would buy nothing."""
    budget = (kernel.arch.shared_bytes + RESERVED_SHARED_BYTES) // blocks_per_sm - RESERVED_SHARED_BYTES
    deeper = (replace(kernel, stages=stages) for stages in range(MOST_STAGES, FEWEST_STAGES, -1))
    return next((one for one in deeper if one.shared_bytes <= budget), kernel)


def _persistent(template: WgmmaMatmul, narrowest: int, widest: int = 256) -> Iterator[WgmmaMatmul]:
    shapes = itertools.product((64, 128, 192, 256), range(narrowest, widest + 1, narrowest))
    for (tile_m, tile_n), (cluster_m, cluster_n), pingpong in itertools.product(
        shapes, CLUSTERS, (False, True)
    ):
        # Smaller tiles are the split kernel's.
        if tile_m * tile_n >= 64 * 64 and not (pingpong and tile_m > 128):
            choices = {"cluster_m": cluster_m, "cluster_n": cluster_n, "pingpong": pingpong}
            yield _deepest(replace(template, tile_m=tile_m, tile_n=tile_n, **choices))  # type: ignore[arg-type]


def _split(template: SplitWgmmaMatmul, depths: tuple[int, ...]) -> Iterator[SplitWgmmaMatmul]:
    narrowest = 64 if template.layout[1] == "n" else 16
    for tile_m, tile_n, tile_k in itertools.product((16, 32, 64, 128), (16, 32, 64, 128), depths):
        if tile_n >= narrowest:
            kernel = replace(template, tile_m=tile_m, tile_n=tile_n, tile_k=tile_k)
            yield _deepest(kernel)
            if (halved := _deepest(kernel, blocks_per_sm=2)).blocks_per_sm == 2:
                yield halved


def matmul_candidates(arch: Arch) -> Iterator[Group]:
    for layout in LAYOUTS:
        # A narrower N-major panel would make TMA fetch less than a cache line at a time.
        narrowest = 16 if layout[1] == "t" else 64
        persistent = WgmmaMatmul(arch, BFLOAT16, layout, 128, 128, 64, FEWEST_STAGES)
        yield from map(_both_dtypes, _persistent(persistent, narrowest))
        split = SplitWgmmaMatmul(arch, BFLOAT16, layout, 64, 64, 64, FEWEST_STAGES)
        yield from (
            _both_dtypes(one) for one in _split(split, (64, 128)) if layout[0] == "n" or not one.swapped
        )
    yield from (
        (one,) for one in _persistent(WgmmaMatmul(arch, FLOAT32, "nt", 128, 128, 32, FEWEST_STAGES), 64)
    )
    yield from (
        (one,) for one in _split(SplitWgmmaMatmul(arch, FLOAT32, "nt", 64, 64, 32, FEWEST_STAGES), (32,))
    )


def matmul_floor(arch: Arch) -> Iterator[Group]:
    for layout in LAYOUTS:
        yield _both_dtypes(WgmmaMatmul(arch, BFLOAT16, layout, 128, 256, 64, stages=4, cluster_m=2))
    yield _both_dtypes(SplitWgmmaMatmul(arch, BFLOAT16, "nt", 16, 64, 128, stages=5))
    yield (WgmmaMatmul(arch, FLOAT32, "nt", 128, 256, 32, stages=4, cluster_m=2),)
    # The preset "balanced".
    for layout in LAYOUTS[:2]:
        yield (WgmmaMatmul(arch, FLOAT16, layout, 128, 128, 64, stages=3),)


def scaled_candidates(arch: Arch) -> Iterator[Group]:
    choices = (arch, FLOAT8_E4M3, "nt", 128, 128, 128, FEWEST_STAGES)
    yield from ((one,) for one in _persistent(ScaledWgmmaMatmul(*choices), narrowest=32, widest=128))
    yield from ((one,) for one in _split(ScaledSplitWgmmaMatmul(*choices), (128,)))


def scaled_floor(arch: Arch) -> Iterator[Group]:
    yield (ScaledWgmmaMatmul(arch, FLOAT8_E4M3, "nt", 128, 128, 128, stages=6, cluster_m=2),)
