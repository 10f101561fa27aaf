"""The machine's GPUs and their primary contexts."""

from __future__ import annotations

import dataclasses
import functools
import operator
import threading
from contextlib import AbstractContextManager
from typing import Any, SupportsIndex

from tilewright.errors import DriverError, Error, ShapeError
from tilewright.hardware import GPUS, MOST_CLUSTER_BLOCKS, Gpu, closest_gpu
from tilewright.runtime import library
from tilewright.runtime._launcher import ffi, lib
from tilewright.runtime._resources import Resources
from tilewright.runtime.cuda import driver

_loading = threading.Lock()


class Device:
    def __init__(self, ordinal: int) -> None:
        self.ordinal = ordinal
        self.handle: int = driver.query("cuDeviceGet", "CUdevice", ordinal)
        name = ffi.new("char[256]")
        driver.call("cuDeviceGetName", name, len(name), self.handle)
        self.name: str = ffi.string(name).decode(errors="replace")
        self.cuda_version = driver.version()
        calls = int(ffi.cast("uintptr_t", ffi.addressof(lib, "tw_driver")))
        self.resources = Resources(self.handle, calls, driver.check)
        self._kernels: dict[library.Variant, Any] = {}

    @functools.cached_property
    def gpu(self) -> Gpu:
        """Its own sizes, with the rates of the most similar GPU that we have a description of."""
        try:
            known = library.shipped().gpus
        except DriverError:
            # A build asks before there is any kernel, and a call goes on to report the damage.
            known = GPUS
        capability = (
            self.attribute(lib.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR),
            self.attribute(lib.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR),
        )
        return dataclasses.replace(
            closest_gpu(self.name, capability, known),
            product=self.name,
            capability=capability,
            sms=self.attribute(lib.CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT),
            shared_bytes=self.attribute(lib.CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN),
            l2_bytes=self.attribute(lib.CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE),
            occupancy=functools.cache(self._resident_clusters),
        )

    def _resident_clusters(self, name: str) -> tuple[int, ...] | None:
        """Of a shipped kernel, indexed by the cluster's size. A size that the driver refuses has none."""
        try:
            variant = library.shipped().variants_on(self)[name]
        except (Error, KeyError):
            return None
        block, counts = (variant.kernel.threads, variant.kernel.shared_bytes), [0]
        with self.current():
            function = driver.query("cuKernelGetFunction", "CUfunction", self.load(variant))
            for size in range(1, MOST_CLUSTER_BLOCKS + 1):
                count = ffi.new("int*")
                status = lib.tw_resident_clusters(count, function, size, *block)
                counts.append(count[0] if status == lib.CUDA_SUCCESS else 0)
        return tuple(counts) if counts[1] else None

    def attribute(self, attribute: int) -> int:
        return int(driver.query("cuDeviceGetAttribute", "int", attribute, self.handle))

    @functools.cached_property
    def context(self) -> Any:
        """The primary context, which frameworks share. It is held until the process ends."""
        return driver.query("cuDevicePrimaryCtxRetain", "CUcontext", self.handle)

    def load(self, variant: library.Variant) -> Any:
        """The kernel's handle, ready to launch here."""
        if variant not in self._kernels:
            with _loading, self.current():
                kernel = _kernel_of(variant)
                # The driver would otherwise put off loading into the context until the launch.
                driver.query("cuKernelGetFunction", "CUfunction", kernel)
                opt_in = lib.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                driver.call("cuKernelSetAttribute", opt_in, variant.kernel.shared_bytes, kernel, self.handle)
                self._kernels[variant] = kernel
        return self._kernels[variant]

    def call(self, name: str, *arguments: object) -> None:
        with self.current():
            driver.call(name, *arguments)

    def current(self) -> AbstractContextManager[None]:
        """Makes this device current, and lets the thread load and allocate while any graph is captured."""
        return self.resources.current()


@functools.cache
def _kernel_of(variant: library.Variant) -> Any:
    """One handle serves every device."""
    no_options = (ffi.NULL, ffi.NULL, 0)
    loaded = driver.query("cuLibraryLoadData", "CUlibrary", variant.read(), *no_options, *no_options)
    return driver.query("cuLibraryGetKernel", "CUkernel", loaded, variant.kernel.name.encode())


def device_count() -> int:
    return int(driver.query("cuDeviceGetCount", "int"))


_devices: dict[int, Device] = {}


def get_device(ordinal: SupportsIndex) -> Device:
    try:
        index = operator.index(ordinal)
    except TypeError:
        raise ShapeError(f"device must be a GPU's number, such as 0, not {ordinal!r}") from None
    if index not in _devices:
        count = device_count()
        if not 0 <= index < count:
            raise ShapeError(
                f"device={index} does not exist: the driver sees {count} GPU(s), numbered from 0"
            )
        _devices.setdefault(index, Device(index))
    return _devices[index]
