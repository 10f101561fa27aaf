"""A Gluon matmul on tcgen05, in forms that `tl.dot` does not choose. Import it in Triton's environment."""

import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import blackwell
from triton.experimental.gluon.language.nvidia.blackwell import TensorMemoryLayout, mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor


@gluon.jit
def tensor_memory_matmul(
    a,
    b,
    out,
    m,
    n,
    k,
    total_layout: gl.constexpr,
    a_layout: gl.constexpr,
    move: gl.constexpr,
    transpose_a: gl.constexpr,
    transpose_b: gl.constexpr,
    multicast: gl.constexpr,
):
    """The accumulators start as each element's own index, so a store that misplaces one shows."""
    a_tile = gl.allocate_shared_memory(a.dtype, a.block_shape, a.layout)
    b_tile = gl.allocate_shared_memory(b.dtype, b.block_shape, b.layout)
    left = a_tile.permute((1, 0)) if transpose_a else a_tile
    right = b_tile.permute((1, 0)) if transpose_b else b_tile
    tile_m: gl.constexpr = left.shape[0]
    tile_n: gl.constexpr = right.shape[1]
    first_row, first_column = gl.program_id(0) * tile_m, gl.program_id(1) * tile_n

    total = blackwell.allocate_tensor_memory(gl.float32, [tile_m, tile_n], total_layout)
    registers: gl.constexpr = total.get_reg_layout(instr_variant=move)
    row = first_row + gl.arange(0, tile_m, gl.SliceLayout(1, registers))[:, None]
    column = first_column + gl.arange(0, tile_n, gl.SliceLayout(0, registers))[None, :]
    index = row * n + column
    total.store(index.to(gl.float32))

    full, done = mbarrier.allocate_mbarrier(two_ctas=total_layout.two_ctas), mbarrier.allocate_mbarrier()
    mbarrier.init(full, count=1)
    mbarrier.init(
        done, count=blackwell.tcgen05_mma_barrier_count([left, right], multicast, total_layout.two_ctas)
    )
    phase = 0
    for step in range(0, k, left.shape[1]):
        mbarrier.expect(full, a.nbytes_per_cta + b.nbytes_per_cta)
        tma.async_load(a, [step, first_row] if transpose_a else [first_row, step], full, a_tile)
        b_corner = [first_column, step] if transpose_b else [step, first_column]
        tma.async_load(b, b_corner, full, b_tile, multicast=multicast)
        mbarrier.wait(full, phase, deps=[a_tile, b_tile])
        if a_layout is None:
            blackwell.tcgen05_mma(left, right, total, multicast=multicast, mbarriers=[done])
        else:
            cells = blackwell.allocate_tensor_memory(a.dtype, left.shape, a_layout)
            blackwell.cluster.barrier()  # only the even block has waited for the loads
            cells.store(left.load(cells.get_reg_layout(instr_variant=move)))
            blackwell.cluster.barrier()
            blackwell.tcgen05_mma(cells, right, total, mbarriers=[done])
        mbarrier.wait(done, phase, deps=[a_tile, b_tile])
        phase ^= 1
    gl.store(out + index, (total.load(registers) - index).to(out.dtype.element_ty), (row < m) & (column < n))


def describe(array, shape, split, transposed):
    """`split` says, for each bit of a block's rank, along which axis it moves its part of the tile."""
    if transposed:
        shape, split = shape[::-1], [axes[::-1] for axes in split]
    width = shape[1] * array.dtype.itemsize // (1 + max((axes[1] for axes in split), default=0))
    layout = gl.NVMMASharedLayout(min(width, 128), 8 * array.dtype.itemsize, rank=2, cga_layout=split)
    return TensorDescriptor.from_tensor(array, shape, layout)


def matmul(a, b, out, *, layout, tile, blocks, move, a_in_tensor_memory):
    """Launches out = a @ b on clusters of 1, 2 or 4 blocks. Two are a pair, and two pairs share their B."""
    (tile_m, tile_n, tile_k), (m, n) = tile, out.shape
    transpose_a, transpose_b = layout[0] == "t", layout[1] == "t"
    bits = blocks.bit_length() - 1
    by_rows, by_columns = [[1, 0], [2, 0]][:bits], [[0, 1], [0, 0]][:bits]

    def cells(columns):
        return TensorMemoryLayout((tile_m // blocks, columns), 1, by_rows, two_ctas=blocks > 1)

    return tensor_memory_matmul[triton.cdiv(m, tile_m), triton.cdiv(n, tile_n)](
        describe(a, [tile_m, tile_k], by_rows, transpose_a),
        describe(b, [tile_k, tile_n], by_columns, transpose_b),
        out,
        m,
        n,
        a.shape[0 if transpose_a else 1],
        cells(tile_n),
        cells(tile_k) if a_in_tensor_memory else None,
        move,
        transpose_a,
        transpose_b,
        blocks > 2,
        num_ctas=blocks,
    )
