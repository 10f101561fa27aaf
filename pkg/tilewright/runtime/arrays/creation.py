"""Making a tw.Tensor. Unlike ops, these wait: their result is ready for any stream."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable
from typing import Any, SupportsIndex

from tilewright.core.layout import Layout
from tilewright.dtypes import as_dtype
from tilewright.errors import ShapeError, UnsupportedError
from tilewright.runtime.arrays import foreign
from tilewright.runtime.arrays.storage import Storage
from tilewright.runtime.arrays.tensor import Tensor
from tilewright.runtime.cuda import driver, streams
from tilewright.runtime.cuda.device import Device, get_device

Shape = SupportsIndex | Iterable[SupportsIndex]


def empty(shape: Shape, dtype: object, device: int = 0) -> Tensor:
    """A dense array of whatever the memory held."""
    layout = Layout.dense(as_dtype(dtype), _checked_shape(shape))
    if math.prod(size or 1 for size in layout.shape) * layout.dtype.size >= 1 << 63:
        raise ShapeError(f"shape {layout.shape} is more than any GPU can address")
    return ready(allocate(layout, get_device(device), streams.LEGACY))


def zeros(shape: Shape, dtype: object, device: int = 0) -> Tensor:
    """A dense array of zeros."""
    tensor = empty(shape, dtype, device)
    if nbytes := tensor._layout.span[1]:
        with get_device(device).current():
            driver.call("cuMemsetD8_v2", tensor._address, 0, nbytes)
    return ready(tensor)


def asarray(x: Any, dtype: object = None, device: int = 0) -> Tensor:
    """A copy of host data, converted to `dtype` if given; or a view of an array already on `device`."""
    wanted = None if dtype is None else as_dtype(dtype)
    is_array = hasattr(x, "__dlpack_device__") or hasattr(x, "__cuda_array_interface__")
    found = foreign.locate("x", x) if is_array else None
    if found is None:
        from tilewright.runtime.arrays import host

        return host.upload(host.as_numpy("x", x, wanted), get_device(device))

    if found != device:
        raise ShapeError(
            f"x is on device {found}, not {device}: pass device={found}, or copy it through the host"
        )
    tensor = foreign.borrow("x", x, found, streams.LEGACY)
    if wanted not in (None, tensor._layout.dtype):
        raise UnsupportedError(f"x is {tensor.dtype} on a GPU, and only host data is converted to {wanted}")
    if foreign.is_torch(x):
        from tilewright.runtime.arrays.frameworks import TORCH

        streams.order(get_device(found), TORCH.current_stream(found), streams.LEGACY)
    return tensor if tensor is x else ready(tensor)


def allocate(layout: Layout, device: Device, stream: int) -> Tensor:
    """`layout` has no gaps."""
    storage = Storage(device, layout.size * layout.dtype.size, stream)
    return Tensor._over(storage.address, layout, device.ordinal, storage)


def ready(tensor: Tensor) -> Tensor:
    with get_device(tensor.device).current():
        driver.call("cuStreamSynchronize", streams.as_c(streams.LEGACY))
    return tensor


def _checked_shape(shape: Shape) -> tuple[int, ...]:
    try:
        sizes = tuple(map(operator.index, shape)) if isinstance(shape, Iterable) else (operator.index(shape),)
    except TypeError:
        raise ShapeError(f"shape must be an integer or a sequence of integers, not {shape!r}") from None
    if any(size < 0 for size in sizes):
        raise ShapeError(f"shape {sizes} has a negative size")
    return sizes
