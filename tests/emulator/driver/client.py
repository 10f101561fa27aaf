"""Small conveniences over cuda-python, a client of the driver API that knows nothing of the emulator."""

import ctypes
import os
import subprocess
import sysconfig
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from cuda.bindings import driver as cu

from emulator.api import LIBRARY, environment, hooks

POISON = 0xFFFFFFFF
NON_BLOCKING = cu.CUstream_flags.CU_STREAM_NON_BLOCKING
PTXAS = {13: "nvidia/cu13/bin/ptxas", 12: "nvidia/cuda_nvcc/bin/ptxas"}


def load_library(**variables):
    """Makes the emulator this process's driver, under the EMULATOR_ variables given."""
    settings = environment(**variables)
    os.environ.clear()
    os.environ.update(settings)
    return ctypes.CDLL(LIBRARY)


def start(**variables):
    """Initialises the emulator, and makes the primary context of device 0 current."""
    load_library(**variables)
    ok(cu.cuInit(0))
    return use_device(0)


def use_device(ordinal):
    context = ok(cu.cuDevicePrimaryCtxRetain(ordinal))
    ok(cu.cuCtxSetCurrent(context))
    return context


def status(reply):
    return reply[0].name.removeprefix("CUDA_").removeprefix("ERROR_")


def ok(reply):
    assert status(reply) == "SUCCESS", status(reply)
    return reply[1] if len(reply) == 2 else reply[1:]


def fails(reply, error, cause=""):
    assert status(reply) == error, status(reply)
    if cause:
        printed = hooks().take_fault()
        assert cause in printed, printed


def in_thread(function):
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function).result()


def new_stream(flags=NON_BLOCKING):
    return ok(cu.cuStreamCreate(flags))


def recorded_event(stream):
    event = ok(cu.cuEventCreate(0))
    ok(cu.cuEventRecord(event, stream))
    return event


def new_word(value=None):
    """Four bytes of device memory."""
    address = int(ok(cu.cuMemAlloc(4)))
    if value is not None:
        ok(cu.cuMemsetD32(address, value, 1))
        ok(cu.cuCtxSynchronize())
    return address


def read(address, count=1, stream=0):
    """Words of device memory, as `stream` sees them."""
    words = np.zeros(count, np.uint32)
    ok(cu.cuMemcpyDtoHAsync(words, address, words.nbytes, stream))
    ok(cu.cuStreamSynchronize(stream))
    return words.tolist()


def ptx(target="sm_80", directives="", body=""):
    """The kernel add(word, amount), in which every thread does *word += amount."""
    return f"""
.version 8.8
.target {target}
.address_size 64
.visible .entry add(.param .u64 word, .param .u32 amount)
{directives}
{{
  .reg .b64 address;
  .reg .b32 value, more;
  {body}
  ld.param.u64 address, [word];
  ld.param.u32 more, [amount];
  ld.global.u32 value, [address];
  add.u32 value, value, more;
  st.global.u32 [address], value;
  ret;
}}
""".encode()


def cubin(target="sm_90a", toolkit=13, flags=("-lineinfo",), **parts):
    with tempfile.TemporaryDirectory() as folder:
        source, output = Path(folder, "add.ptx"), Path(folder, "add.cubin")
        source.write_bytes(ptx(target, **parts))
        ptxas = Path(sysconfig.get_path("purelib"), PTXAS[toolkit])
        subprocess.run([ptxas, *flags, "-arch", target, source, "-o", output], check=True)
        return output.read_bytes()


def load_function(image=None):
    return ok(cu.cuModuleGetFunction(ok(cu.cuModuleLoadData(image or ptx())), b"add"))


def load_kernel(image=None):
    library = ok(cu.cuLibraryLoadData(image or ptx(), [], [], 0, [], [], 0))
    return ok(cu.cuLibraryGetKernel(library, b"add"))


def configure(*, grid=(1, 1, 1), block=(1, 1, 1), cluster=None, shared=0, stream=0):
    config = cu.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = grid
    config.blockDimX, config.blockDimY, config.blockDimZ = block
    config.sharedMemBytes = shared
    config.hStream = stream
    if cluster:
        attribute = cu.CUlaunchAttribute()
        attribute.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        sides = attribute.value.clusterDim
        sides.x, sides.y, sides.z = cluster
        config.attrs, config.numAttrs = [attribute], 1
    return config


def launch(function, word=0, amount=1, **config):
    arguments = ((int(word), amount), (ctypes.c_uint64, ctypes.c_uint32))
    return cu.cuLaunchKernelEx(configure(**config), cu.CUfunction(int(function)), arguments, 0)
