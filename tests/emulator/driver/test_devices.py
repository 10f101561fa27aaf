"""Initialisation, the EMULATOR_ variables, and finding entry points."""

import ctypes
import os
import re
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from cuda.bindings import driver as cu

from emulator.api import LIBRARY, environment, hooks, load_private_copy
from tests.emulator.driver.client import fails, load_library, ok, start, status

Attribute = cu.CUdevice_attribute


def test_nothing_works_before_init():
    load_library()
    fails(cu.cuDeviceGetCount(), "NOT_INITIALIZED")
    assert ok(cu.cuDriverGetVersion()) == 13000
    fails(cu.cuInit(1), "INVALID_VALUE")
    ok(cu.cuInit(0))
    assert ok(cu.cuDeviceGetCount()) == 1


def test_devices_of_several_kinds():
    start(gpus="a100,l40s,h100:4,b200,thor,rtx5090,b300,orin")

    def each(attribute):
        return [ok(cu.cuDeviceGetAttribute(attribute, device)) for device in range(8)]

    assert each(Attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) == [8, 8, 9, 10, 11, 12, 10, 8]
    assert each(Attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR) == [0, 9, 0, 0, 0, 0, 3, 7]
    assert each(Attribute.CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)[:3] == [108, 142, 4]
    shared = each(Attribute.CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)
    assert [size / 1024 for size in shared] == [163, 99, 227, 227, 227, 99, 227, 163]
    assert all(b"emulated" in ok(cu.cuDeviceGetName(64, device)) for device in range(8))
    assert len({ok(cu.cuDeviceGetUuid(device)).bytes for device in range(8)}) == 8
    fails(cu.cuDeviceGet(8), "INVALID_DEVICE")


def test_no_gpus():
    load_library(gpus="")
    fails(cu.cuInit(0), "NO_DEVICE")
    fails(cu.cuDeviceGetCount(), "NOT_INITIALIZED")


@pytest.mark.parametrize(
    ("variable", "value"),
    [
        ("gpus", "h900"),
        ("gpus", "h100:0"),
        ("gpus", "h100:many"),
        ("schedule", "soon"),
        ("schedule", "-1"),
        ("schedule", "parked:last"),
        ("checks", "on"),
        ("approx", "worst"),
        ("execute", "no"),
        ("driver_version", "12.4"),
    ],
)
def test_a_bad_variable_is_named(variable, value):
    program = "import ctypes; print(ctypes.CDLL('libcuda.so.1').cuInit(0))"
    child = subprocess.run(
        [sys.executable, "-c", program], env=environment(**{variable: value}), capture_output=True, text=True
    )
    assert int(child.stdout) == cu.CUresult.CUDA_ERROR_INVALID_VALUE
    assert f"EMULATOR_{variable.upper()}" in child.stderr
    assert f"'{value}'" in child.stderr


def test_every_error_has_its_name():
    load_library()
    for error in cu.CUresult:
        assert ok(cu.cuGetErrorName(error)) == error.name.encode()
    assert ok(cu.cuGetErrorString(cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY)) == b"out of memory"


def status_in_forked_child(call):
    child = os.fork()
    if child == 0:
        os._exit(call()[0])
    return status((cu.CUresult(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])),))


def test_fork_before_init_works_and_after_it_does_not():
    load_library()
    assert status_in_forked_child(lambda: cu.cuInit(0)) == "SUCCESS"
    start()
    assert status_in_forked_child(lambda: cu.cuInit(0)) == "NOT_INITIALIZED"
    assert status_in_forked_child(lambda: cu.cuMemAlloc(4)) == "NOT_INITIALIZED"
    ok(cu.cuMemAlloc(4))


def look_up(library, name, version, per_thread=False):
    function = ctypes.c_void_p()
    flags = ctypes.c_uint64(2 if per_thread else 0)
    library.cuGetProcAddress_v2(name.encode(), ctypes.byref(function), version, flags, None)
    return function.value


def test_each_version_of_a_call_is_its_own_function_or_absent():
    library = load_library()
    header = Path(sysconfig.get_path("purelib"), "nvidia/cu13/include/cudaTypedefs.h").read_text()
    forms = set(re.findall(r"\*PFN_(cu\w+)_v(\d+)(_pt\w\w)?\)", header))
    found = [look_up(library, name, int(version), bool(suffix)) for name, version, suffix in forms]
    found = [address for address in found if address]
    assert len(found) == len(set(found))

    symbols = set(re.findall(rb"\0(cu[A-Z]\w+)(?=\0)", LIBRARY.read_bytes()))
    exported = [getattr(library, symbol.decode(), None) for symbol in symbols]
    assert {ctypes.cast(function, ctypes.c_void_p).value for function in exported if function} == set(found)


def test_an_old_driver_lacks_newer_calls():
    library = load_library(driver_version=12000)
    assert ok(cu.cuDriverGetVersion()) == 12000
    assert look_up(library, "cuEventElapsedTime", 12000)
    assert not look_up(library, "cuEventElapsedTime", 12080)
    assert not look_up(library, "cuNoSuchCall", 12000)


def test_a_private_copy_is_not_mistaken_for_the_driver():
    private = load_private_copy()
    load_library(gpus="a100,a100")
    assert ok(cu.cuInit(0)) == ()
    assert hooks().library._handle != private._handle
    assert private.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == cu.CUresult.CUDA_ERROR_NOT_INITIALIZED
