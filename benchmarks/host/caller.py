"""Makes one call and prints when; then, for each line of input, times a batch and prints microseconds a call.

It runs in several environments, so each caller imports only what it needs.
"""

from __future__ import annotations

import itertools
import random
import sys
import time
from collections.abc import Callable
from typing import Any

SHAPE = (4096, 4096)
WORKSPACE_BYTES = 128 << 20
BATCH_SECONDS = 5e-3
Call = Callable[[], object]
# Twice as many as an op remembers, so that each is new again when its turn comes round.
SIZES = range(17, 8193)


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


def _torch_arrays(
    shape: tuple[int, int] = SHAPE, exchanged: bool = True, subclass: bool = False
) -> list[Any]:
    """Every tensor of this process then claims to be on the GPU, so that these can have torch's own type."""
    import torch

    from emulator.frameworks import torch_device

    torch.cuda.current_stream = torch_device.current_stream
    arrays = [torch_device.empty(shape, dtype=torch.float16, device=torch_device.CUDA) for _ in range(3)]
    torch.Tensor.device = property(lambda _: torch_device.CUDA)
    torch.Tensor.__dlpack_c_exchange_api__ = arrays[0].__dlpack_c_exchange_api__ if exchanged else None
    return arrays if subclass else [array.as_subclass(torch.Tensor) for array in arrays]


def torch_tensors(**kind: Any) -> Call:
    import tilewright as tw

    x, weight, out = _torch_arrays(**kind)
    return lambda: tw.linear(x, weight, out=out)


def torch_subclass() -> Call:
    return torch_tensors(subclass=True)


def old_torch_tensors() -> Call:
    return torch_tensors(exchanged=False)


def _allocate_in_torch(out: Any) -> None:
    """Has `out` stand in for each result, and one array for each workspace."""
    import torch

    from emulator.frameworks import torch_device

    host_empty = torch.empty
    workspace = torch_device.empty((WORKSPACE_BYTES,), dtype=torch.uint8, device=torch_device.CUDA)
    workspace = workspace.as_subclass(torch.Tensor)

    def empty(shape: object, *, dtype: object, device: object) -> object:
        """Costs what making any tensor does. On a GPU, the caching allocator adds its own time."""
        host_empty((0, 0), dtype=dtype)
        return workspace if dtype is torch.uint8 else out

    torch.empty = empty


def _torch_linear(out: Any) -> Any:
    import tilewright.torch

    _allocate_in_torch(out)
    return tilewright.torch.linear


def torch_function(dispatched: bool = False) -> Call:
    import torch

    x, weight, out = _torch_arrays()
    linear = _torch_linear(out)
    if dispatched:
        op = torch.ops.tilewright.linear.default
        return lambda: op(x, weight, None, None, None, "strict")
    return lambda: linear(x, weight)


def torch_op() -> Call:
    return torch_function(dispatched=True)


def _at_new_sizes(call: Callable[..., object], *arrays: Any) -> Call:
    """Each call takes another number of the arrays' rows, in a range that has been seen."""
    views = [[array[:size] for array in arrays] for size in random.Random(0).sample(SIZES, len(SIZES))]
    for one in views:
        call(*one)
    turns = itertools.cycle(views)
    return lambda: call(*next(turns))


def new_rows() -> Call:
    import tilewright as tw

    x, weight, out = (tw.empty((SIZES[-1], SHAPE[1]), "float16") for _ in range(3))
    weight = weight[: SHAPE[0]]
    return _at_new_sizes(lambda x, out: tw.linear(x, weight, out=out), x, out)


def new_rows_allocating() -> Call:
    import tilewright as tw

    x, weight = tw.empty((SIZES[-1], SHAPE[1]), "float16"), tw.empty(SHAPE, "float16")
    return _at_new_sizes(lambda x: tw.linear(x, weight), x)


def new_torch_rows() -> Call:
    import tilewright as tw

    x, weight, out = _torch_arrays((SIZES[-1], SHAPE[1]))
    weight = weight[: SHAPE[0]]
    _allocate_in_torch(out)
    return _at_new_sizes(lambda x, out: tw.linear(x, weight, out=out), x, out)


def new_torch_rows_allocating() -> Call:
    x, weight, out = _torch_arrays((SIZES[-1], SHAPE[1]))
    weight, linear = weight[: SHAPE[0]], _torch_linear(out)
    return _at_new_sizes(lambda x: linear(x, weight), x)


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
