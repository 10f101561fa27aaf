"""tw.Tensor.reshape and copy_from."""

import numpy as np
import pytest

import tilewright as tw
from tests.runtime.support import InterfaceArray, address, assert_equal


def random_views(rng):
    """A buffer, and the same view of it on the host and on the GPU."""
    host = rng.integers(99, size=rng.choice([1, 2, 3, 4, 6], rng.integers(5))).astype("int32")
    steps = (*(slice(None, None, step) for step in rng.choice([1, 1, 1, 2, -1], host.ndim)), ...)
    axes = [int(axis) for axis in (rng.permutation if rng.random() < 0.4 else np.arange)(host.ndim)]
    buffer = tw.asarray(host)
    return host, buffer, host[steps].transpose(axes), buffer[steps].transpose(axes)


def test_reshape_is_a_view_exactly_where_numpys_is():
    rng, refused = np.random.default_rng(0), 0
    for _ in range(300):
        *_, host, tensor = random_views(rng)
        shape, left = [], host.size
        while left > 1 or rng.random() < 0.3:
            shape.append(int(rng.choice([size for size in range(1, left + 1) if left % size == 0])))
            left //= shape[-1]
        if np.shares_memory(host, expected := host.reshape(shape)):
            assert_equal(tensor.reshape(shape).numpy(), expected)
        else:
            refused += 1
            with pytest.raises(tw.ShapeError, match="never copies"):
                tensor.reshape(*shape)
    assert 30 < refused < 270


def test_reshape_infers_one_size():
    assert tw.zeros((4, 6), "int32")[:, :4].reshape(4, -1, 2).strides == (6, 2, 1)
    assert tw.zeros((0, 6), "int32").reshape(-1, 2, 3).shape == (0, 2, 3)


@pytest.mark.parametrize("shape", [(5,), (-1, -1), (-2, -3), (4, -1), (0, -1), (2.0, 3), ()], ids=str)
def test_reshape_refuses(shape):
    with pytest.raises(tw.ShapeError, match="shape is"):
        tw.zeros(6, "int32").reshape(*shape)


def test_copy_from_writes_any_view_and_nothing_else():
    rng = np.random.default_rng(1)
    for _ in range(100):
        host, buffer, view, tensor = random_views(rng)
        view[...] = values = rng.integers(100, 200, view.shape)
        tensor.copy_from(values)
        assert_equal(buffer, host)


def test_copy_from_is_ordered_on_its_stream_and_has_taken_the_values_when_it_returns(stream):
    x, sums, host = tw.zeros(8, "bfloat16"), tw.zeros((3, 8), "bfloat16"), np.zeros(8, "bfloat16")
    for step in range(3):
        host[:] = step
        x.copy_from(host, stream=stream.handle)
        tw.add(x, x, out=sums[step], stream=stream.handle)
    host[:] = 9
    assert sums.numpy()[:, 0].tolist() == [0, 2, 4]


def test_a_tensor_that_is_dropped_outlives_its_copy(stream):
    tensor = tw.zeros(8, "float16")
    tensor.copy_from(np.ones(8), stream=stream.handle)
    place = address(tensor)
    del tensor
    tw.zeros(8, "float16")
    assert stream.read(place, (8,)).tolist() == [1] * 8


def test_copy_from_refuses(stream):
    tensor, read_only = tw.zeros(2, "int32"), tw.asarray(InterfaceArray(np.zeros(2), read_only=True))
    for target, values, message in (
        (tensor, [1, 2, 3], r"host_array is \(3,\); it must be \(2,\)"),
        (tensor, tensor, "host_array is not an array of numbers .*on a GPU"),
        (tensor, [1, 1 << 40], "host_array is not an array of numbers"),
        (read_only, [1, 2], "read-only"),
        (tw.zeros(1 << 18, "uint8")[::2], np.zeros(1 << 17), "131072 runs.*the limit is 65536"),
    ):
        with pytest.raises(tw.Error, match=message):
            target.copy_from(values)
    with stream.capture(), pytest.raises(tw.UnsupportedError, match="before each replay"):
        tensor.copy_from([1, 2], stream=stream.handle)
