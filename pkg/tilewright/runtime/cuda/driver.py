"""libcuda.so.1: loaded on first use, with its failures turned into advice."""

from __future__ import annotations

import functools
from typing import Any

from tilewright.errors import DriverError
from tilewright.runtime._launcher import ffi, lib

OLDEST_VERSION = 12000

_ADVICE = {
    lib.CUDA_ERROR_NO_DEVICE: "the NVIDIA driver found no GPU: check `nvidia-smi` and CUDA_VISIBLE_DEVICES",
    # We always call cuInit first, so only a fork can have undone it.
    lib.CUDA_ERROR_NOT_INITIALIZED: (
        "CUDA does not work in a process forked after its first use: start workers with the 'spawn' method"
    ),
    lib.CUDA_ERROR_STUB_LIBRARY: (
        "libcuda.so.1 is the toolkit's stub: take its folder off LD_LIBRARY_PATH and install an NVIDIA driver"
    ),
}


def version_text(version: int) -> str:
    return f"{version // 1000}.{version % 1000 // 10}"


@functools.cache
def version() -> int:
    """Loads and starts the driver, and gives the newest CUDA that it supports: 13000 for 13.0."""
    failure = lib.tw_open_driver()
    if failure != ffi.NULL:
        raise DriverError(
            f"no NVIDIA driver was found ({ffi.string(failure).decode(errors='replace')}): install one, "
            "or start the container with `--gpus all`"
        )
    missing = []
    for name, field in ffi.typeof("tw_driver_calls").fields:
        symbol = lib.tw_find_symbol(name.encode())
        setattr(lib.tw_driver, name, ffi.cast(field.type, symbol))
        if symbol == ffi.NULL:
            missing.append(name)

    found = ffi.new("int*")
    if "cuDriverGetVersion" not in missing:
        check(lib.tw_driver.cuDriverGetVersion(found), "cuDriverGetVersion")
    if found[0] < OLDEST_VERSION:
        raise DriverError(
            f"the NVIDIA driver supports CUDA {version_text(found[0])} and Tilewright needs at least "
            f"{version_text(OLDEST_VERSION)}: upgrade to driver 580, or 525 for a wheel built with CUDA=12"
        )
    if missing:
        raise DriverError(f"libcuda.so.1 lacks {missing[0]}: reinstall the NVIDIA driver")
    check(lib.tw_driver.cuInit(0), "cuInit")
    return int(found[0])


def attempt(name: str, *arguments: object) -> int:
    version()
    return int(getattr(lib.tw_driver, name)(*arguments))


def call(name: str, *arguments: object) -> None:
    check(attempt(name, *arguments), name)


def query(name: str, c_type: str, *arguments: object) -> Any:
    """Makes a call whose first parameter receives the answer."""
    answer = ffi.new(f"{c_type}*")
    call(name, answer, *arguments)
    return answer[0]


def check(status: int, action: str) -> None:
    if status == lib.CUDA_SUCCESS:
        return
    if status in _ADVICE:
        raise DriverError(_ADVICE[status])
    name, meaning = _describe(status, "cuGetErrorName"), _describe(status, "cuGetErrorString")
    raise DriverError(f"{action} failed with {name or f'error {status}'}: {meaning or 'see `nvidia-smi`'}")


def _describe(status: int, getter: str) -> str | None:
    function, text = getattr(lib.tw_driver, getter), ffi.new("const char**")
    if function == ffi.NULL or function(status, text) != lib.CUDA_SUCCESS:
        return None
    return str(ffi.string(text[0]).decode())
