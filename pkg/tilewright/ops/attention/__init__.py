"""tw.attention."""

from __future__ import annotations

import contextlib
import math
import numbers
from typing import Any

from tilewright.config import Config
from tilewright.core.arguments import Address
from tilewright.core.hints import AnyArray, ArrayLike, StreamLike
from tilewright.core.layout import Layout
from tilewright.core.lowering import Operand, Output, Result
from tilewright.core.matrices import (
    Axis,
    Matrices,
    broadcast_shape,
    broadcast_strides,
    kernel_batches,
    matrices_of,
    merge_axes,
)
from tilewright.core.sizes import nominal_size
from tilewright.dtypes import FLOAT32, FLOAT_DTYPES, INT32, DType
from tilewright.errors import ShapeError, UnsupportedError
from tilewright.ops.attention.problem import MAX_LENGTH, Alignment, AttentionProblem, Vector
from tilewright.runtime.op import Op

MAX_SCALE = 1e38


def attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    *,
    causal: bool | Alignment = False,
    scale: float | None = None,
    window: int | None = None,
    sinks: ArrayLike | None = None,
    kv_start: ArrayLike | None = None,
    kv_end: ArrayLike | None = None,
    return_lse: bool = False,
    out: ArrayLike | None = None,
    config: Config | None = None,
    stream: StreamLike = None,
) -> AnyArray:
    """Computes `softmax(scale * q @ k.mT) @ v` without storing the scores, for prefill or decode.

    This is the forward pass only. A query that sees no key gives 0. The fast kernels need 16-bit operands, a
    head size that is a multiple of 8 up to 256, and contiguous rows aligned to 16 bytes.

    Args:
        q: `[..., H, Sq, D]` or `[Sq, D]`, in float16, bfloat16 or float32. Leading axes broadcast.
        k: `[..., Hk, Sk, D]`, in the same dtype. Hk divides H, which allows grouped-query attention (GQA).
        v: `[..., Hk, Sk, Dv]`, in the same dtype.
        causal: "top_left" puts the first query at the first key, as torch's `is_causal` does.
            "bottom_right" puts the last query at the last valid key, as a KV cache needs. True is allowed
            only if Sq equals Sk, and means "top_left".
        scale: Multiplies the scores; by default `1 / sqrt(D)`.
        window: With a causal mask, a query sees only its last `window` keys, its own position included.
        sinks: `[H]`: one more logit for each head in the softmax's denominator. It is not scaled.
        kv_start: int32 `[...]`: each sequence's first valid key.
        kv_end: int32 `[...]`: one past each sequence's last valid key. The host reads neither bound, so one
            plan or CUDA graph serves a cache as it grows.
        return_lse: Whether to return the natural log of each softmax's denominator too.
        out: An array of the result's shape and dtype to write to. It must overlap no operand.
        config: Limits on which kernel may take the call.
        stream: Where to queue the launch; by default the current stream of the operands' framework.

    Returns:
        `[..., H, Sq, Dv]`, in `out` or else in a new array of the operands' kind.
        With `return_lse`, the pair of that and a new float32 array `[..., H, Sq]`.

    Raises:
        ShapeError: The operands' shapes or dtypes do not match, or an option is invalid.
        UnsupportedError: No kernel in this wheel takes these dtypes or this `config` on this GPU.
        DriverError: There is no usable GPU, or the driver failed.

    Example:
        >>> q, cache = tw.zeros((2, 8, 1, 64), "bfloat16"), tw.zeros((2, 2, 128, 64), "bfloat16")
        >>> lengths = tw.asarray([100, 37], "int32")
        >>> tw.attention(q, cache, cache, causal="bottom_right", kv_end=lengths).shape
        (2, 8, 1, 64)
    """
    options = (causal, scale, window, return_lse, config)
    return ATTENTION.run((q, k, v, sinks, kv_start, kv_end), options, out, stream)


