"""Makes one call and prints when; then, for each line of input, times a batch and prints microseconds a call.

It runs in several environments, so each caller imports only what it needs.
"""

from __future__ import annotations

import sys
import time
from collections.abc import Callable
from typing import Any

SHAPE = (4096, 4096)
BATCH_SECONDS = 5e-3
Call = Callable[[], object]


def triton() -> Call:
    from emulator.calibration.device import DeviceArray
    from emulator.calibration.triton_matmul import matmul

    x, weight, out = (DeviceArray(SHAPE, "float16") for _ in range(3))
    return lambda: matmul(x, weight, out)


def tensors() -> Call:
    import tilewright as tw

    x, weight, out = (tw.empty(SHAPE, "float16") for _ in range(3))
    return lambda: tw.linear(x, weight, out=out)


def plan() -> Call:
    import tilewright as tw

    x, weight, out = (tw.empty(SHAPE, "float16") for _ in range(3))
    planned = tw.plan(tw.linear, x, weight)
    return lambda: planned(x, weight, out=out)


def allocating() -> Call:
    import tilewright as tw

    x, weight = (tw.empty(SHAPE, "float16") for _ in range(2))
    return lambda: tw.linear(x, weight)


def _torch_arrays(kind: str) -> list[Any]:
    import torch

    from emulator.frameworks import torch_device

    torch.cuda.current_stream = torch_device.current_stream
    arrays = (torch_device.empty(SHAPE, dtype=torch.float16, device=torch_device.CUDA) for _ in range(3))
    return [array.as_subclass(getattr(torch_device, kind)) for array in arrays]


def torch_tensors(kind: str = "CudaTensor") -> Call:
    import tilewright as tw

    x, weight, out = _torch_arrays(kind)
    return lambda: tw.linear(x, weight, out=out)


def old_torch_tensors() -> Call:
    return torch_tensors("OldCudaTensor")


def torch_function(dispatched: bool = False) -> Call:
    import torch

    import tilewright.torch
    from tilewright.torch import _library

    x, weight, out = _torch_arrays("CudaTensor")
    _library.ORDINARY_TYPES.add(type(x))
    host_empty = torch.empty

    def empty(shape: object, *, dtype: object, device: object) -> object:
        """Costs what making any tensor does. On a GPU, the caching allocator adds its own time."""
        host_empty((0, 0), dtype=dtype)
        return out

    torch.empty = empty
    if dispatched:
        op = torch.ops.tilewright.linear.default
        return lambda: op(x, weight, None, None, None, "strict")
    return lambda: tilewright.torch.linear(x, weight)


def torch_op() -> Call:
    return torch_function(dispatched=True)


def main() -> None:
    call = globals()[sys.argv[1]]()
    call()
    print(time.monotonic(), flush=True)
    calls = 100
    while sys.stdin.readline():
        started = time.perf_counter()
        for _ in range(calls):
            call()
        seconds = (time.perf_counter() - started) / calls
        print(seconds * 1e6, flush=True)
        # Batches of one length meet the same share of cold caches and interruptions.
        calls = max(10, round(BATCH_SECONDS / seconds))


if __name__ == "__main__":
    main()
