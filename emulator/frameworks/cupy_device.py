"""As much of CuPy as a caller of Tilewright meets. CuPy needs the CUDA runtime, which the emulator lacks."""

import collections
import weakref
from ctypes import c_uint64, c_void_p
from types import SimpleNamespace

import numpy as np

import tilewright as tw
from emulator import cuda as driver


class Stream:
    def __init__(self, non_blocking=False):
        self.ptr = driver.Stream(blocking=not non_blocking).handle

    def __enter__(self):
        _streams.append(self)
        return self

    def __exit__(self, *_):
        _streams.pop()


class ExternalStream(Stream):
    def __init__(self, ptr):
        self.ptr = ptr


_streams = [ExternalStream(0)]

cuda = SimpleNamespace(
    Stream=Stream,
    ExternalStream=ExternalStream,
    get_current_stream=lambda: _streams[-1],
)


_pool = collections.defaultdict(list)


class MemoryPointer:
    """As in CuPy's pool, dropped memory goes to the next request of its size on its stream."""

    def __init__(self, nbytes):
        idle = _pool[_streams[-1].ptr, nbytes]
        self.ptr = idle.pop() if idle else driver.allocate(nbytes)
        weakref.finalize(self, idle.append, self.ptr)


class ndarray:
    def __init__(self, data, shape, dtype, strides=None):
        self.data, self.shape, self.dtype = data, tuple(shape), np.dtype(dtype)
        self.strides = np.empty(shape, dtype).strides if strides is None else strides
        self.allocated_for = _streams[-1].ptr

    def transpose(self, *axes):
        shape, strides = (tuple(values[axis] for axis in axes) for values in (self.shape, self.strides))
        return ndarray(self.data, shape, self.dtype, strides)

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, *, stream=None):
        """Makes the consumer's stream wait for the current one."""
        assert stream != 0, "DLPack forbids stream 0"
        if stream not in (-1, _streams[-1].ptr or 1):
            with driver.on_device():
                event = c_void_p(driver.query("cuEventCreate", c_void_p, 0))
                driver.call("cuEventRecord", event, c_uint64(_streams[-1].ptr))
                driver.call("cuStreamWaitEvent", c_uint64(stream), event, 0)
        interface = {"data": (self.data.ptr, False), "shape": self.shape, "typestr": self.dtype.str}
        interface["strides"] = self.strides
        return tw.asarray(SimpleNamespace(__cuda_array_interface__=interface, base=self)).__dlpack__(
            stream=-1
        )


def empty(shape, dtype):
    return ndarray(MemoryPointer(int(np.prod(shape)) * np.dtype(dtype).itemsize), shape, dtype)


def asarray(values):
    return ndarray(SimpleNamespace(ptr=driver.upload(values)), values.shape, values.dtype)
