"""Other people's arrays: where they are, and how to view them in place."""

from __future__ import annotations

import struct
import sys
from typing import Any

from tilewright import dtypes
from tilewright.core.layout import WIDEST_ALIGNMENT, Layout, dense_strides
from tilewright.errors import ShapeError, UnsupportedError
from tilewright.runtime import _capsules
from tilewright.runtime._launcher import ffi, lib
from tilewright.runtime.arrays import torch_tensors
from tilewright.runtime.arrays.tensor import DLPACK_CUDA, Tensor
from tilewright.runtime.cuda import driver, streams
from tilewright.runtime.cuda.device import Device, get_device

_DLPACK_HOST = (1, 3)  # pageable and pinned
_DLPACK_DEVICE = (DLPACK_CUDA, 13)  # and managed
# The standard names the first; a deleted, sharded or traced array raises any of them.
_EXPORT_ERRORS = (BufferError, RuntimeError, TypeError, ValueError)

# An array's address, its layout, what keeps it alive, and whether it is read-only.
Memory = tuple[int, Layout, object, bool]

# The types that reader.c can read by itself.
READERS: dict[type, object] = {Tensor: None}


def is_instance(array: object, module: str, name: str) -> bool:
    """Never imports the framework: if the caller has not, this is none of its arrays."""
    kind = getattr(sys.modules.get(module), name, None)
    return isinstance(kind, type) and isinstance(array, kind)


def is_torch(array: object) -> bool:
    return is_instance(array, "torch", "Tensor")


def is_numpy(array: object) -> bool:
    return is_instance(array, "numpy", "ndarray") or is_instance(array, "numpy", "generic")


def read_torch_call(arrays: tuple[Any, ...]) -> tuple[tuple[object, ...], bytes]:
    """The signature and addresses of torch's tensors, by their attributes; empty if any array is another's.

    This is how a repeat call reads a torch that lacks the exchange API, which reader.c needs.
    """
    if not any(map(is_torch, arrays)) or torch_tensors.is_watched():
        return (), b""
    signature: list[object] = []
    addresses = [0] * len(arrays)
    for slot, array in enumerate(arrays):
        if array is None:
            signature.append(None)
            continue
        if not is_torch(array):
            return (), b""
        try:
            address, strides = array.data_ptr(), array.stride()
        except RuntimeError:  # `borrow` meets it again, and explains it
            return (), b""
        if torch_tensors.is_only_an_offset(array, address):
            return (), b""
        addresses[slot], low_bits = address, address % WIDEST_ALIGNMENT if address else None
        signature.append((array.dtype, array.shape, strides, array.device, low_bits, array.is_neg()))
    return tuple(signature), struct.pack(f"{len(addresses)}Q", *addresses)


def locate(name: str, array: Any) -> int | None:
    """The array's GPU, or None for the host."""
    if isinstance(array, Tensor):
        return array.device
    if is_numpy(array):
        return None
    if is_torch(array):
        if array.device.type not in ("cpu", "cuda"):
            torch_tensors.refuse_tracers(name)
            raise UnsupportedError(f"{name} is on torch's {array.device} device; it must be on cuda or cpu")
        return None if array.device.type == "cpu" else int(array.device.index)
    if is_instance(array, "torch.fx", "Proxy"):
        raise torch_tensors.traced(name, "torch.fx")
    if is_instance(array, "jax.core", "Tracer"):
        raise UnsupportedError(
            f"{name} is a JAX tracer, as under jax.jit, grad or vmap, and has no memory: use the op of the "
            "same name in tilewright.jax, which works under those"
        )
    if hasattr(array, "__dlpack_device__"):
        try:
            kind, ordinal = array.__dlpack_device__()
        except _EXPORT_ERRORS as error:
            raise UnsupportedError(f"{name} cannot be exported through DLPack ({error})") from None
        if kind not in _DLPACK_HOST + _DLPACK_DEVICE:
            raise UnsupportedError(
                f"{name} is on DLPack device type {int(kind)}; it must be on CUDA or the host"
            )
        return None if kind in _DLPACK_HOST else int(ordinal)
    if hasattr(array, "__cuda_array_interface__"):
        return _device_holding(name, array.__cuda_array_interface__["data"][0])
    if isinstance(array, int | float):
        raise ShapeError(
            f"{name} is the number {array}; it must be an array, such as tw.asarray([...], dtype)"
        )
    raise ShapeError(
        f"{name} is a {type(array).__name__}; it must be a tw.Tensor, or an array of NumPy, torch, "
        "CuPy or JAX, or have __dlpack__ or __cuda_array_interface__"
    )


