"""What every op shares: host arrays, errors, the cache of signatures, threads."""

import gc
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tilewright as tw
from emulator import cuda
from tests.runtime.support import (
    DLPackArray,
    K,
    M,
    N,
    address,
    assert_equal,
    device_case,
    integers,
    isolated,
    linear_case,
)
from tilewright.ops.matmul import LINEAR
from tilewright.runtime import dispatch, plan_cache

DEFAULT_OPTIONS = (None, None, "strict", None)


class CountingLinear(dispatch.Dispatcher):
    """tw.linear with a cache of its own, which counts how often it plans."""

    def __init__(self):
        super().__init__(LINEAR)
        self.planned = 0

    def _plan(self, *arguments):
        self.planned += 1
        return super()._plan(*arguments)

    def __call__(self, x, weight):
        return self.run((x, weight, None, None), DEFAULT_OPTIONS, None, None)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_numpy_in_numpy_out(dtype):
    x, weight, expected = linear_case(dtype=dtype)
    result = tw.linear(x, weight)
    assert type(result) is np.ndarray
    assert_equal(result, expected)
    assert_equal(tw.matmul(x[::-1], weight.T), expected[::-1])


def test_a_host_call_may_name_a_stream(stream):
    x, weight, expected = linear_case()
    assert_equal(tw.linear(x, weight, stream=stream.handle), expected)


def test_an_empty_result_launches_nothing(emulator):
    x, weight, _ = device_case()
    assert tw.linear(x[:0], weight).numpy().shape == (0, N)
    assert tw.linear(x.numpy(), weight.numpy()[:0]).shape == (M, 0)
    assert emulator.take_launches() == []


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"x": integers((M, K))}, "x is on the host and weight is on device 0"),
        ({"out": integers((M, N))}, "x is on device 0 and out is on the host"),
        ({"weight": [[1.0]]}, "weight is a list"),
        ({"x": None}, "x is a NoneType"),
        ({"x": 2}, "x is the number 2; it must be an array, such as tw.asarray"),
        ({"config": "fast"}, "config must be a tw.Config or None, not 'fast'"),
        ({"activation": ["relu"]}, r"activation is \['relu'\]"),
        ({"stream": "default"}, "stream must be"),
    ],
)
def test_a_bad_argument_is_named_and_nothing_is_launched(emulator, change, words):
    x, weight, _ = device_case()
    with pytest.raises(tw.ShapeError, match=words) as caught:
        tw.linear(**{"x": x, "weight": weight, **change})
    assert caught.value.__context__ is None
    assert emulator.take_launches() == []


def test_errors_form_one_family():
    assert all(issubclass(error, tw.Error) for error in (tw.ShapeError, tw.UnsupportedError, tw.DriverError))
    assert issubclass(tw.ShapeError, ValueError)


@pytest.mark.parametrize("wrap", [lambda tensor: tensor, DLPackArray], ids=["tensor", "dlpack"])
def test_a_signature_is_planned_once_for_any_addresses(wrap):
    linear = CountingLinear()
    for seed in range(3):
        x, weight, expected = device_case(seed=seed)
        assert_equal(linear(wrap(x), wrap(weight)), expected)
    assert linear.planned == 1


@pytest.mark.parametrize("wrap", [lambda tensor: tensor, DLPackArray], ids=["tensor", "dlpack"])
def test_shape_strides_and_dtype_are_all_part_of_the_signature(wrap):
    linear = CountingLinear()
    for dtype in ("float16", "bfloat16"):
        x, weight, expected = device_case(dtype=dtype)
        for rows in (slice(12), slice(None, None, 2), slice(13)):
            assert_equal(linear(wrap(x[rows]), wrap(weight)), expected[rows])
    assert linear.planned == 6


def test_the_cache_is_bounded(monkeypatch):
    monkeypatch.setattr(plan_cache, "CACHED_SIGNATURES", 3)
    linear, (x, weight, expected) = CountingLinear(), device_case()
    for rows, planned in ((1, 1), (2, 2), (3, 3), (1, 3), (4, 4), (4, 4), (1, 5)):
        assert_equal(linear(x[:rows], weight), expected[:rows])
        assert linear.planned == planned


def test_the_cache_holds_no_array():
    x, weight, _ = device_case(m=17)
    alive = [weakref.ref(array) for array in (x, weight, tw.linear(x, weight))]
    del x, weight
    gc.collect()
    assert [array() for array in alive] == [None] * 3


def test_repeat_calls_leak_no_reference():
    x, weight, _ = device_case()
    out = tw.linear(x, weight)
    before = [sys.getrefcount(array) for array in (x, weight, out)]
    for _ in range(5):
        assert tw.linear(x, weight, out=out) is out
        tw.linear(x, weight)
    assert [sys.getrefcount(array) for array in (x, weight, out)] == before


def test_a_repeat_call_with_out_gives_its_further_results():
    q, out = tw.zeros((4, 64), "float16"), tw.empty((4, 64), "float16")
    for _ in range(2):
        result, lse = tw.attention(q, q, q, out=out, return_lse=True)
        assert result is out and lse.numpy() == pytest.approx(np.log([4] * 4))


def test_a_new_thread_needs_no_context_and_is_left_without_one():
    def work():
        x, weight, expected = device_case()
        assert_equal(tw.linear(x, weight), expected)
        return cuda.current_context()

    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(work).result() is None


@isolated(gpus="h100:4")
def test_threads_race_through_first_use_and_a_churning_cache():
    plan_cache.CACHED_SIGNATURES = 2
    sys.setswitchinterval(1e-5)

    def work(seed):
        x, weight, expected = device_case(seed=seed)
        stream = cuda.Stream()
        for rows in [1, 2, 3, 4] * 3:
            result = tw.linear(x[:rows], weight, stream=stream.handle)
            assert_equal(stream.read(address(result), (rows, N)), expected[:rows])

    with ThreadPoolExecutor(6) as threads:
        list(threads.map(work, range(6)))
