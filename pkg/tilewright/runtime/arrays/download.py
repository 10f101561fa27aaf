"""Copies a strided view of device memory to the host."""

from __future__ import annotations

from typing import Any

from tilewright.core.layout import Layout
from tilewright.dtypes import UINT8
from tilewright.runtime._launcher import ffi
from tilewright.runtime.arrays import indexing, ndarrays
from tilewright.runtime.arrays.ndarrays import Array
from tilewright.runtime.cuda import driver, streams
from tilewright.runtime.cuda.device import Device

# Skipping a gap takes a call of its own, which is worth it from this size on.
_LARGE_GAP_BYTES = 1 << 20


def download(device: Device, address: int, layout: Layout) -> Array:
    """Once all work on the device has ended."""
    streams.synchronize(device)
    host = ndarrays.empty(layout.shape, layout.dtype)
    if layout.size:
        with device.current():
            _copy(address, layout, host)
    return host


def _copy(address: int, layout: Layout, host: Array) -> None:
    """Copies the whole span and picks the elements out of it, unless nearly all of that would be gaps."""
    begin, end = layout.span
    if host.flags.c_contiguous and layout.is_dense:
        driver.call("cuMemcpyDtoH_v2", ffi.cast("void*", host.ctypes.data), address, host.nbytes)
        return

    steps = [abs(step) * (size > 1) for size, step in zip(layout.shape, layout.byte_strides, strict=True)]
    if end - begin > 4 * host.nbytes and max(steps) > _LARGE_GAP_BYTES:
        widest = steps.index(max(steps))
        for position in range(layout.shape[widest]):
            index: Any = (*[slice(None)] * widest, position, ...)
            part, offset = indexing.select(layout, index)
            _copy(address + offset, part, host[index])
        return

    staged = ndarrays.empty((end - begin,), UINT8)
    driver.call("cuMemcpyDtoH_v2", ffi.from_buffer(staged), address + begin, end - begin)
    host[...] = ndarrays.view(staged.ctypes.data - begin, layout, staged)
