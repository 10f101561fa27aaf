import copy
import gc
import pickle
import random

import ml_dtypes
import numpy as np
import pytest

import tilewright as tw
from emulator import cuda
from tests.runtime.support import address, assert_equal, integers
from tilewright.dtypes import DTYPES


def random_item(rng, size):
    def bound():
        return rng.choice([None, rng.randint(-size - 2, size + 2)])

    if size and rng.random() < 0.25:
        return rng.choice([int, np.int64])(rng.randrange(-size, size))
    return slice(bound(), bound(), rng.choice([None, None, 2, 3, -1, -2]))


def random_index(rng, shape):
    items = [random_item(rng, size) for size in shape]
    first, last = sorted(rng.randint(0, len(shape)) for _ in range(2))
    items[first:last] = [...]
    if rng.random() < 0.3:
        items.insert(rng.randint(0, len(items)), None)
    return tuple(items)


@pytest.mark.parametrize("seed", range(8))
def test_views_agree_with_numpy(seed):
    rng = random.Random(seed)
    for _ in range(30):
        shape = [rng.randint(1, 7) for _ in range(rng.randint(0, 4))]
        base = np.arange(np.prod(shape), dtype=rng.choice(["i2", "f4", "i8"])).reshape(shape)
        expected, whole = base, tw.asarray(base)
        view = whole
        for _ in range(3):
            index = random_index(rng, expected.shape)
            expected, view = expected[index], view[index]
            axes = rng.sample(range(expected.ndim), expected.ndim)
            expected, view = expected.transpose(*axes), view.transpose(*axes)

            assert_equal(view, expected)
            if expected.size:
                assert address(view) - address(whole) == expected.ctypes.data - base.ctypes.data
                for size, ours, theirs in zip(view.shape, view.strides, expected.strides, strict=True):
                    assert size == 1 or ours * base.itemsize == theirs


def test_describes_itself():
    tensor = tw.zeros((2, 3, 4), "bfloat16")
    assert (tensor.shape, tensor.strides, tensor.dtype) == ((2, 3, 4), (12, 4, 1), "bfloat16")
    assert (tensor.ndim, len(tensor), tensor.device) == (3, 2, 0)
    assert (tensor.T.strides, tensor.mT.strides) == ((1, 4, 12), (12, 1, 4))
    assert tensor.transpose((1, -1, 0)).shape == (3, 4, 2)
    assert [row.shape for row in tensor] == [(3, 4)] * 2
    assert tensor[:: 1 << 70].shape == (1, 3, 4)
    assert "bfloat16 (2, 3, 4)" in repr(tensor)


@pytest.mark.parametrize(
    "index", [2, -3, (0, 0, 0), (..., ...), [0], True, np.True_, 1.0, np.array([0]), "a"], ids=repr
)
def test_refuses_what_is_no_basic_index(index):
    with pytest.raises(IndexError):
        tw.zeros((2, 3), "float16")[index]


@pytest.mark.parametrize("axes", [(0,), (0, 0), (0, 2), (0, -3)])
def test_refuses_what_is_no_order_of_axes(axes):
    with pytest.raises(tw.ShapeError, match="not an order"):
        tw.zeros((2, 3), "float16").transpose(*axes)


@pytest.mark.parametrize("dtype", [dtype.name for dtype in DTYPES])
def test_every_dtype_makes_the_round_trip(dtype):
    values = np.arange(1, 7).reshape(2, 3).astype(dtype)
    assert tw.asarray(values).dtype == dtype
    assert_equal(tw.asarray(values), values)
    assert_equal(tw.zeros((2, 3), dtype), np.zeros((2, 3), dtype))


@pytest.mark.parametrize("spelling", ["bfloat16", ml_dtypes.bfloat16, np.dtype(ml_dtypes.bfloat16)], ids=repr)
def test_asarray_converts_host_data(spelling):
    assert_equal(tw.asarray([[1, 2.5]], spelling), np.array([[1, 2.5]], ml_dtypes.bfloat16))


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.T,
        lambda x: x[::-1, 1::2],
        lambda x: np.broadcast_to(x[0], (3, 6)),
        lambda x: x.astype(">f4"),
        lambda x: x[:0],
        lambda x: x[1, 2],
    ],
)
def test_asarray_copies_any_host_view(view):
    values = view(integers((4, 6), "float32"))
    assert_equal(tw.asarray(values), np.asarray(values, np.float32))


def test_asarray_keeps_a_transposed_weight_transposed():
    assert tw.asarray(integers((4, 6)).T).strides == (1, 6)


def test_asarray_of_a_tensor_is_that_tensor():
    tensor = tw.zeros(3, "float16")
    assert tw.asarray(tensor) is tw.asarray(tensor, "float16") is tensor
    with pytest.raises(tw.UnsupportedError, match="only host data is converted"):
        tw.asarray(tensor, "float32")


def test_a_new_tensor_is_ready_for_any_stream(stream):
    values = integers((8, 8))
    uploaded, zeros = tw.asarray(values), tw.zeros((8, 8), "float16")
    assert_equal(stream.read(address(zeros), (8, 8)), np.zeros_like(values))
    assert_equal(stream.read(address(uploaded), (8, 8)), values)


@pytest.mark.parametrize(
    ("make", "error", "words"),
    [
        (lambda: tw.empty((2, -1), "float16"), tw.ShapeError, "negative"),
        (lambda: tw.empty((2.0, 1), "float16"), tw.ShapeError, "integer"),
        (lambda: tw.empty((1 << 40, 1 << 40), "float16"), tw.ShapeError, "more than any GPU"),
        (lambda: tw.empty((0, 1 << 70), "float16"), tw.ShapeError, "more than any GPU"),
        (lambda: tw.empty(1 << 45, "float16"), tw.DriverError, "OUT_OF_MEMORY"),
        (lambda: tw.empty(1, "complex64"), tw.UnsupportedError, "complex64"),
        (lambda: tw.empty(1, "float16", device=99), tw.ShapeError, "device=99 does not exist"),
        (lambda: tw.empty(1, "float16", device="cuda"), tw.ShapeError, "GPU's number"),
        (lambda: tw.asarray([[1], [2, 3]]), tw.ShapeError, "not an array of numbers"),
        (lambda: tw.asarray(["text"]), tw.UnsupportedError, "dtype"),
        (lambda: tw.asarray(np.ma.masked_array([1.0], [True])), tw.ShapeError, "masked"),
        (lambda: tw.Tensor([1.0]), tw.ShapeError, "tw.asarray"),
    ],
)
def test_constructors_explain_a_bad_argument(make, error, words):
    with pytest.raises(error, match=words):
        make()


@pytest.mark.parametrize("implicit_copy", [np.asarray, pickle.dumps, copy.copy, copy.deepcopy])
def test_is_never_copied_unasked(implicit_copy):
    with pytest.raises(TypeError, match=r"\.numpy\(\)"):
        implicit_copy(tw.zeros((2, 2), "float16"))


def test_reads_rows_that_lie_gigabytes_apart(stream):
    wide = tw.empty((3, 1 << 30), "float16")
    for row in range(3):
        stream.fill(address(wide[row]), 4, row)
    assert_equal(wide[::-1, :4], np.repeat(np.float16([[2], [1], [0]]), 4, axis=1))


def test_memory_lives_as_long_as_any_view(emulator):
    gc.collect()
    before = cuda.free_bytes()
    view = tw.zeros((1024, 1024), "float32")[5:, ::2]
    assert before - cuda.free_bytes() >= 4 << 20
    assert not view.numpy().any()
    del view
    assert cuda.free_bytes() >= before
