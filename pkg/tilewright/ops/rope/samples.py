"""Sample rotations, and the q, k and caches that they should leave."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from tilewright.core.call import Call
from tilewright.core.kv_cache import expected_cache, sample_scales
from tilewright.core.layout import Layout
from tilewright.core.row import FloatDType, Row, detail
from tilewright.core.samples import Expected, Samples, Window, load
from tilewright.core.sizes import range_of
from tilewright.core.tile import ceil_div
from tilewright.dtypes import BFLOAT16, FLOAT8_E4M3, FLOAT16, FLOAT32, INT32, INT64, DType
from tilewright.errors import UnsupportedError
from tilewright.hardware import Gpu
from tilewright.ops.rope import ROPE, RopeProblem

# Relative to the two terms of a rotation, which may cancel.
TOLERANCE = 2.0**-19


@dataclass(frozen=True, kw_only=True)
class RopeRow(Row):
    dtype: FloatDType = FloatDType(BFLOAT16)  # noqa: RUF009
    tokens: int
    heads_q: int
    heads_kv: int
    head_dim: int
    rotary_dim: int | None = None  # by default the whole head
    interleaved: bool = detail(False)
    qk_norm: bool = detail(False)
    table_dtype: FloatDType = detail(FLOAT32)
    page_size: int | None = None  # with one, k and v go to a cache
    kv_dtype: DType | None = None  # of that cache; if it differs, it has scales
    positions: int | None = detail(None)  # the rows of the table
    pages: int | None = detail(None)  # in the pool

    def defaults_to_fix(self) -> dict[str, int]:
        places = self.positions or range_of(self.tokens)[-1]
        sizes = {"positions": places} | (
            {"pages": ceil_div(places, self.page_size)} if self.page_size else {}
        )
        return {column: size for column, size in sizes.items() if getattr(self, column) is None}

    def call(self, places: int | None = None, indices: DType = INT64) -> Call:
        """Unless the row says, the table and the pool have `places` rows, or enough for the tokens' range."""
        dense, places = Layout.dense, places or self.positions or range_of(self.tokens)[-1]
        q, k = (
            dense(self.dtype, (self.tokens, heads, self.head_dim)) for heads in (self.heads_q, self.heads_kv)
        )
        cos_sin = dense(self.table_dtype, (places, self.rotary_dim or self.head_dim))
        index = dense(indices, [self.tokens])
        others = dict.fromkeys(("q_norm", "k_norm") * self.qk_norm, dense(self.dtype, [self.head_dim]))
        if self.page_size:
            kv_dtype = self.kv_dtype or self.dtype
            pages = self.pages or ceil_div(places, self.page_size)
            pool = dense(kv_dtype, (pages, self.page_size, *k.shape[1:]))
            others |= {"v": k, "k_cache": pool, "v_cache": pool, "slots": index}
            if kv_dtype is not self.dtype:
                others |= {"k_scale": dense(FLOAT32, [1]), "v_scale": dense(FLOAT32, [self.heads_kv])}
        return ROPE.describe(q, k, cos_sin, index, interleaved=self.interleaved, **others)

    @classmethod
    def nearest(cls, problem: RopeProblem, call: Call) -> Row:
        if [section.tokens.name for section in problem.sections[:2]] != ["q", "k"]:
            raise UnsupportedError("a row has heads of both q and k")
        q, k, *_ = problem.sections
        cache = k.write.cache if k.write else None
        return cls(
            dtype=FloatDType(q.tokens.dtype),
            tokens=problem.tokens,
            heads_q=q.heads,
            heads_kv=k.heads,
            head_dim=q.tokens.cols,
            rotary_dim=q.rotary if q.rotary != q.tokens.cols else None,
            interleaved=problem.interleaved,
            qk_norm=bool(q.norm or k.norm),
            table_dtype=FloatDType(problem.cos_sin.dtype),
            page_size=cache.rows if cache else None,
            kv_dtype=cache.dtype if cache and cache.dtype is not k.tokens.dtype else None,
        )


