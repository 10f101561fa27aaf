"""Sample attentions."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from tilewright.core.call import Call
from tilewright.core.layout import Layout
from tilewright.core.samples import Samples
from tilewright.dtypes import BFLOAT16, FLOAT8_E4M3, FLOAT16, FLOAT32, INT32
from tilewright.hardware import Gpu
from tilewright.ops.attention.reference import further_references, reference
from tilewright.ops.attention.row import AttentionRow

if TYPE_CHECKING:
    from numpy.typing import NDArray

    Array = NDArray[Any]


def cases(kernel: Any, gpu: Gpu) -> Iterator[Call]:
    tile_m, tile_n = kernel.tile_m, kernel.tile_n
    dtype, head_dim = getattr(kernel, "dtype", FLOAT32), getattr(kernel, "head_dim", 24)
    head_dim_v = getattr(kernel, "head_dim_v", head_dim)
    wrapped = (kernel.stages + 1) * tile_n  # keys

    def row(heads_q: int, seq_q: int, seq_k: int, **cells: Any) -> AttentionRow:
        defaults: dict[str, Any] = {
            "dtype": dtype,
            "heads_kv": 1,
            "head_dim": head_dim,
            "head_dim_v": head_dim_v,
        }
        return AttentionRow(heads_q=heads_q, seq_q=seq_q, seq_k=seq_k, **defaults | cells)

    # More tasks than SMs, each with valid keys of its own. In some, the pipeline wraps around.
    bounds = Layout.dense(INT32, [gpu.sms + 2])
    yield row(2, 3, wrapped + 9, batch=gpu.sms + 2).call(kv_start=bounds, kv_end=bounds, return_lse=True)
    # One long task, which is split.
    yield row(3, 1, min(24 * tile_n, 1536) + 5, causal=True, sinks=True).call(return_lse=True)
    # Edges at both ends of a task's keys, and an interior between them.
    queries = tile_m // 8
    yield row(8, queries, 2 * wrapped, causal=True, window=wrapped + queries + 3, batch=gpu.sms).call()
    narrower = {"head_dim": head_dim - 8, "head_dim_v": head_dim_v - 8}
    yield row(1, tile_m - 1, tile_n + 1, **narrower).call(causal="top_left", scale=-0.1)
    # Tasks of a single step, three of them in one block.
    yield row(1, tile_m, tile_n, sinks=True, batch=2 * gpu.sms + 1).call()
    # Packed sequences, with a window on both sides.
    yield row(3, tile_m // 2, 2 * tile_n, batch=3, varlen=True, window=tile_n // 2, lookahead=9).call(
        softcap=1.5
    )
    # A prefill among decodes, over pages that TMA takes, pages that it does not, and fp8.
    for page_size, kv_dtype in ((16, None), (5, None), (16, FLOAT8_E4M3)):
        pages = (wrapped + 9) * 3 // page_size
        paged = row(
            2, 23, wrapped + 9, batch=4, causal=True, page_size=page_size, pages=pages, kv_dtype=kv_dtype
        )
        yield paged.call(scale=0.1, return_lse=True)
    # Wide heads are dealt by rules of their own.
    yield row(2, 3, 48, batch=3, page_size=8, head_dim=264, head_dim_v=264).call()
    # What only the general kernel takes.
    for narrow in (FLOAT16, BFLOAT16):
        yield row(2, 5, 7, dtype=narrow, head_dim=259, head_dim_v=259).call()
    yield row(1, tile_m + 1, tile_n - 1, causal=True).call(return_lse=True)


def chosen_operands(call: Call, random: Any) -> dict[str, Array]:
    return _lengths(call, random) if "cu_seqlens_q" in call.named else _ranges(call, random)


def _lengths(call: Call, random: Any) -> dict[str, Array]:
    """Pages are scattered over the pool, and last pages are partly filled."""
    import numpy as np

    problem: Any = call.lower().problems[0]
    queries, keys = np.array(problem.sample_lengths()).T
    chosen = {"cu_seqlens_q": np.cumsum([0, *queries]), "k_scale": np.array(0.75), "v_scale": np.array(1.25)}
    if not problem.page_table:
        return chosen | {"cu_seqlens_k": np.cumsum([0, *keys])}
    page_size, table = problem.k.rows, np.full((problem.batch, problem.page_table.entries.cols), -1)
    is_used = np.arange(table.shape[1]) < keys[:, None] // page_size
    table[is_used] = random.permutation(problem.page_table.pages)[: is_used.sum()]
    # A case with a scale of its own, which no timed row has, also gets a page outside the pool.
    if call.options["scale"] is not None:
        table[-1, 1:2] = -1
    spare = np.minimum(random.integers(min(page_size, 16), size=len(keys)), np.maximum(keys - queries, 0))
    return chosen | {"seqlens_k": keys - spare, "page_table": table}


def _ranges(call: Call, random: Any) -> dict[str, Array]:
    """Ranges that mostly hold more than half of the keys."""
    _, k, _, _, kv_start, kv_end = call.operands
    assert k is not None
    length = k.shape[-2]
    ranges = {"kv_start": (kv_start, -1, length // 8), "kv_end": (kv_end, length * 3 // 4, length + 1)}
    return {
        name: random.integers(low, high, layout.shape, "int32", endpoint=True)
        for name, (layout, low, high) in ranges.items()
        if layout
    }


def views(call: Call) -> dict[str, str]:
    """MLA keeps V in the first columns of K."""
    _, k, v, *_ = call.operands
    return {"v": "k"} if k and v and k.strides == v.strides and v.shape[-1] < k.shape[-1] else {}


SAMPLES = Samples(AttentionRow, cases, reference, chosen_operands, further_references, views=views)
