"""Triton kernels in which ordinary loads and stores meet TMA or the tensor cores in shared memory.

An emulator that swizzled wrongly, but alike for TMA and MMA, would still multiply correctly. Here Triton's
own address arithmetic is on one side, so the error would show.
"""

import triton
import triton.language as tl

from emulator.calibration.triton_matmul import describe


@triton.jit
def tile_pointers(matrix, row, column, m, n, rows: tl.constexpr, columns: tl.constexpr):
    """Pointers to a tile of this block's m x n matrix, and which of them lie inside it."""
    i = row + tl.arange(0, rows)[:, None]
    j = column + tl.arange(0, columns)[None, :]
    return matrix + (tl.program_id(2) * m + i) * n + j, (i < m) & (j < n)


@triton.jit
def tma_load_plain_store(source, target, m, n, rows: tl.constexpr, columns: tl.constexpr):
    row, column = tl.program_id(0) * rows, tl.program_id(1) * columns
    tile = source.load([tl.program_id(2), row, column]).reshape(rows, columns)
    pointers, inside = tile_pointers(target, row, column, m, n, rows, columns)
    tl.store(pointers, tile, inside)


@triton.jit
def plain_load_tma_store(source, target, m, n, rows: tl.constexpr, columns: tl.constexpr):
    row, column = tl.program_id(0) * rows, tl.program_id(1) * columns
    pointers, inside = tile_pointers(source, row, column, m, n, rows, columns)
    target.store([tl.program_id(2), row, column], tl.load(pointers, inside).reshape(1, rows, columns))


def copy(source, target, *, tma, tile, **map_options):
    """Copies a rank-3 array, with TMA on the "load" or on the "store" side."""
    batch, m, n = source.shape
    grid = (triton.cdiv(m, tile[0]), triton.cdiv(n, tile[1]), batch)
    if tma == "load":
        return tma_load_plain_store[grid](describe(source, *tile, **map_options), target, m, n, *tile)
    return plain_load_tma_store[grid](source, describe(target, *tile), m, n, *tile)


@triton.jit
def sine(angles, out, count: tl.constexpr):
    index = tl.arange(0, count)
    tl.store(out + index, tl.sin(tl.load(angles + index)))


@triton.jit
def load_tile(matrix, row, column, m, n, rows: tl.constexpr, columns: tl.constexpr, transposed: tl.constexpr):
    if transposed:
        return load_tile(matrix, column, row, n, m, columns, rows, False).T
    else:
        pointers, inside = tile_pointers(matrix, row, column, m, n, rows, columns)
        return tl.load(pointers, inside, other=0.0)


@triton.jit
def plain_matmul(
    a,
    b,
    out,
    m,
    n,
    k,
    tile_m: tl.constexpr,
    tile_n: tl.constexpr,
    tile_k: tl.constexpr,
    transpose_a: tl.constexpr,
    transpose_b: tl.constexpr,
):
    row, column = tl.program_id(0) * tile_m, tl.program_id(1) * tile_n
    total = tl.zeros((tile_m, tile_n), tl.float32)
    for step in range(0, k, tile_k):
        a_tile = load_tile(a, row, step, m, k, tile_m, tile_k, transpose_a)
        b_tile = load_tile(b, step, column, k, n, tile_k, tile_n, transpose_b)
        total = tl.dot(a_tile, b_tile, total)
    pointers, inside = tile_pointers(out, row, column, m, n, tile_m, tile_n)
    tl.store(pointers, total, inside)


def matmul(a, b, out, *, layout, tile, stages):
    """As triton_matmul.matmul, without TMA. One stage fills shared memory by stores, more by cp.async."""
    transpose_a, transpose_b = layout[0] == "t", layout[1] == "t"
    *batch, m, n = out.shape
    k = a.shape[-2 if transpose_a else -1]
    grid = (triton.cdiv(m, tile[0]), triton.cdiv(n, tile[1]), *batch)
    return plain_matmul[grid](a, b, out, m, n, k, *tile, transpose_a, transpose_b, num_stages=stages)
