"""torch's scaled_dot_product_attention, held to its cuDNN back end or to its FlashAttention one."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention

from tilewright.measure.peers import Allocated
from tilewright.ops.attention.samples import AttentionRow


def sdpa(row: AttentionRow, q: Any, k: Any, v: Any, *others: Any, backend: Any) -> Callable[[], Allocated]:
    if row.window or row.sinks:
        raise NotImplementedError("it has neither windows nor sinks")
    mask: dict[str, Any] = {}
    if row.causal and row.seq_q == row.seq_k:
        mask = {"is_causal": True}
    elif row.causal and row.seq_q > 1:
        mask = {"attn_mask": causal_lower_right(row.seq_q, row.seq_k)}

    def call() -> Allocated:
        with sdpa_kernel(backend):
            return Allocated(
                scaled_dot_product_attention(q, k, v, enable_gqa=k.shape[1] < q.shape[1], **mask)
            )

    return call


PEERS = {
    "SDPA cuDNN": functools.partial(sdpa, backend=SDPBackend.CUDNN_ATTENTION),
    "SDPA flash": functools.partial(sdpa, backend=SDPBackend.FLASH_ATTENTION),
}
