"""NumPy's basic indexing and reshaping, on a layout."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any

from tilewright.core.layout import Layout
from tilewright.errors import ShapeError

_WHOLE_AXIS = slice(None)


def select(layout: Layout, index: object) -> tuple[Layout, int]:
    """The view's layout, and its offset in bytes."""
    axes = zip(layout.shape, layout.strides, strict=True)
    shape, strides, offset = [], [], 0
    for item in _one_item_per_axis(index, layout.shape):
        if item is None:
            shape.append(1)
            strides.append(0)
            continue
        size, stride = next(axes)
        if isinstance(item, slice):
            chosen = range(size)[item]
            shape.append(len(chosen))
            # A step that is never taken may be too large for a stride.
            strides.append(stride * chosen.step if len(chosen) > 1 else stride)
            offset += stride * chosen.start
        else:
            offset += stride * _position(item, size)
    view = Layout(layout.dtype, tuple(shape), tuple(strides))
    return view, offset * layout.dtype.size if view.size else 0


def _one_item_per_axis(index: object, shape: tuple[int, ...]) -> tuple[Any, ...]:
    """With `...` spelled out, and with a None for each new axis."""
    items = index if isinstance(index, tuple) else (index,)
    unnamed = len(shape) - sum(item is not None and item is not Ellipsis for item in items)
    ellipses = [position for position, item in enumerate(items) if item is Ellipsis]
    if unnamed < 0 or len(ellipses) > 1:
        raise IndexError(f"index {index} does not fit shape {shape}")
    gap = ellipses[0] if ellipses else len(items)
    return (*items[:gap], *[_WHOLE_AXIS] * unnamed, *items[gap + 1 :])


def _position(item: Any, size: int) -> int:
    # To NumPy, a boolean or an array is no position: it selects a copy.
    is_advanced = type(item).__name__.startswith("bool") or getattr(item, "ndim", 0) > 0
    if is_advanced or not hasattr(item, "__index__"):
        raise IndexError(f"a tw.Tensor is indexed by integers, slices, None and ..., not by {item!r}")
    position = operator.index(item)
    if not -size <= position < size:
        raise IndexError(f"index {position} is outside an axis of size {size}")
    return position % size


def reshape(layout: Layout, given: Sequence[Any]) -> Layout:
    shape = _resolved(given, layout)
    if layout.size == 0:
        return Layout.dense(layout.dtype, shape)
    # From the last axis back, each new one takes its elements from a run of old ones that step evenly.
    old = [axis for axis in zip(layout.shape, layout.strides, strict=True) if axis[0] != 1]
    left, stride, strides = 1, 1, []
    for size in reversed(shape):
        if left == 1 and size > 1:
            left, stride = old.pop()
        while left % size:
            outer, outer_stride = old.pop()
            if outer_stride != left * stride:
                raise ShapeError(f"shape {shape} cannot be a view of {layout}, and reshape never copies")
            left *= outer
        strides.append(stride)
        left, stride = left // size, stride * size
    return Layout(layout.dtype, shape, tuple(reversed(strides)))


def _resolved(given: Sequence[Any], layout: Layout) -> tuple[int, ...]:
    try:
        sizes = tuple(map(operator.index, given))
    except TypeError:
        raise ShapeError(f"shape is {tuple(given)!r}; its sizes must be integers") from None
    known, shape = math.prod(size for size in sizes if size != -1), sizes
    if sizes.count(-1) == 1 and known:
        shape = tuple(layout.size // known if size == -1 else size for size in sizes)
    if min(shape, default=0) < 0 or math.prod(shape) != layout.size:
        raise ShapeError(f"shape is {sizes}; it must hold the {layout.size} elements, and may have one -1")
    if math.prod(size or 1 for size in shape) * layout.dtype.size >= 1 << 63:
        raise ShapeError(f"shape {shape} is more than any GPU can address")
    return shape
