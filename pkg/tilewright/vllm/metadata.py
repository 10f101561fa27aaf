"""What one step of the engine tells every layer."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from vllm.v1.attention.backend import AttentionCGSupport, AttentionMetadataBuilder, CommonAttentionMetadata

from tilewright.vllm import refusal

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.kv_cache_interface import KVCacheSpec


@dataclass
class TilewrightMetadata:
    """Not frozen, since vLLM's wrappers add to it. They also read its fields, by these names."""

    num_actual_tokens: int
    query_start_loc: torch.Tensor
    seq_lens: torch.Tensor
    block_table: torch.Tensor
    slot_mapping: torch.Tensor
    causal: bool


class TilewrightMetadataBuilder(AttentionMetadataBuilder):
    """It passes on vLLM's own buffers, which only kernels read, so a CUDA graph replays for any batch."""

    _cudagraph_support = AttentionCGSupport.ALWAYS

    def __init__(
        self,
        kv_cache_spec: KVCacheSpec,
        layer_names: list[str],
        vllm_config: VllmConfig,
        device: torch.device,
    ) -> None:
        """The base declares this abstract."""
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> TilewrightMetadata:
        step = common_attn_metadata
        lacking = {
            "cascade attention": common_prefix_len > 0,
            "a causal flag for each request": isinstance(step.causal, torch.Tensor),
            "bidirectional ranges of multimodal tokens": any((step.mm_req_doc_ranges or {}).values()),
            "R-SWA": step.rswa_prefix_lens is not None,
        }
        if asked := [name for name, is_asked in lacking.items() if is_asked]:
            raise refusal(", ".join(asked))
        return TilewrightMetadata(
            num_actual_tokens=step.num_actual_tokens,
            query_start_loc=step.query_start_loc,
            seq_lens=step.seq_lens,
            block_table=step.block_table_tensor,
            slot_mapping=step.slot_mapping,
            causal=bool(step.causal),
        )
