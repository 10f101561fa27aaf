"""The emulator from Python: its hooks, and a harness that runs one kernel on NumPy arrays.

Peers import this in their own environments, so it needs only NumPy until `compile_cuda` is called.
"""

import contextlib
import ctypes
import functools
import itertools
import json
import os
import re
import tempfile
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint, c_uint32, c_uint64, c_void_p
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import numpy as np

ROOT = Path(__file__).resolve().parents[1]
LIBRARY = ROOT / "build/emulator/libcuda.so.1"
SCHEDULES = ("late", "eager", "1")


@dataclass(frozen=True)
class Launch:
    """One launch and its counters. The counters are zero if it was not executed."""

    kernel: str
    grid: list[int]
    block: list[int]
    cluster: list[int]
    dynamic_shared_bytes: int
    programmatic: bool
    warp_instructions: int
    tensor_flops: int
    global_bytes_read: int
    global_bytes_written: int
    exponentials: int
    exponentials_during_mma: int
    tensor_memory_loads: int
    tensor_memory_loads_during_mma: int
    bank_conflicts: int
    tensor_flops_by_block: list[int]
    global_bytes_read_by_block: list[int]
    bytes_prefetched_before_wait_by_block: list[int]
    modes: list[str]


class Fault(Exception):
    """A driver call failed. `error` is a name such as CUDA_ERROR_ILLEGAL_ADDRESS."""

    def __init__(self, error, cause):
        super().__init__(f"{error}: {cause}")
        self.error = error
        self.cause = cause


class Hooks:
    """What one loaded copy of the emulator offers beyond the driver API."""

    def __init__(self, library):
        self.library = library
        self.call("cuInit", 0)

    def call(self, function, *arguments):
        """Calls the driver. A failure raises Fault, and leaves the context usable."""
        status = getattr(self.library, function)(*arguments)
        if status != 0:
            name = c_char_p()
            self.library.cuGetErrorName(status, byref(name))
            raise Fault(name.value.decode(), self.take_fault())

    def _text(self, hook):
        text = c_char_p(b"")
        getattr(self.library, hook)(byref(text))
        return text.value.decode()

    def take_launches(self):
        """Runs all pending work, and returns the launches since the last call: at most the latest 1024."""
        return [Launch(**fields) for fields in json.loads(self._text("emulatorTakeLaunches"))]

    def take_fault(self):
        """Returns the last cause that this thread printed, if any, and lifts sticky faults."""
        return self._text("emulatorTakeFault")

    @contextlib.contextmanager
    def options(self, *, schedule=None, checks=None, execute=None, approx=None):
        """Overrides EMULATOR_SCHEDULE, EMULATOR_CHECKS and so on, for the work submitted inside."""
        before = self._text("emulatorGetOptions").split()
        wanted = (schedule, checks, None if execute is None else int(execute), approx)
        self._set_options(old if new is None else new for old, new in itertools.zip_longest(before, wanted))
        try:
            yield
        finally:
            self._set_options(before)

    def _set_options(self, values):
        self.call("emulatorSetOptions", *(str(value).encode() for value in values))


@functools.cache
def hooks():
    """The hooks of the libcuda.so.1 that this process uses, or None if that is a GPU's driver."""
    library = ctypes.CDLL("libcuda.so.1")
    return Hooks(library) if hasattr(library, "emulatorTakeLaunches") else None


def environment(**variables):
    """The environment for a child process on the emulator: `environment(gpus="a100")` sets EMULATOR_GPUS."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("EMULATOR_")}
    chosen = {f"EMULATOR_{name.upper()}": str(value) for name, value in variables.items()}
    return {**inherited, **chosen, "LD_LIBRARY_PATH": str(LIBRARY.parent)}


def load_private_copy():
    """The emulator, loaded afresh: it shares no state with any other copy, nor with a real driver."""
    with tempfile.NamedTemporaryFile(dir=LIBRARY.parent) as copy:
        # Under its own soname, it would be what every later dlopen of libcuda.so.1 finds.
        copy.write(LIBRARY.read_bytes().replace(b"libcuda.so.1\0", b"libcopy.so.1\0"))
        copy.flush()
        return ctypes.CDLL(copy.name)


@dataclass(frozen=True)
class TensorMap:
    """A kernel argument: a map of a contiguous array. `box` is in NumPy's order, innermost last."""

    array: np.ndarray
    box: tuple[int, ...]
    swizzle: int = 0
    shape: tuple[int, ...] | None = None  # the corner of the array that the map covers; by default all
    element_strides: tuple[int, ...] | None = None
    nan_fill: bool = False
    interleave: int = 0
    corners: tuple | None = None  # lower and upper: an im2col map, whose box is pixels and channels


_MAP_TYPES = [
    *("uint8", "uint16", "uint32", "int32", "uint64", "int64"),
    *("float16", "float32", "float64", "bfloat16"),
]
_OPT_IN_TO_SHARED_BYTES = 8
_CLUSTER_DIMENSION, _PROGRAMMATIC_SERIALIZATION = 4, 6


class _LaunchAttribute(ctypes.Structure):
    _fields_ = (("id", c_uint64), ("value", c_uint * 16))


class _LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("stream", c_void_p),
        ("attributes", ctypes.POINTER(_LaunchAttribute)),
        ("attribute_count", c_uint),
    )


def _dim3(size):
    return (*np.atleast_1d(size).tolist(), 1, 1)[:3]


def _launch_config(grid, block, cluster, shared_bytes, programmatic):
    attributes = [_LaunchAttribute(_PROGRAMMATIC_SERIALIZATION, (int(programmatic),))]
    if cluster is not None:
        attributes.append(_LaunchAttribute(_CLUSTER_DIMENSION, _dim3(cluster)))
    array = (_LaunchAttribute * len(attributes))(*attributes)
    return _LaunchConfig(_dim3(grid), _dim3(block), shared_bytes, None, array, len(attributes))


