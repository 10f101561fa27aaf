"""What the matmul spaces of Hopper and Blackwell share."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import TypeVar

from tilewright.core.space import Group
from tilewright.dtypes import BFLOAT16, FLOAT16
from tilewright.gemm.base import TmaKernel
from tilewright.gemm.cluster_split_k import SplitKernel
from tilewright.hardware import RESERVED_SHARED_BYTES

LAYOUTS = ("nt", "nn", "tn", "tt")
FEWEST_STAGES, MOST_STAGES = 3, 10

K = TypeVar("K", bound=TmaKernel)


def both_dtypes(kernel: TmaKernel) -> Group:
    return replace(kernel, dtype=BFLOAT16), replace(kernel, dtype=FLOAT16)


def deepest(kernel: K, blocks_per_sm: int = 1) -> K:
    """Shared memory left over would buy nothing."""
    budget = (kernel.arch.shared_bytes + RESERVED_SHARED_BYTES) // blocks_per_sm - RESERVED_SHARED_BYTES
    deeper = (replace(kernel, stages=stages) for stages in range(MOST_STAGES, FEWEST_STAGES, -1))
    return next((one for one in deeper if one.shared_bytes <= budget), kernel)


def splits(template: SplitKernel, depths: tuple[int, ...]) -> Iterator[SplitKernel]:
    narrowest = 64 if template.layout[1] == "n" else 16
    for tile_m, tile_n, tile_k in itertools.product((16, 32, 64, 128), (16, 32, 64, 128), depths):
        if tile_n >= narrowest:
            kernel = replace(template, tile_m=tile_m, tile_n=tile_n, tile_k=tile_k)
            yield deepest(kernel)
            if (halved := deepest(kernel, blocks_per_sm=2)).blocks_per_sm == 2:
                yield halved
