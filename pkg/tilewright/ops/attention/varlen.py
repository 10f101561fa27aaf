"""tw.varlen_attention."""

from __future__ import annotations

from typing import Any

from tilewright.config import Config
from tilewright.core.arguments import Address
from tilewright.core.checks import check_flag, hashable, require_scale
from tilewright.core.hints import AnyArray, ArrayLike, StreamLike
from tilewright.core.lowering import Operand, Output, Result
from tilewright.core.matrices import Matrices, as_matrices, by_head
from tilewright.dtypes import FLOAT8_E4M3, FLOAT32, FLOAT_DTYPES, INT32
from tilewright.errors import ShapeError, UnsupportedError
from tilewright.ops.attention import checks
from tilewright.ops.attention.checks import Window, as_vector, check_vector
from tilewright.ops.attention.problem import MAX_LENGTH, AttentionProblem, PageTable
from tilewright.runtime.op import Op


def varlen_attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    cu_seqlens_q: ArrayLike,
    cu_seqlens_k: ArrayLike | None = None,
    *,
    seqlens_k: ArrayLike | None = None,
    page_table: ArrayLike | None = None,
    causal: bool = False,
    scale: float | None = None,
    window: Window = None,
    softcap: float | None = None,
    sinks: ArrayLike | None = None,
    k_scale: ArrayLike | None = None,
    v_scale: ArrayLike | None = None,
    return_lse: bool = False,
    out: ArrayLike | None = None,
    config: Config | None = None,
    stream: StreamLike = None,
) -> AnyArray:
    """Computes attention for packed sequences of any lengths, over packed keys or a paged KV cache.

    A batch may mix prefill and decode. The host reads no length, so one plan or CUDA graph serves every step.
    Rows outside all sequences, and queries that see no key, give 0.

    Args:
        q: `[T, H, D]`, in float16, bfloat16 or float32: the queries of all B sequences, one after another.
        k: Packed `[Tk, Hk, D]`, or a pool of pages `[P, page_size, Hk, D]`, where Hk divides H. It has q's
            dtype or float8_e4m3fn. Slots that no query sees may hold anything.
        v: As k, with a last axis of Dv. It may be a view of k's first columns, as in MLA.
        cu_seqlens_q: int32 `[B + 1]`: where each sequence starts in q, and where the last one ends.
        cu_seqlens_k: The same for packed keys.
        seqlens_k: For pages, int32 `[B]`: how many keys each sequence has. 0 or less means none.
        page_table: For pages, int32 `[B, max_pages]`: each sequence's pages, in order. The keys of a page
            outside the pool are masked. Entries that hold no visible key are never followed.
        causal: Whether to mask later keys. A sequence's last query is at its last key.
        scale: Multiplies the scores; by default `1 / sqrt(D)`.
        window: `(left, right)`: a query sees so many keys before and after its own, with None for no limit.
            With a causal mask it may be one integer, the last so many keys with the query's own.
        softcap: Turns each scaled score `s` into `softcap * tanh(s / softcap)`, before the mask.
        sinks: `[H]`: one more logit for each head in the softmax's denominator. It is not scaled or capped.
        k_scale: float32 `[1]` or `[Hk]`, which multiplies the values stored in k.
        v_scale: The same for v.
        return_lse: Whether to return the natural log of each softmax's denominator too.
        out: An array of the result's shape and dtype to write to. It must overlap no operand.
        config: Limits on which kernel may take the call.
        stream: Where to queue the launch; by default the current stream of the operands' framework.

    Returns:
        `[T, H, Dv]` in q's dtype, in `out` or else in a new array of the operands' kind.
        With `return_lse`, the pair of that and a new float32 array `[H, T]`.

    Raises:
        ShapeError: The operands' shapes or dtypes do not match, or an option is invalid.
        UnsupportedError: No kernel in this wheel takes these dtypes or this `config` on this GPU.
        DriverError: There is no usable GPU, or the driver failed.

    Example:
        >>> q, pages = tw.zeros((6, 8, 64), "bfloat16"), tw.zeros((4, 16, 2, 64), "bfloat16")
        >>> starts, lengths = tw.asarray([0, 5, 6], "int32"), tw.asarray([5, 20], "int32")
        >>> table = tw.asarray([[3, -1], [0, 2]], "int32")
        >>> tw.varlen_attention(q, pages, pages, starts, seqlens_k=lengths, page_table=table).shape
        (6, 8, 64)
    """
    operands = (q, k, v, cu_seqlens_q, cu_seqlens_k, seqlens_k, page_table, sinks, k_scale, v_scale)
    options = (causal, scale, hashable(window), softcap, return_lse, config)
    return VARLEN_ATTENTION.run(operands, options, out, stream)


def _results(q: Operand, v: Operand) -> list[Result]:
    rows = q.layout.shape[:2]
    return [Result(q.layout.dtype, (*rows, *v.layout.shape[-1:])), Result(FLOAT32, rows[::-1])]


