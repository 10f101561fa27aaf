"""Streams: their handles, the frameworks' current ones, and the waits between them.

A bare handle is never stored: its owner may destroy the stream as soon as a call returns.
"""

from __future__ import annotations

import operator
import sys
from typing import Any

from tilewright.errors import ShapeError
from tilewright.runtime._launcher import ffi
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


def on_other_device(handle: int, device: Device) -> ShapeError:
    return ShapeError(f"stream {handle:#x} is not on device {device.ordinal}, where the arrays are")


def of_torch(ordinal: int) -> int:
    return int(sys.modules["torch"].cuda.current_stream(ordinal).cuda_stream)


def of_cupy(device: Device) -> int:
    return int(_cupy_stream(device).ptr)


def _cupy_stream(device: Device) -> Any:
    # CuPy follows the driver's context. Its own Device would make one on the GPU that it returns to.
    with device.current():
        return sys.modules["cupy"].cuda.get_current_stream()


def of_frameworks(device: Device) -> dict[int, object]:
    """The current stream of each framework that the program has started.

    With each handle comes an object that keeps it valid, or None if the framework only wraps that stream.
    """
    current: dict[int, object] = {}
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        stream = torch.cuda.current_stream(device.ordinal)
        # An external stream's id is its handle.
        current[stream.cuda_stream] = None if stream.stream_id == stream.cuda_stream else stream
    if cupy := sys.modules.get("cupy"):
        stream = _cupy_stream(device)
        current.setdefault(stream.ptr, None if isinstance(stream, cupy.cuda.ExternalStream) else stream)
    return current


def in_capture(device: Device) -> list[int]:
    """The streams that we can see being captured. It includes the legacy stream if a capture bars that."""
    return list(filter(device.resources.is_capturing, (LEGACY, *of_frameworks(device))))


def order(device: Device, first: int, then: int) -> None:
    """Makes later work on one stream wait for the work now on another."""
    if max(first, LEGACY) == max(then, LEGACY):
        return
    first_is_captured, then_is_captured = map(device.resources.is_capturing, (first, then))
    # A graph cannot wait for work outside it; whoever replays it orders that.
    if then_is_captured and not first_is_captured:
        return
    # The legacy stream cannot join a capture, and any use of it while it is barred would end one.
    if min(first, then) <= LEGACY and (first_is_captured or then_is_captured):
        return
    device.resources.order(first, then)


def order_after_our_work(device: Device, then: int) -> None:
    """Makes a stream wait for every launch that may have written a tw.Tensor."""
    if not device.resources.is_capturing(then):
        order(device, LEGACY, then)
        device.resources.order_after_loans(then)


def synchronize(device: Device) -> None:
    device.resources.synchronize()
