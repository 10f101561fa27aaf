"""Checks of arguments that several ops make. An error names the argument, its value and the rule."""

from __future__ import annotations

import contextlib
import math
import numbers
from typing import Any

from tilewright.core.lowering import Operand
from tilewright.dtypes import FLOAT32, DType
from tilewright.errors import ShapeError, UnsupportedError

# Kernels count rows, columns and tiles in signed 32 bits, and a last tile reaches past the edge.
MAX_EXTENT = (1 << 31) - 1024
# A little under the largest float32.
MAX_FLOAT = 1e38


def hashable(option: Any) -> Any:
    """Options are the keys of plans, so a call with a list would be planned anew each time."""
    return tuple(option) if type(option) is list else option


def check_choice(name: str, value: Any, allowed: tuple[str | None, ...]) -> None:
    if not isinstance(value, str | None) or value not in allowed:
        raise ShapeError(f"{name} is {value!r}; it must be one of {', '.join(map(repr, allowed))}")


def check_flag(name: str, value: Any) -> None:
    if value not in (False, True):
        raise ShapeError(f"{name} must be True or False, not {value!r}")


def as_float(value: Any) -> float:
    """NaN if it is no number. A narrow NumPy scalar would compare in its own type, where limits overflow."""
    with contextlib.suppress(OverflowError):
        if isinstance(value, numbers.Real):
            return float(value)
    return math.nan


def checked_float(name: str, value: Any, least: float = -MAX_FLOAT) -> float:
    if isinstance(value, bool) or not least <= (number := as_float(value)) <= MAX_FLOAT:
        raise ShapeError(f"{name} is {value!r}; it must be a number from {least:g} to {MAX_FLOAT:g}")
    return number


def require_shape(operand: Operand, why: str, *shapes: tuple[int, ...]) -> None:
    if operand.layout.shape not in shapes:
        allowed = " or ".join(map(str, dict.fromkeys(shapes)))
        raise ShapeError(f"{operand.name} is {operand.layout.shape}; it must be {allowed}, {why}")
    if any(size > MAX_EXTENT for size in operand.layout.shape):
        raise UnsupportedError(f"{operand.name} is {operand.layout.shape}; no size may exceed {MAX_EXTENT}")


def require_scale(operand: Operand, kv_heads: int) -> None:
    """Of a KV cache."""
    name, _, (dtype, shape, *_) = operand
    if dtype is not FLOAT32 or shape not in ((), (1,), (kv_heads,)):
        raise ShapeError(
            f"{name} is {dtype} {shape}; it must be float32 (1,), or ({kv_heads},) with one for each KV head"
        )


def require_dtype(operand: Operand, dtypes: tuple[DType, ...]) -> None:
    if operand.layout.dtype not in dtypes:
        allowed = " or ".join(map(str, dtypes))
        raise UnsupportedError(f"{operand.name} is {operand.layout.dtype}; it must be {allowed}")
