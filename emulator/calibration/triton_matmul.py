"""A Triton matmul over tensor descriptors made on the host. Import it in Triton's own environment."""

import math

import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor


@triton.jit
def coordinates(matrix, row, column):
    batch = tl.program_id(2)
    if len(matrix.block_shape) == 4:
        return batch // matrix.shape[1], batch % matrix.shape[1], row, column
    elif len(matrix.block_shape) == 3:
        return batch, row, column
    else:
        return row, column


@triton.jit
def load_tile(matrix, row, column, rows: tl.constexpr, columns: tl.constexpr, transposed: tl.constexpr):
    if transposed:
        return load_tile(matrix, column, row, columns, rows, False).T
    else:
        return matrix.load(coordinates(matrix, row, column)).reshape(rows, columns)


@triton.jit
def tma_matmul(
    a,
    b,
    out,
    k,
    tile_m: tl.constexpr,
    tile_n: tl.constexpr,
    tile_k: tl.constexpr,
    transpose_a: tl.constexpr,
    transpose_b: tl.constexpr,
    accumulator: tl.constexpr,
):
    row = tl.program_id(0) * tile_m
    column = tl.program_id(1) * tile_n
    total = tl.zeros((tile_m, tile_n), accumulator)
    for step in range(0, k, tile_k):
        a_tile = load_tile(a, row, step, tile_m, tile_k, transpose_a)
        b_tile = load_tile(b, step, column, tile_k, tile_n, transpose_b)
        total = tl.dot(a_tile, b_tile, total, out_dtype=accumulator)
    out.store(coordinates(out, row, column), total.to(out.dtype).reshape(out.block_shape))


@triton.jit
def register_matmul(a, b, out, k, tile_m: tl.constexpr, tile_n: tl.constexpr, tile_k: tl.constexpr):
    """Arithmetic on A makes wgmma take it from registers, and a transposed result needs stmatrix.trans."""
    row = tl.program_id(0) * tile_m
    column = tl.program_id(1) * tile_n
    total = tl.zeros((tile_m, tile_n), tl.float32)
    for step in range(0, k, tile_k):
        a_tile = load_tile(a, row, step, tile_m, tile_k, False)
        total = tl.dot(a_tile + a_tile, load_tile(b, step, column, tile_k, tile_n, True), total)
    out.store([column, row], (total * 0.5).to(out.dtype).T)


@triton.jit
def specialised_matmul(a, b, out, k, tile_m: tl.constexpr, tile_n: tl.constexpr, tile_k: tl.constexpr):
    row = tl.program_id(0) * tile_m
    column = tl.program_id(1) * tile_n
    total = tl.zeros((tile_m, tile_n), tl.float32)
    for step in tl.range(0, k, tile_k, warp_specialize=True):
        total = tl.dot(a.load([row, step]), b.load([column, step]).T, total)
    out.store([row, column], total.to(out.dtype))


def describe(array, rows, columns, transposed=False, **options):
    box = [columns, rows] if transposed else [rows, columns]
    return TensorDescriptor.from_tensor(array, [1] * (len(array.shape) - 2) + box, **options)


def matmul(a, b, out, *, layout="nt", tile=(128, 256, 64), accumulator=tl.float32):
    """Launches out = a @ b, where a "t" in `layout` marks an operand that is stored transposed.

    The arrays may have one or two batch axes. Returns Triton's compiled kernel.
    """
    tile_m, tile_n, tile_k = tile
    transpose_a, transpose_b = layout[0] == "t", layout[1] == "t"
    *batch, m, n = out.shape
    grid = (triton.cdiv(m, tile_m), triton.cdiv(n, tile_n), math.prod(batch))
    return tma_matmul[grid](
        describe(a, tile_m, tile_k, transpose_a),
        describe(b, tile_k, tile_n, transpose_b),
        describe(out, tile_m, tile_n),
        a.shape[-2 if transpose_a else -1],
        tile_m,
        tile_n,
        tile_k,
        transpose_a,
        transpose_b,
        accumulator,
        num_warps=8 if tile_m > 64 else 4,
        num_stages=3,
    )


def matmul_in_specialised_warps(a, b, out, *, tile):
    """Launches out = a @ b.T, for arrays of rank 2. Returns Triton's compiled kernel."""
    tile_m, tile_n, tile_k = tile
    (m, k), (n, _) = a.shape, b.shape
    maps = describe(a, tile_m, tile_k), describe(b, tile_n, tile_k), describe(out, tile_m, tile_n)
    return specialised_matmul[triton.cdiv(m, tile_m), triton.cdiv(n, tile_n)](*maps, k, *tile)


def matmul_through_registers(a, b, out, *, tile):
    """Launches out = (a @ b.T).T, for arrays of rank 2."""
    tile_m, tile_n, tile_k = tile
    (m, k), (n, _) = a.shape, b.shape
    maps = describe(a, tile_m, tile_k), describe(b, tile_n, tile_k), describe(out, tile_n, tile_m)
    return register_matmul[triton.cdiv(m, tile_m), triton.cdiv(n, tile_n)](*maps, k, *tile)
