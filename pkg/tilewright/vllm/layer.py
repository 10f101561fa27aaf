"""One attention layer of a vLLM model.

vLLM calls it inside custom ops of its own, so it needs none of `tilewright.torch`.
"""

from __future__ import annotations

from typing import Any

import torch
from vllm import envs
from vllm.v1.attention.backend import AttentionImpl, AttentionLayer, AttentionType

from tilewright.ops.attention.varlen import varlen_attention
from tilewright.ops.write_kv_cache import write_kv_cache
from tilewright.vllm import refusal
from tilewright.vllm.metadata import TilewrightMetadata

ATTENTION_TYPES = (AttentionType.DECODER, AttentionType.ENCODER_ONLY)
FP8_DTYPES = ("fp8", "fp8_e4m3")
CACHE_DTYPES = ("auto", "float16", "bfloat16", *FP8_DTYPES)


class TilewrightImpl(AttentionImpl):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: torch.Tensor | None = None,
        **others: object,
    ) -> None:
        if alibi_slopes is not None:
            raise refusal("ALiBi")
        if asked := [name for name, value in others.items() if value is not None]:
            raise refusal(", ".join(asked))
        # A model that names its backend itself skips vLLM's own checks of these.
        if kv_cache_dtype not in CACHE_DTYPES:
            raise refusal(f"a KV cache of {kv_cache_dtype}")
        if attn_type not in ATTENTION_TYPES:
            raise refusal(f"{attn_type} attention")
        if self.dcp_world_size > 1 or self.pcp_world_size > 1:
            raise refusal("context parallelism")
        if envs.VLLM_BATCH_INVARIANT:
            raise refusal("VLLM_BATCH_INVARIANT")

        # vLLM reads several of these by name.
        self.num_heads = num_heads
        self.num_kv_heads = num_kv_heads or num_heads
        self.head_size = head_size
        self.scale = float(scale)
        self.kv_cache_dtype = kv_cache_dtype
        self.logits_soft_cap = logits_soft_cap or None
        self.sinks = sinks

        self._has_cache = attn_type == AttentionType.DECODER
        self._is_fp8 = kv_cache_dtype in FP8_DTYPES
        # vLLM counts the query's own key. Without a causal mask, its window reaches as far ahead as back.
        self._window = None if sliding_window is None else (sliding_window - 1, sliding_window - 1)

    def _pages(self, kv_cache: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """K and V as `[P, page_size, Hk, D]`, from vLLM's `[P, Hk, page_size, D + Dv]` in any layout."""
        pool = (kv_cache.view(torch.float8_e4m3fn) if self._is_fp8 else kv_cache).transpose(1, 2)
        k, v = pool.split_with_sizes((self.head_size, pool.shape[-1] - self.head_size), -1)
        return k, v

    def _scales(self, layer: AttentionLayer) -> dict[str, Any]:
        """A checkpoint's scales are for an fp8 cache alone."""
        return {"k_scale": layer._k_scale, "v_scale": layer._v_scale} if self._is_fp8 else {}

    def do_kv_cache_update(
        self,
        layer: AttentionLayer,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        slot_mapping: torch.Tensor,
    ) -> None:
        if not self._has_cache:
            return
        # Under piecewise CUDA graphs the keys are padded, and the slots are not.
        tokens = slot_mapping.shape[0]
        k, v = self._pages(kv_cache)
        write_kv_cache(key[:tokens], value[:tokens], k, v, slot_mapping, **self._scales(layer))

    def forward(
        self,
        layer: AttentionLayer,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        attn_metadata: TilewrightMetadata | None,
        output: torch.Tensor,
        output_scale: torch.Tensor | None = None,
        output_block_scale: torch.Tensor | None = None,
    ) -> torch.Tensor:
        if output_scale is not None or output_block_scale is not None:
            raise refusal("output quantisation")
        step = attn_metadata
        if step is None:  # vLLM is measuring memory, and has no cache yet
            return output.zero_()

        tokens = step.num_actual_tokens
        if self._has_cache:
            k, v = self._pages(kv_cache)
            keys = {"seqlens_k": step.seq_lens, "page_table": step.block_table, **self._scales(layer)}
        else:
            k, v, keys = key, value, {"cu_seqlens_k": step.query_start_loc}
        varlen_attention(
            query[:tokens],
            k,
            v,
            step.query_start_loc,
            **keys,
            causal=step.causal and self._has_cache,
            scale=self.scale,
            window=self._window,
            softcap=self.logits_soft_cap,
            sinks=self.sinks,
            out=output[:tokens],
        )
        return output
