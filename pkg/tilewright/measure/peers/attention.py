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

from tilewright.measure.peers import Allocated, decline_if
from tilewright.ops.attention.row import AttentionRow

# FlashInfer splits a long cache between blocks only at its pages' edges. Servers use pages of this size.
PAGE_KEYS = 16
FLASHINFER_WORKSPACE_BYTES = 256 << 20


def _is_top_left(row: AttentionRow) -> bool:
    """With as many queries as keys, the two alignments are one."""
    return row.causal and row.mask_alignment == "top_left" and row.seq_q != row.seq_k


def _keys_before(row: AttentionRow) -> int:
    """Our window counts the query's own key, and the peers' does not. To them, -1 is no window."""
    return row.window - 1 if row.window else -1


def sdpa(row: AttentionRow, q: Any, k: Any, v: Any, *others: Any, backend: Any) -> Callable[[], Allocated]:
    decline_if(window=row.window, sinks=row.sinks, lse=row.lse, kv_start=row.kv_start, kv_end=row.kv_end)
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
    module = {2: "flash_attn.flash_attn_interface", 3: "flash_attn_interface", 4: "flash_attn.cute"}[version]
    attend = importlib.import_module(module).flash_attn_func
    decline_if(sinks=row.sinks and version < 4, mask_alignment=_is_top_left(row))
    decline_if(lse=row.lse, kv_start=row.kv_start, kv_end=row.kv_end)
    options: dict[str, Any] = {"causal": row.causal}
    if row.window:
        options["window_size"] = _keys_before(row), 0
    if row.sinks:
        options["learnable_sink"] = sinks
    if version == 3:
        options["num_splits"] = 0  # its own choice of split-KV, which is off by default
    views = [x.transpose(1, 2) for x in (q, k, v)]

    def call() -> Allocated:
        result = attend(*views, **options)
        # Some versions return the log of the softmax's denominator too.
        return Allocated((result[0] if isinstance(result, tuple) else result).transpose(1, 2))

    return call


def flashinfer(row: AttentionRow, q: Any, k: Any, v: Any, *others: Any) -> Callable[[], Allocated]:
    """On copies of the arrays as a server would keep them: ragged for a prompt, and paged for decoding."""
    importlib.import_module("flashinfer")
    decline_if(sinks=row.sinks, mask_alignment=_is_top_left(row), head_dim_v=row.head_dim_v)
    decline_if(lse=row.lse, kv_start=row.kv_start, kv_end=row.kv_end)
    wrapper = _planned_flashinfer(row, q.dtype, q.device)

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
def _planned_flashinfer(row: AttentionRow, dtype: Any, device: Any) -> Any:
    """One plan serves every copy of a row's arrays, as it serves every layer of a model."""
    from flashinfer import BatchDecodeWithPagedKVCacheWrapper, BatchPrefillWithRaggedKVCacheWrapper

    workspace = torch.zeros(FLASHINFER_WORKSPACE_BYTES, dtype=torch.uint8, device=device)
    heads = row.heads_q, row.heads_kv or row.heads_q, row.head_dim
    options = {"window_left": _keys_before(row), "q_data_type": dtype, "kv_data_type": dtype}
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


PEERS = {
    "SDPA cuDNN": functools.partial(sdpa, backend=SDPBackend.CUDNN_ATTENTION),
    "SDPA flash": functools.partial(sdpa, backend=SDPBackend.FLASH_ATTENTION),
    **{f"flash-attn {version}": functools.partial(flash_attn, version=version) for version in (2, 3, 4)},
    "FlashInfer": flashinfer,
}
