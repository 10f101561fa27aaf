"""Device memory that Tilewright owns. It is allocated and freed in stream order, so neither waits."""

from __future__ import annotations

import contextlib
import weakref
from collections import defaultdict

from tilewright.errors import DriverError, ShapeError
from tilewright.runtime._launcher import ffi, lib
from tilewright.runtime.cuda import driver, streams
from tilewright.runtime.cuda.device import Device

# Dropped while a capture barred the legacy stream.
_unfreed: dict[Device, list[int]] = defaultdict(list)


class Storage:
    """Freed on the legacy stream when dropped; other streams hold on to it through `streams.lend`."""

    def __init__(self, device: Device, nbytes: int, stream: int) -> None:
        self.address = allocate(device, nbytes, stream) if nbytes else 0
        if nbytes:
            # At exit the driver takes it all back by itself.
            weakref.finalize(self, _free_dropped, device, self.address).atexit = False  # type: ignore[misc]


def allocate(device: Device, nbytes: int, stream: int) -> int:
    if nbytes >= 1 << 63:
        raise ShapeError(f"the result needs {nbytes} bytes, more than any GPU can address")
    address = ffi.new("CUdeviceptr*")
    with device.current():
        status = driver.attempt("cuMemAllocAsync", address, nbytes, streams.as_c(stream))
        if status == lib.CUDA_ERROR_OUT_OF_MEMORY and not streams.is_capturing(stream):
            # Memory on loan comes back once the GPU has caught up.
            streams.synchronize(device)
            # Their frees are queued in turn.
            driver.call("cuCtxSynchronize")
            status = driver.attempt("cuMemAllocAsync", address, nbytes, streams.as_c(stream))
    driver.check(status, f"allocating {nbytes} bytes on device {device.ordinal}")
    return int(address[0])


def _free_dropped(device: Device, address: int) -> None:
    waiting = _unfreed[device]
    waiting.append(address)
    # After a fork or a fault there is nothing left to free, and nobody to tell.
    with contextlib.suppress(DriverError, IndexError), device.current():
        while waiting and not streams.is_capturing(streams.LEGACY):
            driver.call("cuMemFreeAsync", waiting.pop(), streams.as_c(streams.LEGACY))
