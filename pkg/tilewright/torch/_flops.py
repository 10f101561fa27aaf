"""What FlopCounterMode counts for each op: two for each multiply-add, as for torch's own.

Like those, these ignore activations, masks and ids that name no expert.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from tilewright.torch._schema import Arguments, Schema

# Of a call and its first result. Their sizes may be symbolic.
Formula = Callable[[Arguments, Tensor], Any]


def register(schema: Schema, formula: Formula) -> None:
    def count(*arguments: Any, out_val: Any, **keywords: Any) -> Any:
        call = schema.named(arguments) | keywords
        # A packing has the shape of its weights.
        return formula(call | schema.packings(call), out_val if isinstance(out_val, Tensor) else out_val[0])

    register_flop_formula(schema.overload.overloadpacket, get_raw=True)(count)


def products(left: str, count: int = 1) -> Formula:
    """Each element of the result takes this many sums along the last axis of that operand."""
    return lambda call, result: 2 * count * result.numel() * call[left].shape[-1]


def attention(call: Arguments, result: Tensor) -> Any:
    keys, qk_dim = call["k"].shape[-2:]
    return 2 * math.prod(result.shape[:-1]) * keys * (qk_dim + result.shape[-1])


def varlen_attention(call: Arguments, result: Tensor) -> Any:
    """The lengths are on the device, so each sequence counts as its row of the table, or an even share."""
    k, table, sequences = call["k"], call["page_table"], max(call["cu_seqlens_q"].shape[0] - 1, 1)
    keys = k.shape[0] // sequences if table is None else table.shape[1] * k.shape[1]
    return 2 * math.prod(result.shape[:-1]) * keys * (k.shape[-1] + result.shape[-1])


def moe(call: Arguments, result: Tensor) -> Any:
    return 2 * call["expert_ids"].numel() * 3 * math.prod(call["down"].shape[1:])


def conv2d(call: Arguments, result: Tensor) -> Any:
    return 2 * result.numel() * math.prod(call["weight"].shape[1:])
