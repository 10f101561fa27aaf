"""Attention's two chained products in Triton, without the softmax, so that small integers stay exact.

Import it in Triton's own environment.
"""

import triton
import triton.language as tl

from emulator.calibration.triton_matmul import describe


@triton.jit
def chained_products(q, k, v, out, keys, tile_m: tl.constexpr, tile_n: tl.constexpr, size: tl.constexpr):
    """On Blackwell the weights go back into tensor memory as A, and so does the rescaled output."""
    row = tl.program_id(0) * tile_m
    queries = q.load([row, 0])
    total = tl.zeros((tile_m, size), tl.float32)
    for key in range(0, keys, tile_n):
        scores = tl.dot(queries, k.load([key, 0]).T)
        weights = tl.clamp(scores, -1, 2).to(queries.dtype)
        total = tl.dot(
            weights, v.load([key, 0]), total * tl.where(tl.max(scores, 1) > 24, -1.0, 1.0)[:, None]
        )
    out.store([row, 0], total.to(out.dtype))


def attend(q, k, v, out, *, tile):
    (tile_m, tile_n), (queries, size) = tile, q.shape
    maps = [
        describe(array, rows, size) for array, rows in ((q, tile_m), (k, tile_n), (v, tile_n), (out, tile_m))
    ]
    return chained_products[(triton.cdiv(queries, tile_m),)](*maps, k.shape[0], *tile, size, num_stages=2)
