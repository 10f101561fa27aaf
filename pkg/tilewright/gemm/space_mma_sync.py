"""The variants on mma_sync_loop.cuh: mma.sync, and FMA for true float32."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator

from tilewright.core.space import Group
from tilewright.dtypes import BFLOAT16, FLOAT8_E4M3, FLOAT16, FLOAT32
from tilewright.gemm.mma_sync import FmaMatmul, SyncMatmul
from tilewright.hardware import KIB, MMA_SYNC, Arch
from tilewright.ops.scaled_matmul.mma_sync import SyncScaledMatmul

LAYOUTS = ("nt", "nn", "tn", "tt")
# What every GPU can give one block, and each of two.
ONE_BLOCK_BYTES, TWO_BLOCKS_BYTES = 99 * KIB, 49 * KIB
MOST_STAGES = 6

# tile_m, tile_n, warps_m, warps_n
LARGE_TILES = ((128, 256, 2, 4), (256, 128, 4, 2), (128, 128, 2, 2), (128, 192, 2, 2), (96, 128, 2, 2))
SMALL_TILES = ((128, 64, 2, 2), (64, 128, 2, 2), (64, 64, 2, 2), (64, 32, 4, 1))
# An MMA's 16 rows cost less than reading the weights that they meet, so A and B need not be swapped.
DECODE_TILES = ((32, 128, 1, 4), (32, 64, 2, 2), (16, 128, 1, 4), (16, 64, 1, 2), (16, 32, 1, 1))


def _fast_loads(arch: Arch) -> str:
    """Where there is wgmma or tcgen05, these kernels are for the calls that it or TMA must not take."""
    return "tma" if arch.family == MMA_SYNC and arch.capability >= (9, 0) else "cp"


def _depths(kernel: SyncMatmul) -> Iterator[SyncMatmul]:
    """With as many stages as fit each share of an SM that is worth trying."""
    deeper = [dataclasses.replace(kernel, stages=stages) for stages in range(MOST_STAGES, 1, -1)]
    most = kernel.arch.shared_bytes
    for budget in (TWO_BLOCKS_BYTES, (most - KIB) // 2, ONE_BLOCK_BYTES, most):
        yield from itertools.islice((one for one in deeper if one.shared_bytes <= budget), 1)


def _both_dtypes(kernel: SyncMatmul) -> Group:
    return tuple(dataclasses.replace(kernel, dtype=dtype) for dtype in (BFLOAT16, FLOAT16))


def _tf32_loads(arch: Arch, layout: str) -> str:
    return _fast_loads(arch) if layout == "nt" else "cp"


def matmul_candidates(arch: Arch) -> Iterator[Group]:
    if arch.family == MMA_SYNC:
        tiles = (*LARGE_TILES, *SMALL_TILES, *DECODE_TILES)
        for layout, (m, n, warps_m, warps_n), k in itertools.product(LAYOUTS, tiles, (32, 64, 128)):
            kernel = SyncMatmul(arch, BFLOAT16, layout, m, n, k, 2, warps_m, warps_n, _fast_loads(arch))
            yield from map(_both_dtypes, _depths(kernel))
    for layout, k in itertools.product(LAYOUTS, (16, 32)):
        for m, n, warps_m, warps_n in (*LARGE_TILES, *SMALL_TILES, *DECODE_TILES):
            kernel = SyncMatmul(
                arch, FLOAT32, layout, m, n, k, 2, warps_m, warps_n, _tf32_loads(arch, layout)
            )
            yield from ((one,) for one in _depths(kernel))
        for m, n, warps_m, warps_n in ((128, 128, 4, 2), (64, 128, 2, 2), (64, 64, 2, 2), (16, 128, 1, 4)):
            yield from (
                (one,)
                for one in _depths(FmaMatmul(arch, FLOAT32, layout, m, n, k, 2, warps_m, warps_n, "cp"))
            )


def matmul_baseline(arch: Arch) -> Iterator[Group]:
    # Synchronous loads take any operands, so these alone make every valid problem run.
    yield _both_dtypes(SyncMatmul(arch, BFLOAT16, "nt", 128, 128, 32, 2, 2, 4, "ld"))
    yield (SyncMatmul(arch, FLOAT32, "nt", 128, 128, 16, 2, 2, 4, "ld"),)
    yield (FmaMatmul(arch, FLOAT32, "nt", 64, 64, 16, 2, 2, 2, "ld"),)

    if arch.family == MMA_SYNC:
        for layout in LAYOUTS:
            yield _both_dtypes(SyncMatmul(arch, BFLOAT16, layout, 128, 128, 32, 3, 2, 2, _fast_loads(arch)))
        yield _both_dtypes(SyncMatmul(arch, BFLOAT16, "nt", 16, 64, 64, 4, 1, 2, _fast_loads(arch)))
    if arch.capability >= (9, 0):
        # For tma=False.
        yield (SyncMatmul(arch, BFLOAT16, "nt", 128, 128, 32, 3, 2, 2, "cp"),)
    for layout in ("nt", "nn"):
        yield (FmaMatmul(arch, FLOAT32, layout, 128, 128, 16, 3, 4, 2, "cp"),)
        if arch.family == MMA_SYNC or (arch.family == "wgmma" and layout != "nt"):
            yield (SyncMatmul(arch, FLOAT32, layout, 128, 128, 16, 3, 2, 2, _tf32_loads(arch, layout)),)
    yield from _presets(arch)


def _presets(arch: Arch) -> Iterator[Group]:
    """Each geometry of Config.preset: fast for nt and nn, and with synchronous loads for all else."""
    for side, k, stages, fp16_accumulate in ((128, 64, 3, False), (128, 64, 4, True), (64, 32, 2, True)):
        for layout, loads in (("nt", "cp"), ("nn", "cp"), ("nt", "ld")):
            # tcgen05 has this one. The other stays, for tma=False.
            if arch.family == "tcgen05" and layout == "nn" and not fp16_accumulate:
                continue
            warps_n = 4 if side == 128 and (loads == "ld" or arch.shared_bytes <= ONE_BLOCK_BYTES) else 2
            kernel = SyncMatmul(
                arch, FLOAT16, layout, side, side, k, stages, 2, warps_n, loads, fp16_accumulate
            )
            if kernel.shared_bytes <= arch.shared_bytes:
                yield (kernel,)


def _scaled(arch: Arch, tile: tuple[int, int, int, int], stages: int, loads: str) -> SyncScaledMatmul:
    m, n, warps_m, warps_n = tile
    return SyncScaledMatmul(arch, FLOAT8_E4M3, "nt", m, n, 128, stages, warps_m, warps_n, loads)


def scaled_candidates(arch: Arch) -> Iterator[Group]:
    if arch.family == MMA_SYNC:
        for tile in ((128, 128, 4, 2), *SMALL_TILES, *DECODE_TILES):
            yield from ((one,) for one in _depths(_scaled(arch, tile, 2, _fast_loads(arch))))


def scaled_baseline(arch: Arch) -> Iterator[Group]:
    yield (_scaled(arch, (64, 64, 4, 2), 2, "ld"),)
    if arch.family == MMA_SYNC:
        yield (_scaled(arch, (128, 128, 4, 2), 3, _fast_loads(arch)),)
        yield (_scaled(arch, (16, 64, 1, 2), 4, _fast_loads(arch)),)