def _results(q: Operand, k: Operand, v: Operand) -> list[Result]:
    batches = q.layout.shape[:-3]
    for other in (k, v):
        if other.layout.shape[:-3] != batches:
            batches = broadcast_shape(batches, other.layout.shape[:-3], f"the batches of q and {other.name}")
    rows = (*batches, *q.layout.shape[-3:-1])
    return [Result(q.layout.dtype, (*rows, *v.layout.shape[-1:])), Result(FLOAT32, rows)]


def _lower(
    q: Operand,
    k: Operand,
    v: Operand,
    sinks: Operand | None,
    kv_start: Operand | None,
    kv_end: Operand | None,
    out: Output,
    *,
    causal: Any,
    scale: Any,
    window: Any,
    return_lse: Any,
) -> list[AttentionProblem]:
    _check_operands(q, k, v)
    if return_lse not in (False, True):
        raise ShapeError(f"return_lse must be True or False, not {return_lse!r}")
    (heads, seq_q, qk_dim), (kv_heads, seq_k, _) = _last_three(q), _last_three(v)
    result = out.results[0]
    batch_shape = result.layout.shape[:-3]
    if sinks:
        _check_vector(sinks, FLOAT_DTYPES, (heads,), "head of q")
    for bounds in filter(None, (kv_start, kv_end)):
        _check_vector(bounds, (INT32,), batch_shape, "sequence")
    alignment = _alignment(causal, seq_q, seq_k)
    window, scale = (
        _window(window, alignment, nominal_size(seq_q) + nominal_size(seq_k)),
        _scale(scale, qk_dim),
    )
    if result.layout.size == 0:
        return []

    lse = None
    if return_lse:
        name, slot, layout = out.results[1]
        lse = Operand(name, slot, Layout.dense(layout.dtype, (*layout.shape, 1)))  # as matrices of one column
    batches = _Batches(batch_shape, out, tensors=(q, k, v, lse, result), vectors=(kv_start, kv_end))
    problem = AttentionProblem(
        q=batches.matrices(q),
        k=batches.matrices(k),
        v=batches.matrices(v),
        out=batches.matrices(result),
        lse=lse and batches.matrices(lse),
        sinks=sinks and Vector(Address(sinks.slot), sinks.layout.dtype, (0, *sinks.layout.byte_strides)[-1]),
        kv_start=kv_start and batches.vector(kv_start),
        kv_end=kv_end and batches.vector(kv_end),
        batch=batches.axis.size,
        heads=heads,
        kv_heads=kv_heads,
        causal=alignment,
        window=window,
        scale=scale,
    )
    return [problem]


class _Batches:
    """The axes before the heads, merged as far as all strides allow. A kernel walks the longest."""

    def __init__(
        self,
        shape: tuple[int, ...],
        out: Output,
        tensors: tuple[Operand | None, ...],
        vectors: tuple[Operand | None, ...],
    ) -> None:
        given, strides = [], []
        for operands, leading in ((vectors, slice(len(shape))), (tensors, slice(-3))):
            for operand in filter(None, operands):
                layout = operand.layout
                given.append(operand)
                strides.append(broadcast_strides(layout.shape[leading], layout.strides[leading], len(shape)))
        axes = merge_axes(list(map(Axis, shape, zip(*strides, strict=True))))
        (self.axis,), aligned = kernel_batches(axes, given, out, count=1)
        self._operands = {one.name: one for one in aligned}
        self._strides = dict(zip(self._operands, self.axis.strides, strict=True))

    def matrices(self, operand: Operand) -> Matrices:
        strides = (0, *operand.layout.strides)[-3:]
        heads, rows, cols = (
            Axis(size, (step,)) for size, step in zip(_last_three(operand), strides, strict=True)
        )
        batch = Axis(self.axis.size, (self._strides[operand.name],))
        return matrices_of(self._operands[operand.name], 0, 0, (rows, cols, heads, batch))

    def vector(self, operand: Operand) -> Vector:
        dtype = operand.layout.dtype
        return Vector(Address(operand.slot), dtype, self._strides[operand.name] * dtype.size)


