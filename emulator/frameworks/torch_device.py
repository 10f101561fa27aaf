"""Stands in for torch's CUDA side, which needs the CUDA runtime and so cannot run on the emulator.

The emulator's device addresses are host addresses, so a real CPU tensor can lie over one. Shapes, strides,
views, dtypes and the exchange API are torch's own; the device, the streams and the allocator are ours.
"""

import contextlib
import ctypes
import math
import subprocess
import tempfile
from pathlib import Path
from unittest import mock

import torch

from emulator import cuda
from emulator.api import ROOT

CUDA = torch.device("cuda", 0)
CAPSULE_NAME = b"dlpack_exchange_api"
_host_empty = torch.empty


def _compile_wrapper():
    source, headers = Path(__file__).with_name("as_cuda.c"), ROOT / "pkg/tilewright/runtime/native"
    with tempfile.TemporaryDirectory() as folder:
        flags = ("-shared", "-fPIC", "-O2", "-Wall", "-Wextra", "-Werror", f"-I{headers}")
        subprocess.run(["cc", *flags, source, "-o", f"{folder}/as_cuda.so"], check=True)
        return ctypes.CDLL(f"{folder}/as_cuda.so")


def _wrapped_capsule():
    python = ctypes.PyDLL(None)
    python.PyCapsule_GetPointer.restype = _wrapper.wrap.restype = ctypes.c_void_p
    python.PyCapsule_New.restype = ctypes.py_object
    api = python.PyCapsule_GetPointer(ctypes.py_object(torch.Tensor.__dlpack_c_exchange_api__), CAPSULE_NAME)
    return python.PyCapsule_New(ctypes.c_void_p(_wrapper.wrap(ctypes.c_void_p(api))), CAPSULE_NAME, None)


_wrapper = _compile_wrapper()
_current = ctypes.c_uint64.in_dll(_wrapper, "current_stream")


class CudaTensor(torch.Tensor):
    """As with nn.Parameter, its views are plain tensors: `as_subclass` makes them its kind again."""

    __torch_function__ = torch._C._disabled_torch_function_impl
    __dlpack_c_exchange_api__ = _wrapped_capsule()
    device = CUDA


class OldCudaTensor(CudaTensor):
    """From before torch had the exchange API."""

    __dlpack_c_exchange_api__ = None


class Stream:
    def __init__(self, handle=None, device=0):
        self.stream_id = self.cuda_stream = cuda.Stream().handle if handle is None else handle


def current_stream(device):
    return Stream(_current.value)


def set_stream(stream):
    _current.value = stream.cuda_stream


@contextlib.contextmanager
def use_stream(stream):
    before = current_stream(0)
    set_stream(stream)
    try:
        yield
    finally:
        set_stream(before)


def empty(shape, *, dtype, device=None):
    if device != CUDA:
        return _host_empty(shape, dtype=dtype, device=device)
    size = math.prod(shape)
    nbytes = max(size, 1) * dtype.itemsize
    memory = (ctypes.c_char * nbytes).from_address(cuda.allocate(nbytes))
    tensor = torch.frombuffer(memory, dtype=dtype)[:size].view(shape).as_subclass(CudaTensor)
    tensor.allocated_for = _current.value
    return tensor


@contextlib.contextmanager
def installed():
    streams = {
        "Stream": Stream,
        "ExternalStream": Stream,
        "stream": use_stream,
        "set_stream": set_stream,
        "current_stream": current_stream,
        "current_device": lambda: 0,
        "is_initialized": lambda: True,
        "default_stream": lambda device: Stream(0),
    }
    with mock.patch.object(torch, "empty", empty), mock.patch.multiple(torch.cuda, **streams):
        yield
