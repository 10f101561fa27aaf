import gc

import numpy as np
import pytest

import tilewright as tw
from emulator import cuda
from tests.runtime.support import (
    DLPackArray,
    InterfaceArray,
    K,
    M,
    N,
    address,
    assert_equal,
    device_case,
    full,
    isolated,
)
from tests.runtime.toy import blend


def capture_and_replay(stream, wrap=lambda tensor: tensor):
    source, x, weight = full((M, K), 0), full((M, K), 0), full((N, K), 1)
    out, copy = full((M, N), 0), full((M, N), 0)
    operand = wrap(x)
    with stream.capture() as replay:
        stream.copy(address(x), address(source), 2 * M * K)
        tw.linear(operand, weight, out=out, stream=stream.handle)
        stream.copy(address(copy), address(out), 2 * M * N)
    for value in (1, 2):
        stream.fill(address(source), M * K, value)
        replay()
        assert_equal(stream.read(address(copy), (M, N)), np.full((M, N), value * K, np.float16))


def as_interface(tensor):
    array = InterfaceArray(np.zeros(1, np.float16))
    array.__cuda_array_interface__ = tensor.__cuda_array_interface__
    return array


@pytest.mark.parametrize("blocking", [False, True])
@pytest.mark.parametrize("wrap", [lambda tensor: tensor, DLPackArray, as_interface])
def test_a_graph_replays_on_new_values(blocking, wrap):
    capture_and_replay(cuda.Stream(blocking=blocking), wrap)


def test_fill_add_and_copy_on_a_side_stream_and_then_as_a_graph(stream):
    x, y, total, copy = (full((M, K), 1) for _ in range(4))

    def work():
        stream.fill(address(x), M * K, 2)
        tw.add(x, y, out=total, stream=stream.handle)
        stream.copy(address(copy), address(total), 2 * M * K)

    work()
    assert (stream.read(address(copy), (M, K)) == 3).all()
    with stream.capture() as replay:
        work()
    stream.fill(address(y), M * K, 10)
    replay()
    assert (stream.read(address(copy), (M, K)) == 12).all()


@isolated(gpus="h100:4")
def test_the_very_first_call_may_be_captured():
    capture_and_replay(cuda.Stream(blocking=True))


def test_a_graph_owns_its_workspace(stream, axpy):
    values = np.arange(5000, dtype=np.float32)
    large, out = tw.asarray(values), tw.zeros(8, "float32")
    with stream.capture() as replay:
        blend(large[:8], large[8:16], out=out, config=axpy, stream=stream.handle)
    assert_equal(blend(large, large, config=axpy), 5 * values)
    for _ in range(2):
        stream.fill(address(out), 16, 0)
        replay()
        assert_equal(out, 2 * values[:8] + 3 * values[8:16])


def test_a_captured_call_on_tensors_asks_for_out(stream):
    x, weight, _ = device_case()
    with stream.capture(), pytest.raises(tw.UnsupportedError, match="pass out="):
        tw.linear(x, weight, stream=stream.handle)


@pytest.mark.parametrize("blocking", [False, True])
def test_dropping_a_tensor_neither_breaks_a_capture_nor_leaks(emulator, blocking):
    x, weight, expected = device_case()
    stream, out = cuda.Stream(blocking=blocking), full((M, N), 0)
    gc.collect()
    before, garbage = cuda.free_bytes(), tw.zeros(1 << 22, "uint8")
    with stream.capture() as replay:
        del garbage
        tw.linear(x, weight, out=out, stream=stream.handle)
    replay()
    assert_equal(out, expected)
    tw.zeros(1, "uint8")
    assert cuda.free_bytes() >= before


def test_another_stream_stays_usable_during_a_capture(stream):
    x, weight, expected = device_case(m=21)
    with cuda.Stream(blocking=True).capture():
        result = tw.linear(DLPackArray(x), weight, stream=stream.handle)
    assert_equal(result, expected)
