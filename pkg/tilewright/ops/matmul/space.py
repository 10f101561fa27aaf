"""The matmul variants that the tuner chooses from."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from tilewright.core.space import MOST_TUNED, Group, Space
from tilewright.dtypes import BFLOAT16, FLOAT16, FLOAT32
from tilewright.gemm import space
from tilewright.gemm.epilogues import TmaStore
from tilewright.gemm.kernel import LAYOUTS
from tilewright.gemm.loaders import RealigningLoader
from tilewright.gemm.mma_sync import MmaSync
from tilewright.gemm.products import Fma, Mma
from tilewright.gemm.space import FEWEST_STAGES, alone, both_dtypes, cluster_split_k, persistent, warp_level
from tilewright.gemm.tcgen05 import Tcgen05
from tilewright.gemm.wgmma import Wgmma
from tilewright.hardware import MMA_SYNC, Arch, tuning_target
from tilewright.ops.matmul.kernel import Matmul

# There each width of a stream-K tile is a variant.
MOST_TUNED_ON_WGMMA = 28
MMA_SYNC_TILES = (*space.LARGE_TILES, *space.SMALL_TILES, *space.DECODE_TILES)
FMA_TILES = ((128, 128, 4, 2), (64, 128, 2, 2), (64, 64, 2, 2), (16, 128, 1, 4))


def _wgmma_candidates(arch: Arch) -> Iterator[Group]:
    for layout in LAYOUTS:
        like = Matmul(arch, Wgmma(BFLOAT16, layout, 128, 128, 64, FEWEST_STAGES), *persistent())
        # A narrower N-major swizzle atom would make TMA fetch less than a cache line at a time.
        yield from map(both_dtypes, space.wgmma_tiles(like, narrowest=16 if layout[1] == "t" else 64))
        yield from map(both_dtypes, space.cluster_split_k_tiles(like, (64, 128)))
        if layout == "nt":
            yield from map(both_dtypes, space.stream_k_tiles(like, range(64, 257, 16), (64, 128, 192)))
    tf32 = Matmul(arch, Wgmma(FLOAT32, "nt", 128, 128, 32, FEWEST_STAGES), *persistent())
    yield from alone(space.wgmma_tiles(tf32, narrowest=64))
    yield from alone(space.cluster_split_k_tiles(tf32, (32,)))


def _wgmma_baseline(arch: Arch) -> Iterator[Group]:
    multicast = persistent(cluster=(2, 1))
    for layout in LAYOUTS:
        yield both_dtypes(Matmul(arch, Wgmma(BFLOAT16, layout, 128, 256, 64, 4), *multicast))
    yield both_dtypes(Matmul(arch, Wgmma(BFLOAT16, "nt", 16, 64, 128, 5), *cluster_split_k()))
    # A backward pass often has few tiles and a long K, or logits whose rows are unaligned.
    realigning = multicast[0], RealigningLoader(), *multicast[2:]
    for layout in ("nn", "tn"):
        yield both_dtypes(Matmul(arch, Wgmma(BFLOAT16, layout, 128, 128, 64, 4), *cluster_split_k()))
        yield both_dtypes(Matmul(arch, Wgmma(BFLOAT16, layout, 128, 256, 64, 4), *realigning))
    yield (Matmul(arch, Wgmma(FLOAT32, "nt", 128, 256, 32, 4), *multicast),)
    # The preset "balanced".
    for layout in ("nt", "nn"):
        yield (Matmul(arch, Wgmma(FLOAT16, layout, 128, 128, 64, 3), *persistent()),)


def _tcgen05_candidates(arch: Arch) -> Iterator[Group]:
    for layout in LAYOUTS:
        like = Matmul(arch, Tcgen05(BFLOAT16, layout, 128, 128, 64, FEWEST_STAGES), *persistent())
        yield from map(both_dtypes, space.tcgen05_tiles(like))
        yield from map(both_dtypes, space.cluster_split_k_tiles(like, (64, 128)))
        if layout[0] == "n":
            yield from map(both_dtypes, space.stream_k_tiles(like, (128, 256), (64, 128, 256)))
        tf32 = like.resized(dtype=FLOAT32, tile_k=32)
        yield from alone(space.tcgen05_tiles(tf32))
        if layout[0] == "n":
            yield from alone(space.cluster_split_k_tiles(tf32, (32,)))


def _tcgen05_baseline(arch: Arch) -> Iterator[Group]:
    for layout in LAYOUTS:
        yield both_dtypes(Matmul(arch, Tcgen05(BFLOAT16, layout, 256, 256, 64, 6), *persistent()))
    yield both_dtypes(Matmul(arch, Tcgen05(BFLOAT16, "nt", 16, 64, 128, 5), *cluster_split_k()))
    # A backward pass often has few tiles and a long K, though seldom too few for a GPU as small as Thor.
    for layout in ("nn", "tn") if tuning_target(arch).sms > 32 else ():
        yield both_dtypes(Matmul(arch, Tcgen05(BFLOAT16, layout, 64, 128, 64, 7), *cluster_split_k()))
    for layout in ("nt", "nn"):
        yield (Matmul(arch, Tcgen05(FLOAT32, layout, 256, 256, 32, 6), *persistent()),)
        # The preset "balanced".
        yield (Matmul(arch, Tcgen05(FLOAT16, layout, 128, 128, 64, 3), *persistent()),)


def _tf32(arch: Arch, layout: str) -> space.Policies:
    return warp_level(space.fast_loads(arch) if layout == "nt" else "cp")


def _mma_sync_candidates(arch: Arch) -> Iterator[Group]:
    if arch.family == MMA_SYNC:
        fast = warp_level(space.fast_loads(arch))
        for layout, (m, n, *warps), k in itertools.product(LAYOUTS, MMA_SYNC_TILES, (32, 64, 128)):
            kernel = Matmul(arch, MmaSync(BFLOAT16, layout, m, n, k, 2, *warps), *fast)
            yield from map(both_dtypes, space.mma_sync_depths(kernel))
    for layout, k in itertools.product(LAYOUTS, (16, 32)):
        for tiles, policies in ((MMA_SYNC_TILES, _tf32(arch, layout)), (FMA_TILES, warp_level("cp", Fma()))):
            for m, n, *warps in tiles:
                kernel = Matmul(arch, MmaSync(FLOAT32, layout, m, n, k, 2, *warps), *policies)
                yield from alone(space.mma_sync_depths(kernel))


def _mma_sync_baseline(arch: Arch) -> Iterator[Group]:
    # Synchronous loads take any operands, so these alone make every valid problem run.
    yield both_dtypes(Matmul(arch, MmaSync(BFLOAT16, "nt", 128, 128, 32, 2, 2, 4), *warp_level("ld")))
    yield (Matmul(arch, MmaSync(FLOAT32, "nt", 128, 128, 16, 2, 2, 4), *warp_level("ld")),)
    yield (Matmul(arch, MmaSync(FLOAT32, "nt", 64, 64, 16, 2, 2, 2), *warp_level("ld", Fma())),)
    yield from space.decoding(Matmul, arch, Mma(), TmaStore())

    if arch.family == MMA_SYNC:
        fast = warp_level(space.fast_loads(arch))
        for layout in LAYOUTS:
            yield both_dtypes(Matmul(arch, MmaSync(BFLOAT16, layout, 128, 128, 32, 3, 2, 2), *fast))
        yield both_dtypes(Matmul(arch, MmaSync(BFLOAT16, "nt", 16, 64, 64, 4, 1, 2), *fast))
    if arch.capability >= (9, 0):
        # For tma=False.
        yield (Matmul(arch, MmaSync(BFLOAT16, "nt", 128, 128, 32, 3, 2, 2), *warp_level("cp")),)
    for layout in ("nt", "nn"):
        yield (Matmul(arch, MmaSync(FLOAT32, layout, 128, 128, 16, 3, 4, 2), *warp_level("cp", Fma())),)
        # The GEMV: FMAs on 16 rows keep up with DRAM.
        flat = MmaSync(FLOAT32, layout, 16, 128, 32, 5 if arch.family == "tcgen05" else 3, 1, 4)
        yield (Matmul(arch, flat, *warp_level("cp", Fma())),)
        if arch.family == MMA_SYNC or (arch.family == "wgmma" and layout != "nt"):
            yield (Matmul(arch, MmaSync(FLOAT32, layout, 128, 128, 16, 3, 2, 2), *_tf32(arch, layout)),)
    yield from alone(kernel for kernel in _presets(arch) if kernel.shared_bytes <= arch.shared_bytes)


def _presets(arch: Arch) -> Iterator[Matmul]:
    """Each geometry of Config.preset: fast for nt and nn, and with synchronous loads for all else."""
    for side, k, stages, fp16_accumulate in ((128, 64, 3, False), (128, 64, 4, True), (64, 32, 2, True)):
        for layout, loads in (("nt", "cp"), ("nn", "cp"), ("nt", "ld")):
            # tcgen05 has this one. The other stays, for tma=False.
            if arch.family == "tcgen05" and layout == "nn" and not fp16_accumulate:
                continue
            warps_n = (
                4 if side == 128 and (loads == "ld" or arch.shared_bytes <= space.ONE_BLOCK_BYTES) else 2
            )
            loop = MmaSync(FLOAT16, layout, side, side, k, stages, 2, warps_n)
            yield Matmul(arch, loop, *warp_level(loads, Mma(fp16_accumulate)))


SPACE = Space.by_family(
    everywhere=Space(_mma_sync_candidates, _mma_sync_baseline),
    wgmma=Space(_wgmma_candidates, _wgmma_baseline),
    tcgen05=Space(_tcgen05_candidates, _tcgen05_baseline),
)._replace(most_tuned=lambda arch: MOST_TUNED_ON_WGMMA if arch.family == "wgmma" else MOST_TUNED)
