"""Writes to a paged KV cache, which tw.write_kv_cache and tw.rope share: templates/include/kv_cache.cuh."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from tilewright.core.arguments import Address, Arguments, FastDivmod, Int64
from tilewright.core.checks import MAX_EXTENT, require_dtype, require_scale, require_shape
from tilewright.core.layout import Layout
from tilewright.core.lowering import Operand
from tilewright.core.matrices import Matrices, as_matrices, by_head
from tilewright.core.pieces import PieceRows
from tilewright.core.samples import Expected, load
from tilewright.dtypes import FLOAT8_E4M3, FLOAT_DTYPES, INT32, INT64
from tilewright.errors import ShapeError, UnsupportedError

# Kernels number the pieces of k, and those of v, in 31 bits.
MAX_ELEMENTS = 1 << 30
LARGEST_E4M3 = 448


class Write(NamedTuple):
    """Of K or of V."""

    tokens: Matrices  # a matrix for each head
    cache: Matrices  # and for each page
    scale: Matrices | None
    pages: int


@dataclass(frozen=True)
class Indices(Arguments):
    """One for each token."""

    address: Address
    step_bytes: Int64
    is_int64: bool

    @staticmethod
    def of(indices: Matrices) -> Indices:
        return Indices(indices.address, indices.byte_strides[0], indices.dtype is INT64)


@dataclass(frozen=True)
class CacheArguments(Arguments):
    pool: PieceRows
    scale: Address | None
    scale_bytes: Int64
    pool_slots: int
    page_size: FastDivmod

    @staticmethod
    def of(write: Write) -> CacheArguments:
        _, cache, scale, pages = write
        return CacheArguments(
            pool=PieceRows.of(cache),
            scale=scale.address if scale else None,
            scale_bytes=scale.byte_strides[0] if scale else Int64(0),
            pool_slots=pages * cache.rows,
            page_size=FastDivmod.of(cache.rows),
        )


def checked_writes(
    k: Operand,
    v: Operand | None,
    k_cache: Operand,
    v_cache: Operand | None,
    slots: Operand,
    k_scale: Operand | None,
    v_scale: Operand | None,
) -> list[Write | None]:
    """K's and V's, each None if it would write nothing."""
    if (v is None) != (v_cache is None) or (v_scale and not v):
        raise ShapeError("v and v_cache must both be arrays, or both be None with no v_scale")
    if len(k.layout.shape) != 3 or len(k_cache.layout.shape) != 4:
        raise ShapeError(
            f"k is {k.layout.shape} and k_cache is {k_cache.layout.shape}; "
            "they must be [T, Hk, D] and [P, page_size, Hk, D]"
        )
    (tokens, heads, _), (pages, page_size, *_) = k.layout.shape, k_cache.layout.shape
    require_dtype(slots, (INT32, INT64))
    require_shape(slots, "a slot for each token of k", (tokens,))
    if pages * page_size > MAX_EXTENT:
        raise UnsupportedError(f"k_cache is {k_cache.layout.shape}; it may have at most {MAX_EXTENT} slots")

    def checked(new: Operand, cache: Operand, scale: Operand | None) -> Write | None:
        require_dtype(new, FLOAT_DTYPES)
        require_dtype(cache, (*FLOAT_DTYPES, FLOAT8_E4M3))
        head = (heads, *new.layout.shape[-1:])
        require_shape(new, "with the tokens and heads of k", (tokens, *head))
        require_shape(
            cache, f"with the pages of k_cache and the heads of {new.name}", (pages, page_size, *head)
        )
        if new.layout.size > MAX_ELEMENTS:
            raise UnsupportedError(f"{new.name} is {new.layout.shape}; one call writes at most 2^30 elements")
        if scale:
            require_scale(scale, heads)
        if not (new.layout.size and cache.layout.size):
            return None
        return Write(by_head(new), by_head(cache), scale and as_matrices(scale), pages)

    return [checked(k, k_cache, k_scale), checked(v, v_cache, v_scale) if v and v_cache else None]


def sample_scales(layouts: dict[str, Layout], random: Any) -> dict[str, Any]:
    """The smallest make fp8 saturate."""
    return {name: 2 ** random.uniform(-9, 1, one.shape) for name, one in layouts.items() if "scale" in name}


def expected_cache(new: Expected, cache: Any, slots: Any, scale: Any) -> Expected:
    """A sample's cache once `new` is written. The other arguments are tw.Tensors."""
    import numpy as np

    divisor = 1 if scale is None else load(scale).reshape(-1, 1)
    values, tolerance = new.values / divisor, np.broadcast_to(new.tolerance / divisor, new.values.shape)
    if cache._layout.dtype is FLOAT8_E4M3:
        values = values.clip(-LARGEST_E4M3, LARGEST_E4M3)
    pool, places = load(cache).reshape(math.prod(cache.shape[:2]), *cache.shape[2:]), slots.numpy()
    inside, allowed = (places >= 0) & (places < len(pool)), np.zeros_like(pool)
    pool[places[inside]] = values[inside]
    # The quotient is first rounded to float32.
    allowed[places[inside]] = tolerance[inside] + np.abs(values[inside]) * 2.0**-24
    return Expected(pool.reshape(cache.shape), allowed.reshape(cache.shape))
