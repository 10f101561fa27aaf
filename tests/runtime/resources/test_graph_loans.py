"""A graph keeps alive the arrays that Tilewright answers for, and no capture is ended by our own work."""

import gc
import time
import weakref

import numpy as np
import pytest

import tilewright as tw
from emulator import cuda
from tests.runtime.support import DLPackArray, K, M, N, address, assert_equal, device_case, full
from tilewright.measure.timing import Stream
from tilewright.runtime.cuda.device import get_device


class Producer(DLPackArray):
    """As JAX does, it makes each consumer wait for a stream that is none of the caller's."""

    def __dlpack__(self, *, stream=None, max_version=None):
        if stream != -1:
            get_device(0).resources.order(cuda.Stream().handle, stream)
        return super().__dlpack__(stream=-1, max_version=max_version)


def test_a_graph_holds_its_tensors_until_it_is_destroyed():
    (x, weight, expected), out = device_case(), full((M, N), 0)
    operands, alive = [x, weight], weakref.ref(x)
    del x, weight
    with get_device(0).current():
        stream = Stream()
        graph = stream.capture(lambda: tw.linear(*operands, out=out, stream=stream.handle))
        operands.clear()
        gc.collect()
        full((M, K), 7).numpy()
        graph.replay()
        assert_equal(out, expected)
        assert alive() is not None
        graph.close()
    # The driver reports the graph's end from a thread of its own.
    deadline = time.monotonic() + 60
    while alive() is not None and time.monotonic() < deadline:
        out.numpy()
    assert alive() is None


@pytest.mark.parametrize("blocking", [False, True])
def test_a_producer_is_asked_for_no_wait_inside_a_capture(blocking):
    x, weight, out = full((M, K), 0), full((N, K), 1), full((M, N), 0)
    stream = cuda.Stream(blocking=blocking)
    with stream.capture() as replay:
        tw.linear(Producer(x), weight, out=out, stream=stream.handle)
    stream.fill(address(x), M * K, 2)
    replay()
    assert_equal(out, np.full((M, N), 2 * K, np.float16))


def test_what_needs_the_default_stream_is_refused_while_a_capture_bars_it():
    (x, weight, expected), out = device_case(), full((M, N), 0)
    stream = cuda.Stream(blocking=True)
    with stream.capture() as replay:
        for call in (lambda: tw.zeros(1, "uint8"), lambda: tw.asarray([1.0]), lambda: tw.linear(x, weight)):
            with pytest.raises(tw.UnsupportedError, match="bars the default stream"):
                call()
        with pytest.raises(tw.UnsupportedError, match="pass the captured stream as stream="):
            tw.linear(Producer(x), weight, out=out)
        tw.linear(tw.asarray(Producer(x)), weight, out=out, stream=stream.handle)
    replay()
    assert_equal(out, expected)
