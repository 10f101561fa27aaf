"""Attention's variants. Masks, sinks and the rest are chosen at run time, so there are few."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from tilewright.core.space import Group, Space
from tilewright.dtypes import BFLOAT16, FLOAT16
from tilewright.hardware import KIB, Arch
from tilewright.ops.attention.fma import FmaAttention
from tilewright.ops.attention.kernel import HEAD_DIMS, TensorCoreAttention
from tilewright.ops.attention.mma_sync import MmaSyncAttention
from tilewright.ops.attention.problem import MLA_HEADS, WIDEST_O
from tilewright.ops.attention.tcgen05 import Tcgen05Attention
from tilewright.ops.attention.wgmma import WgmmaAttention, WideWgmmaAttention

# Each table is by head size, and the first entry for a size ships with any workload.
# Rows, keys and stages. Under ping-pong the last warpgroup releases a stage well after the first, so a third
# stage pays wherever it fits.
WGMMA_TILES = {
    64: [(192, 128, 4), (128, 128, 4)],
    96: [(128, 128, 4)],
    128: [(128, 128, 3), (128, 128, 2), (128, 96, 3)],
    192: [(128, 128, 2)],
    256: [(128, 80, 2), (128, 64, 2)],
}
# Rows, keys and stages. TMEM has room for two tiles of queries only up to 128 columns of O.
TCGEN05_TILES = {
    64: (256, 128, 4),
    96: (256, 128, 3),
    128: (256, 128, 2),
    192: (256, 96, 2),
    256: (128, 64, 2),
}
# Rows, keys and warps. sm_80's first ones must also fit the 99 KiB of compute capability 8.6.
MMA_SYNC_TILES = {
    64: [(128, 64, 4), (64, 64, 4)],
    96: [(128, 64, 4)],
    128: [(128, 48, 4), (128, 32, 4), (64, 64, 4)],
    192: [(128, 32, 4)],
    256: [(128, 32, 8), (128, 64, 8), (64, 32, 4)],
}
# For wide heads: rows, keys, slots and warps. The first that fits ships. The last suits few heads best.
WIDE_MMA_SYNC_TILES = [(64, 32, 3, 8), (32, 16, 3, 4), (16, 16, 4, 4)]
# Decode pads a smaller head at no cost, since it waits for memory, and padding is not read.
DECODE_HEAD_DIMS = (64, 128, 256)
# Small enough that several single-warp blocks share an SM, each with three such tiles on their way.
DECODE_TILE_BYTES = 8 * KIB


def _both_dtypes(kernel: TensorCoreAttention) -> Group:
    return replace(kernel, dtype=BFLOAT16), replace(kernel, dtype=FLOAT16)


def _wide(arch: Arch) -> Sequence[TensorCoreAttention]:
    head_dim, _ = MLA_HEADS
    if arch.family == "wgmma":
        return [WideWgmmaAttention(arch, 64, 64, BFLOAT16, head_dim, stages=2)]
    kernels = (MmaSyncAttention(arch, m, n, BFLOAT16, head_dim, *rest) for m, n, *rest in WIDE_MMA_SYNC_TILES)
    return [kernel for kernel in kernels if kernel.shared_bytes <= arch.shared_bytes]


def _prefill(arch: Arch, head_dim: int) -> Sequence[TensorCoreAttention]:
    if head_dim not in MMA_SYNC_TILES:
        return _wide(arch)
    if arch.family == "wgmma":
        return [
            WgmmaAttention(arch, m, n, BFLOAT16, head_dim, stages) for m, n, stages in WGMMA_TILES[head_dim]
        ]
    if arch.family == "tcgen05":
        m, n, stages = TCGEN05_TILES[head_dim]
        # Its widest heads leave TMEM one geometry, so CONFIGS= can have mma.sync's there.
        others = _mma_sync(arch, head_dim) if head_dim == WIDEST_O else []
        return [Tcgen05Attention(arch, m, n, BFLOAT16, head_dim, stages), *others]
    return _mma_sync(arch, head_dim)


def _mma_sync(arch: Arch, head_dim: int) -> Sequence[TensorCoreAttention]:
    tiles = MMA_SYNC_TILES[head_dim]
    kernels = [MmaSyncAttention(arch, m, n, BFLOAT16, head_dim, 1, warps) for m, n, warps in tiles]
    # A scheduler needs a second warp to run during the first one's softmax.
    kernels.sort(key=lambda kernel: -kernel.resident_blocks(arch.shared_bytes) * kernel.warps)
    return kernels


def _decode(arch: Arch, head_dim: int) -> MmaSyncAttention:
    keys = DECODE_TILE_BYTES // (head_dim * BFLOAT16.size)
    return MmaSyncAttention(arch, 16, keys, BFLOAT16, head_dim, stages=2, warps=1)


def candidates(arch: Arch) -> Iterator[Group]:
    for head_dim in HEAD_DIMS:
        yield from map(_both_dtypes, _prefill(arch, head_dim))
    for head_dim in DECODE_HEAD_DIMS:
        yield _both_dtypes(replace(_decode(arch, head_dim), stages=3))


def baseline(arch: Arch) -> Iterator[Group]:
    for head_dim in HEAD_DIMS:
        yield _both_dtypes(_prefill(arch, head_dim)[0])
    for head_dim in DECODE_HEAD_DIMS:
        yield _both_dtypes(_decode(arch, head_dim))
    yield (FmaAttention(arch, 64, 32),)


SPACE = Space(candidates, baseline)
