"""A Triton matmul over tensor descriptors, which become TMA where the GPU has it. It needs no torch."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor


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


def prepare(
    a: Any, b: Any, out: Any, *, layout: str, size: int, precision: str, wide: bool
) -> Callable[[], Any]:
    """The arrays have three axes, and are as they are stored. `size` is that of an element."""
    if size == 4 and precision == "strict":
        raise NotImplementedError("it is written for tensor cores")
    tile_m, tile_n, tile_k = (128, 512 // size, 128 // size) if wide else (64, 64, 256 // size)
    a_transposed, b_transposed = (mark == "t" for mark in layout)
    (batch, m, n), k = out.shape, a.shape[1 if a_transposed else 2]
    rows, cols = triton.cdiv(m, tile_m), triton.cdiv(n, tile_n)
    maps = (
        TensorDescriptor.from_tensor(a, [1, tile_k, tile_m] if a_transposed else [1, tile_m, tile_k]),
        TensorDescriptor.from_tensor(b, [1, tile_n, tile_k] if b_transposed else [1, tile_k, tile_n]),
        TensorDescriptor.from_tensor(out, [1, tile_m, tile_n]),
    )
    constants = (tile_m, tile_n, tile_k, a_transposed, b_transposed)
    tuning = {"num_warps": 8, "num_stages": 3} if wide else {"num_warps": 4, "num_stages": 5}
    return lambda: kernel[rows * cols, batch](*maps, rows, cols, k, *constants, **tuning)
