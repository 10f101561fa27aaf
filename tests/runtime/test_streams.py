"""The emulator runs a stream's work only when something waits for it, so a missing order is a wrong value."""

import ctypes
import gc
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
from cuda.bindings import driver as cuda_python

import tilewright as tw
from emulator import cuda
from tests.runtime.support import K, M, N, address, assert_equal, device_case, full

SPELLINGS = {
    "handle": lambda handle: handle,
    "numpy": np.uint64,
    "ctypes": ctypes.c_void_p,
    "cuda-python": cuda_python.CUstream,
    "torch.cuda": lambda handle: SimpleNamespace(cuda_stream=handle),
    "torch": lambda handle: SimpleNamespace(native_handle=handle),
    "cupy": lambda handle: SimpleNamespace(ptr=handle),
    "protocol": lambda handle: SimpleNamespace(__cuda_stream__=lambda: (0, handle)),
    "protocol attribute": lambda handle: SimpleNamespace(__cuda_stream__=(0, handle)),
}


def fill_multiply_read(stream, spelled):
    x, weight, out = full((M, K), 0), full((N, K), 1), full((M, N), 0)
    for value in (1, 2):
        stream.fill(address(x), M * K, value)
        tw.linear(x, weight, out=out, stream=spelled)
        assert_equal(stream.read(address(out), (M, N)), np.full((M, N), value * K, np.float16))


@pytest.mark.parametrize("spell", SPELLINGS.values(), ids=SPELLINGS)
def test_a_call_runs_on_the_given_stream(stream, spell):
    fill_multiply_read(stream, spell(stream.handle))


@pytest.mark.parametrize("handle", [None, 0, 1, 2])
def test_the_default_streams(handle):
    fill_multiply_read(cuda.Stream(handle=handle or 1), handle)


@pytest.mark.parametrize("stream", [-1, 3, 1 << 64, True, 1.0, "0", object(), np.zeros(2, int)], ids=type)
def test_what_is_no_stream_is_refused(stream):
    x, weight, _ = device_case()
    with pytest.raises(tw.ShapeError, match="stream must be a CUDA stream"):
        tw.linear(x, weight, stream=stream)


def test_a_call_waits_for_nothing(emulator, stream):
    x, weight, _ = device_case(m=19)
    out = full((19, N), 7)
    for _ in range(2):
        tw.linear(x, weight, out=out)
        tw.linear(x, weight)
    assert (stream.read(address(out), out.shape) == 7).all()


def test_tensors_dropped_at_once_outlive_their_launches(stream):
    x, weight, expected = device_case()
    identity = tw.asarray(np.eye(N, dtype=np.float16))
    result = tw.linear(tw.linear(x, weight, stream=stream.handle), identity, stream=stream.handle)
    del x, weight, identity
    gc.collect()
    cuda.legacy_stream().synchronize()
    assert_equal(stream.read(address(result), (M, N)), expected)


def test_a_repeat_call_with_out_keeps_its_operands_too(stream):
    for seed in range(2):
        (x, weight, expected), out = device_case(seed=seed), full((M, N), 0)
        cuda.synchronize()
        tw.linear(x, weight, out=out, stream=stream.handle)
        del x, weight
        cuda.legacy_stream().synchronize()
        assert_equal(stream.read(address(out), (M, N)), expected)


def test_a_later_call_lets_go_of_tensors_whose_launch_has_run(stream):
    x, weight, _ = device_case()
    cuda.synchronize()
    alive = weakref.ref(tw.linear(x, weight, stream=stream.handle))
    stream.synchronize()
    tw.linear(x, weight, stream=stream.handle)
    assert alive() is None


def test_a_stream_may_be_destroyed_as_soon_as_the_call_returns():
    x, weight, expected = device_case()
    results = []
    for _ in range(3):
        stream = cuda.Stream()
        results.append(tw.linear(x, weight, stream=stream.handle))
        stream.destroy()
    for result in results:
        result.__dlpack__()
        assert_equal(result, expected)
