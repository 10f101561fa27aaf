"""The gated variants that the tuner chooses from. The matmul's variants take whatever these cannot."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

from tilewright.core.mma import MMA_M
from tilewright.core.space import Group, Space
from tilewright.dtypes import BFLOAT16
from tilewright.gemm import space
from tilewright.gemm.epilogues import StagedStore
from tilewright.gemm.mma_sync import MmaSync
from tilewright.gemm.schedulers import ClusterSplitK, Raster
from tilewright.gemm.space import FEWEST_STAGES, MMA, both_dtypes
from tilewright.gemm.tcgen05 import Tcgen05
from tilewright.gemm.wgmma import Wgmma
from tilewright.hardware import MMA_SYNC, RESERVED_SHARED_BYTES, Arch
from tilewright.ops.gated_linear.kernel import (
    GatedAsyncCopyLoader,
    GatedClusterReduce,
    GatedLinear,
    GatedTmaLoader,
    GatedTmaStore,
    GatedTmemProduct,
)

LOOPS: dict[str, Any] = {"wgmma": Wgmma, "tcgen05": Tcgen05}
# Beside the baseline, each in both dtypes. The other architectures get one.
MOST_TUNED = {"sm_80": 2, "sm_90a": 2, "sm_100f": 3}


def persistent(arch: Arch, m: int, n: int, stages: int, **choices: Any) -> GatedLinear:
    """On Hopper, a cluster of two multicasts the weights unless `cluster` says otherwise."""
    is_hopper = arch.family == "wgmma"
    scheduler = Raster(choices.pop("cluster", (2, 1) if is_hopper else (1, 1)))
    loop = LOOPS[arch.family](BFLOAT16, "nt", m, n, 64, stages, **choices)
    return GatedLinear(
        arch, loop, scheduler, GatedTmaLoader(), MMA if is_hopper else GatedTmemProduct(), GatedTmaStore()
    )


def split(arch: Arch, m: int, n: int, k: int, stages: int) -> GatedLinear:
    loop = LOOPS[arch.family](BFLOAT16, "nt", m, n, k, stages, swap=m >= MMA_M)
    return GatedLinear(arch, loop, ClusterSplitK(), GatedTmaLoader(), MMA, GatedClusterReduce())


def warp_level(arch: Arch, *sizes: int) -> GatedLinear:
    """It never splits K, which would take a second launch and write the partial sums."""
    loader = GatedTmaLoader() if space.fast_loads(arch) == "tma" else GatedAsyncCopyLoader()
    m, n, k, stages, warps_m, warps_n = sizes
    loop = MmaSync(BFLOAT16, "nt", m, n, k, stages, warps_m, warps_n)
    return GatedLinear(arch, loop, Raster(), loader, MMA, StagedStore())


def _candidates(arch: Arch) -> Iterator[Group]:
    if arch.family == MMA_SYNC:
        tiles = (*space.LARGE_TILES, *space.SMALL_TILES, *space.DECODE_TILES)
        for (m, n, *warps), k in itertools.product(tiles, (32, 64, 128)):
            yield from map(both_dtypes, space.mma_sync_depths(warp_level(arch, m, n, k, 2, *warps)))
        return

    kernels = [persistent(arch, m, n, FEWEST_STAGES) for m in (128, 256) for n in (128, 192, 256)]
    if arch.family == "wgmma":
        kernels += [persistent(arch, 128, n, FEWEST_STAGES, cluster=(1, 1)) for n in (128, 192, 224, 256)]
        kernels += [persistent(arch, 128, n, FEWEST_STAGES, pingpong=True) for n in (128, 160)]
    yield from (both_dtypes(space.deepest(kernel, arch.shared_bytes)) for kernel in kernels)
    for m, n, k in itertools.product((16, 32, 64, 128), (64, 128), (64, 128)):
        kernel = split(arch, m, n, k, FEWEST_STAGES)
        yield both_dtypes(space.deepest(kernel, arch.shared_bytes))
        halved = space.deepest(kernel, (arch.shared_bytes - RESERVED_SHARED_BYTES) // 2)
        if halved.blocks_per_sm == 2:
            yield both_dtypes(halved)


def _baseline(arch: Arch) -> Iterator[Group]:
    """One for prefill and one for decode, which each take every problem; and some for quantised weights."""
    if arch.family == MMA_SYNC:
        kernels = warp_level(arch, 128, 128, 32, 3, 2, 2), warp_level(arch, 16, 64, 64, 4, 1, 2)
    else:
        large = persistent(arch, 128, 256, 4) if arch.family == "wgmma" else persistent(arch, 256, 256, 6)
        kernels = large, split(arch, 16, 64, 64, 9)
    yield from map(both_dtypes, kernels)
    yield from space.decoding(GatedLinear, arch, GatedTmemProduct(), GatedTmaStore())


SPACE = Space(_candidates, _baseline, most_tuned=lambda arch: MOST_TUNED.get(arch.name, 1))
