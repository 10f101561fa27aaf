"""Whose stream a call runs on, and whose allocator gives its result and workspace."""

from __future__ import annotations

import functools
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

from tilewright.core.layout import Layout, inverse
from tilewright.dtypes import UINT8
from tilewright.errors import UnsupportedError
from tilewright.runtime.arrays import foreign, tensor, torch_tensors
from tilewright.runtime.cuda import streams
from tilewright.runtime.cuda.device import Device, get_device

T = TypeVar("T")


class _Held(nullcontext[int]):
    def __init__(self, array: object, address: int) -> None:
        self._array, self.enter_result = array, address


class Framework(ABC):
    @abstractmethod
    def owns(self, array: object) -> bool: ...

    @abstractmethod
    def current_stream(self, device: int) -> int: ...

    @abstractmethod
    def empty(self, layout: Layout, device: Device, stream: int | None) -> tuple[Any, int]:
        """An array without gaps and its address, ready on `stream`; None means the current one."""

    def workspace(self, nbytes: int, device: Device, stream: int | None) -> AbstractContextManager[int]:
        """The allocator reuses memory in stream order, so it may have this back once the launch is queued."""
        return _Held(*self.empty(Layout.dense(UINT8, [nbytes]), device, stream))


class _Own(Framework):
    def owns(self, array: object) -> bool:
        return False

    def current_stream(self, device: int) -> int:
        return 0

    def empty(self, layout: Layout, device: Device, stream: int | None) -> tuple[Any, int]:
        if stream:
            if not device.resources.has_stream(stream):
                raise streams.on_other_device(stream, device)
            if device.resources.is_capturing(stream):
                raise UnsupportedError("a graph cannot own the tw.Tensor that a call returns: pass out=")
        array = tensor.allocate(layout, device, stream or 0)
        return array, array._address

    def workspace(self, nbytes: int, device: Device, stream: int | None) -> AbstractContextManager[int]:
        return device.resources.workspace(nbytes, stream or 0)


def _always_undone(work: Callable[[], T], undo: Callable[[], None]) -> T:
    """Ctrl-C can land inside `undo` too, so it is then run again."""
    try:
        result = work()
        undo()
    except BaseException:
        undo()
        raise
    return result


@functools.cache
def _in_torch(device: Device) -> Any:
    return sys.modules["torch"].device("cuda", device.ordinal)


class _Torch(Framework):
    def owns(self, array: object) -> bool:
        return foreign.is_torch(array)

    def current_stream(self, device: int) -> int:
        return streams.of_torch(device)

    def empty(self, layout: Layout, device: Device, stream: int | None) -> tuple[Any, int]:
        if stream is not None:
            return self._empty_for(stream, layout, device)
        torch = sys.modules["torch"]
        dtype, shape, strides, _ = layout
        array = torch.empty(shape, dtype=getattr(torch, dtype.name), device=_in_torch(device))
        if array.stride() != strides:
            array.as_strided_(shape, strides)  # in place, since autograd treats a view differently
        return array, torch_tensors.address_of_new(array)

    def _empty_for(self, stream: int, layout: Layout, device: Device) -> tuple[Any, int]:
        """Leaving `torch.cuda.stream` would make a context on the current GPU, which may have none."""
        cuda, ordinal = sys.modules["torch"].cuda, device.ordinal
        device_before, stream_before = cuda.current_device(), cuda.current_stream(ordinal)

        def allocate() -> tuple[Any, int]:
            is_default = stream <= streams.LEGACY
            cuda.set_stream(
                cuda.default_stream(ordinal) if is_default else cuda.ExternalStream(stream, ordinal)
            )
            return self.empty(layout, device, None)

        def restore() -> None:
            cuda.set_stream(stream_before)  # which also makes its device current
            if device_before != ordinal:
                cuda._maybe_exchange_device(device_before)

        return _always_undone(allocate, restore)


class _CuPy(Framework):
    def owns(self, array: object) -> bool:
        return foreign.is_instance(array, "cupy", "ndarray")

    def current_stream(self, device: int) -> int:
        return streams.of_cupy(get_device(device))

    def empty(self, layout: Layout, device: Device, stream: int | None) -> tuple[Any, int]:
        from tilewright.runtime.arrays.ndarrays import numpy_dtype

        cupy, order = sys.modules["cupy"], None if layout.is_dense else layout.memory_order
        with device.current(), nullcontext() if stream is None else cupy.cuda.ExternalStream(stream):
            array = cupy.empty((layout.permuted(order) if order else layout).shape, numpy_dtype(layout.dtype))
            # CuPy's pool knows nothing of graphs. It would hand out a dropped array that each replay writes.
            device.resources.lend_to_graph(array, cupy.cuda.get_current_stream().ptr)
        return array.transpose(*inverse(order)) if order else array, array.data.ptr


OWN, TORCH, CUPY = _Own(), _Torch(), _CuPy()


def framework_of(arrays: Sequence[object]) -> Framework:
    return next((known for array in arrays for known in (TORCH, CUPY) if known.owns(array)), OWN)
