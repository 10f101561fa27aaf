"""Attention's workload row, which may stand for all the lengths of a growing cache."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any

from tilewright.core.call import Call
from tilewright.core.layout import Layout
from tilewright.core.row import Row, detail
from tilewright.dtypes import FLOAT32, INT32, DType
from tilewright.ops.attention import ATTENTION
from tilewright.ops.attention.problem import Alignment, AttentionProblem

# A step of decoding adds at most this many keys, drafted tokens included.
MOST_NEW_KEYS = 16
# A cache whose valid keys `kv_end` marks may grow by a page at a time.
MOST_PAGE_KEYS = 256


@dataclass(frozen=True, kw_only=True)
class AttentionRow(Row):
    dtype: DType
    batch: int = 1
    heads_q: int
    heads_kv: int | None = None  # by default, as many
    seq_q: int
    seq_k: int
    head_dim: int
    causal: bool = False
    window: int | None = None
    sinks: bool = False
    mask_alignment: Alignment = detail("bottom_right")  # of a causal mask
    head_dim_v: int | None = detail(None)  # by default, head_dim
    lse: bool = detail(False)
    kv_start: bool = detail(False)
    kv_end: bool = detail(False)
    seq_k_from: int | None = detail(None)  # the row stands for every length from this one to seq_k

    def call(self, **others: Any) -> Call:
        q = Layout.dense(self.dtype, (self.batch, self.heads_q, self.seq_q, self.head_dim))
        k, v = (
            Layout.dense(self.dtype, (self.batch, self.heads_kv or self.heads_q, self.seq_k, head_dim))
            for head_dim in (self.head_dim, self.head_dim_v or self.head_dim)
        )
        bounds = Layout.dense(INT32, [self.batch])
        options = {
            "causal": self.causal and self.mask_alignment,
            "window": self.window,
            "sinks": Layout.dense(FLOAT32, [self.heads_q]) if self.sinks else None,
            "kv_start": bounds if self.kv_start else None,
            "kv_end": bounds if self.kv_end else None,
            "return_lse": self.lse,
        }
        return ATTENTION.describe(q, k, v, **options | others)

    @classmethod
    def nearest(cls, problem: AttentionProblem, call: Call) -> Row:
        return cls(
            dtype=problem.q.dtype,
            batch=problem.batch,
            heads_q=problem.heads,
            heads_kv=problem.kv_heads,
            seq_q=problem.q.rows,
            seq_k=problem.k.rows,
            head_dim=problem.q.cols,
            causal=problem.causal is not None,
            # The problem has no window until its cache outgrows it, yet it is the same layer.
            window=call.options["window"],
            sinks=problem.sinks is not None,
            mask_alignment=problem.causal or "bottom_right",
            head_dim_v=None if problem.v.cols == problem.q.cols else problem.v.cols,
            lse=problem.lse is not None,
            kv_start=problem.kv_start is not None,
            kv_end=problem.kv_end is not None,
        )

    @property
    def shortest(self) -> int:
        return min(self.seq_k_from or self.seq_k, self.seq_k)

    def spread(self) -> list[Row]:
        """The longest length and its halves, down to the shortest."""
        halves = (max(self.seq_k >> times, self.shortest) for times in range(self.seq_k.bit_length()))
        return [replace(self, seq_k=length, seq_k_from=None) for length in dict.fromkeys(halves)]

    @property
    def family(self) -> Hashable:
        return replace(self, seq_k=1, seq_k_from=None)

    def joined(self, other: AttentionRow) -> Row | None:
        """Lengths belong together if one step of growth parts them, or if both have been seen to grow."""
        shortest, longest = min(self.shortest, other.shortest), max(self.seq_k, other.seq_k)
        gap = max(self.shortest, other.shortest) - min(self.seq_k, other.seq_k)
        if gap > self._growth and not (self.seq_k_from and other.seq_k_from):
            return None
        return replace(self, seq_k=longest, seq_k_from=shortest if shortest < longest else None)

    @property
    def _growth(self) -> int:
        """Each query adds a key. Without a cache's mask, many queries are rather of cross-attention."""
        has_cache_mask = self.causal and self.mask_alignment == "bottom_right"
        new_keys = max(self.seq_q, MOST_NEW_KEYS) if has_cache_mask else min(self.seq_q, MOST_NEW_KEYS)
        return max(new_keys, MOST_PAGE_KEYS) if self.kv_end else new_keys
