"""Streams, and keeping arrays alive while a stream that their allocator knows nothing of still uses them.

A stream's handle is never stored: its owner may destroy it as soon as a call returns.
"""

from __future__ import annotations

import collections
import operator
import threading
from typing import Any, NamedTuple

from tilewright.errors import ShapeError
from tilewright.runtime._launcher import ffi, lib
from tilewright.runtime.cuda import driver
from tilewright.runtime.cuda.device import Device

# The driver takes both 0 and 1 for the legacy default stream; DLPack and the array interface only 1.
LEGACY = 1
PER_THREAD = 2
# DLPack's request to order nothing.
NO_SYNC = -1


def handle_of(stream: Any) -> int:
    handle = stream if type(stream) is int else _unwrapped(stream)
    # Past the three default streams a handle is a pointer, and the first page is never mapped.
    if handle is None or not (0 <= handle <= PER_THREAD or 4096 <= handle < 1 << 64):
        raise ShapeError(f"stream must be a CUDA stream or its handle, not {stream!r}")
    return handle


def _unwrapped(stream: Any) -> int | None:
    # torch.cuda.Stream, CuPy's streams and torch.Stream.
    for attribute in ("cuda_stream", "ptr", "native_handle"):
        if type(handle := getattr(stream, attribute, None)) is int:
            return handle
    if protocol := getattr(stream, "__cuda_stream__", None):
        return int((protocol() if callable(protocol) else protocol)[1])
    if hasattr(stream, "getPtr"):  # cuda-python's CUstream
        return int(stream)
    if type(stream).__name__ == "c_void_p":
        return int(stream.value or 0)
    if hasattr(stream, "__index__") and not isinstance(stream, bool) and not getattr(stream, "ndim", 0):
        return operator.index(stream)
    return None


def as_c(handle: int) -> Any:
    return ffi.cast("CUstream", handle)


def is_capturing(handle: int) -> bool:
    """Also true of the legacy stream while a stream that it synchronises with is captured."""
    status = ffi.new("CUstreamCaptureStatus*")
    outcome = driver.attempt("cuStreamIsCapturing", as_c(handle), status)
    if outcome == lib.CUDA_ERROR_STREAM_CAPTURE_IMPLICIT:
        return True
    driver.check(outcome, "cuStreamIsCapturing")
    return bool(status[0] != lib.CU_STREAM_CAPTURE_STATUS_NONE)


def _mark(handle: int) -> Any:
    """An event after all that the stream holds now."""
    event = driver.query("cuEventCreate", "CUevent", lib.CU_EVENT_DISABLE_TIMING)
    event = ffi.gc(event, lib.tw_driver.cuEventDestroy_v2)
    driver.call("cuEventRecord", event, as_c(handle))
    return event


def order(device: Device, first: int, then: int) -> None:
    """Makes later work on one stream wait for the work now on another."""
    if max(first, LEGACY) == max(then, LEGACY):
        return
    with device.current():
        # A graph cannot wait for work outside it; whoever replays it orders that.
        if is_capturing(then) and not is_capturing(first):
            return
        # Any use of a barred legacy stream would end the capture with an error.
        if min(first, then) <= LEGACY and is_capturing(LEGACY):
            return
        driver.call("cuStreamWaitEvent", as_c(then), _mark(first), 0)


class _Loan(NamedTuple):
    returned: Any
    arrays: object


_loans: dict[Device, collections.deque[_Loan]] = collections.defaultdict(collections.deque)
_loans_lock = threading.RLock()


def lend(device: Device, arrays: object, handle: int) -> None:
    """Holds `arrays` until the stream has done its present work. A graph's arrays are its owner's to keep."""
    with device.current():
        collect_loans(device)
        if not is_capturing(handle):
            _loans[device].append(_Loan(_mark(handle), arrays))


def collect_loans(device: Device) -> None:
    loans = _loans[device]
    with _loans_lock:
        while loans and driver.attempt("cuEventQuery", loans[0].returned) != lib.CUDA_ERROR_NOT_READY:
            loans.popleft()


def order_after_our_work(device: Device, then: int) -> None:
    """Makes a stream wait for every launch that may have written a tw.Tensor."""
    order(device, LEGACY, then)
    with device.current():
        if not is_capturing(then):
            collect_loans(device)
            for loan in list(_loans[device]):
                driver.call("cuStreamWaitEvent", as_c(then), loan.returned, 0)


def synchronize(device: Device) -> None:
    with device.current():
        driver.call("cuCtxSynchronize")
        collect_loans(device)
