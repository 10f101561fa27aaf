"""A tile in shared memory decides its swizzle, its size and its tensor map."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from tilewright.core.arguments import MapSpec
from tilewright.core.map_rules import ALIGNMENT, MAX_BOX, STRIDE_LIMIT
from tilewright.core.matrices import Matrices
from tilewright.core.sizes import cached, largest, smallest
from tilewright.dtypes import DType

WARP_THREADS = 32
WARPGROUP_THREADS, WARPGROUP_WARPS = 128, 4
BARRIER_BYTES = 8
# The widest load, store or cp.async of one thread.
VECTOR_BYTES = 16
TMA_ALIGNMENT, TMA_MAX_BOX = ALIGNMENT, MAX_BOX


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


@dataclass(frozen=True)
class Tile:
    """Row-major, in swizzle atoms side by side: SharedTile in tile.cuh."""

    dtype: DType
    rows: int
    cols: int

    @property
    def nbytes(self) -> int:
        return self.rows * self.cols * self.dtype.bits // 8

    @property
    def swizzle_bytes(self) -> int:
        """The widest that divides a row, or 0 if none does."""
        return next((width for width in (128, 64, 32) if self.cols * self.dtype.bits % (8 * width) == 0), 0)

    @property
    def atom_cols(self) -> int:
        return 8 * self.swizzle_bytes // self.dtype.bits

    def violations(self, slices: int = 1) -> Iterator[str]:
        if not self.swizzle_bytes:
            yield f"a row of {self.cols} {self.dtype} is not a multiple of the narrowest swizzle, 32 B"
        if self.rows % (8 * slices):
            yield f"{self.rows} rows do not make {slices} slice(s) of whole 8-row swizzle patterns"
        if self.rows > TMA_MAX_BOX * slices:
            yield f"a TMA box has at most {TMA_MAX_BOX} rows, not {self.rows // slices}"

    def tensor_map(self, source: Matrices, batches: tuple[int, int], slices: int = 1) -> MapSpec:
        """A box is one slice of one swizzle atom."""
        return box_map(source, batches, self.rows // slices, self.atom_cols, self.swizzle_bytes)


@dataclass(frozen=True)
class OperandTile(Tile):
    """A tile of A [m, k] or B [n, k]. Unless it is K-major, it holds the transpose."""

    k_major: bool

    @classmethod
    def of(cls, dtype: DType, mn: int, k: int, k_major: bool) -> OperandTile:
        return cls(dtype, mn, k, True) if k_major else cls(dtype, k, mn, False)

    def stored(self, operand: Matrices) -> Matrices:
        return operand if self.k_major else operand.transposed

    def tensor_map(self, source: Matrices, batches: tuple[int, int], slices: int = 1) -> MapSpec:
        spec = super().tensor_map(source, batches, slices)
        # Only tcgen05 takes transposed float32 from TMA, and only with this swizzle.
        return spec if self.k_major or self.dtype.size < 4 else spec._replace(swizzle_atom_bytes=32)


def box_map(
    source: Matrices, batches: tuple[int, int], rows: int, cols: int, swizzle_bytes: int = 0
) -> MapSpec:
    """A tensor map whose boxes are that many rows and columns of one matrix."""
    size = source.dtype.size
    extents = (source.cols, source.rows, *source.distinct(batches))
    strides = [stride * size for stride in (source.row_stride, *source.batch_strides)]
    # An axis of one element still needs a stride that the driver accepts.
    spare = largest(*strides, round_up(source.cols * size, TMA_ALIGNMENT))
    byte_strides = tuple(stride or spare for stride in strides)
    return MapSpec(source.address, size, extents, byte_strides, (cols, rows, 1, 1), swizzle_bytes)


@cached
def tma_refusals(stored: Matrices) -> tuple[str, ...]:
    """Why no tensor map can describe these matrices, row by row. Every variant asks about the same few."""
    return tuple(_tma_refusals(stored))


def _tma_refusals(stored: Matrices) -> Iterator[str]:
    strides = (stored.row_stride, *stored.batch_strides)
    if not stored.is_row_major:
        yield f"{stored.name} has a stride of {stored.col_stride} where the kernel needs 1"
    elif stored.row_alignment < TMA_ALIGNMENT:
        yield (
            f"{stored.name} has rows that start on multiples of {stored.row_alignment} bytes, "
            f"and TMA needs {TMA_ALIGNMENT}: pad its rows"
        )
    elif stored.cols == 0 or stored.rows == 0:
        yield f"{stored.name} is empty, and a tensor map cannot be"
    elif smallest(*strides) < 0 or (stored.rows > 1 and stored.row_stride < stored.cols):
        yield f"{stored.name} runs backwards or repeats its rows: make it contiguous"
    elif largest(*strides) * stored.dtype.size >= STRIDE_LIMIT:
        yield f"{stored.name} has a stride of 2^40 bytes or more"
