# `readers` maps tw.Tensor to None, and a type with DLPack's exchange API to that capsule and its `is_neg`.

from typing import Any

from tilewright.runtime.route import Route

def signature_of(readers: dict[type, object], arrays: tuple[object, ...]) -> bytes | None:
    """None if an array needs the slow path."""

def repeat(
    readers: dict[type, object],
    routes: dict[object, Route],
    operands: tuple[object, ...],
    options: tuple[object, ...],
    out: object,
    workspace: object,
    stream: int | None,
) -> Any:
    """Runs the route under (signature, options) and gives its result, or None if there is no such route."""
