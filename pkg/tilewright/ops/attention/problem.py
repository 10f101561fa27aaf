"""Attention as its kernels take it."""

from __future__ import annotations

import functools
import math
from collections import Counter
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from tilewright.core.arguments import Address
from tilewright.core.matrices import Matrices
from tilewright.core.sizes import nominal_size, smallest
from tilewright.core.tile import ceil_div
from tilewright.dtypes import DType

Alignment = Literal["top_left", "bottom_right"]
# Kernels add up a few positions in 32 bits.
MAX_LENGTH = 1 << 29
# Multi-head latent attention (MLA) decodes with heads of these sizes in K and V.
MLA_HEADS = (576, 512)
# A thread's registers hold the O of no more columns.
WIDEST_O = 256
# A step of decoding has at most this many queries, drafted tokens included.
MOST_DECODE_QUERIES = 16
# The lengths at which a batch-invariant call is priced, whatever its own, and a prefill of unknown length.
INVARIANT_LENGTH, SHORT_PREFILL = 8192, 128


class Vector(NamedTuple):
    """One value for each head, or for each sequence."""

    address: Address
    dtype: DType
    byte_stride: int


class PageTable(NamedTuple):
    """With one, K and V are a matrix for each head of each page."""

    entries: Matrices  # a row for each sequence
    pages: int  # in the pool


