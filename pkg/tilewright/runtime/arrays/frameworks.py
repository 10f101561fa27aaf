"""Whose stream a call runs on, and whose allocator gives its result and workspace."""

from __future__ import annotations

import contextlib
import functools
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

from tilewright.core.layout import Layout, inverse
from tilewright.dtypes import UINT8
from tilewright.errors import UnsupportedError
from tilewright.runtime.arrays import foreign, storage, tensor
from tilewright.runtime.cuda import streams
from tilewright.runtime.cuda.device import Device


class Framework(ABC):
    @abstractmethod
    def owns(self, array: object) -> bool: ...

    @abstractmethod
    def current_stream(self, device: int) -> int: ...

    @abstractmethod
    def empty(self, layout: Layout, device: Device, stream: int | None) -> tuple[Any, int]:
        """An array without gaps and its address, ready on `stream`; None means the current one."""

    @contextlib.contextmanager
    def workspace(self, nbytes: int, device: Device, stream: int | None) -> Iterator[int]:
        """The allocator reuses memory in stream order, so it may have this back once the launch is queued."""
        _held, address = self.empty(Layout.dense(UINT8, [nbytes]), device, stream)
        yield address


class _Own(Framework):
    def owns(self, array: object) -> bool:
        return False

    def current_stream(self, device: int) -> int:
        return 0

    def empty(self, layout: Layout, device: Device, stream: int | None) -> tuple[Any, int]:
        if stream:
            with device.current():
                if streams.is_capturing(stream):
                    raise UnsupportedError("a graph cannot own the tw.Tensor that a call returns: pass out=")
        array = tensor.allocate(layout, device, stream or 0)
        return array, array._address

    @contextlib.contextmanager
    def workspace(self, nbytes: int, device: Device, stream: int | None) -> Iterator[int]:
        address = storage.allocate(device, nbytes, stream or 0)
        try:
            yield address
        finally:
            device.call("cuMemFreeAsync", address, streams.as_c(stream or 0))


@functools.cache
def _in_torch(device: Device) -> Any:
    return sys.modules["torch"].device("cuda", device.ordinal)


class _Torch(Framework):
    def owns(self, array: object) -> bool:
        return foreign.is_torch(array)

    def current_stream(self, device: int) -> int:
        return int(sys.modules["torch"].cuda.current_stream(device).cuda_stream)

    def empty(self, layout: Layout, device: Device, stream: int | None) -> tuple[Any, int]:
        torch = sys.modules["torch"]
        if stream is None:
            dtype, shape, strides, _ = layout
            array = torch.empty(shape, dtype=getattr(torch, dtype.name), device=_in_torch(device))
            if array.stride() != strides:
                array.as_strided_(shape, strides)  # in place, since autograd treats a view differently
            return array, array.data_ptr()
        if stream <= streams.LEGACY:
            chosen = torch.cuda.default_stream(device.ordinal)
        else:
            chosen = torch.cuda.ExternalStream(stream, device.ordinal)
        with torch.cuda.stream(chosen):
            return self.empty(layout, device, None)


class _CuPy(Framework):
    def owns(self, array: object) -> bool:
        return foreign.is_instance(array, "cupy", "ndarray")

    def current_stream(self, device: int) -> int:
        cuda = sys.modules["cupy"].cuda
        with cuda.Device(device):
            return int(cuda.get_current_stream().ptr)

    def empty(self, layout: Layout, device: Device, stream: int | None) -> tuple[Any, int]:
        from tilewright.runtime.arrays.ndarrays import numpy_dtype

        cupy, order = sys.modules["cupy"], None if layout.is_dense else layout.memory_order
        with cupy.cuda.Device(device.ordinal), contextlib.ExitStack() as chosen:
            if stream is not None:
                chosen.enter_context(cupy.cuda.ExternalStream(stream))
            array = cupy.empty((layout.permuted(order) if order else layout).shape, numpy_dtype(layout.dtype))
        return array.transpose(*inverse(order)) if order else array, array.data.ptr


OWN, TORCH, CUPY = _Own(), _Torch(), _CuPy()


def framework_of(arrays: Sequence[object]) -> Framework:
    return next((known for array in arrays for known in (TORCH, CUPY) if known.owns(array)), OWN)
