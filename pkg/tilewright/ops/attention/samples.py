"""Sample attentions, and their answers in float64."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from tilewright.core.call import Call
from tilewright.core.layout import Layout
from tilewright.core.samples import Expected, Samples, Window, load
from tilewright.dtypes import BFLOAT16, FLOAT16, FLOAT32, INT32
from tilewright.hardware import Gpu
from tilewright.ops.attention.row import AttentionRow

if TYPE_CHECKING:
    from numpy.typing import NDArray

    Array = NDArray[Any]


def cases(kernel: Any, gpu: Gpu) -> Iterator[Call]:
    tile_m, tile_n = kernel.tile_m, kernel.tile_n
    dtype, head_dim = getattr(kernel, "dtype", FLOAT32), getattr(kernel, "head_dim", 24)
    wrapped = (kernel.stages + 1) * tile_n  # keys

    def row(heads_q: int, seq_q: int, seq_k: int, **cells: Any) -> AttentionRow:
        defaults: dict[str, Any] = {"dtype": dtype, "heads_kv": 1, "head_dim": head_dim}
        return AttentionRow(heads_q=heads_q, seq_q=seq_q, seq_k=seq_k, **defaults | cells)

    # More tasks than SMs, each with valid keys of its own. In some, the pipeline wraps around.
    bounds = Layout.dense(INT32, [gpu.sms + 2])
    yield row(2, 3, wrapped + 9, batch=gpu.sms + 2).call(kv_start=bounds, kv_end=bounds, return_lse=True)
    # One long task, which is split.
    yield row(3, 1, min(24 * tile_n, 1536) + 5, causal=True, sinks=True).call(return_lse=True)
    # Edges at both ends of a task's keys, and an interior between them.
    queries = tile_m // 8
    yield row(8, queries, 2 * wrapped, causal=True, window=wrapped + queries + 3, batch=gpu.sms).call()
    yield row(1, tile_m - 1, tile_n + 1, head_dim=head_dim - 8).call(causal="top_left", scale=-0.1)
    # Tasks of a single step, three of them in one block.
    yield row(1, tile_m, tile_n, sinks=True, batch=2 * gpu.sms + 1).call()
    # What only the general kernel takes.
    for narrow in (FLOAT16, BFLOAT16):
        yield row(2, 5, 7, dtype=narrow, head_dim=259).call()
    yield row(1, tile_m + 1, tile_n - 1, causal=True).call(return_lse=True)


def chosen_operands(call: Call, random: Any) -> dict[str, Array]:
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


def _answers(call: Call, operands: tuple[Any, ...], window: Window) -> tuple[Expected, Expected]:
    """`out` and `lse`, for arrays of four axes."""
    import numpy as np

    q, k, v, sinks, kv_start, kv_end = operands
    problem: Any = call.lower().problems[0]
    batches, heads, queries = (np.arange(size)[part] for size, part in zip(q.shape[:3], window, strict=False))
    keys, cols = np.arange(problem.k.rows), window[3]
    starts = np.zeros(problem.batch) if kv_start is None else load(kv_start)
    ends = np.full(problem.batch, len(keys)) if kv_end is None else load(kv_end).clip(0, len(keys))
    sink_logits = np.full(problem.heads, -np.inf) if sinks is None else load(sinks)

    shape = (len(batches), len(heads), len(queries))
    out, spread = np.zeros((2, *shape, len(range(problem.v.cols)[cols])))
    lse, magnitude = np.zeros((2, *shape))
    for index, batch in enumerate(batches.tolist()):
        own_end = problem.first_end + queries[:, None]
        if problem.causal == "bottom_right":
            own_end = own_end + ends[batch] - len(keys)
        visible = (starts[batch] <= keys) & (keys < ends[batch]) & (keys < own_end)
        if problem.window:
            visible &= keys >= own_end - problem.window

        for kv_head in np.unique(heads // problem.gqa_group).tolist():
            at = index, heads // problem.gqa_group == kv_head
            left = np.stack([load(q[batch, head, window[2]]) for head in heads[at[1]].tolist()])
            right, values = load(k[batch, kv_head]).T, load(v[batch, kv_head, :, cols])
            logits = np.where(visible, problem.scale * left @ right, -np.inf)
            lse[at] = np.logaddexp(_log_sum_exp(logits), sink_logits[heads[at[1]], None])
            p = np.exp(logits - np.nan_to_num(lse[at], neginf=0)[..., None])
            out[at], spread[at] = p @ values, p @ np.abs(values)
            magnitude[at] = abs(problem.scale) * np.abs(left) @ np.abs(right).max(axis=1, initial=0)

    # Logits are good to a few float32 roundings of their terms, and P is rounded to the inputs' type.
    logit_tolerance = (magnitude + 16) * 2.0**-21
    p_tolerance = logit_tolerance[..., None] + 2.0 ** -(problem.q.dtype.fraction_bits + 1)
    return Expected(out, p_tolerance * spread + 2.0**-20), Expected(lse, logit_tolerance)


def _log_sum_exp(logits: Array) -> Array:
    import numpy as np

    largest = logits.max(axis=-1, initial=-1e300)
    with np.errstate(divide="ignore"):
        return np.asarray(largest + np.log(np.exp(logits - largest[..., None]).sum(axis=-1)))


def reference(call: Call, operands: tuple[Any, ...], window: Window) -> Expected:
    return _answers(call, operands, window)[0]


def further_references(call: Call, operands: tuple[Any, ...], window: Window) -> list[Expected]:
    return [_answers(call, operands, window)[1]]


SAMPLES = Samples(AttentionRow, cases, reference, chosen_operands, further_references)
