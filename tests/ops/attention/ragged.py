"""Batches of sequences as serving engines lay them out, with NaN or nonsense wherever no query looks."""

from dataclasses import dataclass

import numpy as np

import tilewright as tw
from tests.ops.attention.plain_attention import plain_attention, visible
from tests.ops.support import get, put, rounded

FP8 = "float8_e4m3fn"


@dataclass
class Sequence:
    """Each array is [rows, heads, cols]. `present` is False for the keys of a page outside the pool."""

    q: np.ndarray
    k: np.ndarray
    v: np.ndarray
    present: np.ndarray

    @classmethod
    def random(
        cls, rng, queries, keys, heads=(2, 1), dims=(64, 64), dtype="float16", kv_dtype=None, mla=False
    ):
        q = rounded(rng.standard_normal((queries, heads[0], dims[0])), dtype)
        k, v = (rounded(rng.standard_normal((keys, heads[1], dim)), kv_dtype or dtype) for dim in dims)
        return cls(q, k, k[..., : dims[1]] if mla else v, np.ones(keys, bool))

    def seen(self, causal=False, window=None, **_):
        """Of each key, whether any query sees it."""
        return visible(len(self.q), len(self.k), causal and "bottom_right", window).any(axis=(0, 1))

    def expected(self, dtype=None, causal=False, k_scale=1, v_scale=1, **options):
        k, v = (x * np.reshape(scale, (-1, 1)) for x, scale in ((self.k, k_scale), (self.v, v_scale)))
        by_head = (x.swapaxes(0, 1) for x in (self.q, k, v))
        out, lse = plain_attention(
            *by_head, dtype, causal=causal and "bottom_right", present=self.present, **options
        )
        return out.swapaxes(0, 1), lse


def starts_of(arrays, first=0):
    return np.cumsum([first, *map(len, arrays)])


def packed(arrays, before=0, after=0):
    return np.pad(np.concatenate(arrays), ((before, after), (0, 0), (0, 0)), constant_values=np.nan)


def packed_keys(sequences, device, dtype, mla=False):
    k, v = (put(packed([getattr(one, name) for one in sequences], 3, 2), device, dtype) for name in "kv")
    starts = put(starts_of([one.k for one in sequences], 3), device, "int32")
    return {"k": k, "v": k[..., : v.shape[-1]] if mla else v, "cu_seqlens_k": starts}


def paged_keys(rng, sequences, device, dtype, page, engine="plain", mla=False, **mask):
    """vLLM keeps K and V side by side, heads first. In transformers they are one buffer, a page apart."""
    counts = [-(-len(one.k) // page) for one in sequences]
    pages = sum(counts) + 1
    ids = iter(rng.permutation(pages))
    table = rng.choice([-1, 0, 1 << 30, -(1 << 31)], (len(sequences), max(counts) + 2))
    k, v = (np.full((pages, page, *x.shape[1:]), np.nan) for x in (sequences[0].k, sequences[0].v))
    for row, one, count in zip(table, sequences, counts, strict=True):
        seen = one.seen(**mask)
        for entry in range(count):
            keys = np.arange(entry * page, min((entry + 1) * page, len(one.k)))
            if not one.present[keys].all():
                one.present[keys], row[entry] = False, rng.choice([-1, pages, 1 << 30])
            elif len(keys := keys[seen[keys]]):
                row[entry] = next(ids)
                k[row[entry], keys % page], v[row[entry], keys % page] = one.k[keys], one.v[keys]

    if mla:
        k = put(k, device, dtype)
        v = k[..., : v.shape[-1]]
    elif engine == "vllm":
        both = put(np.concatenate([k, v], axis=-1).swapaxes(1, 2).copy(), device, dtype).transpose(0, 2, 1, 3)
        k, v = both[..., : k.shape[-1]], both[..., k.shape[-1] :]
    elif engine == "transformers" and k.shape == v.shape:
        both = put(np.stack([k, v], axis=1).reshape(2 * pages, *k.shape[1:]), device, dtype)
        k, v, table = both[:-1], both[1:], np.clip(2 * table, -1, 1 << 30)
    else:
        k, v = put(k, device, dtype), put(v, device, dtype)
    lengths = [len(one.k) or (-1 if engine == "transformers" else 0) for one in sequences]
    return {
        "k": k,
        "v": v,
        "seqlens_k": put(lengths, device, "int32"),
        "page_table": put(table, device, "int32"),
    }


def operands_of(sequences, device, dtype, keys, padding=0, **options):
    queries = [one.q for one in sequences]
    arrays = {
        name: put(value, device, "float32") for name, value in options.items() if type(value) is np.ndarray
    }
    q, starts = put(packed(queries, 0, padding), device, dtype), put(starts_of(queries), device, "int32")
    return {"q": q, "cu_seqlens_q": starts} | keys | options | arrays


def attend(sequences, device, dtype, keys, padding=0, config=None, **options):
    operands = operands_of(sequences, device, dtype, keys, padding, **options)
    return tuple(map(get, tw.varlen_attention(**operands, return_lse=True, config=config)))


def assert_right(out, lse, sequences, dtype, **options):
    """Within twice the error of plain attention in that dtype, and 0 in the rows past the last sequence."""
    exact, exact_lse = zip(*(one.expected(**options) for one in sequences), strict=True)
    exact, plain = (
        np.concatenate(exact),
        np.concatenate([one.expected(dtype, **options)[0] for one in sequences]),
    )
    allowed = 2 * max(np.abs(plain - exact).max(initial=0), np.abs(exact).max(initial=0) * 2.0**-23)
    assert np.abs(out[: len(exact)] - exact).max(initial=0) <= allowed
    assert not out[len(exact) :].any()
    np.testing.assert_allclose(lse[:, : len(exact)], np.concatenate(exact_lse, axis=1), rtol=1e-5, atol=1e-5)
