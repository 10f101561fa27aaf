"""Attention as its kernels take it."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from tilewright.core.arguments import Address
from tilewright.core.matrices import Matrices
from tilewright.core.sizes import nominal_size
from tilewright.dtypes import DType

Alignment = Literal["top_left", "bottom_right"]
# Kernels add up a few positions in 32 bits.
MAX_LENGTH = 1 << 29


class Vector(NamedTuple):
    """One value for each head, or for each sequence."""

    address: Address
    dtype: DType
    byte_stride: int


@dataclass(frozen=True)
class AttentionProblem:
    """Each array is a matrix for each head (the inner batch axis) of each sequence (the outer one)."""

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
    causal: Alignment | None
    window: int | None
    scale: float

    @property
    def op(self) -> str:
        return "attention"

    def nominal(self, tile_m: int = 0) -> AttentionProblem:
        """With both lengths at the ends of their ranges."""
        seq_q, seq_k = nominal_size(self.q.rows), nominal_size(self.k.rows)
        q, out = self.q._replace(rows=seq_q), self.out._replace(rows=seq_q)
        return replace(self, q=q, k=self.k._replace(rows=seq_k), v=self.v._replace(rows=seq_k), out=out)

    @property
    def gqa_group(self) -> int:
        """Grouped-query attention (GQA): how many query heads share a KV head."""
        return self.heads // self.kv_heads

    @functools.cached_property
    def first_end(self) -> int:
        """Where the first query's keys would end, if there were keys enough and all were valid."""
        return {None: self.k.rows, "top_left": 1, "bottom_right": self.k.rows - self.q.rows + 1}[self.causal]

    def keys_seen(self, first_query: int, last_query: int) -> int:
        """How many keys at least one of those queries sees, if all keys are valid."""
        begin = max(0, self.first_end + first_query - self.window) if self.window else 0
        return max(0, min(self.k.rows, self.first_end + last_query) - begin)

    @property
    def key(self) -> str:
        sizes = (self.batch, self.heads, self.kv_heads, self.q.rows, self.k.rows, self.q.cols, self.v.cols)
        layouts = "/".join(matrices.layout_key for matrices in (self.q, self.k, self.v, self.out))
        mask = f"{self.causal or 'full'}{f' {self.window}_window' * bool(self.window)}"
        return f"attention {self.q.dtype.short} {'x'.join(map(str, sizes))} {layouts} {mask}"

    @property
    def flops(self) -> int:
        """Of both products, counting only the elements of S that the mask leaves."""
        scores = self._keys_before(self.first_end)
        if self.window:
            scores -= self._keys_before(self.first_end - self.window)
        return 2 * self.batch * self.heads * scores * (self.q.cols + self.v.cols)

    @functools.cached_property
    def nbytes(self) -> int:
        rows = self.heads * self.q.rows + self.kv_heads * self.keys_seen(0, self.q.rows - 1)
        return self.batch * rows * (self.q.cols + self.v.cols) * self.q.dtype.size

    def _keys_before(self, first_end: int) -> int:
        """How many keys lie before first_end + query, summed over the queries."""

        def ramp(first: int) -> int:
            return math.comb(max(0, first + self.q.rows), 2) - math.comb(max(0, first), 2)

        return ramp(first_end) - ramp(first_end - self.k.rows)
