"""Where a call's arrays are, and the call that they make there."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from tilewright.errors import ShapeError
from tilewright.runtime.arrays import foreign
from tilewright.runtime.arrays.tensor import Tensor

if TYPE_CHECKING:
    from tilewright.core.call import Call
    from tilewright.runtime.op import Op

# The operands, with None for one that is left out, and then `out` if it is given.
Arrays = tuple[Any, ...]
Views = tuple[Tensor | None, ...]

READ_ONLY_OUT = "out is read-only; leave it out, and the call returns a new array"


def _named(op: Op, arrays: Arrays) -> Iterator[tuple[str, Any]]:
    return zip((*op.operands, "out"), arrays, strict=False)


def common_device(op: Op, arrays: Arrays) -> int | None:
    """The GPU that holds all the arrays, or None if the host does."""
    (first, place), *others = (
        (name, foreign.locate(name, array))
        for name, array in _named(op, arrays)
        if array is not None or not op.is_optional(name)
    )
    for name, other in others:
        if other != place:
            here, there = ("the host" if at is None else f"device {at}" for at in (place, other))
            raise ShapeError(f"{first} is on {here} and {name} is on {there}; move them to one place")
    return place


def borrow_all(op: Op, arrays: Arrays, device: int, stream: int) -> Views:
    return tuple(
        None if array is None else foreign.borrow(name, array, device, stream)
        for name, array in _named(op, arrays)
    )


def call_on(op: Op, views: Views, options: tuple[Any, ...]) -> Call:
    count = len(op.operands)
    out = views[count] if len(views) > count else None
    if out is not None and out._read_only:
        raise ShapeError(READ_ONLY_OUT)
    layouts = tuple(None if view is None else view._layout for view in views[:count])
    return op.call(layouts, options, None if out is None else out._layout)
