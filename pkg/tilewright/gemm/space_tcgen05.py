"""Blackwell's matmul variants, for every dtype."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace

from tilewright.core.space import Group
from tilewright.dtypes import BFLOAT16, FLOAT8_E4M3, FLOAT16, FLOAT32
from tilewright.gemm.matmul_tcgen05 import SplitTcgen05Matmul, Tcgen05Matmul
from tilewright.gemm.space import FEWEST_STAGES, LAYOUTS, both_dtypes, deepest, splits
from tilewright.hardware import Arch
from tilewright.ops.scaled_matmul.tcgen05 import ScaledSplitTcgen05Matmul, ScaledTcgen05Matmul


def _persistent(template: Tcgen05Matmul) -> Iterator[Tcgen05Matmul]:
    for tile_m, tile_n in itertools.product((64, 128, 256), range(32, 257, 32)):
        kernel = replace(template, tile_m=tile_m, tile_n=tile_n)
        # A narrower panel would make TMA fetch less than a cache line at a time.
        if kernel.a.swizzle_bytes == kernel.b.swizzle_bytes == 128:
            yield deepest(kernel)


def matmul_candidates(arch: Arch) -> Iterator[Group]:
    for layout in LAYOUTS:
        yield from map(
            both_dtypes, _persistent(Tcgen05Matmul(arch, BFLOAT16, layout, 128, 128, 64, FEWEST_STAGES))
        )
        split = SplitTcgen05Matmul(arch, BFLOAT16, layout, 64, 64, 64, FEWEST_STAGES)
        yield from (
            both_dtypes(one) for one in splits(split, (64, 128)) if layout[0] == "n" or not one.swapped
        )
        tf32 = (arch, FLOAT32, layout, 128, 128, 32, FEWEST_STAGES)
        yield from ((one,) for one in _persistent(Tcgen05Matmul(*tf32)))
        yield from ((one,) for one in splits(SplitTcgen05Matmul(*tf32), (32,)) if layout[0] == "n")


def matmul_baseline(arch: Arch) -> Iterator[Group]:
    for layout in LAYOUTS:
        yield both_dtypes(Tcgen05Matmul(arch, BFLOAT16, layout, 256, 256, 64, stages=6))
    yield both_dtypes(SplitTcgen05Matmul(arch, BFLOAT16, "nt", 16, 64, 128, stages=5))
    for layout in LAYOUTS[:2]:
        yield (Tcgen05Matmul(arch, FLOAT32, layout, 256, 256, 32, stages=6),)
        # The preset "balanced".
        yield (Tcgen05Matmul(arch, FLOAT16, layout, 128, 128, 64, stages=3),)


def scaled_candidates(arch: Arch) -> Iterator[Group]:
    for layout, blockwise in itertools.product(LAYOUTS, (False, True)):
        choices = (arch, FLOAT8_E4M3, layout, 128, 128, 128, FEWEST_STAGES, blockwise)
        yield from ((one,) for one in _persistent(ScaledTcgen05Matmul(*choices)))
        if layout == "nt":
            yield from ((one,) for one in splits(ScaledSplitTcgen05Matmul(*choices), (128,)))


def scaled_baseline(arch: Arch) -> Iterator[Group]:
    for blockwise in (False, True):
        yield (ScaledTcgen05Matmul(arch, FLOAT8_E4M3, "nt", 256, 256, 128, 6, blockwise),)
        yield (ScaledSplitTcgen05Matmul(arch, FLOAT8_E4M3, "nt", 16, 64, 128, 10, blockwise),)
