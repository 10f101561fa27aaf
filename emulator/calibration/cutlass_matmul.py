"""Launches the kernels of cutlass_matmul.cu and cute_matmul.cu, which `make peers` compiles."""

import ctypes
from ctypes import byref, c_void_p

from emulator.api import ROOT
from emulator.calibration.device import check, driver, sm_count


def matmul(a, b, out, *, case):
    """Launches out[i] = a[i] @ b[i], for the one dtype and layout that the case's kernel has."""
    name = f"{case.kernel}_matmul"
    stem = ROOT / "build/peers" / (name if case.model == "h100" else f"{name}_sm100")
    module, function = c_void_p(), c_void_p()
    check(driver().cuModuleLoadData(byref(module), stem.with_suffix(".cubin").read_bytes()))
    check(driver().cuModuleGetFunction(byref(function), module, name.encode()))
    pointers = [c_void_p(array.data_ptr()) for array in (a, b, out)]
    k = a.shape[-2 if case.layout[0] == "t" else -1]
    check(ctypes.CDLL(stem.with_suffix(".so")).launch(function, *pointers, *out.shape, k, sm_count()))
