"""A Triton matmul over tensor descriptors, which become TMA where the GPU has it. It needs no torch."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor


class Tiling(NamedTuple):
    tile_m: int
    tile_n: int
    k_bytes: int
    warps: int
    stages: int


_WIDE, _SQUARE = Tiling(128, 256, 128, 8, 3), Tiling(128, 128, 128, 4, 4)
_SMALL, _FLAT = Tiling(64, 64, 256, 4, 5), Tiling(64, 128, 128, 4, 4)
# What is tried on a problem of up to so many rows. Each tiling compiles once for a dtype and a layout. Each
# list has one that fits in 99 KiB of shared memory.
TILINGS = {
    32: (Tiling(16, 32, 512, 4, 4), Tiling(32, 64, 256, 4, 5), _SMALL),
    256: (_SMALL, _FLAT, _SQUARE),
    math.inf: (_WIDE, _SQUARE, _FLAT),
}


# Triton reads annotations as its own, and would compile again for every size that it specialised on.
@triton.jit(do_not_specialize=["rows", "cols", "k"])  # type: ignore[untyped-decorator]
def kernel(  # type: ignore[no-untyped-def]
    a,
    b,
    out,
    rows,
    cols,
    k,
    tile_m: tl.constexpr,
    tile_n: tl.constexpr,
    tile_k: tl.constexpr,
    a_transposed: tl.constexpr,
    b_transposed: tl.constexpr,
):
    # Down a band of eight rows of tiles and then along it, so that a wave shares its operands in L2.
    tile, batch = tl.program_id(0), tl.program_id(1)
    band, within = tile // (8 * cols), tile % (8 * cols)
    height = tl.minimum(rows - 8 * band, 8)
    row, col = (8 * band + within % height) * tile_m, within // height * tile_n

    total = tl.zeros((tile_m, tile_n), tl.float32)
    for step in range(0, k, tile_k):
        if a_transposed:
            left = a.load([batch, step, row]).reshape(tile_k, tile_m).T
        else:
            left = a.load([batch, row, step]).reshape(tile_m, tile_k)
        if b_transposed:
            right = b.load([batch, col, step]).reshape(tile_n, tile_k).T
        else:
            right = b.load([batch, step, col]).reshape(tile_k, tile_n)
        total = tl.dot(left, right, total, input_precision="tf32")
    out.store([batch, row, col], total.to(out.dtype).reshape(1, tile_m, tile_n))


def tilings_for(m: int) -> tuple[Tiling, ...]:
    return next(tilings for most_rows, tilings in TILINGS.items() if m <= most_rows)


def prepare(a: Any, b: Any, out: Any, layout: str, size: int, tiling: Tiling) -> Callable[[], Any]:
    """The arrays have three axes, and are as they are stored. `size` is that of an operand's element."""
    tile_m, tile_n, tile_k = tiling.tile_m, tiling.tile_n, tiling.k_bytes // size
    a_transposed, b_transposed = (mark == "t" for mark in layout)
    (batch, m, n), k = out.shape, a.shape[1 if a_transposed else 2]
    rows, cols = triton.cdiv(m, tile_m), triton.cdiv(n, tile_n)
    maps = (
        TensorDescriptor.from_tensor(a, [1, tile_k, tile_m] if a_transposed else [1, tile_m, tile_k]),
        TensorDescriptor.from_tensor(b, [1, tile_n, tile_k] if b_transposed else [1, tile_k, tile_n]),
        TensorDescriptor.from_tensor(out, [1, tile_m, tile_n]),
    )
    constants = (tile_m, tile_n, tile_k, a_transposed, b_transposed)
    tuning = {"num_warps": tiling.warps, "num_stages": tiling.stages}
    return lambda: kernel[rows * cols, batch](*maps, rows, cols, k, *constants, **tuning)
