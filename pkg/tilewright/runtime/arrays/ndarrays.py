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
from tilewright.runtime._launcher import ffi
from tilewright.runtime.arrays import indexing
from tilewright.runtime.cuda.device import Device

Array = NDArray[Any]

# Skipping a gap takes a call of its own, which is worth it from this size on.
_LARGE_GAP_BYTES = 1 << 20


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


def download(device: Device, address: int, layout: Layout, host: Array) -> None:
    """Copies the whole span and picks the elements out of it, unless nearly all of that would be gaps."""
    begin, end = layout.span
    steps = [abs(step) * (size > 1) for size, step in zip(layout.shape, layout.byte_strides, strict=True)]
    if host.flags.c_contiguous and layout.is_dense:
        device.call("cuMemcpyDtoH_v2", ffi.cast("void*", host.ctypes.data), address, host.nbytes)
    elif end - begin > 4 * host.nbytes and max(steps) > _LARGE_GAP_BYTES:
        widest = steps.index(max(steps))
        for position in range(layout.shape[widest]):
            index: Any = (*[slice(None)] * widest, position, ...)
            part, offset = indexing.select(layout, index)
            download(device, address + offset, part, host[index])
    else:
        staged = np.empty(end - begin, np.uint8)
        device.call("cuMemcpyDtoH_v2", ffi.from_buffer(staged), address + begin, end - begin)
        host[...] = view(staged.ctypes.data - begin, layout, staged)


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
