# `readers` maps tw.Tensor to None, and a type with DLPack's exchange API to that capsule.

from collections.abc import Callable
from typing import Any

def signature_of(
    readers: dict[type, object], arrays: tuple[object, ...], options: tuple[object, ...]
) -> tuple[bytes, bytes, tuple[object, ...]] | None:
    """The kinds of the arrays and options, the arrays' shapes and then their strides, and the options.

    None if an array needs the slow path.
    """

def resize(image: bytes, program: bytes, axes: bytes) -> bytes | None:
    """A copy of a plan's image for arrays with these axes, or None if they fail a guard of its program."""

def guard_torch(
    probes: tuple[tuple[Callable[[], object], object], ...],
    is_watched: Callable[[], bool],
    largest_offset: int,
    is_neg: Callable[[Any], bool],
    storage_offset: Callable[[Any], int],
    increment_version: Callable[[Any], None],
    /,
) -> None:
    """Hands torch_guards.c the functions that it calls. See arrays/torch_tensors.py."""

def repeat(
    readers: dict[type, object],
    cache: dict[Any, Any],
    find_in_range: Callable[[Any, Any], object],
    operands: tuple[object, ...],
    options: tuple[object, ...],
    out: object,
    workspace: object,
    stream: int | None,
) -> Any:
    """Runs the BoundPlan for the call's signature and gives its result, or else NotImplemented.

    A signature that is not in `cache` goes to PlanCache.find_in_range.
    """
