"""Attention's workload row, which may stand for all the lengths of a growing cache."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any

from tilewright.core.call import Call
from tilewright.core.layout import Layout
from tilewright.core.row import Row, detail
from tilewright.core.tile import ceil_div
from tilewright.dtypes import FLOAT8_E4M3, FLOAT32, INT32, DType
from tilewright.ops.attention import ATTENTION
from tilewright.ops.attention.problem import MAX_LENGTH, MLA_HEADS, Alignment, AttentionProblem
from tilewright.ops.attention.varlen import VARLEN_ATTENTION

# A step of decoding adds at most this many keys, drafted tokens included.
MOST_NEW_KEYS = 16
# A cache whose valid keys `kv_end` marks may grow by a page at a time.
MOST_PAGE_KEYS = 256
# Its value does not change the speed.
SOFTCAP = 30.0


@dataclass(frozen=True, kw_only=True)
class AttentionRow(Row):
    """Of tw.attention, or with `varlen` or `page_size` of tw.varlen_attention.

    There `seq_q` counts the queries of all sequences, and `seq_k` all packed keys or the most in one row of
    the page table. `AttentionProblem.sample_lengths` shares them out.
    """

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
    lookahead: int | None = detail(None)  # the keys that a query sees after its own, in place of `causal`
    softcap: bool = detail(False)
    varlen: bool = detail(False)
    page_size: int | None = detail(None)
    pages: int | None = detail(None)  # in the pool; by default enough to fill the table
    kv_dtype: DType | None = detail(None)  # by default, dtype

    @property
    def is_varlen(self) -> bool:
        return bool(self.varlen or self.page_size)

    def call(self, **others: Any) -> Call:
        before = self.window and self.window - 1
        options: dict[str, Any] = {
            "causal": self.causal and not self.lookahead,
            "window": (before, self.lookahead) if self.lookahead else self.window,
            "softcap": SOFTCAP if self.softcap else None,
            "sinks": Layout.dense(FLOAT32, [self.heads_q]) if self.sinks else None,
            "return_lse": self.lse,
        }
        if self.is_varlen:
            return VARLEN_ATTENTION.describe(**self._varlen_operands() | options | others)
        q = Layout.dense(self.dtype, (self.batch, self.heads_q, self.seq_q, self.head_dim))
        bounds = Layout.dense(INT32, [self.batch])
        options |= {
            "causal": options["causal"] and self.mask_alignment,
            "kv_start": bounds if self.kv_start else None,
            "kv_end": bounds if self.kv_end else None,
        }
        k, v = self._keys_and_values(self.batch, self.heads_kv or self.heads_q, self.seq_k)
        return ATTENTION.describe(q, k, v, **options | others)

    def _keys_and_values(self, *shape: int) -> tuple[Layout, Layout]:
        dims = self.head_dim, self.head_dim_v or self.head_dim
        k, v = (Layout.dense(self.kv_dtype or self.dtype, (*shape, dim)) for dim in dims)
        return k, k._replace(shape=v.shape) if dims == MLA_HEADS else v

    def _varlen_operands(self) -> dict[str, Any]:
        starts, heads = Layout.dense(INT32, [self.batch + 1]), self.heads_kv or self.heads_q
        if self.page_size:
            table = Layout.dense(INT32, (self.batch, ceil_div(self.seq_k, self.page_size)))
            k, v = self._keys_and_values(self.pages or table.size, self.page_size, heads)
            lengths = {"seqlens_k": Layout.dense(INT32, [self.batch]), "page_table": table}
        else:
            (k, v), lengths = self._keys_and_values(self.seq_k, heads), {"cu_seqlens_k": starts}
        q = Layout.dense(self.dtype, (self.seq_q, self.heads_q, self.head_dim))
        scale = Layout.dense(FLOAT32, [1]) if self.kv_dtype is FLOAT8_E4M3 else None
        return {"q": q, "k": k, "v": v, "cu_seqlens_q": starts, **lengths, "k_scale": scale, "v_scale": scale}

    @classmethod
    def nearest(cls, problem: AttentionProblem, call: Call) -> Row:
        # The problem has no window until its cache outgrows it, yet it is the same layer.
        window, lookahead, table = call.options["window"], None, problem.page_table
        if isinstance(window, tuple):
            before, after = window
            window = None if before is None else before + 1
            lookahead = None if call.options["causal"] else MAX_LENGTH if after is None else after or None
        is_dense = problem.query_starts is None
        return cls(
            dtype=problem.q.dtype,
            batch=problem.batch,
            heads_q=problem.heads,
            heads_kv=problem.kv_heads,
            seq_q=problem.q.rows,
            seq_k=problem.seq_k,
            head_dim=problem.q.cols,
            causal=problem.causal is not None and not lookahead,
            window=window,
            sinks=problem.sinks is not None,
            mask_alignment=problem.causal or "bottom_right",
            head_dim_v=None if problem.v.cols == problem.q.cols else problem.v.cols,
            lse=problem.lse is not None,
            kv_start=is_dense and problem.kv_start is not None,
            kv_end=is_dense and problem.kv_end is not None,
            lookahead=lookahead,
            softcap=problem.softcap is not None,
            varlen=not (is_dense or table),
            page_size=problem.k.rows if table else None,
            pages=table.pages if table else None,
            kv_dtype=None if problem.k.dtype is problem.q.dtype else problem.k.dtype,
        )

    @property
    def token_columns(self) -> tuple[str, ...]:
        if self.seq_q == 1 and not self.is_varlen:
            return ("batch",)
        has_cache = self.seq_q != self.seq_k or self.page_size or self.kv_end
        return ("seq_q",) if has_cache else ("seq_q", "seq_k")

    @property
    def shortest(self) -> int:
        return min(self.seq_k_from or self.seq_k, self.seq_k)

    def spread(self) -> list[Row]:
        """The longest length and its halves, down to the shortest."""
        halves = (max(self.seq_k >> times, self.shortest) for times in range(self.seq_k.bit_length()))
        return [replace(self, seq_k=length, seq_k_from=None) for length in dict.fromkeys(halves)]

    @property
    def family(self) -> Hashable:
        return None if self.is_varlen else replace(self, seq_k=1, seq_k_from=None)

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