def _lower(
    q: Operand,
    k: Operand,
    v: Operand,
    cu_seqlens_q: Operand,
    cu_seqlens_k: Operand | None,
    seqlens_k: Operand | None,
    page_table: Operand | None,
    sinks: Operand | None,
    k_scale: Operand | None,
    v_scale: Operand | None,
    out: Output,
    *,
    causal: Any,
    scale: Any,
    window: Any,
    softcap: Any,
    return_lse: Any,
    config: Config,
) -> list[AttentionProblem]:
    _check_operands(q, k, v, is_paged=_is_paged(cu_seqlens_k, seqlens_k, page_table))
    batch = _count_sequences(cu_seqlens_q, cu_seqlens_k, seqlens_k, page_table)
    (_, heads, qk_dim), kv_heads = q.layout.shape, k.layout.shape[-2]
    if sinks:
        check_vector(sinks, FLOAT_DTYPES, (heads,), "head of q")
    for scales in filter(None, (k_scale, v_scale)):
        require_scale(scales, kv_heads)
    check_flag("return_lse", return_lse)
    if not isinstance(causal, bool):
        raise ShapeError(f"causal must be True or False, not {causal!r}; the mask is aligned bottom-right")
    mask = checks.mask_of("bottom_right" if causal else None, window, MAX_LENGTH)
    scale, softcap = checks.scale_of(scale, qk_dim), checks.softcap_of(softcap)
    if out.results[0].layout.size == 0:
        return []

    lse = None
    if return_lse:
        name, slot, layout = out.results[1]
        lse = Matrices(
            name, Address(slot), layout.alignment, FLOAT32, layout.shape[1], 1, 1, 0, (layout.strides[0], 0)
        )
    kv_start = as_vector(cu_seqlens_k)
    problem = AttentionProblem(
        q=by_head(q),
        k=by_head(k),
        v=by_head(v),
        out=by_head(out.results[0]),
        lse=lse,
        sinks=as_vector(sinks),
        kv_start=kv_start,
        kv_end=kv_start._replace(address=kv_start.address.plus(kv_start.byte_stride))
        if kv_start
        else as_vector(seqlens_k),
        batch=batch,
        heads=heads,
        kv_heads=kv_heads,
        scale=scale,
        softcap=softcap,
        query_starts=as_vector(cu_seqlens_q),
        page_table=page_table and PageTable(as_matrices(page_table), k.layout.shape[0]),
        k_scale=as_vector(k_scale),
        v_scale=as_vector(v_scale),
        batch_invariant=config.batch_invariant,
        **mask._asdict(),
    )
    return [problem]


def _is_paged(cu_seqlens_k: Operand | None, seqlens_k: Operand | None, page_table: Operand | None) -> bool:
    given = [operand.name for operand in (cu_seqlens_k, seqlens_k, page_table) if operand]
    if given not in (["cu_seqlens_k"], ["seqlens_k", "page_table"]):
        raise ShapeError(
            "packed keys need cu_seqlens_k alone, and pages need seqlens_k and page_table; "
            f"the call has {' and '.join(given) or 'none of them'}"
        )
    return page_table is not None


def _check_operands(q: Operand, k: Operand, v: Operand, is_paged: bool) -> None:
    checks.check_dtypes(q, k, v, narrower=(FLOAT8_E4M3,))
    keys = (
        (4, "[P, page_size, Hk, D] with a page_table") if is_paged else (3, "[Tk, Hk, D] with cu_seqlens_k")
    )
    for (name, _, layout), (axes, form) in ((q, (3, "[T, H, D]")), (k, keys), (v, keys)):
        if len(layout.shape) != axes or layout.shape[-1] == 0 or (axes == 4 and layout.shape[1] == 0):
            sizes = "D and page_size" if axes == 4 else "D"
            raise ShapeError(f"{name} is {layout.shape}; it must be {form}, with {sizes} at least 1")
        if any(size >= MAX_LENGTH for size in layout.shape):
            raise UnsupportedError(f"{name} is {layout.shape}; each size must be under 2^29")
    if k.layout.shape[:-1] != v.layout.shape[:-1]:
        raise ShapeError(f"k is {k.layout.shape} and v is {v.layout.shape}; only their head sizes may differ")
    checks.check_heads(q, k, q.layout.shape[1], k.layout.shape[-2])


def _count_sequences(
    cu_seqlens_q: Operand, cu_seqlens_k: Operand | None, seqlens_k: Operand | None, page_table: Operand | None
) -> int:
    shape = cu_seqlens_q.layout.shape
    if len(shape) != 1 or shape[0] == 0:
        raise ShapeError(f"cu_seqlens_q is {shape}; it must be [B + 1], a start for each sequence and an end")
    batch = shape[0] - 1
    for starts in filter(None, (cu_seqlens_q, cu_seqlens_k)):
        check_vector(starts, (INT32,), shape, "sequence and one more")
    if seqlens_k and page_table:
        check_vector(seqlens_k, (INT32,), (batch,), "sequence")
        dtype, table_shape, *_ = page_table.layout
        if dtype is not INT32 or len(table_shape) != 2 or table_shape[0] != batch:
            raise ShapeError(
                f"page_table is {dtype} {table_shape}; it must be int32 ({batch}, max_pages), "
                "a row for each sequence"
            )
    return batch


VARLEN_ATTENTION = Op(
    varlen_attention,
    _lower,
    _results,
    returns=("out", "lse"),
    varying={
        **dict.fromkeys(("q", "k", "v", "cu_seqlens_q", "cu_seqlens_k", "seqlens_k", "out"), slice(1)),
        "page_table": slice(2),
        **dict.fromkeys(("sinks", "k_scale", "v_scale"), slice(0)),
    },
)
