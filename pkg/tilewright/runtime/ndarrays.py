"""The bridge to NumPy. It is imported on demand, since NumPy takes longer to load than all the rest."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from tilewright.dtypes import DType
from tilewright.runtime.layout import Layout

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
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner)).view(
        numpy_dtype(layout.dtype)
    )


def share_memory(first: tuple[int, Layout], second: tuple[int, Layout]) -> bool:
    """Exact for interleaved views, such as two column blocks of one buffer. It reads neither."""
    try:
        return bool(np.shares_memory(view(*first), view(*second), max_work=100_000))  # type: ignore[arg-type]
    except RuntimeError:
        return True
