"""With CuPy on a GPU, and with its stand-in on the emulator."""

import contextlib
import sys

import numpy as np
import pytest

import tilewright as tw
from emulator import cuda
from emulator.api import hooks
from emulator.frameworks import cupy_device
from tests.runtime.support import K, M, N, assert_equal, device_case, linear_case
from tests.runtime.toy import blend


@pytest.fixture
def cupy(monkeypatch):
    if not hooks():
        return pytest.importorskip("cupy")
    monkeypatch.setitem(sys.modules, "cupy", cupy_device)
    return cupy_device


def read(array, handle=0):
    return cuda.Stream(handle=handle).read(array.data.ptr, array.shape, array.dtype)


def test_cupy_in_cupy_out(cupy):
    for seed in range(2):
        x, weight, expected = linear_case(seed=seed)
        result = tw.linear(cupy.asarray(x), cupy.asarray(weight))
        assert type(result) is cupy.ndarray
        assert_equal(read(result), expected)
        assert tw.linear(tw.asarray(-x), cupy.asarray(weight), out=result) is result
        assert_equal(read(result), -expected)


def test_a_channels_last_result(cupy):
    x, weight = (cupy.asarray(np.ones(shape, np.float16)) for shape in ((2, 5, 6, 8), (16, 3, 3, 8)))
    result = tw.conv2d(x.transpose(0, 3, 1, 2), weight.transpose(0, 3, 1, 2))
    assert (result.shape, result.strides) == ((2, 16, 3, 4), (384, 2, 128, 32))
    assert_equal(read(result), np.full(result.shape, 72, np.float16))


@pytest.mark.parametrize("given", [False, True])
def test_a_call_follows_the_current_stream_and_allocates_for_its_own(cupy, given):
    x, weight = (cupy.asarray(np.ones((rows, K), np.float16)) for rows in (M, N))
    cuda.synchronize()
    for value in (2, 3):
        with cupy.cuda.Stream(non_blocking=True) as current:
            chosen = cupy.cuda.Stream(non_blocking=True) if given else current
            cuda.Stream(handle=current.ptr).fill(x.data.ptr, M * K, value)
            result = tw.linear(x, weight, stream=chosen if given else None)
            assert cupy.cuda.get_current_stream().ptr == current.ptr
        assert (read(result, chosen.ptr) == value * K).all()
        assert not hooks() or result.allocated_for == chosen.ptr


def test_a_workspace_comes_from_cupys_allocator(cupy, axpy, monkeypatch):
    values, shapes, empty = np.arange(8, dtype=np.float32), [], cupy.empty
    monkeypatch.setattr(cupy, "empty", lambda shape, dtype: shapes.append(shape) or empty(shape, dtype))
    vector = cupy.asarray(values)
    assert_equal(read(blend(vector, vector, config=axpy)), 5 * values)
    assert shapes == [(8,), (256 + values.nbytes,)]


def test_cupy_consumes_a_result(cupy):
    if hooks():
        pytest.skip("needs CuPy and a GPU")
    x, weight, expected = linear_case()
    result = tw.linear(tw.asarray(x), tw.asarray(weight)).T
    for protocol in (cupy.from_dlpack, cupy.asarray):
        assert_equal(protocol(result).get(), expected.T)


@pytest.mark.parametrize("given", [False, True])
def test_a_graph_keeps_its_workspace_and_its_dropped_results(cupy, given):
    """One query over many keys is split among blocks, which meet in a workspace."""
    q, k, v = (cupy.asarray(np.full((1, rows, 64), 1, np.float16)) for rows in (1, 2048, 2048))
    workspace_bytes, stream = (
        tw.plan(tw.attention, q, k, v).workspace_bytes,
        cupy.cuda.Stream(non_blocking=True),
    )
    raw, chosen = cuda.Stream(handle=stream.ptr), {"stream": stream} if given else {}
    with contextlib.nullcontext() if given else stream, raw.capture() as replay:
        result = tw.add(tw.attention(q, k, v, **chosen), q, **chosen)
    with stream:
        others = [cupy.empty((nbytes // 2,), np.float16) for nbytes in (workspace_bytes, 128)]
    for other in others:
        raw.fill(other.data.ptr, other.shape[0], 7)
    replay()
    assert workspace_bytes and (read(result, stream.ptr) == 2).all()
    assert all((read(other, stream.ptr) == 7).all() for other in others)


def test_a_result_that_cupy_drops_outlasts_the_work_on_its_current_stream(cupy):
    x, weight, expected = device_case()
    copy = cupy.empty(expected.shape, expected.dtype)
    with cupy.cuda.Stream(non_blocking=True) as current:
        result = tw.linear(x, weight)
        source, _ = result.__cuda_array_interface__["data"]
        cuda.Stream(handle=current.ptr).copy(copy.data.ptr, source, expected.nbytes)
    del result
    cuda.legacy_stream().synchronize()
    assert_equal(read(copy, current.ptr), expected)
