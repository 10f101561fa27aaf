"""Attention as it is defined, with the scores stored: in float64, or with every step rounded to a dtype."""

import numpy as np

from tests.ops.support import rounded


def visible(seq_q, seq_k, causal=False, window=None, kv_start=None, kv_end=None):
    """[..., 1, Sq, Sk]"""
    start, end = (
        np.clip(default if bound is None else bound, 0, seq_k)[..., None, None, None]
        for bound, default in ((kv_start, np.array(0)), (kv_end, np.array(seq_k)))
    )
    keys, positions = np.arange(seq_k), np.arange(seq_q)[:, None]
    if causal in (False, "bottom_right"):
        positions = positions + end - seq_q
    left, right = window if isinstance(window, tuple) else (window and window - 1, None)
    left, right = (np.inf if side is None else side for side in (left, 0 if causal else right))
    return (start <= keys) & (keys < end) & (positions - left <= keys) & (keys <= positions + right)


def plain_attention(q, k, v, dtype=None, scale=None, sinks=None, softcap=None, present=True, **mask):
    """(out, lse), for [..., H, S, D]. NaN in k and v counts as 0: it must lie where no query looks."""
    working = np.float32 if dtype else np.float64

    def store(values):
        return rounded(values, dtype).astype(working) if dtype else values

    group = q.shape[-3] // k.shape[-3]
    k, v = (np.nan_to_num(x).repeat(group, axis=-3).astype(working) for x in (k, v))
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    logits = store(store(q.astype(working) @ k.swapaxes(-1, -2)) * scale)
    if softcap:
        logits = store(softcap * np.tanh(logits / softcap))
    logits = np.where(visible(q.shape[-2], k.shape[-2], **mask) & present, logits, -np.inf)
    sink = np.full(q.shape[-3], -np.inf) if sinks is None else sinks
    sink = np.broadcast_to(sink.astype(working)[:, None, None], (*logits.shape[:-1], 1))

    everything = np.concatenate([logits, sink], axis=-1)
    largest = everything.max(axis=-1, keepdims=True, initial=np.finfo(working).min)
    powers = np.exp(everything - largest)
    total = powers.sum(axis=-1, keepdims=True)
    weights = store(powers[..., :-1] / np.where(total == 0, 1, total))
    with np.errstate(divide="ignore"):
        return store(weights @ v), (largest + np.log(total))[..., 0]
