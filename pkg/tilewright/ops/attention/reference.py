"""The answers to sample attentions, in float64."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from tilewright.core.call import Call
from tilewright.core.samples import Expected, Window, load
from tilewright.ops.attention.problem import AttentionProblem

if TYPE_CHECKING:
    from numpy.typing import NDArray

    Array = NDArray[Any]


class Sequence(NamedTuple):
    """Those of its queries that the window holds."""

    place: tuple[int, Any]  # in the answer: the batch, and the queries
    q: Callable[[int], Array]  # by head
    kv: Callable[[int], tuple[Array, Array]]  # by KV head
    own_end: Array  # of each query's keys, if there were keys enough
    is_valid: Array  # of each key


def _dense(
    problem: AttentionProblem, arrays: dict[str, Any], batches: slice, queries: slice
) -> Iterator[Sequence]:
    import numpy as np

    q, k, v, kv_start, kv_end = (arrays[name] for name in ("q", "k", "v", "kv_start", "kv_end"))
    keys = np.arange(problem.k.rows)
    starts = np.zeros(problem.batch) if kv_start is None else load(kv_start)
    ends = np.full(problem.batch, len(keys)) if kv_end is None else load(kv_end).clip(0, len(keys))

    def sequence(index: int, batch: int) -> Sequence:
        shift = ends[batch] - len(keys) if problem.causal == "bottom_right" else 0
        return Sequence(
            (index, slice(None)),
            lambda head: load(q[batch, head, queries]),
            lambda head: (load(k[batch, head]), load(v[batch, head])),
            problem.first_end + shift + np.arange(problem.q.rows)[queries],
            (starts[batch] <= keys) & (keys < ends[batch]),
        )

    return (sequence(*pair) for pair in enumerate(range(problem.batch)[batches]))


def _packed(problem: AttentionProblem, arrays: dict[str, Any], window: slice) -> Iterator[Sequence]:
    import numpy as np

    host = {name: array.numpy() for name, array in arrays.items() if array is not None}
    starts, rows = host["cu_seqlens_q"], np.arange(problem.q.rows)[window]
    owners = np.searchsorted(starts, rows, "right") - 1

    def sequence(batch: int) -> Sequence:
        if problem.page_table:
            entries, offsets = np.divmod(np.arange(host["seqlens_k"][batch]), problem.k.rows)
            pages = host["page_table"][batch, entries]
            is_valid = (pages >= 0) & (pages < problem.page_table.pages)
            keys: tuple[Array, ...] = (pages * is_valid, offsets)
        else:
            keys = (np.arange(*host["cu_seqlens_k"][batch : batch + 2]),)
            is_valid = np.ones(len(keys[0]), bool)

        def stored(name: str, head: int) -> Array:
            scale = np.broadcast_to(host.get(f"{name}_scale", 1), problem.kv_heads)[head]
            return np.asarray(host[name][(*keys, head)].astype(np.float64) * scale)

        own = rows[owners == batch]
        to_the_end = starts[batch + 1] - 1 - own if problem.causal else 0 * own
        return Sequence(
            (0, owners == batch),
            lambda head: host["q"][own, head].astype(np.float64),
            lambda head: (stored("k", head), stored("v", head)),
            len(is_valid) - to_the_end + problem.lookahead,
            is_valid,
        )

    return map(sequence, np.unique(owners).tolist())


def _answers(call: Call, operands: tuple[Any, ...], window: Window) -> tuple[Expected, Expected]:
    """`out` and `lse`. They and the window have tw.attention's axes, with a batch of 1 if it is packed."""
    import numpy as np

    problem: Any = call.lower().problems[0]
    arrays = call.op.arrays(operands, None)
    sizes = (1 if problem.query_starts else problem.batch, problem.heads, problem.q.rows, problem.v.cols)
    shape = [len(range(size)[part]) for size, part in zip(sizes, window, strict=True)]
    out, spread = np.zeros((2, *shape))
    lse, magnitude = np.zeros((2, *shape[:3]))
    sinks = np.full(problem.heads, -np.inf) if arrays["sinks"] is None else load(arrays["sinks"])

    sequences = (
        _packed(problem, arrays, window[2])
        if problem.query_starts
        else _dense(problem, arrays, window[0], window[2])
    )
    for (batch, queries), q_of, kv_of, own_end, is_valid in sequences:
        behind = own_end[:, None] - np.arange(len(is_valid))
        visible = is_valid & (behind > 0) & (behind <= (problem.span or np.inf))
        recent_kv = functools.lru_cache(maxsize=1)(kv_of)
        for index, head in enumerate(range(problem.heads)[window[1]]):
            at, q, (k, v) = (batch, index, queries), q_of(head), recent_kv(head // problem.gqa_group)
            logits, v = problem.scale * q @ k.T, v[:, window[3]]
            if problem.softcap:
                logits = problem.softcap * np.tanh(logits / problem.softcap)
            logits = np.where(visible, logits, -np.inf)
            lse[at] = np.logaddexp(_log_sum_exp(logits), sinks[head])
            p = np.exp(logits - np.nan_to_num(lse[at], neginf=0)[:, None])
            out[at], spread[at] = p @ v, p @ np.abs(v)
            magnitude[at] = abs(problem.scale) * np.abs(q) @ np.abs(k).max(axis=0, initial=0)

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
    if "cu_seqlens_q" not in call.named:
        return _answers(call, operands, window)[0]
    queries, heads, cols = window
    by_head: Any = _answers(call, operands, (slice(None), heads, queries, cols))[0]
    return Expected(*(array[0].swapaxes(0, 1) for array in by_head))


def further_references(call: Call, operands: tuple[Any, ...], window: Window) -> list[Expected]:
    if "cu_seqlens_q" not in call.named:
        return [_answers(call, operands, window)[1]]
    lse: Any = _answers(call, operands, (slice(None), *window[:2], slice(0)))[1]
    return [Expected(*(array[0] for array in lse))]
