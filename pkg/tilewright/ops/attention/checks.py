"""The checks of operands and options that tw.attention and tw.varlen_attention share."""

from __future__ import annotations

import math
import numbers
from typing import Any, NamedTuple

from tilewright.core.arguments import Address
from tilewright.core.checks import as_float
from tilewright.core.lowering import Operand
from tilewright.dtypes import FLOAT_DTYPES, DType
from tilewright.errors import ShapeError, UnsupportedError
from tilewright.ops.attention.problem import MAX_LENGTH, Alignment, Vector

# The last `window` keys, or how many keys before and after a query's own, with None for no limit.
Window = int | tuple[int | None, int | None] | None

MAX_SCALE = 1e38
SOFTCAPS = (1e-20, 1e20)


def check_dtypes(q: Operand, k: Operand, v: Operand, narrower: tuple[DType, ...] = ()) -> None:
    """K and V may both be of one of the `narrower` types."""
    for name, _, layout in (q, k, v):
        allowed = FLOAT_DTYPES + narrower * (name != q.name)
        if layout.dtype not in allowed:
            raise UnsupportedError(
                f"{name} is {layout.dtype}; it must be one of {', '.join(map(str, allowed))}"
            )
    first = k if k.layout.dtype in narrower or v.layout.dtype in narrower else q
    for name, _, layout in (k, v):
        if layout.dtype is not first.layout.dtype:
            raise ShapeError(
                f"{first.name} is {first.layout.dtype} and {name} is {layout.dtype}; they must be the same"
            )


def check_heads(q: Operand, k: Operand, heads: int, kv_heads: int) -> None:
    if q.layout.shape[-1] != k.layout.shape[-1]:
        raise ShapeError(f"q is {q.layout.shape} and k is {k.layout.shape}; their head sizes must be equal")
    if heads % kv_heads if kv_heads else heads:
        raise ShapeError(f"q has {heads} heads and k has {kv_heads}; q's must be a multiple of k's")


def check_vector(operand: Operand, dtypes: tuple[DType, ...], shape: tuple[int, ...], each: str) -> None:
    name, _, layout = operand
    if layout.dtype not in dtypes:
        raise ShapeError(f"{name} is {layout.dtype}; it must be {' or '.join(map(str, dtypes))}")
    if layout.shape != shape and not (shape == () and layout.shape == (1,)):
        raise ShapeError(f"{name} is {layout.shape}; it must be {shape}, one value for each {each}")


def as_vector(operand: Operand | None) -> Vector | None:
    """A single value stands for all."""
    if operand is None:
        return None
    layout = operand.layout
    return Vector(Address(operand.slot), layout.dtype, layout.byte_strides[-1] if layout.size > 1 else 0)


class Mask(NamedTuple):
    """As AttentionProblem holds it."""

    causal: Alignment | None
    window: int | None
    lookahead: int


def mask_of(alignment: Alignment | None, window: Any, widest: int) -> Mask:
    """No query lies `widest` or more from a key, so such a limit is none."""
    widest = min(widest, MAX_LENGTH)
    if window is None:
        return Mask(alignment, None, 0)
    if _is_count(window) and int(window) > 0:
        if alignment is None:
            raise ShapeError(
                f"window={window} counts back from each query's position, so it needs a causal mask; "
                "without one, pass (left, right)"
            )
        window = (window - 1, 0)
    if not (
        isinstance(window, tuple) and len(window) == 2 and all(x is None or _is_count(x) for x in window)
    ):
        raise ShapeError(
            "window must be None, a positive integer, or a pair (left, right) of integers from 0 up, "
            f"with None for no limit; not {window!r}"
        )
    left, right = (MAX_LENGTH if side is None or int(side) + 1 >= widest else int(side) for side in window)
    if alignment is None and left == right == MAX_LENGTH:
        return Mask(None, None, 0)
    return Mask(
        alignment or "bottom_right", None if left == MAX_LENGTH else left + 1, 0 if alignment else right
    )


def _is_count(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool) and int(value) >= 0


def scale_of(scale: Any, qk_dim: int) -> float:
    if scale is None:
        return 1 / math.sqrt(qk_dim)
    if not abs(number := as_float(scale)) <= MAX_SCALE:
        raise ShapeError(f"scale must be None or a number that float32 holds, not {scale!r}")
    return number


def softcap_of(softcap: Any) -> float | None:
    if softcap is None:
        return None
    least, most = SOFTCAPS
    if isinstance(softcap, bool) or not least <= (number := as_float(softcap)) <= most:
        raise ShapeError(f"softcap must be None or a positive number from {least} to {most}, not {softcap!r}")
    return number
