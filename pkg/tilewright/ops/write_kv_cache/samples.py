"""Sample writes to a KV cache, and the caches that they should leave."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tilewright.core.call import Call
from tilewright.core.kv_cache import expected_cache, sample_scales
from tilewright.core.layout import Layout
from tilewright.core.row import FloatDType, Row
from tilewright.core.samples import Expected, Samples, Window, load
from tilewright.dtypes import BFLOAT16, FLOAT8_E4M3, FLOAT16, FLOAT32, INT32, INT64, DType
from tilewright.hardware import Gpu
from tilewright.ops.write_kv_cache import WRITE_KV_CACHE


@dataclass(frozen=True, kw_only=True)
class WriteRow(Row):
    dtype: FloatDType
    kv_dtype: DType
    tokens: int
    heads_kv: int
    head_dim: int
    page_size: int = 16

    def call(self, slot_dtype: DType = INT64) -> Call:
        """With scales if it converts."""
        head, pages = (self.heads_kv, self.head_dim), self.tokens // self.page_size + 2
        new = Layout.dense(self.dtype, (self.tokens, *head))
        cache = Layout.dense(self.kv_dtype, (pages, self.page_size, *head))
        k_scale, v_scale = (
            None if self.kv_dtype is self.dtype else Layout.dense(FLOAT32, [count])
            for count in (1, self.heads_kv)
        )
        slots = Layout.dense(slot_dtype, [self.tokens])
        return WRITE_KV_CACHE.describe(new, new, cache, cache, slots, k_scale=k_scale, v_scale=v_scale)


def cases(kernel: Any, gpu: Gpu) -> Iterator[Call]:
    for dtype, kv_dtype, head_dim, slot_dtype in (
        (BFLOAT16, BFLOAT16, 128, INT64),
        (FLOAT16, FLOAT8_E4M3, 64, INT32),
        (BFLOAT16, FLOAT16, 24, INT32),
        (BFLOAT16, FLOAT8_E4M3, 11, INT64),
        (FLOAT32, FLOAT32, 20, INT32),
    ):
        row = WriteRow(
            dtype=FloatDType(dtype), kv_dtype=kv_dtype, tokens=37, heads_kv=3, head_dim=head_dim, page_size=5
        )
        yield row.call(slot_dtype)


def chosen_operands(call: Call, random: Any) -> dict[str, Any]:
    """No slot twice, and some outside the pool."""
    layouts = {name: operand.layout for name, operand in call.named.items() if operand}
    (tokens,), pool = layouts["slots"].shape, math.prod(layouts["k_cache"].shape[:2])
    return {"slots": random.permutation(max(pool + 4, tokens))[:tokens] - 2, **sample_scales(layouts, random)}


def reference(call: Call, operands: tuple[Any, ...], window: Window) -> Expected:
    k, _, k_cache, _, slots, k_scale, _ = operands
    return expected_cache(Expected(load(k), 0.0), k_cache, slots, k_scale)


def further_references(call: Call, operands: tuple[Any, ...], window: Window) -> list[Expected]:
    _, v, _, v_cache, slots, _, v_scale = operands
    return [expected_cache(Expected(load(v), 0.0), v_cache, slots, v_scale)]


SAMPLES = Samples(WriteRow, cases, reference, chosen_operands, further_references, in_workloads=False)
