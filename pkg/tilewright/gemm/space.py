"""What the spaces of GEMM kernels are made of: the usual sets of policies, and the tiles worth trying."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator

from tilewright.core.space import Group
from tilewright.dtypes import BFLOAT16, FLOAT16
from tilewright.gemm.epilogues import ClusterReduce, StagedStore, TmaStore
from tilewright.gemm.kernel import Epilogue, G, Loader, Mainloop, Product, Scheduler
from tilewright.gemm.loaders import LOADERS
from tilewright.gemm.products import Mma
from tilewright.gemm.quantized.decode import QuantizedLoader, QuantizedMmaSync, QuantizedProduct
from tilewright.gemm.quantized.prefill import DecodingLoader
from tilewright.gemm.quantized.split_k import QuantizedSplitK
from tilewright.gemm.schedulers import ClusterSplitK, Raster
from tilewright.gemm.stream_k import StreamK, TransposedStore
from tilewright.gemm.tcgen05 import Tcgen05
from tilewright.gemm.wgmma import Wgmma
from tilewright.hardware import KIB, MMA_SYNC, RESERVED_SHARED_BYTES, Arch

Policies = tuple[Scheduler, Loader, Product, Epilogue]

MMA = Mma()
FEWEST_STAGES, MOST_STAGES, MOST_MMA_SYNC_STAGES = 3, 10, 6
# What every GPU can give one block, and each of two.
ONE_BLOCK_BYTES, TWO_BLOCKS_BYTES = 99 * KIB, 49 * KIB

# Of mma.sync: tile_m, tile_n, warps_m, warps_n.
LARGE_TILES = ((128, 256, 2, 4), (256, 128, 4, 2), (128, 128, 2, 2), (128, 192, 2, 2), (96, 128, 2, 2))
SMALL_TILES = ((128, 64, 2, 2), (64, 128, 2, 2), (64, 64, 2, 2), (64, 32, 4, 1))
# An MMA's 16 rows cost less than reading the weights that they meet, so A and B need not be swapped.
DECODE_TILES = ((32, 128, 1, 4), (32, 64, 2, 2), (16, 128, 1, 4), (16, 64, 1, 2), (16, 32, 1, 1))


def persistent(product: Product = MMA, cluster: tuple[int, int] = (1, 1)) -> Policies:
    return Raster(cluster), LOADERS["tma"], product, TmaStore()


def cluster_split_k(product: Product = MMA) -> Policies:
    return ClusterSplitK(), LOADERS["tma"], product, ClusterReduce()


def stream_k() -> Policies:
    return StreamK(), LOADERS["tma"], MMA, TransposedStore()


def warp_level(loads: str, product: Product = MMA) -> Policies:
    return Raster(split_k=True), LOADERS[loads], product, StagedStore()


def decoding(kind: type[G], arch: Arch, tmem_product: Product, store: Epilogue) -> Iterator[Group]:
    """The dense kernels for quantised weights: for few rows, and for many where there is a better MMA."""
    policies = QuantizedSplitK(), QuantizedLoader(), QuantizedProduct(), StagedStore()
    yield both_dtypes(kind(arch, QuantizedMmaSync.on(arch), *policies))
    # Each decoded weight meets 256 rows.
    loop: Mainloop
    if arch.family == "wgmma":
        loop = Wgmma(BFLOAT16, "nt", 256, 128, 64, 4)
        yield both_dtypes(kind(arch, loop, Raster(), DecodingLoader(), MMA, store))
    elif arch.family == "tcgen05":
        loop = Tcgen05(BFLOAT16, "nt", 256, 256, 64, 6)
        yield both_dtypes(kind(arch, loop, Raster(), DecodingLoader(), tmem_product, store))


def fast_loads(arch: Arch) -> str:
    """Where there is wgmma or tcgen05, mma.sync is for the calls that they or TMA must not take."""
    return "tma" if arch.family == MMA_SYNC and arch.capability >= (9, 0) else "cp"


def both_dtypes(kernel: G) -> Group:
    return kernel.resized(dtype=BFLOAT16), kernel.resized(dtype=FLOAT16)


def alone(kernels: Iterable[G]) -> Iterator[Group]:
    return ((kernel,) for kernel in kernels)


def deepest(kernel: G, budget: int, most_stages: int = MOST_STAGES) -> G:
    """With as many more stages as fit, since shared memory left over would buy nothing."""
    most_stages = min(most_stages, budget // kernel.mainloop.stage_bytes)
    deeper = (kernel.resized(stages=stages) for stages in range(most_stages, kernel.stages, -1))
    return next((one for one in deeper if one.shared_bytes <= budget), kernel)


def mma_sync_depths(kernel: G) -> Iterator[G]:
    """The deepest for each share of an SM that is worth trying."""
    most = kernel.arch.shared_bytes
    for budget in (TWO_BLOCKS_BYTES, (most - KIB) // 2, ONE_BLOCK_BYTES, most):
        if kernel.shared_bytes <= budget:
            yield deepest(kernel, budget, MOST_MMA_SYNC_STAGES)


def wgmma_tiles(like: G, narrowest: int, widest: int = 256) -> Iterator[G]:
    shapes = itertools.product((64, 128, 192, 256), range(narrowest, widest + 1, narrowest))
    for (m, n), cluster, pingpong in itertools.product(shapes, ((1, 1), (2, 1), (1, 2)), (False, True)):
        # Smaller tiles are for cluster split-K.
        if m * n >= 64 * 64 and not (pingpong and m > 128):
            kernel = type(like)(like.arch, like.mainloop, *persistent(like.product, cluster))
            yield deepest(kernel.resized(tile_m=m, tile_n=n, pingpong=pingpong), like.arch.shared_bytes)


def tcgen05_tiles(like: G) -> Iterator[G]:
    for m, n in itertools.product((64, 128, 256), range(32, 257, 32)):
        kernel = like.resized(tile_m=m, tile_n=n)
        # A narrower swizzle atom would make TMA fetch less than a cache line at a time.
        if kernel.mainloop.a.swizzle_bytes == kernel.mainloop.b.swizzle_bytes == 128:
            yield deepest(kernel, like.arch.shared_bytes)


def stream_k_tile(like: G, tokens: int, weights: int) -> G:
    loop = like.resized(tile_m=tokens, tile_n=weights, swap=True).mainloop
    return deepest(type(like)(like.arch, loop, *stream_k()), like.arch.shared_bytes)


def stream_k_tiles(like: G, tokens: Iterable[int], weights: Iterable[int]) -> Iterator[G]:
    return (stream_k_tile(like, *sizes) for sizes in itertools.product(tokens, weights))


def cluster_split_k_tiles(like: G, depths: tuple[int, ...]) -> Iterator[G]:
    widths = (64, 128) if like.layout[1] == "n" else (16, 32, 64, 96, 128)
    heights = (64, 128) if like.layout[0] == "t" else (16, 32, 64, 128)
    for m, n, k in itertools.product(heights, widths, depths):
        loop = like.resized(tile_m=m, tile_n=n, tile_k=k).mainloop
        kernel = type(like)(like.arch, loop, *cluster_split_k(like.product))
        yield deepest(kernel, like.arch.shared_bytes)
        halved = deepest(kernel, (like.arch.shared_bytes - RESERVED_SHARED_BYTES) // 2)
        if halved.blocks_per_sm == 2:
            yield halved
