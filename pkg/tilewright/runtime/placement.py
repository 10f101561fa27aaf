"""Where a call's arrays are, and the call that they make there."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tilewright.core.call import Call, OpSpec
from tilewright.errors import ShapeError
from tilewright.runtime.arrays import foreign, torch_tensors
from tilewright.runtime.arrays.tensor import Tensor


def common_device(op: OpSpec, arrays: Mapping[str, Any], options: tuple[Any, ...]) -> int | None:
    """The GPU that holds all the arrays, or None if the host does.

    Quantised weights that were made from the host's arrays stay on GPU 0, where the host's calls run too.
    """
    packed = op.packings(options)
    (first, place), *others = (
        (name, foreign.locate(name, array))
        for name, array in sorted(arrays.items(), key=lambda item: item[0] in packed)
        if array is not None or not op.is_optional(name)
    )
    for name, other in others:
        is_resident = (place, other) == (None, 0) and name in packed and isinstance(arrays[name], Tensor)
        if other != place and not is_resident:
            here, there = ("the host" if at is None else f"device {at}" for at in (place, other))
            raise ShapeError(f"{first} is on {here} and {name} is on {there}; move them to one place")
    return place


def borrow_all(arrays: Mapping[str, Any], device: int, stream: int) -> dict[str, Tensor | None]:
    return {
        name: None if x is None else foreign.borrow(name, x, device, stream) for name, x in arrays.items()
    }


def announce_writes(op: OpSpec, operands: tuple[Any, ...], out: Any) -> None:
    """Comes before each launch that repeat.c has not already announced."""
    written = [(name, operands[op.operands.index(name)]) for name in op.mutates]
    for name, array in (*written, ("out", out)):
        if array is not None and foreign.is_torch(array):
            torch_tensors.announce_write(name, array)


def call_on(op: OpSpec, views: Mapping[str, Tensor | None], options: tuple[Any, ...]) -> Call:
    for name in (*op.mutates, "out"):
        if (view := views.get(name)) is not None and view._read_only:
            remedy = "leave it out, and the call returns a new array" if name == "out" else f"{op} writes it"
            raise ShapeError(f"{name} is read-only; {remedy}")
    return op.call({name: None if view is None else view._layout for name, view in views.items()}, options)