def _last_three(operand: Operand) -> tuple[int, ...]:
    """Heads, length and head size."""
    return (1, *operand.layout.shape)[-3:]


def _check_operands(q: Operand, k: Operand, v: Operand) -> None:
    for name, _, (dtype, shape, *_) in (q, k, v):
        if dtype not in FLOAT_DTYPES:
            raise UnsupportedError(
                f"{name} is {dtype}; it must be one of {', '.join(map(str, FLOAT_DTYPES))}"
            )
        if dtype is not q.layout.dtype:
            raise ShapeError(f"q is {q.layout.dtype} and {name} is {dtype}; they must be the same")
        if len(shape) < 2 or shape[-1] == 0:
            raise ShapeError(f"{name} is {shape}; it must be [..., H, S, D] or [S, D], with D at least 1")
        if len(shape) != len(q.layout.shape):
            raise ShapeError(f"q is {q.layout.shape} and {name} is {shape}; they must have equally many axes")
        if any(size >= MAX_LENGTH for size in shape[-2:]):
            raise UnsupportedError(f"{name} is {shape}; its length and head size must be under 2^29")
    if q.layout.shape[-1] != k.layout.shape[-1]:
        raise ShapeError(f"q is {q.layout.shape} and k is {k.layout.shape}; their head sizes must be equal")
    if _last_three(k)[:2] != _last_three(v)[:2]:
        raise ShapeError(
            f"k is {k.layout.shape} and v is {v.layout.shape}; their heads and lengths must be equal"
        )
    heads, kv_heads = _last_three(q)[0], _last_three(k)[0]
    if heads % kv_heads if kv_heads else heads:
        raise ShapeError(f"q has {heads} heads and k has {kv_heads}; q's must be a multiple of k's")


def _check_vector(operand: Operand, dtypes: tuple[DType, ...], shape: tuple[int, ...], each: str) -> None:
    name, _, layout = operand
    if layout.dtype not in dtypes:
        raise ShapeError(f"{name} is {layout.dtype}; it must be {' or '.join(map(str, dtypes))}")
    if layout.shape != shape and not (shape == () and layout.shape == (1,)):
        raise ShapeError(f"{name} is {layout.shape}; it must be {shape}, one value for each {each}")


def _alignment(causal: Any, seq_q: int, seq_k: int) -> Alignment | None:
    if not isinstance(causal, bool | str) or causal not in (False, True, "top_left", "bottom_right"):
        raise ShapeError(f"causal must be False, True, 'top_left' or 'bottom_right', not {causal!r}")
    if causal is True and seq_q != seq_k:
        raise ShapeError(
            f"causal=True could mean two things with {seq_q} queries and {seq_k} keys. Pass 'bottom_right' "
            "if the queries are the last positions, as with a KV cache and in FlashAttention; or 'top_left' "
            "if they are the first, as with torch's is_causal"
        )
    if not causal:
        return None
    return "bottom_right" if causal == "bottom_right" else "top_left"


def _window(window: Any, alignment: Alignment | None, widest: int) -> int | None:
    if window is None:
        return None
    if not isinstance(window, numbers.Integral) or isinstance(window, bool) or int(window) < 1:
        raise ShapeError(f"window must be a positive integer or None, not {window!r}")
    if alignment is None:
        raise ShapeError(f"window={window} counts back from each query's position, so it needs a causal mask")
    return int(window) if int(window) < widest else None


def _scale(scale: Any, qk_dim: int) -> float:
    if scale is None:
        return 1 / math.sqrt(qk_dim)
    # A narrow NumPy scalar would compare in its own type, where the limit is infinite too.
    with contextlib.suppress(OverflowError):
        if isinstance(scale, numbers.Real) and abs(float(scale)) <= MAX_SCALE:
            return float(scale)
    raise ShapeError(f"scale must be None or a number that float32 holds, not {scale!r}")


ATTENTION = Op(
    attention, _lower, _results, returns=("out", "lse"), varying=dict.fromkeys("qkv", slice(-2, -1))
)
