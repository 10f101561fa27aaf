"""Batches of matrices, as kernels see them, and the folding of any number of batch axes into two."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tilewright.core.arguments import Address, Arguments, FloatType, Int64
from tilewright.core.layout import WIDEST_ALIGNMENT, alignment_of
from tilewright.core.lowering import Operand, Output
from tilewright.core.quantized import Quantized
from tilewright.core.sizes import gcd
from tilewright.dtypes import DType
from tilewright.errors import ShapeError


class Axis(NamedTuple):
    """An axis of the iteration, with each array's stride along it; 0 where an array is broadcast."""

    size: int
    strides: tuple[int, ...]


class Matrices(NamedTuple):
    """Strides are in elements; that of an axis of size 1 is 0."""

    name: str
    address: Address
    alignment: int
    dtype: DType
    rows: int
    cols: int
    row_stride: int
    col_stride: int
    batch_strides: tuple[int, int] = (0, 0)  # inner, outer

    @property
    def transposed(self) -> Matrices:
        name, address, alignment, dtype, rows, cols, row_stride, col_stride, batch_strides = self
        return Matrices(name, address, alignment, dtype, cols, rows, col_stride, row_stride, batch_strides)

    @property
    def byte_strides(self) -> tuple[Int64, Int64, Int64, Int64]:
        """Of rows, columns, and the inner and outer batch axes."""
        size, (inner, outer) = self.dtype.size, self.batch_strides
        row, col = self.row_stride, self.col_stride
        return Int64(row * size), Int64(col * size), Int64(inner * size), Int64(outer * size)

    @property
    def is_row_major(self) -> bool:
        return self.cols <= 1 or self.col_stride == 1

    @property
    def row_alignment(self) -> int:
        """Of the start of every row of every matrix, in bytes."""
        size, (inner, outer) = self.dtype.size, self.batch_strides
        return gcd(WIDEST_ALIGNMENT, self.alignment, self.row_stride * size, inner * size, outer * size)

    @property
    def has_vectors(self) -> bool:
        """Whether a kernel may move 16 bytes at a time, from the start of any row on."""
        return self.is_row_major and self.row_alignment >= WIDEST_ALIGNMENT

    def distinct(self, batches: tuple[int, int]) -> tuple[int, int]:
        """How many different matrices there are along each batch axis."""
        return batches[0] if self.batch_strides[0] else 1, batches[1] if self.batch_strides[1] else 1

    def nbytes(self, batches: tuple[int, int]) -> int:
        inner, outer = self.distinct(batches)
        if isinstance(self.dtype, Quantized):
            return inner * outer * self.dtype.matrix_bytes
        return inner * outer * self.rows * self.cols * self.dtype.size

    @property
    def layout_key(self) -> str:
        """Major and alignment, with a letter for each batch axis that it has: `row16`, `col2`, `row16i`."""
        if isinstance(self.dtype, Quantized):
            return self.dtype.key
        batched = "".join(letter for letter, stride in zip("io", self.batch_strides, strict=True) if stride)
        for major, view in (("row", self), ("col", self.transposed)):
            if view.is_row_major:
                return f"{major}{view.row_alignment}{batched}"
        return f"strided{batched}"


@dataclass(frozen=True)
class Strided(Arguments):
    """Matrices, as a kernel that computes its own addresses takes them."""

    address: Address
    row_bytes: Int64
    col_bytes: Int64
    inner_bytes: Int64
    outer_bytes: Int64

    @staticmethod
    def of(matrices: Matrices) -> Strided:
        return Strided(matrices.address, *matrices.byte_strides)


@dataclass(frozen=True)
class StridedFloats(Strided):
    """The same, of a floating-point type that the kernel learns at run time."""

    type: FloatType

    @staticmethod
    def of(matrices: Matrices) -> StridedFloats:
        return StridedFloats(matrices.address, *matrices.byte_strides, FloatType.of(matrices.dtype))


def broadcast_shape(first: Sequence[int], second: Sequence[int], what: str) -> tuple[int, ...]:
    pairs = list(itertools.zip_longest(reversed(first), reversed(second), fillvalue=1))
    if any(x != y and 1 not in (x, y) for x, y in pairs):
        raise ShapeError(f"{what}, {tuple(first)} and {tuple(second)}, must be equal or 1 along each axis")
    return tuple(y if x == 1 else x for x, y in reversed(pairs))


def broadcast_strides(shape: Sequence[int], strides: Sequence[int], ndim: int) -> tuple[int, ...]:
    kept = (0 if size == 1 else stride for size, stride in zip(shape, strides, strict=True))
    return (*[0] * (ndim - len(shape)), *kept)


def try_merging(outer: Axis, inner: Axis) -> Axis | None:
    """One axis that walks both, if every array's strides allow it."""
    if inner.size == 1:
        return outer
    if outer.size == 1 or all(o == i * inner.size for o, i in zip(outer.strides, inner.strides, strict=True)):
        return Axis(outer.size * inner.size, inner.strides)
    return None


