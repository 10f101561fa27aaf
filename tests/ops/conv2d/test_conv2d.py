"""tw.conv2d against a reference that adds up one tap at a time."""

import itertools

import numpy as np
import pytest

import tilewright as tw
from tests.ops.support import Scattered, get, ones, put, rounded, small_integers
from tilewright.measure.case import Case
from tilewright.ops.conv2d.samples import ConvRow

LAST, FIRST = (0, 2, 3, 1), (0, 3, 1, 2)


def convolve(x, weight, stride=(1, 1), padding=(0, 0), dilation=(1, 1)):
    """Each padding is a number, or a pair (before, after)."""
    x = np.pad(x, [(0, 0), (0, 0), *(np.broadcast_to(one, 2) for one in padding)])
    height, width = (x.shape[2 + i] - (weight.shape[2 + i] - 1) * dilation[i] for i in range(2))
    total = 0
    for r, s in np.ndindex(weight.shape[2:]):
        met = x[:, :, r * dilation[0] :, s * dilation[1] :][:, :, : height : stride[0], : width : stride[1]]
        total = total + np.einsum("nchw,oc->nohw", met, weight[:, :, r, s])
    return total


def channels_last(values, device, dtype="float16"):
    return put(np.ascontiguousarray(values.transpose(LAST)), device, dtype).transpose(*FIRST)


def steps_of(plan):
    """What each launch does, such as ["pack", "im2col", "unpack"]."""
    words = ("unpack", "pack", "im2col", "gather", "split_sum", "matmul")
    steps = [next(word for word in words if word in name) for name in plan.kernels]
    return [step for step in steps if step != "split_sum"]


@pytest.mark.parametrize("place", [put, channels_last])
@pytest.mark.parametrize(
    ("channels", "options", "count", "value"),
    [(8, {"dilation": 130}, 4, 24), (8, {"stride": 9}, 30, 24), (3, {}, 262, 9)],
)
def test_geometry_beyond_the_limits_of_tma(device, place, channels, options, count, value):
    x, weight = place(np.ones((1, channels, 1, 264)), device), place(np.ones((1, channels, 1, 3)), device)
    np.testing.assert_array_equal(get(tw.conv2d(x, weight, **options)), np.full((1, 1, 1, count), value))


@pytest.mark.parametrize(
    ("options", "by_tma"),
    [
        ({"stride": (8, 1)}, True),
        ({"stride": (1, 9)}, False),
        ({"padding": (0, 128), "dilation": 2}, True),
        ({"padding": (0, 129), "dilation": 2}, False),
        ({"dilation": (1, 128)}, True),
        ({"dilation": (1, 129)}, False),
        ({"padding": (0, 128), "dilation": (1, 255)}, True),
        ({"padding": (0, 128), "dilation": (1, 256)}, False),
    ],
    ids=str,
)
def test_each_limit_of_tma_from_both_sides(device, options, by_tma):
    rng = np.random.default_rng(0)
    x, weight = small_integers(rng, (1, 8, 3, 131)), small_integers(rng, (8, 8, 2, 2))
    arrays = channels_last(x, device), channels_last(weight, device)
    pairs = {name: np.broadcast_to(value, 2) for name, value in options.items()}
    if by_tma and tw.tma_available(device.ordinal):
        options = options | {"config": tw.Config(tma=True)}
    else:
        with pytest.raises(tw.UnsupportedError, match="tma"):
            tw.conv2d(*arrays, **options, config=tw.Config(tma=True))
    np.testing.assert_array_equal(get(tw.conv2d(*arrays, **options)), convolve(x, weight, **pairs))


