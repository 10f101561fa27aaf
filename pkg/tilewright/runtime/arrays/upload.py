"""Copies any array on the host to a GPU."""

from __future__ import annotations

from typing import Any

import numpy as np

from tilewright.core.layout import Layout
from tilewright.dtypes import DType, as_dtype
from tilewright.runtime._launcher import ffi
from tilewright.runtime.arrays import foreign, ndarrays
from tilewright.runtime.arrays.tensor import Tensor, allocate, ready
from tilewright.runtime.cuda import streams
from tilewright.runtime.cuda.device import Device


def as_numpy(name: str, array: Any, dtype: DType | None = None) -> ndarrays.Array:
    """A view of a host array, unless it must be converted."""
    if foreign.is_torch(array):
        array = ndarrays.view(*foreign.describe_torch(name, array))
    elif hasattr(array, "__dlpack__") and not foreign.is_numpy(array):
        array = ndarrays.view(*foreign.describe_dlpack(name, array, None))
    return ndarrays.as_host(name, array, dtype)


def layout_of(array: ndarrays.Array) -> Layout:
    return Layout(as_dtype(array.dtype), array.shape, tuple(step // array.itemsize for step in array.strides))


def upload(array: ndarrays.Array, device: Device, pooled: bool) -> Tensor:
    """The axes keep their order in memory, so a transposed weight stays transposed."""
    layout = layout_of(array)
    dense = np.ascontiguousarray(array.transpose(layout.memory_order), ndarrays.numpy_dtype(layout.dtype))
    tensor = allocate(layout.without_gaps, device, streams.LEGACY, pooled)
    if dense.nbytes:
        device.call("cuMemcpyHtoD_v2", tensor._address, ffi.cast("void*", dense.ctypes.data), dense.nbytes)
    return ready(tensor)