def merge_axes(axes: Sequence[Axis]) -> list[Axis]:
    """The fewest axes that visit the same elements, innermost first by the last array's strides."""
    merged: list[Axis] = []
    for axis in sorted((axis for axis in axes if axis.size != 1), key=lambda axis: abs(axis.strides[-1])):
        if merged and (both := try_merging(axis, merged[-1])):
            merged[-1] = both
        else:
            merged.append(axis)
    return merged


def _longest(axes: Sequence[Axis], count: int, arrays: int) -> tuple[list[Axis], list[Axis]]:
    """That many axes in their own order, made up with axes of size 1; and the rest."""
    if len(axes) <= count:  # comparing their sizes would cut a range in two
        return [*axes, *[Axis(1, (0,) * arrays)] * (count - len(axes))], []
    chosen = sorted(sorted(range(len(axes)), key=lambda index: -axes[index].size)[:count])
    return [axes[at] for at in chosen], [axis for at, axis in enumerate(axes) if at not in chosen]


def kernel_batches(
    axes: Sequence[Axis], operands: Sequence[Operand | None], out: Output, count: int = 2
) -> tuple[list[Axis], list[Any]]:
    """The longest axes, which go to the kernel, and the operands. The launcher walks the other axes."""
    kept, rest = _longest(axes, count, len(operands))
    return kept, out.repeating(rest, operands)


def split_batches(axes: Sequence[Axis], arrays: int) -> tuple[Axis, Axis, Iterator[tuple[int, ...]]]:
    """For a lowering that makes a problem at each point of the other axes: each array's offset there."""
    (inner, outer), rest = _longest(axes, 2, arrays)
    offsets = (
        tuple(
            sum(at * axis.strides[array] for at, axis in zip(point, rest, strict=True))
            for array in range(arrays)
        )
        for point in itertools.product(*(range(axis.size) for axis in rest))
    )
    return inner, outer, offsets


def matrices_of(operand: Operand, index: int, offset: int, axes: tuple[Axis, Axis, Axis, Axis]) -> Matrices:
    """The operand along `axes` (rows, columns, inner and outer batch), whose strides it has at `index`."""
    dtype, byte_offset = operand.layout.dtype, offset * operand.layout.dtype.size
    row_stride, col_stride, inner, outer = (axis.strides[index] if axis.size > 1 else 0 for axis in axes)
    return Matrices(
        operand.name,
        Address(operand.slot, byte_offset),
        alignment_of(operand.layout.alignment, byte_offset),
        dtype,
        axes[0].size,
        axes[1].size,
        row_stride,
        col_stride,
        (inner, outer),
    )


def as_matrices(operand: Operand, batch_axis: int = 1) -> Matrices:
    """A vector is one column; of three axes, one is the batch."""
    layout = operand.layout
    axes = list(zip(layout.shape, broadcast_strides(layout.shape, layout.strides, 0), strict=True))
    _, batch_stride = axes.pop(batch_axis) if len(axes) == 3 else (1, 0)
    (rows, row_stride), (cols, col_stride), *_ = *axes, (1, 0), (1, 0)
    place = operand.name, Address(operand.slot), layout.alignment
    return Matrices(*place, layout.dtype, rows, cols, row_stride, col_stride, (batch_stride, 0))


def leading_axes(
    operands: Sequence[Operand], out: Output, count: int = 3
) -> tuple[list[Matrices], tuple[int, int]]:
    """Of arrays that agree in all axes but their last: each as matrices, and the sizes of their batch axes.

    The longest merged axis is the rows. The kernel gets `count` such axes, and the launcher walks the rest.
    """
    arrays, layouts = len(operands), [operand.layout for operand in operands]
    sizes = enumerate(layouts[0].shape[:-1])
    axes = merge_axes([Axis(size, tuple(one.strides[at] for one in layouts)) for at, size in sizes])
    kept, operands = kernel_batches(axes, operands, out, count)
    rows, inner, outer, *_ = *sorted(kept, key=lambda axis: -axis.size), *[Axis(1, (0,) * arrays)] * 2
    cols = (Axis(one.shape[-1], (one.strides[-1],) * arrays) for one in layouts)
    matrices = [matrices_of(operands[at], at, 0, (rows, col, inner, outer)) for at, col in enumerate(cols)]
    return matrices, (inner.size, outer.size)


def by_head(operand: Operand) -> Matrices:
    """Of `[tokens, heads, cols]`, or of pages of those."""
    name, slot, layout = operand
    page, row, head, col = broadcast_strides(layout.shape, layout.strides, 4)
    rows, _, cols = layout.shape[-3:]
    return Matrices(name, Address(slot), layout.alignment, layout.dtype, rows, cols, row, col, (head, page))
