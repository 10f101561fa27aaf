"""torch's scaled_dot_product_attention held to one back end, FlashAttention 2 to 4, and FlashInfer."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import pad, scaled_dot_product_attention

from tilewright.measure.peers import Allocated, Peer, _varlen, decline_if
from tilewright.ops.attention.row import AttentionRow

# FlashInfer splits a long cache between blocks only at its pages' edges. Servers use pages of this size.
PAGE_KEYS = 16


def _is_top_left(row: AttentionRow) -> bool:
    """With as many queries as keys, the two alignments are one."""
    return row.causal and row.mask_alignment == "top_left" and row.seq_q != row.seq_k


def sdpa(row: AttentionRow, q: Any, k: Any, v: Any, *others: Any, backend: Any) -> Callable[[], Allocated]:
    decline_if(window=row.window, sinks=row.sinks, lse=row.lse, kv_start=row.kv_start, kv_end=row.kv_end)
    decline_if(softcap=row.softcap, lookahead=row.lookahead, varlen=row.is_varlen)
    mask: dict[str, Any] = {}
    if _is_top_left(row) or (row.causal and row.seq_q == row.seq_k):
        mask = {"is_causal": True}
    elif row.causal and row.seq_q > 1:
        mask = {"attn_mask": causal_lower_right(row.seq_q, row.seq_k)}

    def call() -> Allocated:
        with sdpa_kernel(backend):
            return Allocated(
                scaled_dot_product_attention(q, k, v, enable_gqa=k.shape[1] < q.shape[1], **mask)
            )

    return call


def flash_attn(
    row: AttentionRow, q: Any, k: Any, v: Any, sinks: Any, *others: Any, version: int
) -> Callable[[], Allocated]:
    attend = _varlen.flash_attn_module(version).flash_attn_func
    decline_if(mask_alignment=_is_top_left(row), kv_start=row.kv_start, kv_end=row.kv_end)
    options = _varlen.flash_attn_options(row, sinks, version)
    views = [x.transpose(1, 2) for x in (q, k, v)]

    def call() -> Allocated:
        result = attend(*views, **options)
        # Some versions return the log of the softmax's denominator too.
        return Allocated((result[0] if isinstance(result, tuple) else result).transpose(1, 2))

    return call


def flashinfer(row: AttentionRow, q: Any, k: Any, v: Any, *others: Any) -> Callable[[], Allocated]:
    """On copies of the arrays as a server would keep them: ragged for a prompt, and paged for decoding."""
    importlib.import_module("flashinfer")
    decline_if(sinks=row.sinks, lse=row.lse, lookahead=row.lookahead, mask_alignment=_is_top_left(row))
    decline_if(head_dim_v=row.head_dim_v, kv_start=row.kv_start, kv_end=row.kv_end)
    wrapper = _planned_flashinfer(row, q.device)

    def by_token(x: Any) -> Any:
        return x.transpose(1, 2).flatten(0, 1).contiguous()

    def paged(x: Any) -> Any:
        return by_token(pad(x, (0, 0, 0, -row.seq_k % PAGE_KEYS))).unflatten(0, (-1, PAGE_KEYS))

    arrays = (by_token(q), (paged(k), paged(v))) if row.seq_q == 1 else tuple(map(by_token, (q, k, v)))
    # It can overlap its launches too, but the comparison is of launches that do not.
    return lambda: Allocated(
        wrapper.run(*arrays, enable_pdl=False).unflatten(0, (row.batch, row.seq_q)).transpose(1, 2)
    )


@functools.lru_cache(maxsize=1)
def _planned_flashinfer(row: AttentionRow, device: Any) -> Any:
    """One plan serves every copy of a row's arrays, as it serves every layer of a model."""
    from flashinfer import BatchDecodeWithPagedKVCacheWrapper, BatchPrefillWithRaggedKVCacheWrapper

    workspace = torch.zeros(_varlen.FLASHINFER_WORKSPACE_BYTES, dtype=torch.uint8, device=device)
    heads = row.heads_q, row.heads_kv or row.heads_q, row.head_dim
    options = _varlen.flashinfer_options(row)
    boundaries = torch.arange(row.batch + 1, dtype=torch.int32, device=device)
    if row.seq_q > 1:
        wrapper = BatchPrefillWithRaggedKVCacheWrapper(workspace, "NHD")
        wrapper.plan(boundaries * row.seq_q, boundaries * row.seq_k, *heads, causal=row.causal, **options)
        return wrapper
    pages = -(-row.seq_k // PAGE_KEYS)
    page_ids = torch.arange(row.batch * pages, dtype=torch.int32, device=device)
    last_lengths = torch.full_like(boundaries[1:], row.seq_k - (pages - 1) * PAGE_KEYS)
    wrapper = BatchDecodeWithPagedKVCacheWrapper(workspace, "NHD", use_tensor_cores=True)
    wrapper.plan(boundaries * pages, page_ids, last_lengths, *heads, PAGE_KEYS, **options)
    return wrapper


def _by_form(dense: Callable[..., Any], varlen: Callable[..., Any], **options: Any) -> Peer:
    return lambda row, *arrays: (varlen if row.is_varlen else dense)(row, *arrays, **options)


PEERS = {
    "SDPA cuDNN": functools.partial(sdpa, backend=SDPBackend.CUDNN_ATTENTION),
    "SDPA flash": functools.partial(sdpa, backend=SDPBackend.FLASH_ATTENTION),
    **{
        f"flash-attn {version}": _by_form(flash_attn, _varlen.flash_attn, version=version)
        for version in (2, 3, 4)
    },
    "FlashInfer": _by_form(flashinfer, _varlen.flashinfer),
}
