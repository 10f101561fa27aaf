"""The matmul variants that the tuner chooses from."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator

from generator.spaces import Group, Space
from tilewright.dtypes import BFLOAT16, FLOAT16
from tilewright.hardware import Arch
from tilewright.kernels.matmul_wgmma import WgmmaMatmul

LAYOUTS = ("nt", "nn")
CLUSTERS = ((1, 1), (2, 1), (1, 2))
MOST_STAGES = 12


def _both_dtypes(kernel: WgmmaMatmul) -> Group:
    return tuple(dataclasses.replace(kernel, dtype=dtype) for dtype in (BFLOAT16, FLOAT16))


def _deepest(kernel: WgmmaMatmul) -> WgmmaMatmul:
    """A block has its SM to itself, so shared memory left over would buy nothing."""
    deeper = (dataclasses.replace(kernel, stages=stages) for stages in range(MOST_STAGES, 2, -1))
    return next((one for one in deeper if one.shared_bytes <= kernel.arch.shared_bytes), kernel)


def candidates(arch: Arch) -> Iterator[Group]:
    for layout, tile_m, tile_k, cluster in itertools.product(
        LAYOUTS, (64, 128, 192, 256), (64, 128), CLUSTERS
    ):
        # A narrower N-major panel would make TMA fetch less than a cache line at a time.
        step = 16 if layout[1] == "t" else 64
        for tile_n in range(step, 257, step):
            yield _both_dtypes(
                _deepest(WgmmaMatmul(arch, BFLOAT16, layout, tile_m, tile_n, tile_k, 2, *cluster))
            )


def floor(arch: Arch) -> Iterator[Group]:
    for layout in LAYOUTS:
        yield _both_dtypes(WgmmaMatmul(arch, BFLOAT16, layout, 128, 256, 64, stages=4, cluster_m=2))


SPACE = Space(candidates, floor)
