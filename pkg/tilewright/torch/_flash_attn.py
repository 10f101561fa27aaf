"""The functions of tilewright.flash_attn."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilewright.errors import ShapeError, UnsupportedError
from tilewright.torch._ops import attention, varlen_attention, write_kv_cache

# Each is accepted as None or 0.
_LACKING = (
    *("dropout_p", "alibi_slopes", "attention_chunk", "qv", "q_descale", "k_descale", "v_descale"),
    *("seqused_q", "cache_leftpad", "cu_seqlens_k_new", "rotary_cos", "rotary_sin", "rotary_seqlens"),
    *("score_mod", "mask_mod", "gather_kv_indices", "block_sparse_tensors", "aux_tensors"),
)
_HINTS = ("num_splits", "pack_gqa", "sm_margin", "scheduler_metadata", "max_seqlen_q", "min_seqlen_k")


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int | None] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    s_aux: Tensor | None = None,
    return_lse: bool = False,
    **others: Any,
) -> Any:
    """Computes attention for a batch of equally long sequences.

    Args:
        q: `[B, Sq, H, D]`.
        k: `[B, Sk, Hk, D]`, where Hk divides H.
        v: `[B, Sk, Hk, Dv]`.
        dropout_p: Must be 0.
        softmax_scale: By default `1 / sqrt(D)`.
        causal: Whether to mask later keys. The last query is at the last key.
        window_size: How many keys a query sees before and after its own, with -1 or None for no limit.
        softcap: If not 0, each scaled score `s` becomes `softcap * tanh(s / softcap)`.
        alibi_slopes: Must be None.
        deterministic: Has no effect, since results always are.
        return_attn_probs: Whether to return the log of each softmax's denominator too.
        s_aux: `[H]`: attention sinks. They may also be given as `learnable_sink`.
        return_lse: As `return_attn_probs`, but without the empty tensor.
        **others: Later versions' arguments.

    Returns:
        `[B, Sq, H, Dv]`. With `return_attn_probs`, also float32 `[B, H, Sq]` and an empty tensor.

    Raises:
        UnsupportedError: An argument asks for something that our kernels lack.

    Example:
        >>> q = torch.ones(2, 16, 4, 64, dtype=torch.bfloat16, device=device)
        >>> tilewright.flash_attn.flash_attn_func(q, q, q, causal=True).shape
        torch.Size([2, 16, 4, 64])
    """
    _require_four_axes(q=q, k=k, v=v)
    options = _options(
        softmax_scale, window_size, softcap, s_aux, dropout_p=dropout_p, alibi_slopes=alibi_slopes, **others
    )
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    result = attention(
        q,
        k,
        v,
        causal="bottom_right" if causal else False,
        return_lse=return_attn_probs or return_lse,
        **options,
    )
    if not (return_attn_probs or return_lse):
        return result.transpose(1, 2)
    return result[0].transpose(1, 2), result[1], *[q.new_empty(0)] * return_attn_probs


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int | Tensor | None = None,
    max_seqlen_k: int | Tensor | None = None,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int | None] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
    *,
    page_table: Tensor | None = None,
    seqused_k: Tensor | None = None,
    s_aux: Tensor | None = None,
    return_lse: bool = False,
    **others: Any,
) -> Any:
    """Computes attention for packed sequences, over packed keys or pages.

    Args:
        q: `[T, H, D]`.
        k: `[Tk, Hk, D]`, or with a table `[P, page_size, Hk, D]`.
        v: As k, with a last axis of Dv.
        cu_seqlens_q: int32 `[B + 1]`: where each sequence starts in q, and where the last one ends.
        cu_seqlens_k: The same for k. With a table, only the lengths between them count.
        max_seqlen_q: Unused, since the device reads the lengths.
        max_seqlen_k: Likewise.
        dropout_p: Must be 0.
        softmax_scale: By default `1 / sqrt(D)`.
        causal: Whether to mask later keys. A sequence's last query is at its last key.
        window_size: How many keys a query sees before and after its own, with -1 or None for no limit.
        softcap: If not 0, each scaled score `s` becomes `softcap * tanh(s / softcap)`.
        alibi_slopes: Must be None.
        deterministic: Has no effect, since results always are.
        return_attn_probs: Whether to return the log of each softmax's denominator too.
        block_table: int32 `[B, max_pages]`: each sequence's pages, which may have any size.
        page_table: Another name for it.
        seqused_k: With a table, int32 `[B]`: each sequence's number of keys, in place of `cu_seqlens_k`.
        s_aux: `[H]`: attention sinks. They may also be given as `learnable_sink`.
        return_lse: As `return_attn_probs`, but without the empty tensor.
        **others: Later versions' arguments.

    Returns:
        `[T, H, Dv]`. With `return_attn_probs`, also float32 `[H, T]` and an empty tensor.

    Raises:
        UnsupportedError: An argument asks for something that our kernels lack.

    Example:
        >>> q = torch.ones(16, 4, 64, dtype=torch.bfloat16, device=device)
        >>> starts = torch.tensor([0, 5, 16], dtype=torch.int32, device=device)
        >>> tilewright.flash_attn.flash_attn_varlen_func(q, q, q, starts, starts, 11, 11, causal=True).shape
        torch.Size([16, 4, 64])
    """
    options = _options(
        softmax_scale, window_size, softcap, s_aux, dropout_p=dropout_p, alibi_slopes=alibi_slopes, **others
    )
    table = _either(block_table=block_table, page_table=page_table)
    if table is not None:
        lengths = cu_seqlens_k.diff() if seqused_k is None and cu_seqlens_k is not None else seqused_k
        options.update(seqlens_k=lengths, page_table=table)
    elif seqused_k is not None:
        raise UnsupportedError("Tilewright's attention takes seqused_k only with a block_table")
    else:
        options.update(cu_seqlens_k=cu_seqlens_k)
    result = varlen_attention(
        q, k, v, cu_seqlens_q, causal=bool(causal), return_lse=return_attn_probs or return_lse, **options
    )
    return (*result, q.new_empty(0)) if return_attn_probs else result


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: None = None,
    rotary_sin: None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int | None] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
    *,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> Any:
    """Appends k and v to a cache, if they are given, and then computes attention over the cache.

    Args:
        q: `[B, Sq, H, D]`, or with `cu_seqlens_q` `[T, H, D]`.
        k_cache: `[B, S, Hk, D]`, or with a table `[P, page_size, Hk, D]`.
        v_cache: As k_cache, with a last axis of Dv.
        k: `[B, Snew, Hk, D]`: new keys. Those for which the cache or the table has no room are dropped.
        v: The same for values.
        rotary_cos: Must be None.
        rotary_sin: Likewise.
        cache_seqlens: An integer or int32 `[B]`: each sequence's length before k; by default the whole cache.
            A negative length marks padding, for which nothing is written and the result is 0.
        cache_batch_idx: int32 `[B]`: which row of the cache, or of the table, each sequence has.
        cache_leftpad: Must be None.
        block_table: int32 `[B, max_pages]`: each sequence's pages, which may have any size.
        softmax_scale: By default `1 / sqrt(D)`.
        causal: Whether to mask later keys. A sequence's last query is at its last key.
        window_size: How many keys a query sees before and after its own, with -1 or None for no limit.
        softcap: If not 0, each scaled score `s` becomes `softcap * tanh(s / softcap)`.
        rotary_interleaved: Has no effect without `rotary_cos`.
        alibi_slopes: Must be None.
        num_splits: Unused, since the device splits each sequence by its length.
        return_softmax_lse: Whether to return the log of each softmax's denominator too.
        page_table: Another name for `block_table`.
        cu_seqlens_q: int32 `[B + 1]`, if q is packed.
        s_aux: `[H]`: attention sinks. They may also be given as `learnable_sink`.
        **others: Later versions' arguments.

    Returns:
        As q, with a last axis of Dv. With `return_softmax_lse`, also float32 `[B, H, Sq]`, or `[H, T]`.

    Raises:
        UnsupportedError: An argument asks for something that our kernels lack.

    Example:
        >>> new = torch.ones(2, 1, 4, 64, dtype=torch.bfloat16, device=device)
        >>> keys, values = torch.zeros(2, 2, 32, 4, 64, dtype=torch.bfloat16, device=device)
        >>> out = tilewright.flash_attn.flash_attn_with_kvcache(new, keys, values, new, new, cache_seqlens=0)
        >>> torch.equal(out, new)
        True
    """
    lacking = {"rotary_cos": rotary_cos, "rotary_sin": rotary_sin, "cache_leftpad": cache_leftpad}
    options = _options(
        softmax_scale, window_size, softcap, s_aux, alibi_slopes=alibi_slopes, **lacking, **others
    )
    _require_four_axes(q=q if cu_seqlens_q is None else None, k_cache=k_cache, v_cache=v_cache, k=k, v=v)
    batch = q.shape[0] if cu_seqlens_q is None else cu_seqlens_q.shape[0] - 1
    table = _table(_either(block_table=block_table, page_table=page_table), cache_batch_idx, batch, k_cache)
    if isinstance(cache_seqlens, Tensor):
        lengths = cache_seqlens
    else:
        whole = table.shape[1] * k_cache.shape[1]
        lengths = table.new_full((batch,), whole if cache_seqlens is None else cache_seqlens)
    if lengths.shape != (batch,) or lengths.dtype != torch.int32:
        raise ShapeError(
            f"cache_seqlens is {lengths.dtype} {tuple(lengths.shape)}; it must be int32 ({batch},)"
        )

    if k is not None or v is not None:
        if k is None or v is None or cache_seqlens is None or k.shape[0] != batch:
            raise ShapeError(
                f"to append to the cache, give cache_seqlens, and both k and v with a batch of {batch}"
            )
        lengths = append(k, v, k_cache, v_cache, table, lengths)

    options.update(seqlens_k=lengths, page_table=table, causal=bool(causal), return_lse=return_softmax_lse)
    if cu_seqlens_q is not None:
        return varlen_attention(q, k_cache, v_cache, cu_seqlens_q, **options)
    starts = torch.arange(batch + 1, dtype=torch.int32, device=q.device) * q.shape[1]
    result = varlen_attention(q.flatten(0, 1), k_cache, v_cache, starts, **options)
    if not return_softmax_lse:
        return result.unflatten(0, q.shape[:2])
    return result[0].unflatten(0, q.shape[:2]), result[1].unflatten(1, q.shape[:2]).transpose(0, 1)


def _table(given: Tensor | None, rows: Tensor | None, batch: int, cache: Tensor) -> Tensor:
    """Without a table, each row of the cache is one long page."""
    if given is not None:
        return given if rows is None else given[rows]
    if rows is None and cache.shape[0] < batch:
        raise ShapeError(
            f"k_cache is {tuple(cache.shape)}; with no table it needs a row for each of {batch} sequences"
        )
    return (torch.arange(batch, dtype=torch.int32, device=cache.device) if rows is None else rows)[:, None]


def append(k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, table: Tensor, lengths: Tensor) -> Tensor:
    """Writes `[B, Snew, Hk, D]` after each sequence's keys, and gives the new lengths."""
    page_size, positions = k_cache.shape[1], lengths[:, None] + torch.arange(k.shape[1], device=k.device)
    has_room = (lengths[:, None] >= 0) & (positions < table.shape[1] * page_size)
    pages = table.gather(1, positions * has_room // page_size).long()
    slots = torch.where(has_room, pages * page_size + positions % page_size, -1)
    write_kv_cache(k.flatten(0, 1), v.flatten(0, 1), k_cache, v_cache, slots.flatten())
    return torch.where(lengths < 0, 0, lengths + k.shape[1])


def _options(
    scale: float | None,
    window_size: Sequence[int | None],
    softcap: float,
    s_aux: Tensor | None,
    **others: Any,
) -> dict[str, Any]:
    sinks = _either(s_aux=s_aux, learnable_sink=others.pop("learnable_sink", None))
    for name, value in others.items():
        if name not in _LACKING + _HINTS:
            raise TypeError(f"unexpected keyword argument {name!r}")
        if name in _LACKING and (isinstance(value, Tensor) or value):
            raise UnsupportedError(f"Tilewright's attention has no {name}; leave that argument out")
    window = tuple(None if side is None or side < 0 else side for side in window_size)
    return {"scale": scale, "window": window, "softcap": softcap or None, "sinks": sinks}


def _either(**synonyms: Tensor | None) -> Tensor | None:
    first, second = synonyms.values()
    if first is not None and second is not None:
        raise ShapeError(f"{' and '.join(synonyms)} are two names for one argument; give only one")
    return second if first is None else first


def _require_four_axes(**tensors: Tensor | None) -> None:
    for name, tensor in tensors.items():
        if tensor is not None and tensor.dim() != 4:
            raise ShapeError(f"{name} is {tuple(tensor.shape)}; it must be [B, S, H, D]")