class Emulator(Hooks):
    """A private emulator of one GPU, whatever driver the rest of the process uses."""

    def __init__(self, gpu):
        with mock.patch.dict(os.environ, environment(gpus=gpu), clear=True):
            super().__init__(load_private_copy())
        self._context = c_void_p()
        self.call("cuDevicePrimaryCtxRetain", byref(self._context), 0)

    def run(
        self,
        code,
        *arguments,
        kernel=None,
        grid=1,
        block=32,
        cluster=None,
        shared_bytes=0,
        programmatic=False,
        schedule="late",
        checks="strict",
        approx="exact",
    ):
        """Runs a kernel of PTX text or a cubin, by default its first. Returns a Launch or raises Fault.

        An argument is a NumPy array, which is passed as a pointer and updated in place; a TensorMap, whose
        array is likewise; a NumPy scalar or bytes; or an int or a float, which are passed in 32 bits.
        """
        self.call("cuCtxSetCurrent", self._context)
        options = self.options(schedule=schedule, checks=checks, approx=approx)
        with options, contextlib.ExitStack() as cleanup:
            function = self._load(code, kernel, cleanup)
            self.call("cuFuncSetAttribute", function, _OPT_IN_TO_SHARED_BYTES, shared_bytes)
            values = [self._pass(argument, cleanup) for argument in arguments]
            pointers = (c_void_p * (len(values) + 1))(*(ctypes.cast(value, c_void_p) for value in values))
            config = _launch_config(grid, block, cluster, shared_bytes, programmatic)
            self.call("cuLaunchKernelEx", byref(config), function, pointers, None)
            self.call("cuCtxSynchronize")
        return self.take_launches()[-1]

    def _load(self, code, kernel, cleanup):
        image = code.encode() if isinstance(code, str) else code
        module, function = c_void_p(), c_void_p()
        self.call("cuModuleLoadData", byref(module), image)
        cleanup.callback(self.call, "cuModuleUnload", module)
        first = re.search(rb"\.entry\s+([\w$]+)", image)
        name = kernel.encode() if kernel else first and first[1]
        self.call("cuModuleGetFunction", byref(function), module, name)
        return function

    def _pass(self, argument, cleanup):
        if isinstance(argument, TensorMap):
            return self._encode(argument, self._upload(argument.array, cleanup))
        if isinstance(argument, np.ndarray):
            return bytes(self._upload(argument, cleanup))
        if isinstance(argument, np.generic):
            return argument.tobytes()
        if isinstance(argument, bytes):
            return argument
        return bytes(c_int(argument) if isinstance(argument, int) else ctypes.c_float(argument))

    def _upload(self, array, cleanup):
        assert array.flags.c_contiguous
        address, on_host, size = c_uint64(), c_void_p(array.ctypes.data), c_size_t(array.nbytes)
        self.call("cuMemAlloc_v2", byref(address), size)
        cleanup.callback(self.call, "cuMemFree_v2", address)
        self.call("cuMemcpyHtoD_v2", address, on_host, size)
        cleanup.callback(self.call, "cuMemcpyDtoH_v2", on_host, address, size)
        return address

    def _encode(self, tensor, address):
        def innermost_first(kind, values):
            return (kind * 5)(*reversed(values))

        array = tensor.array
        dtype = array.dtype.name if array.dtype.name in _MAP_TYPES else f"uint{8 * array.itemsize}"
        room = ctypes.create_string_buffer(256)
        aligned = c_void_p((ctypes.addressof(room) + 127) // 128 * 128)
        box = [innermost_first(c_uint32, tensor.box)]
        if tensor.corners:
            box = [*(innermost_first(c_int, corner) for corner in tensor.corners), *tensor.box[::-1]]
        self.call(
            "cuTensorMapEncodeIm2col" if tensor.corners else "cuTensorMapEncodeTiled",
            aligned,
            _MAP_TYPES.index(dtype),
            array.ndim,
            address,
            innermost_first(c_uint64, tensor.shape or array.shape),
            innermost_first(c_uint64, array.strides[:-1]),
            *box,
            innermost_first(c_uint32, tensor.element_strides or [1] * array.ndim),
            [0, 16, 32].index(tensor.interleave),
            [0, 32, 64, 128].index(tensor.swizzle),
            0,
            int(tensor.nan_fill),
        )
        return ctypes.string_at(aligned, 128)


@functools.cache
def emulator(gpu="h100"):
    return Emulator(gpu)


def run(code, *arguments, gpu="h100", **launch):
    """`Emulator.run` on a private emulator of `gpu`."""
    return emulator(gpu).run(code, *arguments, **launch)


@functools.cache
def compile_cuda(source, arch="sm_90a"):
    """The PTX of CUDA source that includes no header, by NVRTC."""
    from cuda.bindings import nvrtc

    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"test.cu", 0, [], [])
    options = [f"--gpu-architecture={arch.replace('sm_', 'compute_')}".encode(), b"--std=c++17"]
    (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
    log = bytes(nvrtc.nvrtcGetProgramLogSize(program)[1])
    nvrtc.nvrtcGetProgramLog(program, log)
    assert status == nvrtc.nvrtcResult.NVRTC_SUCCESS, log.decode()
    ptx = bytes(nvrtc.nvrtcGetPTXSize(program)[1])
    nvrtc.nvrtcGetPTX(program, ptx)
    nvrtc.nvrtcDestroyProgram(program)
    return ptx.rstrip(b"\0").decode()