def cases(kernel: Any, gpu: Gpu) -> Iterator[Call]:
    """Some tokens have no place in the table, and some none in the pool."""
    dtype = FloatDType(FLOAT32 if kernel.is_general else BFLOAT16)
    row = RopeRow(dtype=dtype, tokens=9, heads_q=5, heads_kv=2, head_dim=128)
    changes: list[dict[str, Any]] = [
        {},
        {"dtype": FLOAT16, "qk_norm": True, "page_size": 3},
        {"head_dim": 88, "rotary_dim": 48, "qk_norm": True, "interleaved": True, "table_dtype": FLOAT16},
        {"head_dim": 96, "rotary_dim": 32, "page_size": 2, "kv_dtype": FLOAT8_E4M3},
        {"dtype": BFLOAT16, "head_dim": 27, "rotary_dim": 20, "qk_norm": True, "page_size": 2},
        {"dtype": FLOAT16, "head_dim": 11, "rotary_dim": 6, "page_size": 2, "kv_dtype": FLOAT8_E4M3},
        # Enough that each thread takes several heads, and the last team fewer.
        {"tokens": 32 * gpu.sms + 1, "heads_q": 7, "heads_kv": 1, "qk_norm": True, "page_size": 16},
    ]
    for index, one in enumerate(replace(row, **change) for change in changes):
        yield one.call(places=one.tokens - 3, indices=(INT32, INT64)[index % 2])


def chosen_operands(call: Call, random: Any) -> dict[str, Any]:
    """True rotations, so that a benchmark may repeat them in place. No slot comes twice."""
    import numpy as np

    layouts = {name: operand.layout for name, operand in call.named.items() if operand}
    (tokens,), (rows, rotary) = layouts["positions"].shape, layouts["cos_sin"].shape
    angles = random.uniform(0, 2 * math.pi, (rows, rotary // 2))

    def places(count: int) -> Any:
        """If there are too few, -1 is among those that are outside."""
        return random.permutation(max(count, tokens))[:tokens] - (count < tokens)

    return {
        "cos_sin": np.concatenate([np.cos(angles), np.sin(angles)], 1),
        "positions": places(rows),
        "slots": places(math.prod(layouts["k_cache"].shape[:2]) if "k_cache" in layouts else 0),
        **sample_scales(layouts, random),
    }


def _rotated(call: Call, operands: tuple[Any, ...], name: str) -> Expected:
    import numpy as np

    arrays = dict(zip(ROPE.operands, operands, strict=True))
    x, table, positions = load(arrays[name]), load(arrays["cos_sin"]), arrays["positions"].numpy()
    if (norm := arrays[f"{name}_norm"]) is not None:
        x *= load(norm) / ((x * x).mean(-1, keepdims=True) + call.options["eps"]) ** 0.5
    half, inside = table.shape[1] // 2, (positions >= 0) & (positions < len(table))
    rows = np.where(inside[:, None], table[positions * inside], np.repeat([1, 0], half))
    cos, sin = rows[:, None, :half], rows[:, None, half:]
    first, second = slice(half), slice(half, 2 * half)
    if call.options["interleaved"]:
        first, second = slice(0, 2 * half, 2), slice(1, 2 * half, 2)
    a, b, sizes = x[..., first], x[..., second], np.abs(x)
    sizes[..., first] = sizes[..., second] = np.hypot(a, b)
    x[..., first], x[..., second] = a * cos - b * sin, b * cos + a * sin
    return Expected(x, sizes * TOLERANCE)


def reference(call: Call, operands: tuple[Any, ...], window: Window) -> Expected:
    return _rotated(call, operands, "q")


def further_references(call: Call, operands: tuple[Any, ...], window: Window) -> list[Expected]:

    _, k, *_, v, k_cache, v_cache, slots, k_scale, v_scale = operands
    expected = [_rotated(call, operands, "k")]
    if k_cache is not None:
        # The cache is made from k as it was rounded, which may be either neighbour of a near tie.
        values, tolerance = expected[0]
        low, high = (
            (values + sign * tolerance).astype(k[:0].numpy().dtype).astype(float) for sign in (-1, 1)
        )
        expected.append(expected_cache(Expected((low + high) / 2, (high - low) / 2), k_cache, slots, k_scale))
    if v_cache is not None:
        expected.append(expected_cache(Expected(load(v), 0.0), v_cache, slots, v_scale))
    return expected


SAMPLES = Samples(RopeRow, cases, reference, chosen_operands, further_references)