def _device_holding(name: str, address: int) -> int:
    ordinal = ffi.new("int*")
    if address:
        status = driver.attempt(
            "cuPointerGetAttribute", ordinal, lib.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, address
        )
        if status == lib.CUDA_ERROR_INVALID_VALUE:
            raise ShapeError(f"{name} points to {address:#x}, which is not GPU memory")
        driver.check(status, "cuPointerGetAttribute")
    return int(ordinal[0])


def borrow(name: str, array: Any, device: int, stream: int) -> Tensor:
    """A view of a device array whose pending writes `stream` waits for, unless that is NO_SYNC."""
    if isinstance(array, Tensor):
        return array
    if is_torch(array):
        memory = describe_torch(name, array)
        # The exchange API orders no streams, so it suits only torch, whose current stream a call runs on.
        if type(api := getattr(type(array), "__dlpack_c_exchange_api__", None)).__name__ == "PyCapsule":
            torch_tensors.guard_repeat_calls()
            READERS.setdefault(type(array), api)
    elif hasattr(array, "__dlpack__"):
        memory = describe_dlpack(name, array, _consumer(name, get_device(device), stream))
    else:
        memory = _describe_interface(name, array, device, stream)
    address, layout, owner, read_only = memory
    if address % layout.dtype.size:
        raise ShapeError(f"{name} starts at {address:#x}, which is not a multiple of its element's size")
    return Tensor._over(address, layout, device, owner, read_only)


def _consumer(name: str, device: Device, stream: int) -> int:
    """The stream to name to a DLPack producer, which makes it wait for a stream of its own.

    Such a wait ends a capture unless both streams are in it, and we cannot see the producer's.
    """
    if stream == streams.NO_SYNC:
        return stream
    if stream <= streams.LEGACY:
        if streams.in_capture(device):
            raise UnsupportedError(
                f"a graph is being captured, and a call on {name} would run on the default stream, outside "
                "it: pass the captured stream as stream="
            )
        return streams.LEGACY
    if not device.resources.is_capturing(stream):
        return stream
    for producer in streams.in_capture(device):
        streams.order(device, producer, stream)
    return streams.NO_SYNC


def describe_torch(name: str, tensor: Any) -> Memory:
    """By attributes: torch's __dlpack__ refuses parameters, and tensors off the current device."""
    try:
        torch_tensors.require_values(name, tensor)
        # Under torch.jit.trace, each size is a tensor.
        layout = Layout(dtypes.as_dtype(tensor.dtype), tuple(map(int, tensor.shape)), tensor.stride())
        torch_tensors.require_memory(name, tensor, layout)
        return tensor.data_ptr(), layout, tensor, False
    except RuntimeError as error:
        raise UnsupportedError(f"{name} must be a plain strided tensor ({error})") from None


def describe_dlpack(name: str, array: Any, stream: int | None) -> Memory:
    try:
        try:
            capsule = array.__dlpack__(stream=stream, max_version=(1, 1))
        except TypeError:
            capsule = array.__dlpack__(stream=stream)
        address, dtype, shape, strides, read_only = _capsules.describe(capsule)
    except _EXPORT_ERRORS as error:
        raise UnsupportedError(f"{name} cannot be exported through DLPack ({error})") from None
    layout = Layout(dtypes.from_dlpack(*dtype), shape, dense_strides(shape) if strides is None else strides)
    # JAX arrays are immutable, though their capsules may not say so.
    return _memory(name, address, layout, (capsule, array), read_only or is_instance(array, "jax", "Array"))


def _describe_interface(name: str, array: Any, device: int, stream: int) -> Memory:
    interface = array.__cuda_array_interface__
    if interface.get("mask") is not None:
        raise UnsupportedError(f"{name} is a masked array; fill it first")
    layout = Layout.dense(dtypes.from_typestr(interface["typestr"]), interface["shape"])
    byte_strides = interface.get("strides")
    if min(layout.shape, default=0) < 0 or len(byte_strides or layout.shape) != len(layout.shape):
        raise ShapeError(f"{name} has shape {layout.shape} and strides {byte_strides}, which no array can")
    if byte_strides:
        if any(stride % layout.dtype.size for stride in byte_strides):
            raise UnsupportedError(f"{name} has byte strides {byte_strides}, which are not whole elements")
        layout = layout._replace(strides=tuple(stride // layout.dtype.size for stride in byte_strides))
    if interface.get("stream") is not None and stream != streams.NO_SYNC:
        streams.order(get_device(device), streams.handle_of(interface["stream"]), stream)
    address, read_only = interface["data"]
    return _memory(name, address, layout, array, bool(read_only))


def _memory(name: str, address: int, layout: Layout, owner: object, read_only: bool) -> Memory:
    if layout.size and not address:
        raise ShapeError(f"{name} has shape {layout.shape} but no memory")
    return address, layout, owner, read_only
