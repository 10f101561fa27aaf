"""The handler for XLA's CUDA platform, which cannot start on the emulator. xla_frame.c takes its part."""

import ctypes
import subprocess
from pathlib import Path

import numpy as np
import pytest

import tilewright as tw
from tests.runtime.support import assert_equal, linear_case
from tilewright.runtime._launcher import ffi, lib
from tilewright.runtime.archive import SOURCES
from tilewright.runtime.cuda import driver
from tilewright.runtime.cuda.device import get_device

jax = pytest.importorskip("jax")
twj = pytest.importorskip("tilewright.jax")


def archives_in(jaxpr):
    for equation in jaxpr.eqns:
        yield from (value for name, value in equation.params.get("attributes", ()) if name == "archive")
        for inner in equation.params.values():
            yield from archives_in(inner) if hasattr(inner, "eqns") else ()


def test_it_launches_on_xlas_stream_and_gives_xla_its_errors(tmp_path, emulator):
    includes = f"-I{SOURCES}", f"-I{jax.ffi.include_dir()}"
    source = Path(__file__).with_name("xla_frame.c")
    subprocess.run(["cc", "-shared", "-fPIC", *includes, source, "-o", tmp_path / "xla.so"], check=True)
    xla = ctypes.CDLL(str(tmp_path / "xla.so"))
    xla.call.restype = ctypes.c_char_p

    x, weight, expected = linear_case()
    (archive,) = archives_in(jax.make_jaxpr(twj.linear)(x, weight))
    arrays = tw.asarray(x), tw.asarray(weight), tw.zeros(expected.shape, x.dtype)
    words = np.frombuffer(archive, np.uint64).copy()

    def call(ordinal, nbytes=words.nbytes):
        with get_device(ordinal).current():
            stream = driver.query("cuStreamCreate", "CUstream", 0)
        handler, handle = (
            int(ffi.cast("uintptr_t", one)) for one in (ffi.addressof(lib, "tw_xla_on_gpu"), stream)
        )
        addresses = np.array([one._address for one in arrays], np.uint64)
        arguments = handler, words.ctypes.data, nbytes, addresses.ctypes.data, handle
        return xla.call(*map(ctypes.c_uint64, arguments))

    assert call(1).startswith(b"the GPU is NVIDIA A100")
    assert call(0, nbytes=8) == b"this custom call was not made by tilewright.jax"
    assert not arrays[2].numpy().any()
    assert call(0) is None
    assert_equal(arrays[2], expected)
