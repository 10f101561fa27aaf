"""Hands a call that our kernels cannot take to the attention that the model had before it was patched."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from tilewright.torch._masks import KeyRanges, as_tensor


def own_attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Any, options: dict[str, Any]
) -> Any:
    """Flash attention takes no such mask either, so torch's stands in for it, or else the eager one."""
    before, functions = getattr(module, "_before_tilewright", None) or "eager", AttentionInterface()
    if not (mask is None or isinstance(mask, (Tensor, KeyRanges))):  # a BlockMask, for flex attention
        return functions[before](module, query, key, value, mask, **options)
    eager: Any = getattr(module, "_tilewright_eager", None)
    is_beyond_sdpa = before != "sdpa" and ("softcap" in options or "s_aux" in options)
    is_eager = eager is not None and (before == "eager" or is_beyond_sdpa)

    if isinstance(mask, KeyRanges):
        is_bare = mask.window is None and mask.start is None and mask.end is None and mask.boundaries is None
        is_sdpas_own = mask.causal == "top_left" and query.shape[2] > 1 and not is_eager
        if is_bare and (mask.causal is None or is_sdpas_own):
            options, mask = options | {"is_causal": is_sdpas_own}, None
        else:
            mask = as_tensor(mask, query.shape[0], query.shape[2], query.device)
    if is_eager and mask is not None and mask.dtype == torch.bool:
        mask = torch.where(mask, query.new_zeros(()), torch.finfo(query.dtype).min)
    return (eager if is_eager else functions["sdpa"])(module, query, key, value, mask, **options)
