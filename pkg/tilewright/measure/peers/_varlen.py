"""FlashAttention and FlashInfer on packed sequences and pages, and the options that dense rows share."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.nn.functional import pad

from tilewright.measure.peers import Allocated, decline_if
from tilewright.ops.attention.problem import MLA_HEADS
from tilewright.ops.attention.row import SOFTCAP, AttentionRow

FLASHINFER_WORKSPACE_BYTES = 256 << 20
LATENT = MLA_HEADS[1]  # MLA's first columns. The rest carry the rotary embedding.


class Operands(NamedTuple):
    """As tw.varlen_attention takes them."""

    q: Any
    k: Any
    v: Any
    cu_seqlens_q: Any
    cu_seqlens_k: Any
    seqlens_k: Any
    page_table: Any
    sinks: Any
    k_scale: Any
    v_scale: Any
    out: Any

    @property
    def is_mla(self) -> bool:
        return (self.k.shape[-1], self.v.shape[-1]) == MLA_HEADS


def _keys_before(row: AttentionRow) -> int:
    """Our window counts the query's own key, and the peers' does not. To them, -1 is no window."""
    return row.window - 1 if row.window else -1


def flash_attn_module(version: int) -> Any:
    names = {2: "flash_attn.flash_attn_interface", 3: "flash_attn_interface", 4: "flash_attn.cute"}
    return importlib.import_module(names[version])


def flash_attn_options(row: AttentionRow, sinks: Any, version: int) -> dict[str, Any]:
    decline_if(sinks=row.sinks and version < 4, lse=row.lse, kv_dtype=row.kv_dtype)
    options: dict[str, Any] = {"causal": row.causal and not row.lookahead}
    if row.window or row.lookahead:
        options["window_size"] = _keys_before(row), row.lookahead or 0
    if row.softcap:
        options["softcap"] = SOFTCAP
    if row.sinks:
        options["learnable_sink"] = sinks
    if version == 3:
        options["num_splits"] = 0  # its own choice of split-KV, which is off by default
    return options


def flash_attn(row: AttentionRow, *arrays: Any, version: int) -> Callable[[], Allocated]:
    module, x = flash_attn_module(version), Operands(*arrays)
    attend, (q, k, v), options = (
        module.flash_attn_varlen_func,
        x[:3],
        flash_attn_options(row, x.sinks, version),
    )
    options |= {"cu_seqlens_q": x.cu_seqlens_q, "max_seqlen_q": int(x.cu_seqlens_q.diff().max())}
    if not row.page_size:
        options |= {"cu_seqlens_k": x.cu_seqlens_k, "max_seqlen_k": int(x.cu_seqlens_k.diff().max())}
    elif version == 2:
        starts = pad(x.seqlens_k.cumsum(0), (1, 0)).int()
        options |= {"cu_seqlens_k": starts, "max_seqlen_k": row.seq_k, "block_table": x.page_table}
    elif version == 3:
        attend = module.flash_attn_with_kvcache
        options |= {"cache_seqlens": x.seqlens_k, "page_table": x.page_table}
        if x.is_mla:
            options |= {"qv": q[..., :LATENT], "softmax_scale": row.head_dim**-0.5}
            q, k = q[..., LATENT:], k[..., LATENT:]
    else:
        options |= {"seqused_k": x.seqlens_k, "page_table": x.page_table}

    def call() -> Allocated:
        result = attend(q, k, v, **options)
        return Allocated(result[0] if isinstance(result, tuple) else result)

    return call


def flashinfer_options(row: AttentionRow) -> dict[str, Any]:
    q_dtype, kv_dtype = (getattr(torch, dtype.name) for dtype in (row.dtype, row.kv_dtype or row.dtype))
    options = {"window_left": _keys_before(row), "q_data_type": q_dtype, "kv_data_type": kv_dtype}
    return options | ({"logits_soft_cap": SOFTCAP} if row.softcap else {})


def flashinfer(row: AttentionRow, *arrays: Any) -> Callable[[], Allocated]:
    library, x = importlib.import_module("flashinfer"), Operands(*arrays)
    decline_if(sinks=row.sinks, lse=row.lse, lookahead=row.lookahead)
    if row not in _PLANS:
        _PLANS.clear()
        _PLANS[row] = _planned(library, row, x)
    if x.is_mla:
        halves = (part for whole in (x.q, x.k[:, :, 0]) for part in whole.split(LATENT, dim=-1))
        run = functools.partial(_PLANS[row].run, *halves)
    else:
        scales = {"k_scale": float(x.k_scale), "v_scale": float(x.v_scale)} if row.kv_dtype else {}
        keys = [(x.k, x.v)] if row.page_size else [x.k, x.v]
        run = functools.partial(_PLANS[row].run, x.q, *keys, enable_pdl=False, **scales)
    return lambda: Allocated(run())


# One plan serves every copy of a row's arrays, as it serves every layer of a model.
_PLANS: dict[AttentionRow, Any] = {}


def _planned(library: Any, row: AttentionRow, x: Operands) -> Any:
    workspace = torch.zeros(FLASHINFER_WORKSPACE_BYTES, dtype=torch.uint8, device=x.q.device)
    heads, options = (row.heads_q, row.heads_kv or row.heads_q, row.head_dim), flashinfer_options(row)
    if not row.page_size:
        decline_if(head_dim=x.is_mla)
        wrapper = library.BatchPrefillWithRaggedKVCacheWrapper(workspace, "NHD")
        wrapper.plan(x.cu_seqlens_q, x.cu_seqlens_k, *heads, row.head_dim_v, causal=row.causal, **options)
        return wrapper

    counts = (x.seqlens_k + row.page_size - 1) // row.page_size
    is_used = torch.arange(x.page_table.shape[1], device=counts.device) < counts[:, None]
    pages = pad(counts.cumsum(0), (1, 0)).int(), x.page_table[is_used]
    if x.is_mla:
        decline_if(window=row.window, softcap=row.softcap, kv_dtype=row.kv_dtype, heads_kv=heads[1] > 1)
        wrapper = library.mla.BatchMLAPagedAttentionWrapper(workspace)
        sizes = row.heads_q, LATENT, row.head_dim - LATENT, row.page_size
        wrapper.plan(
            x.cu_seqlens_q, *pages, x.seqlens_k, *sizes, row.causal, row.head_dim**-0.5, x.q.dtype, x.k.dtype
        )
        return wrapper
    decline_if(head_dim_v=row.head_dim_v)
    layout = *pages, x.seqlens_k - (counts - 1) * row.page_size, *heads, row.page_size
    if row.seq_q == row.batch:
        wrapper = library.BatchDecodeWithPagedKVCacheWrapper(workspace, "NHD", use_tensor_cores=True)
        wrapper.plan(*layout, **options)
    else:
        wrapper = library.BatchPrefillWithPagedKVCacheWrapper(workspace, "NHD")
        wrapper.plan(x.cu_seqlens_q, *layout, causal=row.causal, **options)
    return wrapper
