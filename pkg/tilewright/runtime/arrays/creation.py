"""Making a tw.Tensor. Unlike ops, these wait: their result is ready for any stream."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable
from typing import SupportsIndex

from tilewright.core.hints import DTypeLike
from tilewright.core.layout import Layout
from tilewright.dtypes import as_dtype
from tilewright.errors import ShapeError, UnsupportedError
from tilewright.runtime.arrays import foreign
from tilewright.runtime.arrays.tensor import Tensor, allocate
from tilewright.runtime.arrays.tensor import ready as ready
from tilewright.runtime.cuda import streams
from tilewright.runtime.cuda.device import get_device
from tilewright.runtime.eager import eager

Shape = SupportsIndex | Iterable[SupportsIndex]


@eager
def empty(shape: Shape, dtype: DTypeLike, device: int = 0) -> Tensor:
    """Allocates a dense array that holds arbitrary values. It waits, so the array is ready for any stream.

    Args:
        shape: An integer, or a sequence of them.
        dtype: A name such as "bfloat16", or the dtype object of NumPy, torch, CuPy or JAX.
        device: The GPU's number.

    Returns:
        The new array. Its memory is freed when its last view is dropped.

    Raises:
        ShapeError: The shape is invalid, or there is no such device.
        UnsupportedError: The dtype is unknown.
        DriverError: There is no usable GPU, or its memory is full.

    Example:
        >>> tw.empty((2, 3), "bfloat16").strides
        (3, 1)
    """
    layout = Layout.dense(as_dtype(dtype), _checked_shape(shape))
    if math.prod(size or 1 for size in layout.shape) * layout.dtype.size >= 1 << 63:
        raise ShapeError(f"shape {layout.shape} is more than any GPU can address")
    return ready(allocate(layout, get_device(device), streams.LEGACY, pooled=False))


@eager
def zeros(shape: Shape, dtype: DTypeLike, device: int = 0) -> Tensor:
    """Allocates a dense array of zeros. It waits, so the array is ready for any stream.

    Args:
        shape: An integer, or a sequence of them.
        dtype: A name such as "bfloat16", or the dtype object of NumPy, torch, CuPy or JAX.
        device: The GPU's number.

    Returns:
        The new array. Its memory is freed when its last view is dropped.

    Raises:
        ShapeError: The shape is invalid, or there is no such device.
        UnsupportedError: The dtype is unknown.
        DriverError: There is no usable GPU, or its memory is full.

    Example:
        >>> tw.zeros(3, "int32").numpy().tolist()
        [0, 0, 0]
    """
    tensor = empty(shape, dtype, device)
    if nbytes := tensor._layout.span[1]:
        get_device(device).call("cuMemsetD8_v2", tensor._address, 0, nbytes)
    return ready(tensor)


@eager
def asarray(x: object, dtype: DTypeLike = None, device: int = 0) -> Tensor:
    """Copies host data to a GPU, or views an array that is already there.

    It waits, so the array is ready for any stream.

    Args:
        x: Anything that `numpy.asarray` takes, or an array of any framework on the host or on `device`.
        dtype: What to convert host data to; by default it keeps its own dtype.
        device: The GPU's number.

    Returns:
        A copy of host data, without gaps and with its axes in the order that they had in memory; or a view
        that shares the memory of a device array.

    Raises:
        ShapeError: `x` is no array of numbers, or is on another GPU.
        UnsupportedError: The dtype is unknown, or a device array would have to be converted.
        DriverError: There is no usable GPU, or its memory is full.

    Example:
        >>> tw.asarray([[1, 2, 3]], "bfloat16")
        tw.Tensor(bfloat16 (1, 3) with strides (3, 1), on device 0)
    """
    wanted = None if dtype is None else as_dtype(dtype)
    is_array = hasattr(x, "__dlpack_device__") or hasattr(x, "__cuda_array_interface__")
    found = foreign.locate("x", x) if is_array else None
    if found is None:
        from tilewright.runtime.arrays.upload import as_numpy, upload

        return upload(as_numpy("x", x, wanted), get_device(device), pooled=False)

    if found != device:
        raise ShapeError(
            f"x is on device {found}, not {device}: pass device={found}, or copy it through the host"
        )
    # While a graph is captured there is nothing to wait for, and a wait would end the capture.
    waits = not isinstance(x, Tensor) and not streams.in_capture(get_device(found))
    tensor = foreign.borrow("x", x, found, streams.LEGACY if waits else streams.NO_SYNC)
    if wanted not in (None, tensor._layout.dtype):
        raise UnsupportedError(f"x is {tensor.dtype} on a GPU, and only host data is converted to {wanted}")
    if waits and foreign.is_torch(x):
        streams.order(get_device(found), streams.of_torch(found), streams.LEGACY)
    return ready(tensor) if waits else tensor


def _checked_shape(shape: Shape) -> tuple[int, ...]:
    try:
        sizes = tuple(map(operator.index, shape)) if isinstance(shape, Iterable) else (operator.index(shape),)
    except TypeError:
        raise ShapeError(f"shape must be an integer or a sequence of integers, not {shape!r}") from None
    if any(size < 0 for size in sizes):
        raise ShapeError(f"shape {sizes} has a negative size")
    return sizes
