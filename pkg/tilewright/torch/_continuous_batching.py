"""Lets transformers' continuous batching, and so `generate_batch`, run a patched model.

It hands packed batches only to an attention whose name holds "flash", and page tables only if a 2 or 3
follows. Many models change their masks for such a name, so a model has it only while a manager serves it.
"""

from __future__ import annotations

from typing import Any

from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers import modeling_flash_attention_utils as flash

from tilewright.torch._flash_attn import flash_attn_with_kvcache
from tilewright.torch._masks import key_ranges
from tilewright.torch._transformers import NAME, attention_forward

SERVING_NAME = "tilewright_flash_3"


def init_continuous_batching(model: PreTrainedModel, *arguments: Any, **keywords: Any) -> Any:
    """Stands in for the model's own method."""
    own = type(model).init_continuous_batching
    if model.config._attn_implementation not in (NAME, SERVING_NAME):
        return own(model, *arguments, **keywords)
    loaded = flash._loaded_implementation, flash._flash_with_kvcache_fn
    # The manager asks whether the name has a function for pages, which would be looked for on the Hub.
    flash._loaded_implementation, flash._flash_with_kvcache_fn = SERVING_NAME, flash_attn_with_kvcache
    model.config._attn_implementation = {"": SERVING_NAME}
    try:
        manager = own(model, *arguments, **keywords)
    except BaseException:
        model.config._attn_implementation = {"": NAME}
        raise
    finally:
        flash._loaded_implementation, flash._flash_with_kvcache_fn = loaded
    manager._original_attn_impl = {"": NAME}  # which it restores when it stops
    return manager


AttentionInterface.register(SERVING_NAME, attention_forward)
AttentionMaskInterface.register(SERVING_NAME, key_ranges)
