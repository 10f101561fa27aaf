"""The driver as another library in the process would use it: through ctypes, with nothing of Tilewright's."""

import contextlib
import ctypes
import functools
from ctypes import byref, c_size_t, c_uint64, c_void_p

import numpy as np

CAPTURE_GLOBAL = 0


@functools.cache
def _driver():
    library = ctypes.CDLL("libcuda.so.1")
    assert library.cuInit(0) == 0
    return library


def call(name, *arguments):
    status = getattr(_driver(), name)(*arguments)
    assert status == 0, f"{name} returned {status}"


def query(name, kind, *arguments):
    answer = kind()
    call(name, byref(answer), *arguments)
    return answer.value


@functools.cache
def primary_context(device):
    return query("cuDevicePrimaryCtxRetain", c_void_p, device)


def current_context():
    return query("cuCtxGetCurrent", c_void_p)


@contextlib.contextmanager
def on_device(device=0):
    call("cuCtxPushCurrent_v2", c_void_p(primary_context(device)))
    try:
        yield
    finally:
        query("cuCtxPopCurrent_v2", c_void_p)


def synchronize(device=0):
    with on_device(device):
        call("cuCtxSynchronize")


def free_bytes(device=0):
    synchronize(device)
    with on_device(device):
        return query("cuMemGetInfo_v2", c_size_t, byref(c_size_t()))


def allocate(nbytes, device=0):
    """It is never freed, and may be called while a graph is captured."""
    relaxed = ctypes.c_int(2)
    with on_device(device):
        call("cuThreadExchangeStreamCaptureMode", byref(relaxed))
        address = query("cuMemAlloc_v2", c_uint64, c_size_t(max(nbytes, 1)))
        call("cuThreadExchangeStreamCaptureMode", byref(relaxed))
    return address


def upload(values, device=0):
    values = np.ascontiguousarray(values)
    address = allocate(values.nbytes, device)
    with on_device(device):
        call("cuMemcpyHtoD_v2", c_uint64(address), c_void_p(values.ctypes.data), c_size_t(values.nbytes))
    synchronize(device)
    return address


class Stream:
    """Unless `blocking`, nothing orders it with the legacy stream. A given `handle` is merely wrapped."""

    def __init__(self, device=0, blocking=False, handle=None):
        self.device = device
        with on_device(device):
            self.handle = query("cuStreamCreate", c_void_p, int(not blocking)) if handle is None else handle

    def _call(self, name, *arguments):
        with on_device(self.device):
            call(name, *arguments, c_void_p(self.handle))

    def synchronize(self):
        self._call("cuStreamSynchronize")

    def destroy(self):
        self._call("cuStreamDestroy_v2")

    def fill(self, address, count, value):
        """With float16 values."""
        bits = int(np.float16(value).view(np.uint16))
        self._call("cuMemsetD16Async", c_uint64(address), bits, c_size_t(count))

    def copy(self, target, source, nbytes):
        self._call("cuMemcpyDtoDAsync_v2", c_uint64(target), c_uint64(source), c_size_t(nbytes))

    def read(self, address, shape, dtype=np.float16):
        """A dense array as this stream sees it. On the emulator, other streams' work stays undone."""
        values = np.empty(shape, dtype)
        host = c_void_p(values.ctypes.data)
        self._call("cuMemcpyDtoHAsync_v2", host, c_uint64(address), c_size_t(values.nbytes))
        self.synchronize()
        return values

    @contextlib.contextmanager
    def capture(self):
        """Yields a function that, once the block has ended, replays it on this stream."""
        graph, executable = c_void_p(), c_void_p()
        with on_device(self.device):
            call("cuStreamBeginCapture_v2", c_void_p(self.handle), CAPTURE_GLOBAL)
            try:
                yield lambda: self._call("cuGraphLaunch", executable)
            finally:
                call("cuStreamEndCapture", c_void_p(self.handle), byref(graph))
            call("cuGraphInstantiateWithFlags", byref(executable), graph, c_uint64(0))


def legacy_stream(device=0):
    return Stream(device, handle=1)
