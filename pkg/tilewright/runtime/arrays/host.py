"""Host arrays: copied to the GPU, with the result copied back as the same kind."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from tilewright.core.layout import Layout, inverse
from tilewright.core.lowering import Lowering, Output
from tilewright.dtypes import DType, as_dtype
from tilewright.errors import ShapeError
from tilewright.runtime._launcher import ffi
from tilewright.runtime.arrays import creation, foreign, ndarrays
from tilewright.runtime.arrays.ndarrays import Array
from tilewright.runtime.arrays.placement import READ_ONLY_OUT
from tilewright.runtime.arrays.tensor import Tensor
from tilewright.runtime.cuda import driver, streams
from tilewright.runtime.cuda.device import Device, get_device
from tilewright.runtime.slots import Slots

if TYPE_CHECKING:
    from tilewright.core.call import Call
    from tilewright.runtime.op import Op


def as_numpy(name: str, array: Any, dtype: DType | None = None) -> Array:
    """A view of a host array, unless it must be converted."""
    if foreign.is_torch(array):
        address, layout = foreign.describe_torch(name, array)
        if layout.size and not address:
            raise ShapeError(f"{name} has shape {layout.shape} but no memory")
        array = ndarrays.view(address, layout, array)
    elif isinstance(array, np.ma.MaskedArray):
        raise ShapeError(f"{name} is a masked array; fill it first")
    elif hasattr(array, "__dlpack__") and not foreign.is_numpy(array):
        array = ndarrays.view(*foreign.describe_dlpack(name, array, None))
    try:
        return np.asarray(array, None if dtype is None else ndarrays.numpy_dtype(dtype))
    except (TypeError, ValueError) as error:
        raise ShapeError(f"{name} is not an array of numbers ({error})") from None


def _memory_order(array: Array) -> list[int]:
    return sorted(range(array.ndim), key=lambda axis: -abs(array.strides[axis]))


def uploaded_layout(array: Array) -> Layout:
    """Dense, with the axes in the order that they had in memory: a transposed weight stays transposed."""
    order = _memory_order(array)
    dense = Layout.dense(as_dtype(array.dtype), [array.shape[axis] for axis in order])
    return dense.permuted(inverse(order))


def upload(array: Array, device: Device) -> Tensor:
    layout = uploaded_layout(array)
    dense = np.ascontiguousarray(array.transpose(_memory_order(array)), ndarrays.numpy_dtype(layout.dtype))
    tensor = creation.allocate(layout, device, streams.LEGACY)
    if dense.nbytes:
        with device.current():
            driver.call(
                "cuMemcpyHtoD_v2", tensor._address, ffi.cast("void*", dense.ctypes.data), dense.nbytes
            )
    return creation.ready(tensor)


def _download(tensor: Tensor) -> Array:
    """With the axes in the order that they have in memory: a channels-last result stays so."""
    order = tensor._layout.memory_order
    return tensor._view(tensor._layout.permuted(order)).numpy().transpose(inverse(order))


def describe_call(op: Op, operands: tuple[Any, ...], options: tuple[Any, ...], out: Any) -> Call:
    """The call as the GPU will see it, which is without `out`."""
    call = _call_on(op, *_as_numpy_all(op, operands, out), options)
    call.lower()
    return call._replace(out=None)


def run(
    op: Op,
    operands: tuple[Any, ...],
    options: tuple[Any, ...],
    out: Any,
    run_on_device: Callable[..., Any],
    stream: Any,
    workspace: Any,
) -> Any:
    arrays, destination = _as_numpy_all(op, operands, out)
    # A bad argument is reported before anything is copied, and even where there is no GPU.
    call = _call_on(op, arrays, destination, options)
    lowering = call.lower()
    if destination is not None:
        _require_disjoint(call, lowering, arrays, destination)

    uploaded = tuple(None if array is None else upload(array, get_device(0)) for array in arrays)
    returned = run_on_device(uploaded, options, None, stream, workspace)
    result, *further = returned if lowering.further_results else [returned]
    if destination is None:
        out = _like(operands, _download(result))
    else:
        destination[...] = _download(result)
    return (out, *(_like(operands, tensor.numpy()) for tensor in further)) if further else out


def _as_numpy_all(op: Op, operands: tuple[Any, ...], out: Any) -> tuple[list[Array | None], Array | None]:
    named = zip(op.operands, operands, strict=True)
    arrays = [None if array is None else as_numpy(name, array) for name, array in named]
    destination = None if out is None else as_numpy("out", out)
    if destination is not None and (not destination.flags.writeable or isinstance(out, np.generic)):
        raise ShapeError(READ_ONLY_OUT)
    return arrays, destination


def _call_on(op: Op, arrays: list[Array | None], out: Array | None, options: tuple[Any, ...]) -> Call:
    layouts = tuple(None if array is None else uploaded_layout(array) for array in arrays)
    return op.call(layouts, options, None if out is None else Layout.dense(as_dtype(out.dtype), out.shape))


def _require_disjoint(call: Call, lowering: Lowering, arrays: list[Array | None], out: Array) -> None:
    """Copies would hide an overlap, but a call that works on the host should work on the device."""

    def layout_of(array: Array) -> Layout:
        strides = tuple(stride // array.itemsize for stride in array.strides)
        return Layout(as_dtype(array.dtype), array.shape, strides)

    result = Output(len(arrays), layout_of(out)).holding(lowering.result.dtype, out.shape).layout
    in_memory = call._replace(operands=tuple(None if array is None else layout_of(array) for array in arrays))
    addresses = [0 if array is None else array.ctypes.data for array in (*arrays, out)]
    Slots.of(in_memory, lowering._replace(result=result, further_results=())).require_disjoint(addresses)


def _like(operands: tuple[Any, ...], result: Array) -> Any:
    """`result` as a torch tensor or a JAX array if any operand is one."""
    if any(map(foreign.is_torch, operands)):
        torch = sys.modules["torch"]
        tensor = torch.empty(result.shape, dtype=getattr(torch, result.dtype.name), device="cpu")
        if not result.flags.c_contiguous:
            tensor.as_strided_(result.shape, [stride // result.itemsize for stride in result.strides])
        as_numpy("the result", tensor)[...] = result
        return tensor
    for operand in operands:
        if foreign.is_instance(operand, "jax", "Array"):
            return sys.modules["jax"].device_put(result, operand.sharding)
    return result
