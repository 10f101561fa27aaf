"""The bridge to NumPy. It is imported on demand, since NumPy takes longer to load than all the rest."""

from __future__ import annotations

import functools
from types import SimpleNamespace
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from tilewright.core.layout import Layout
from tilewright.dtypes import DType

Array = NDArray[Any]


def numpy_dtype(dtype: DType) -> np.dtype[Any]:
    return np.dtype(dtype.typestr or getattr(ml_dtypes, dtype.name))


def empty(shape: tuple[int, ...], dtype: DType) -> Array:
    return np.empty(shape, numpy_dtype(dtype))


def view(address: int, layout: Layout, owner: object = None, read_only: bool = False) -> Array:
    """An array over that memory, which keeps `owner` alive."""
    if layout.size == 0:
        return empty(layout.shape, layout.dtype)
    interface = {
        "version": 3,
        "data": (address, read_only),
        "typestr": f"<u{layout.dtype.size}",
        "shape": layout.shape,
        "strides": layout.byte_strides,
    }
    bits = np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner))
    return bits.view(numpy_dtype(layout.dtype))


@functools.lru_cache(maxsize=1024)
def share_memory(first: Layout, second: Layout, distance: int) -> bool:
    """Exact for interleaved views, such as two column blocks of one buffer. It reads neither."""
    (begin, end), (other_begin, other_end) = first.span, second.span
    if distance + other_begin >= end or distance + other_end <= begin:
        return False
    anywhere = 1 << 60
    try:
        arrays = view(anywhere, first), view(anywhere + distance, second)
        return bool(np.shares_memory(*arrays, max_work=100_000))  # type: ignore[arg-type]
    except (RuntimeError, OverflowError):
        return True
