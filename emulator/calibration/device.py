"""Device arrays for the peers, over whichever libcuda.so.1 the process finds: a GPU's or the emulator."""

import ctypes
import functools

import ml_dtypes  # noqa: F401  (gives NumPy the name bfloat16)
import numpy as np

_MULTIPROCESSOR_COUNT, _CAPABILITY_MAJOR, _CAPABILITY_MINOR = 16, 75, 76


@functools.cache
def driver():
    """The driver, with the primary context of device 0 current."""
    library = ctypes.CDLL("libcuda.so.1", mode=ctypes.RTLD_GLOBAL)
    context = ctypes.c_void_p()
    check(library.cuInit(0))
    check(library.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0))
    check(library.cuCtxSetCurrent(context))
    return library


def check(status):
    if status != 0:
        raise RuntimeError(f"CUDA error {status}")


def _attribute(number):
    value = ctypes.c_int()
    check(driver().cuDeviceGetAttribute(ctypes.byref(value), number, 0))
    return value.value


def sm_count():
    return _attribute(_MULTIPROCESSOR_COUNT)


def capability():
    return _attribute(_CAPABILITY_MAJOR), _attribute(_CAPABILITY_MINOR)


class DeviceArray:
    """A contiguous array with as much of a torch tensor's interface as Triton reads."""

    def __init__(self, shape, dtype):
        self.shape = tuple(shape)
        self.dtype = np.dtype(dtype)
        self._strides = tuple(int(np.prod(self.shape[axis + 1 :])) for axis in range(len(self.shape)))
        self._bytes = ctypes.c_size_t(int(np.prod(self.shape)) * self.dtype.itemsize)
        self._address = ctypes.c_uint64()
        check(driver().cuMemAlloc_v2(ctypes.byref(self._address), self._bytes))

    @classmethod
    def from_numpy(cls, values):
        values = np.ascontiguousarray(values)
        array = cls(values.shape, values.dtype)
        check(driver().cuMemcpyHtoD_v2(array._address, ctypes.c_void_p(values.ctypes.data), array._bytes))
        return array

    def numpy(self):
        values = np.empty(self.shape, self.dtype)
        check(driver().cuMemcpyDtoH_v2(ctypes.c_void_p(values.ctypes.data), self._address, self._bytes))
        return values

    def data_ptr(self):
        return self._address.value

    def stride(self):
        return self._strides