@dataclass(frozen=True)
class AttentionProblem:
    """Each array is a matrix for each head (the inner batch axis) of each sequence (the outer one).

    Packed sequences all lie in one matrix, so its outer stride is 0. `query_starts` parts them in q and the
    results, and `kv_start` and `kv_end` in K and V.
    """

    q: Matrices
    k: Matrices
    v: Matrices
    out: Matrices
    lse: Matrices | None  # of one contiguous column
    sinks: Vector | None
    kv_start: Vector | None
    kv_end: Vector | None
    batch: int
    heads: int
    kv_heads: int
    causal: Alignment | None  # where a query's own key is, if it matters
    window: int | None  # the most keys that a query sees up to its own, which counts
    scale: float
    lookahead: int = 0  # and the most that it sees after its own
    softcap: float | None = None
    query_starts: Vector | None = None
    page_table: PageTable | None = None
    k_scale: Vector | None = None
    v_scale: Vector | None = None
    batch_invariant: bool = False

    @property
    def op(self) -> str:
        return "attention"

    def nominal(self, tile_m: int = 0) -> AttentionProblem:
        """With its lengths at the ends of their ranges."""
        problem = self._resized(self.batch, nominal_size(self.q.rows), nominal_size(self.k.rows))
        if not self.query_starts:
            return problem
        table = self.page_table
        if table:
            entries = table.entries._replace(cols=nominal_size(table.entries.cols))
            table = PageTable(entries, nominal_size(table.pages))
        return replace(problem, batch=nominal_size(self.batch), page_table=table)

    def _resized(self, batch: int, seq_q: int, seq_k: int) -> AttentionProblem:
        q, out = self.q._replace(rows=seq_q), self.out._replace(rows=seq_q)
        k, v = self.k._replace(rows=seq_k), self.v._replace(rows=seq_k)
        return replace(self, batch=batch, q=q, k=k, v=v, out=out)

    def _dense(self, batch: int, seq_q: int, seq_k: int) -> AttentionProblem:
        return replace(self._resized(batch, seq_q, seq_k), query_starts=None, page_table=None)

    @property
    def gqa_group(self) -> int:
        """Grouped-query attention (GQA): how many query heads share a KV head."""
        return self.heads // self.kv_heads

    @property
    def seq_k(self) -> int:
        """The most keys that a sequence can have."""
        if not self.page_table:
            return self.k.rows
        return smallest(self.page_table.entries.cols * self.k.rows, MAX_LENGTH - 1)

    @property
    def kv_batches(self) -> tuple[int, int]:
        return self.kv_heads, self.page_table.pages if self.page_table else self.batch

    @property
    def is_dealt_on_device(self) -> bool:
        """Whether a kernel must first read the lengths, and split and sort the sequences by them."""
        has_ragged_keys = bool(self.kv_start or self.kv_end) and self.batch > 1
        return bool(self.query_starts) or has_ragged_keys or self.batch_invariant

    @functools.cached_property
    def typical(self) -> AttentionProblem:
        """A dense problem for the cost model. It picks one kernel for all lengths under batch invariance.

        Packed sequences are taken to be equally long. But if one of them may be a prefill, they all count as
        such: a kernel for prefill decodes nearly as fast as memory allows, and the other way round is slow.
        """
        if self.batch_invariant:
            return self._dense(1, INVARIANT_LENGTH, INVARIANT_LENGTH)
        if not self.query_starts:
            return self
        queries, sequences = self.q.rows, max(min(self.batch, self.q.rows), 1)
        seq_q, longest = ceil_div(queries, sequences), queries - sequences + 1
        if longest > MOST_DECODE_QUERIES:
            seq_q = max(seq_q, min(longest, SHORT_PREFILL))
        keys = self.k.rows * (self.page_table.pages if self.page_table else 1)
        seq_k = min(max(ceil_div(keys, sequences), seq_q), self.seq_k)
        return self._dense(ceil_div(queries, seq_q), seq_q, seq_k)

    def sample_lengths(self) -> list[tuple[int, int]]:
        """The queries and keys of each packed sequence in a benchmark, which has only the shapes to go by.

        Over pages, the first sequence fills its row of the table and has all the spare queries. The others
        have one query and share the rest of the pool. Over packed keys, the lengths are as 1, 2, 3 and so on.
        """
        batch, queries = self.batch, self.q.rows
        if not self.page_table:

            def share(total: int, index: int) -> int:
                start, end = (
                    total * math.comb(at + 1, 2) // math.comb(batch + 1, 2) for at in (index, index + 1)
                )
                return end - start

            return [(share(queries, index), share(self.k.rows, index)) for index in range(batch)]
        pages, most = self.page_table.pages, self.page_table.entries.cols
        first = min(pages, most)
        others = min((pages - first) // max(batch - 1, 1), most)
        lengths = [(int(index < queries), others * self.k.rows) for index in range(1, batch)]
        return [(max(queries - batch + 1, 1), first * self.k.rows), *lengths][:batch]

    def _sample_sequences(self) -> list[tuple[int, AttentionProblem]]:
        """Each different one, after how many there are of it."""
        lengths = Counter(self.sample_lengths())
        return [(count, self._dense(1, *pair)) for pair, count in lengths.items() if pair[0]]

    @functools.cached_property
    def first_end(self) -> int:
        """Where the first query's keys would end, if there were keys enough and all were valid."""
        if self.causal is None:
            return self.k.rows
        return 1 + self.lookahead + (self.k.rows - self.q.rows if self.causal == "bottom_right" else 0)

    @property
    def span(self) -> int | None:
        """The most keys that a query sees in all."""
        return self.window and self.window + self.lookahead

    def keys_seen(self, first_query: int, last_query: int) -> int:
        """How many keys at least one of those queries sees, if all keys are valid."""
        begin = max(0, self.first_end + first_query - self.span) if self.span else 0
        return max(0, min(self.k.rows, self.first_end + last_query) - begin)

    @property
    def key(self) -> str:
        """A batch-invariant one has no lengths, so that a timing cannot change the kernel with them."""
        sizes = (self.batch, self.heads, self.kv_heads, self.q.rows, self.seq_k, self.q.cols, self.v.cols)
        if self.batch_invariant:
            sizes = (1, self.heads, self.kv_heads, 1, 1, self.q.cols, self.v.cols)
        layouts = "/".join(matrices.layout_key for matrices in (self.q, self.k, self.v, self.out))
        details = {
            f"{self.window}_window": self.window,
            f"{self.lookahead}_ahead": self.lookahead,
            "softcap": self.softcap,
            "varlen": self.query_starts,
            f"{self.k.dtype.short}_kv": self.k.dtype is not self.q.dtype,
            "invariant": self.batch_invariant,
        }
        words = [self.causal or "full", *(word for word, holds in details.items() if holds)]
        if self.page_table:
            words.append(f"{1 if self.batch_invariant else self.page_table.pages}x{self.k.rows}_pages")
        return f"attention {self.q.dtype.short} {'x'.join(map(str, sizes))} {layouts} {' '.join(words)}"

    @property
    def flops(self) -> int:
        """Of both products, counting only the elements of S that the mask leaves."""
        if self.query_starts:
            return sum(count * one.flops for count, one in self._sample_sequences())
        scores = self._keys_before(self.first_end)
        if self.span:
            scores -= self._keys_before(self.first_end - self.span)
        return 2 * self.batch * self.heads * scores * (self.q.cols + self.v.cols)

    @property
    def key_bytes(self) -> int:
        """Of one key in one head of K and V. Heads of MLA's sizes are taken to keep V in K."""
        v_cols = 0 if (self.k.cols, self.v.cols) == MLA_HEADS else self.v.cols
        return (self.k.cols + v_cols) * self.k.dtype.size

    @functools.cached_property
    def nbytes(self) -> int:
        if self.query_starts:
            return sum(count * one.nbytes for count, one in self._sample_sequences())
        query_bytes = self.heads * self.q.rows * (self.q.cols + self.v.cols) * self.q.dtype.size
        return self.batch * (
            query_bytes + self.kv_heads * self.keys_seen(0, self.q.rows - 1) * self.key_bytes
        )

    def _keys_before(self, first_end: int) -> int:
        """How many keys lie before first_end + query, summed over the queries."""

        def ramp(first: int) -> int:
            return math.comb(max(0, first + self.q.rows), 2) - math.comb(max(0, first), 2)

        return ramp(first_end) - ramp(first_end - self.k.rows)
