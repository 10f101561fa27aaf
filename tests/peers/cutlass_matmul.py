"""Launches the kernel of cutlass_matmul.cu, which `make peers` compiles."""

import ctypes
from ctypes import byref, c_void_p

from tests.emulator.support import ROOT
from tests.peers.device import check, driver, sm_count

CUBIN = ROOT / "build/peers/cutlass_matmul.cubin"
HOST_CODE = ROOT / "build/peers/cutlass_matmul.so"


def matmul(a, b, out):
    """Launches out[i] = a[i] @ b[i].T, in float16."""
    module, function = c_void_p(), c_void_p()
    check(driver().cuModuleLoadData(byref(module), CUBIN.read_bytes()))
    check(driver().cuModuleGetFunction(byref(function), module, b"cutlass_matmul"))
    pointers = [c_void_p(array.data_ptr()) for array in (a, b, out)]
    check(ctypes.CDLL(HOST_CODE).launch(function, *pointers, *out.shape, a.shape[-1], sm_count()))