@pytest.mark.parametrize("seed", range(4))
def test_any_geometry_and_layout(device, seed):
    rng = np.random.default_rng(seed)

    def pair(*choices):
        return tuple(int(one) for one in rng.choice(choices, 2, replace=False))

    for case in range(10):
        dtype, kind = rng.choice(["float16", "bfloat16"]), ("last", "first", "scattered")[case % 3]
        taps, stride, padding = pair(1, 2, 3, 5), pair(1, 2, 3, 4, 10), pair(0, 1, 2, 6)
        dilation = pair(1, 2, 3) if rng.integers(2) else (1, 1)
        size = [
            max((taps[i] - 1) * dilation[i] + 1 - 2 * padding[i], 1) + int(rng.integers(14)) for i in (0, 1)
        ]
        channels, filters = (int(rng.choice([1, 2, 3, 4, 7, 8, 16, 20, 72])) for _ in range(2))
        x = small_integers(rng, (int(rng.integers(1, 4)), channels, *size))
        weight, bias = small_integers(rng, (filters, channels, *taps)), small_integers(rng, filters)
        expected = np.maximum(convolve(x, weight, stride, padding, dilation) + bias[:, None, None], 0)

        def scattered(values, device, dtype):
            return Scattered(rng, values, device, dtype, tidy=False).tensor

        place = {"last": channels_last, "first": put, "scattered": scattered}[kind]
        out = Scattered(rng, np.full(expected.shape, np.nan), device, dtype, tidy=False) if case % 2 else None
        arrays = place(x, device, dtype), place(weight, device, dtype), scattered(bias, device, dtype)
        options = {"stride": stride, "padding": padding, "dilation": dilation, "out": out and out.tensor}
        # With so few channels, the cost model would mostly choose to gather.
        by_tma = tw.tma_available(device.ordinal) and channels >= 8 and max(stride) <= 8
        result = tw.conv2d(*arrays, **options, activation="relu", config=tw.Config(tma=by_tma or None))
        context = f"{dtype} {kind} {x.shape} {weight.shape} {options}"
        np.testing.assert_array_equal(out.read() if out else get(result), rounded(expected, dtype), context)


@pytest.mark.parametrize(
    ("channels", "taps", "stride"), [(3, 7, 2), (1, 5, 4), (3, 4, 8), (4, 3, 2), (12, 2, 3)]
)
def test_a_nan_reaches_only_the_windows_that_hold_it(device, channels, taps, stride):
    """Loaders read whole chunks, and zeros in a filter would not cancel what else those hold."""
    x, weight = np.ones((1, channels, 9, 24)), np.ones((8, channels, taps, taps))
    x[0, :, 1, ::11] = x[0, 0, 8, 7] = x[0, 0, 0, 12] = np.nan
    result = get(tw.conv2d(channels_last(x, device), channels_last(weight, device), stride=stride))
    np.testing.assert_array_equal(result, convolve(x, weight, (stride, stride)))
    assert 0 < np.isnan(result).mean() < 1


def test_padding_by_name_and_each_form_of_a_pair(device):
    rng = np.random.default_rng(1)
    x, weight = small_integers(rng, (2, 8, 6, 7)), small_integers(rng, (8, 8, 2, 4))
    arrays = put(x, device), put(weight, device)
    for options, meant in (
        ({"padding": "same", "dilation": (2, 1)}, {"padding": (1, (1, 2)), "dilation": (2, 1)}),
        ({"padding": "valid", "stride": [2, 3]}, {"stride": (2, 3)}),
        ({"padding": (1,), "stride": np.int64(2)}, {"padding": (1, 1), "stride": (2, 2)}),
    ):
        np.testing.assert_array_equal(get(tw.conv2d(*arrays, **options)), convolve(x, weight, **meant))


def test_the_result_is_channels_last_if_either_operand_is(device):
    x, weight = np.ones((2, 8, 5, 6)), np.ones((16, 8, 3, 3))
    for places in itertools.product([put, channels_last], repeat=2):
        arrays = places[0](x, device), places[1](weight, device)
        last = channels_last in places
        plan = tw.plan(tw.conv2d, *arrays)
        result, single = plan(*arrays), tw.conv2d(arrays[0][1], arrays[1])
        assert result.strides == ((192, 1, 64, 16) if last else (192, 12, 4, 1))
        assert (single.shape, single.strides) == ((16, 3, 4), result.strides[1:])
        assert (get(result) == 72).all() and (get(single) == 72).all()
        steps = steps_of(plan)
        assert (steps.count("pack"), steps.count("unpack")) == (put in places, not last)


def test_host_arrays_keep_their_layout():
    rng = np.random.default_rng(2)
    x = small_integers(rng, (2, 5, 6, 8)).astype("float16").transpose(FIRST)
    weight = small_integers(rng, (16, 8, 3, 3)).astype("float16")
    result, out = tw.conv2d(x, weight), np.empty((2, 16, 3, 4), "float16")
    assert result.transpose(LAST).flags.c_contiguous
    np.testing.assert_array_equal(result, convolve(x, weight))
    np.testing.assert_array_equal(tw.plan(tw.conv2d, x, weight, out=out)(x, weight, out=out), result)


