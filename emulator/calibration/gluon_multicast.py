"""A Gluon kernel in which two blocks share each TMA load. Import it in Triton's own environment."""

import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor


@gluon.jit
def multicast_copy(source, out, rows, columns, tile_rows: gl.constexpr, tile_columns: gl.constexpr):
    """Both blocks receive the whole tile, and each writes half of it out with ordinary stores."""
    first_row, first_column = gl.program_id(0) * tile_rows, gl.program_id(1) * tile_columns
    tile = gl.allocate_shared_memory(source.dtype, source.block_shape, source.layout)
    full = mbarrier.allocate_mbarrier()
    mbarrier.init(full, count=1)
    mbarrier.expect(full, source.nbytes_per_cta)
    tma.async_load(source, [first_row, first_column], full, tile, multicast=True)
    mbarrier.wait(full, phase=0)

    halves: gl.constexpr = gl.BlockedLayout([1, 4], [4, 8], [4, 1], [1, 0], cga_layout=[[1, 0]])
    row = first_row + gl.arange(0, tile_rows, gl.SliceLayout(1, halves))[:, None]
    column = first_column + gl.arange(0, tile_columns, gl.SliceLayout(0, halves))[None, :]
    gl.store(out + row * columns + column, tile.load(halves), (row < rows) & (column < columns))


def copy(source, out, *, tile):
    layout = gl.NVMMASharedLayout(128, 8 * source.dtype.itemsize, rank=2, cga_layout=[[0, 0]])
    rows, columns = source.shape
    grid = (triton.cdiv(rows, tile[0]), triton.cdiv(columns, tile[1]))
    described = TensorDescriptor.from_tensor(source, list(tile), layout)
    return multicast_copy[grid](described, out, rows, columns, *tile, num_ctas=2)
