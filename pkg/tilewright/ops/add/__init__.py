"""tw.add."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from tilewright.config import Config
from tilewright.core import matrices
from tilewright.core.hints import AnyArray, ArrayLike, StreamLike
from tilewright.core.layout import WIDEST_ALIGNMENT
from tilewright.core.lowering import Operand, Output, Result
from tilewright.core.matrices import Axis, Matrices
from tilewright.core.nominal import with_nominal_rows
from tilewright.core.sizes import nominal_size
from tilewright.core.tile import ceil_div
from tilewright.dtypes import FLOAT_DTYPES
from tilewright.errors import ShapeError, UnsupportedError
from tilewright.runtime.op import Op

# Kernels number their elements in 31 bits, and a last block reaches past the end.
MAX_ELEMENTS = 1 << 30

# Rows, columns, inner and outer batch; and each array's offset, in elements.
Piece = tuple[tuple[Axis, ...], tuple[int, ...]]


def add(
    a: ArrayLike,
    b: ArrayLike,
    *,
    out: ArrayLike | None = None,
    config: Config | None = None,
    stream: StreamLike = None,
) -> AnyArray:
    """Computes `a + b`, element by element and without broadcasting.

    Args:
        a: An array of any shape and strides, in float16, bfloat16 or float32.
        b: An array of the same shape and dtype.
        out: An array of the result's shape and dtype to write to. It may be the very same view as `a`
            or `b`, but must not otherwise overlap them.
        config: Limits on which kernel may take the call.
        stream: Where to queue the launch; by default the current stream of the operands' framework.

    Returns:
        The sum, in `out` or else in a new array of the operands' kind.

    Raises:
        ShapeError: The shapes or dtypes differ.
        UnsupportedError: No kernel in this wheel takes these dtypes or this `config` on this GPU.
        DriverError: There is no usable GPU, or the driver failed.

    Example:
        >>> x = tw.asarray([1, 2, 3], "float32")
        >>> tw.add(x, x, out=x).numpy().tolist()
        [2.0, 4.0, 6.0]
    """
    return ADD.run((a, b), (config,), out, stream)


@dataclass(frozen=True)
class AddProblem:
    """c = a + b. A row runs along the axis on which c's elements lie closest."""

    a: Matrices
    b: Matrices
    c: Matrices
    batches: tuple[int, int]  # inner, outer
    width: int = 1  # of the caller's own rows, any number of which may have merged into one

    batch_invariant = True  # whatever the config

    @property
    def op(self) -> str:
        return "add"

    def nominal(self, tile_m: int) -> AddProblem:
        if self.c.rows > 1:
            return with_nominal_rows(self, tile_m)
        cols = nominal_size(ceil_div(self.c.cols, self.width)) * self.width
        a, b, c = (array._replace(cols=cols) for array in self.arrays)
        return replace(self, a=a, b=b, c=c)

    @property
    def arrays(self) -> tuple[Matrices, Matrices, Matrices]:
        return self.a, self.b, self.c

    @property
    def flops(self) -> int:
        return math.prod(self.batches) * self.c.rows * self.c.cols

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes(self.batches) for array in self.arrays)

    @property
    def key(self) -> str:
        return (
            f"add {self.c.dtype} {math.prod(self.batches)}x{self.c.rows}x{self.c.cols} "
            f"a={self.a.layout_key} b={self.b.layout_key} c={self.c.layout_key}"
        )


def _results(a: Operand) -> list[Result]:
    return [Result(a.layout.dtype, a.layout.shape)]


def _lower(a: Operand, b: Operand, out: Output) -> list[AddProblem]:
    dtype, shape = a.layout.dtype, a.layout.shape
    if shape != b.layout.shape:
        raise ShapeError(f"a is {shape} and b is {b.layout.shape}; their shapes must be equal")
    if dtype is not b.layout.dtype:
        raise ShapeError(f"a is {dtype} and b is {b.layout.dtype}; convert one to match")
    if dtype not in FLOAT_DTYPES:
        raise UnsupportedError(f"a is {dtype}; it must be {' or '.join(map(str, FLOAT_DTYPES))}")
    (c,) = out.results
    if c.layout.size == 0:
        return []

    strides = zip(a.layout.strides, b.layout.strides, c.layout.strides, strict=True)
    axes = matrices.merge_axes(list(map(Axis, shape, strides)))
    unit = Axis(1, (0, 0, 0))
    cols, rows, *_ = [*axes, unit, unit]
    (inner, outer), operands = matrices.kernel_batches(axes[2:], (a, b, c), out)
    width = shape[-1] if len(shape) > 1 else 1

    def problem(axes: Any, offsets: tuple[int, ...]) -> AddProblem:
        first, second, result = (
            matrices.matrices_of(operand, index, offsets[index], axes)
            for index, operand in enumerate(operands)
        )
        return AddProblem(first, second, result, batches=(axes[2].size, axes[3].size), width=width)

    return [problem(*piece) for piece in _pieces((rows, cols, inner, outer), (0, 0, 0))]


def _pieces(axes: tuple[Axis, ...], offsets: tuple[int, ...]) -> Iterator[Piece]:
    """Halves the longest axis until each piece is small enough, at places that keep the alignment."""
    if math.prod(axis.size for axis in axes) <= MAX_ELEMENTS:
        yield axes, offsets
        return
    index = max(range(len(axes)), key=lambda index: axes[index].size)
    size, strides = axes[index]
    half = size // 2 // WIDEST_ALIGNMENT * WIDEST_ALIGNMENT
    for start, length in ((0, half), (half, size - half)):
        moved = tuple(offset + start * stride for offset, stride in zip(offsets, strides, strict=True))
        yield from _pieces((*axes[:index], Axis(length, strides), *axes[index + 1 :]), moved)


ADD = Op(add, _lower, _results, elementwise=True)
