"""The bridge to NumPy. It is imported on demand, since NumPy takes longer to load than all the rest."""

from __future__ import annotations

import functools
import math
import operator
from types import SimpleNamespace
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from tilewright.core.layout import Layout
from tilewright.dtypes import DType
from tilewright.errors import ShapeError, UnsupportedError
from tilewright.runtime._launcher import ffi
from tilewright.runtime.arrays import indexing
from tilewright.runtime.cuda import driver, streams
from tilewright.runtime.cuda.device import Device

Array = NDArray[Any]

# Skipping a gap takes a call of its own, which is worth it from this size on.
_LARGE_GAP_BYTES = 1 << 20
# Each takes the host some microseconds, so this many take a good part of a second.
MAX_RUNS = 1 << 16


def numpy_dtype(dtype: DType) -> np.dtype[Any]:
    return np.dtype(dtype.typestr or getattr(ml_dtypes, dtype.name))


def empty(shape: tuple[int, ...], dtype: DType) -> Array:
    return np.empty(shape, numpy_dtype(dtype))


def as_host(name: str, array: Any, dtype: DType | None) -> Array:
    if isinstance(array, np.ma.MaskedArray):
        raise ShapeError(f"{name} is a masked array; fill it first")
    try:
        return np.asarray(array, None if dtype is None else numpy_dtype(dtype))
    except (TypeError, ValueError, OverflowError) as error:
        raise ShapeError(f"{name} is not an array of numbers ({error})") from None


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


def overwrite(device: Device, address: int, layout: Layout, host: Array, stream: int) -> None:
    """Queues a copy for each run of elements that have no gap between them."""
    if not host.size:
        return
    rising = tuple(slice(None, None, -1 if stride < 0 else 1) for stride in layout.strides)
    layout, offset = indexing.select(layout, rising)
    # The driver stages pageable memory before it returns. The caller's may be pinned, and so be read later.
    staged = np.array(host[rising].transpose(layout.memory_order), order="C")
    layout = layout.permuted(layout.memory_order)
    outer = next(count for count in range(host.ndim + 1) if indexing.select(layout, (0,) * count)[0].is_dense)
    if (runs := math.prod(layout.shape[:outer])) > MAX_RUNS:
        raise UnsupportedError(
            f"the tensor's gaps cut it into {runs} runs, each a copy of its own; the limit is {MAX_RUNS}"
        )
    nbytes = staged.nbytes // runs
    with device.current():
        for run, index in enumerate(np.ndindex(layout.shape[:outer])):
            to = address + offset + sum(map(operator.mul, index, layout.byte_strides))
            source = ffi.cast("void*", staged.ctypes.data + run * nbytes)
            driver.call("cuMemcpyHtoDAsync_v2", to, source, nbytes, streams.as_c(stream))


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
