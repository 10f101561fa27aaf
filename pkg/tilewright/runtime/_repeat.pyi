# `readers` maps tw.Tensor to None, and a type with DLPack's exchange API to that capsule and its `is_neg`.

from typing import Any

def signature_of(readers: dict[type, object], arrays: tuple[object, ...]) -> bytes | None:
    """None if an array needs the slow path."""

def repeat(
    readers: dict[type, object],
    cache: dict[object, Any],
    operands: tuple[object, ...],
    options: tuple[object, ...],
    out: object,
    workspace: object,
    stream: int | None,
) -> Any:
    """Runs the BoundPlan under (signature, options) and gives its result, or else NotImplemented."""