def test_empty_operands(device):
    for x, weight in (((0, 8, 5, 6), (4, 8, 3, 3)), ((2, 8, 5, 6), (0, 8, 3, 3))):
        arrays = ones(x, device), ones(weight, device)
        assert tw.plan(tw.conv2d, *arrays).kernels == ()
        assert tw.conv2d(*arrays).shape == (x[0], weight[0], 3, 4)
    for taps in (1, 3):
        result = tw.conv2d(
            ones((2, 0, 3, 3), device), ones((4, 0, taps, taps), device), put(np.arange(4), device)
        )
        assert result.shape[:2] == (2, 4) and (get(result) == np.arange(4)[:, None, None]).all()


@pytest.mark.parametrize(
    ("place", "has_bias", "steps"), [(channels_last, True, 1), (put, False, 1), (put, True, 3)]
)
def test_a_filter_of_one_tap_is_a_matmul_where_that_copies_nothing(device, place, has_bias, steps):
    rng = np.random.default_rng(3)
    x, weight, bias = (small_integers(rng, shape) for shape in ((3, 16, 4, 6), (24, 16, 1, 1), 24))
    arrays = place(x, device), place(weight, device), put(bias, device) if has_bias else None
    plan = tw.plan(tw.conv2d, *arrays, activation="relu")
    assert len(steps_of(plan)) == steps and ("matmul" in steps_of(plan)) == (steps == 1)
    expected = np.maximum(convolve(x, weight) + has_bias * bias[:, None, None], 0)
    np.testing.assert_array_equal(get(plan(*arrays)), expected)


def test_patches_are_read_where_they_lie(device):
    rng = np.random.default_rng(4)
    x, weight = small_integers(rng, (3, 3, 32, 48)), small_integers(rng, (16, 3, 16, 16))
    arrays = channels_last(x, device), channels_last(weight, device)
    plan = tw.plan(tw.conv2d, *arrays, stride=16, config=tw.Config(tma=tw.tma_available(device.ordinal)))
    assert steps_of(plan) in (["im2col"], ["gather"])
    np.testing.assert_array_equal(get(plan(*arrays)), convolve(x, weight, (16, 16)))


def test_few_pixels_split_their_windows_among_the_sms(device):
    rng = np.random.default_rng(5)
    x, weight = small_integers(rng, (1, 512, 4, 4)), small_integers(rng, (16, 512, 3, 3))
    arrays = channels_last(x, device), channels_last(weight, device), put(np.arange(16), device)
    plan = tw.plan(tw.conv2d, *arrays, padding=1)
    assert plan.kernels[-1].endswith("split_sum")
    expected = convolve(x, weight, padding=(1, 1)) + np.arange(16)[:, None, None]
    np.testing.assert_array_equal(get(plan(*arrays)), rounded(expected, "float16"))


def test_images_more_than_4_gib_apart(device):
    rng = np.random.default_rng(6)
    x, weight = small_integers(rng, (2, 8, 4, 4)), small_integers(rng, (8, 8, 1, 1))
    room = tw.empty((2, 1 << 22, 4, 16, 8), "float16", device.ordinal)
    far, out = (room[:, index, :, :4].transpose(*FIRST) for index in (0, 1))
    tw.conv2d(put(x, device), put(np.eye(8).reshape(8, 8, 1, 1), device), out=far)
    for tma in {False, tw.tma_available(device.ordinal)}:
        tw.conv2d(far, channels_last(weight, device), out=out, config=tw.Config(tma=tma))
        np.testing.assert_array_equal(get(out), convolve(x, weight))


@pytest.mark.parametrize("layout", ["nhwc", "nchw"])
@pytest.mark.parametrize("taps", [1, 3])
def test_a_workload_row_is_judged_by_its_own_reference(device, layout, taps):
    """As when it is tuned or benchmarked, though a filter of one tap runs on the matmul's kernels."""
    row = ConvRow(layout=layout, batch=2, height=4, width=6, in_channels=8, out_channels=16, filter=taps)
    assert Case(row.call(), device, "integers").attempt(None) == 0
