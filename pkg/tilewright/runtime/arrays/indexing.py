"""NumPy's basic indexing, on a layout."""

from __future__ import annotations

import operator
from typing import Any

from tilewright.core.layout import Layout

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
