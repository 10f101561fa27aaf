"""Asks the GPU about things that we have only read. Each probe needs a process of its own."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from cuda.bindings import driver as cuda

import tilewright as tw
from generator import BUILD
from gpu_check import SKIPPED_STATUS, map_probes
from tilewright.cli.check import report_chain
from tilewright.measure.case import Case, cases_of
from tilewright.measure.timing import Stream
from tilewright.runtime import library
from tilewright.runtime.cuda import driver
from tilewright.runtime.cuda.device import Device, get_device

# The box is 4 rows of 32 16-bit elements. The tensor is tall because drivers mis-encode small ones.
BOX_ROWS, ROW_ELEMENTS, TENSOR_ROWS = 4, 32, 4096
TMA_UNIT_ELEMENTS = 8


def call_driver(function: Callable[..., tuple[Any, ...]], *arguments: Any) -> Any:
    status, *answers = function(*arguments)
    driver.check(int(status), function.__name__)
    return answers[0] if answers else None


def _stored_by_tma(function: object, columns: int) -> list[int]:
    """The columns that a store over a tensor this wide wrote, which must be alike in every row."""
    tensor = tw.asarray(np.ones((TENSOR_ROWS, ROW_ELEMENTS), np.uint16))
    tensor_map = bytes(tw.TensorMap.tiled(tensor[:, :columns], (BOX_ROWS, ROW_ELEMENTS)))
    parameters = (ctypes.c_char_p * 1)(tensor_map)
    call_driver(cuda.cuLaunchKernel, function, *(1, 1, 1), *(32, 1, 1), 0, 0, ctypes.addressof(parameters), 0)
    written = tensor.numpy() == 0
    if written[BOX_ROWS:].any() or (written[:BOX_ROWS] != written[0]).any():
        sys.exit(f"with {columns} columns, the rows of a TMA store differ: {written.sum(axis=1)[:8]}")
    return [int(column) for column in np.flatnonzero(written[0])]


def tma_store(device: Device) -> int:
    """The kernels assume that a store may run on to the next 16 bytes of a row, and no further."""
    if device.gpu.capability < (9, 0):
        print("this GPU has no TMA")
        return SKIPPED_STATUS
    cubin = BUILD / f"probes/{library.shipped().arch_for(device.gpu)}.cubin"
    module = call_driver(cuda.cuModuleLoadData, cubin.read_bytes())
    function = call_driver(cuda.cuModuleGetFunction, module, b"tma_store_probe")
    overruns = []
    for columns in range(1, ROW_ELEMENTS):
        written = _stored_by_tma(function, columns)
        allowed = -(-columns // TMA_UNIT_ELEMENTS) * TMA_UNIT_ELEMENTS
        if written != list(range(len(written))) or not columns <= len(written) <= allowed:
            sys.exit(f"a TMA store to a row of {columns} elements wrote columns {written}")
        overruns.append(2 * (len(written) - columns))
    if any(overruns):
        print(f"a store overruns a row by up to {max(overruns)} bytes, within what the kernels assume")
    else:
        print("a store stops exactly at a row's end; the kernels assume worse")
    return 0


def first_load(device: Device) -> int:
    """The loader assumes that it may load its first cubin while a stream is captured."""
    variants = library.shipped().variants_on(device).values()
    call = next(calls[0] for variant in variants if (calls := cases_of(variant, device)))
    case, stream = Case(call, device, "integers"), Stream()
    case.out.poison()
    # As in a user's thread: Device.current would hide the very restriction in question.
    call_driver(
        cuda.cuThreadExchangeStreamCaptureMode, cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL
    )
    stream.capture(lambda: case.launch(call.config, stream.handle)).replay()
    case.judge()
    print(f"{call.config} was loaded under capture, and its replay was right")
    return 0


def chain(device: Device) -> int:
    """The kernels assume that their PDL wait orders them after all of the kernel before."""
    return {True: 0, False: 1, None: SKIPPED_STATUS}[report_chain(device)]


if __name__ == "__main__":
    if sys.argv[1] in map_probes.PROBES:
        sys.exit(map_probes.run(sys.argv[1], get_device(0)))
    with get_device(0).current():
        probes = {"tma-store": tma_store, "first-load": first_load, "chain": chain}
        sys.exit(probes[sys.argv[1]](get_device(0)))
