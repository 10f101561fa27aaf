"""tw.attention."""

from __future__ import annotations

from typing import Any

from tilewright.config import Config
from tilewright.core.arguments import Address
from tilewright.core.checks import check_flag, hashable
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
from tilewright.dtypes import FLOAT32, FLOAT_DTYPES, INT32
from tilewright.errors import ShapeError, UnsupportedError
from tilewright.ops.attention import checks
from tilewright.ops.attention.checks import Window, as_vector, check_vector
from tilewright.ops.attention.problem import MAX_LENGTH, Alignment, AttentionProblem, Vector
from tilewright.runtime.op import Op


def attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    *,
    causal: bool | Alignment = False,
    scale: float | None = None,
    window: Window = None,
    softcap: float | None = None,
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
    head size that is a multiple of 8 up to 512, and contiguous rows aligned to 16 bytes.

    Args:
        q: `[..., H, Sq, D]` or `[Sq, D]`, in float16, bfloat16 or float32. Leading axes broadcast, as do
            missing ones.
        k: `[..., Hk, Sk, D]`, in the same dtype. Hk divides H, which allows grouped-query attention (GQA).
        v: `[..., Hk, Sk, Dv]`, in the same dtype.
        causal: "top_left" puts the first query at the first key, as torch's `is_causal` does.
            "bottom_right" puts the last query at the last valid key, as a KV cache needs. True is allowed
            only if Sq equals Sk, and means "top_left".
        scale: Multiplies the scores; by default `1 / sqrt(D)`.
        window: `(left, right)`: a query sees so many keys before and after its own, with None for no limit.
            Without a causal mask, the last query is at the last valid key. With one, it may be one integer:
            the last so many keys with the query's own.
        softcap: Turns each scaled score `s` into `softcap * tanh(s / softcap)`, before the mask.
        sinks: `[H]`: one more logit for each head in the softmax's denominator. It is not scaled or capped.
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
    options = (causal, scale, hashable(window), softcap, return_lse, config)
    return ATTENTION.run((q, k, v, sinks, kv_start, kv_end), options, out, stream)


def _results(q: Operand, k: Operand, v: Operand) -> list[Result]:
    batches = q.layout.shape[:-3]
    for other in (k, v):
        if other.layout.shape[:-3] != batches:
            batches = broadcast_shape(batches, other.layout.shape[:-3], f"the batches of q and {other.name}")
    has_heads = any(len(one.layout.shape) > 2 for one in (q, k, v))
    rows = (*batches, *[_heads(q, k)] * has_heads, *q.layout.shape[-2:-1])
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
    softcap: Any,
    return_lse: Any,
    config: Config,
) -> list[AttentionProblem]:
    _check_operands(q, k, v)
    check_flag("return_lse", return_lse)
    heads, (seq_q, qk_dim), (kv_heads, seq_k, _) = _heads(q, k), q.layout.shape[-2:], _last_three(v)
    result = out.results[0]
    batch_shape = result.layout.shape[:-3]
    if sinks:
        check_vector(sinks, FLOAT_DTYPES, (heads,), "head of q")
    for bounds in filter(None, (kv_start, kv_end)):
        check_vector(bounds, (INT32,), batch_shape, "sequence")
    mask = checks.mask_of(_alignment(causal, seq_q, seq_k), window, nominal_size(seq_q) + nominal_size(seq_k))
    scale, softcap = checks.scale_of(scale, qk_dim), checks.softcap_of(softcap)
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
        sinks=as_vector(sinks),
        kv_start=kv_start and batches.vector(kv_start),
        kv_end=kv_end and batches.vector(kv_end),
        batch=batches.axis.size,
        heads=heads,
        kv_heads=kv_heads,
        scale=scale,
        softcap=softcap,
        batch_invariant=config.batch_invariant,
        **mask._asdict(),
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
    checks.check_dtypes(q, k, v)
    for name, _, (_, shape, *_) in (q, k, v):
        if len(shape) < 2 or shape[-1] == 0:
            raise ShapeError(f"{name} is {shape}; it must be [..., H, S, D] or [S, D], with D at least 1")
        if any(size >= MAX_LENGTH for size in shape[-2:]):
            raise UnsupportedError(f"{name} is {shape}; its length and head size must be under 2^29")
    if _last_three(k)[:2] != _last_three(v)[:2]:
        raise ShapeError(
            f"k is {k.layout.shape} and v is {v.layout.shape}; their heads and lengths must be equal"
        )
    checks.check_heads(q, k, _heads(q, k), _last_three(k)[0])


def _heads(q: Operand, k: Operand) -> int:
    """A q that has no axis of heads is broadcast over those of k."""
    return _last_three(q if len(q.layout.shape) > 2 else k)[0]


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


ATTENTION = Op(
    attention, _lower, _results, returns=("out", "lse"), varying=dict.fromkeys("qkv", slice(-2, -1))
)
