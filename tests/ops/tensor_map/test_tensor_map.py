"""TensorMap.load and TensorMap.store against NumPy's slicing."""

import gc
import itertools
import weakref

import ml_dtypes
import numpy as np
import pytest

import tilewright as tw
from gpu_check import SKIPPED_STATUS, map_probes
from tilewright.core import map_rules

SWIZZLES = (None, 32, 64, 128)
DTYPES = (np.uint8, np.float16, ml_dtypes.bfloat16, np.float32, np.int32, np.float64)
FLOATS = DTYPES[1:4] + DTYPES[5:]


@pytest.fixture
def put(device):
    if not tw.tma_available(device.ordinal):
        pytest.skip("no TMA")
    return lambda values: tw.asarray(values, device=device.ordinal)


def drawn(rng, shape, dtype):
    return rng.integers(1, 256, shape).astype(np.float32).astype(dtype)


def assert_same(tensor, expected):
    assert (tensor.shape, tensor.dtype) == (expected.shape, expected.dtype.name)
    np.testing.assert_array_equal(tensor.numpy().astype(np.float64), expected.astype(np.float64))


def take(values, indices, fill="zero"):
    """values[indices], for index arrays that may point outside."""
    padded = np.pad(values, [(0, 1)] * values.ndim, constant_values=np.nan if fill == "nan" else 0)
    axes = zip(indices, values.shape, strict=True)
    return padded[tuple(np.where((index >= 0) & (index < size), index, -1) for index, size in axes)]


def assert_loads_and_stores(put, rng, whole, view, box, steps, group=None, **options):
    """Around every edge of `whole[view]`. Nothing else of `whole` may change."""
    fill, unit = options.get("fill"), group or 16 // whole.itemsize
    device_whole, values = put(whole), whole[view]
    tensor_map = tw.TensorMap.tiled(device_whole[view], box, element_strides=steps, **options)
    units = [*[1] * (len(box) - 1), unit]
    last = [(size - 1) // unit * unit for size, unit in zip(values.shape, units, strict=True)]
    anywhere = [rng.integers(end // unit + 2) * unit for end, unit in zip(last, units, strict=True)]
    for corner in ([0] * len(box), last, anywhere, np.negative(units)):
        lattice = [
            np.arange(0, side, step) + first for first, side, step in zip(corner, box, steps, strict=True)
        ]
        if group:
            lattice[-1] = corner[-1] + np.arange(box[-1]).reshape(-1, group)[:: steps[-1]].ravel()
        assert_same(tensor_map.load(corner), take(values, np.ix_(*lattice), fill))
        if min(corner) < 0:
            continue
        tile = drawn(rng, [len(axis) for axis in lattice], whole.dtype)
        tensor_map.store(put(tile), corner)
        inside = [axis[axis < size] for axis, size in zip(lattice, values.shape, strict=True)]
        values[np.ix_(*inside)] = tile[tuple(slice(len(axis)) for axis in inside)]
        assert_same(device_whole, whole)


@pytest.mark.parametrize("swizzle", SWIZZLES)
@pytest.mark.parametrize("rank", range(1, 6))
def test_tiled(put, rank, swizzle):
    rng = np.random.default_rng([rank, swizzle or 0])
    for index, dtype in enumerate(rng.permutation(DTYPES)[:3]):
        unit, chunks = 16 // np.dtype(dtype).itemsize, (swizzle or 80) // 16
        shape = (*rng.integers(1, 24 // rank, rank - 1), rng.integers(1, 2 * chunks * unit))
        whole = drawn(rng, (*np.add(shape[:-1], 1).astype(int), shape[-1] // unit * unit + 2 * unit), dtype)
        # The first box fills its swizzle and skips nothing.
        box = (
            *rng.integers(1, 24 // rank, rank - 1),
            (rng.integers(1, chunks + 1) if index else chunks) * unit,
        )
        steps = (*rng.integers(1, 2 + index, rank - 1), 1)
        fill = "nan" if dtype in FLOATS and index != 1 else "zero"
        assert_loads_and_stores(
            put, rng, whole, tuple(map(slice, shape)), box, steps, swizzle=swizzle, fill=fill
        )


@pytest.mark.parametrize("step", range(1, 9))
def test_every_element_stride(put, step):
    rng = np.random.default_rng(step)
    assert_loads_and_stores(
        put, rng, drawn(rng, (30, 8), np.float32), ..., (17, 4), (step, 1), l2_prefetch=128
    )


@pytest.mark.parametrize("rank", [3, 4, 5])
@pytest.mark.parametrize(("interleave", "swizzle"), [(16, None), (32, 32)])
def test_interleaved(put, rank, interleave, swizzle):
    rng, group = np.random.default_rng(rank), interleave // 2
    whole = drawn(rng, (3, 2, *[4] * (rank - 3), 9 * group), np.float16)
    box, steps = (2, 1, *[3] * (rank - 3), 5 * group), (*[1] * (rank - 1), rank - 2)
    options = {"interleave": interleave, "swizzle": swizzle, "fill": "nan"}
    assert_loads_and_stores(put, rng, whole, np.s_[..., : 7 * group], box, steps, group, **options)


def test_a_row_that_ends_within_16_bytes_at_the_end_of_its_allocation(put):
    rng = np.random.default_rng(0)
    for size in (3, 11):
        assert_loads_and_stores(put, rng, drawn(rng, size, np.float16), ..., (16,), (1,))


def test_a_tile_may_have_any_strides_and_alignment(put):
    values = drawn(np.random.default_rng(0), (17, 9), np.float16)
    x = put(np.zeros((4, 8), np.float16))
    tw.TensorMap.tiled(x, (4, 8), swizzle=32).store(put(values)[15::-2, 1:5].T, (0, 0))
    assert_same(x, values[15::-2, 1:5].T)


def test_a_box_as_large_as_shared_memory(put, device):
    values = drawn(np.random.default_rng(0), (device.gpu.shared_bytes // 1024 - 1, 256), np.float32)
    assert_same(tw.TensorMap.tiled(put(values), values.shape).load((0, 0)), values)


def test_an_axis_of_one_element_may_have_any_stride(put):
    values = drawn(np.random.default_rng(0), (3, 9), np.float16)
    assert_same(tw.TensorMap.tiled(put(values)[None, :1], (1, 1, 8)).load((0, 0, 0)), values[None, :1, :8])


def filter_bases(shape, lower, upper, steps):
    """All of them in order, as [N, *image] coordinates, and on through as many images as any box needs."""
    axes = (
        range(low, size + up, step) for size, low, up, step in zip(shape, lower, upper, steps, strict=True)
    )
    return np.array(list(itertools.islice(itertools.product(range(999), *axes), 999)))


@pytest.mark.parametrize("swizzle", SWIZZLES)
@pytest.mark.parametrize("axes", [1, 2, 3])
def test_im2col(put, axes, swizzle):
    rng = np.random.default_rng([axes, swizzle or 0])
    for fill, channels in (("zero", (swizzle or 48) // 2), ("nan", 8)):
        image = rng.permutation([5, 6, 8])[:axes]
        lower, upper, steps, tap = (rng.integers(*span, axes) for span in ((-3, 2), (-3, 2), (1, 4), (0, 4)))
        values = drawn(rng, (2, *image, 24), np.float16)
        options = {"element_strides": (1, *steps, 1), "swizzle": swizzle, "fill": fill}
        tensor_map = tw.TensorMap.im2col(
            put(values), lower=lower, upper=upper, channels=channels, pixels=70, **options
        )
        bases = filter_bases(image, lower, upper, steps)
        for first, channel in ((0, 0), (rng.integers(40), 16)):
            pixels = bases[first : first + 70] + np.array([0, *tap])
            expected = take(values, [*pixels.T[:, :, None], channel + np.arange(channels)], fill)
            assert_same(tensor_map.load((*bases[first], channel), tap), expected)


def test_im2col_makes_a_convolution(put):
    rng = np.random.default_rng(0)
    x, weight = drawn(rng, (1, 4, 7, 4), np.float32), drawn(rng, (3, 2, 4), np.float32)
    tensor_map = tw.TensorMap.im2col(put(x), lower=(-1, 0), upper=(-1, -1), channels=4, pixels=24)
    found = sum(tensor_map.load((0, -1, 0, 0), tap).numpy() @ weight[tap] for tap in np.ndindex(3, 2))
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(x[0], [(1, 1), (0, 0), (0, 0)]), weight.shape)
    np.testing.assert_array_equal(found, (windows * weight).sum(axis=(2, 3, 4, 5)).ravel())


@pytest.mark.parametrize(("interleave", "swizzle"), [(16, None), (32, 32)])
def test_interleaved_im2col_is_that_of_one_group(put, interleave, swizzle):
    group = interleave // 2
    values = drawn(np.random.default_rng(0), (2, 3, 4, 5, group), np.float16)
    options = {
        "lower": (-1, -2),
        "upper": (0, -1),
        "channels": group,
        "pixels": 30,
        "element_strides": (1, 1, 1, 2),
    }
    grouped = tw.TensorMap.im2col(
        put(values.reshape(2, 3, 4, -1)), interleave=interleave, swizzle=swizzle, **options
    )
    pixels = filter_bases((4, 5), (-1, -2), (0, -1), (1, 2))[2:32] + np.array([0, 1, 2])
    expected = take(values[:, 1], [*pixels.T[:, :, None], np.arange(group)])
    assert_same(grouped.load((0, 1, -1, 2 * group), (1, 2)), expected)


@pytest.mark.parametrize("rank", [3, 4, 5])
@pytest.mark.parametrize(("mode", "pixels", "ends"), [("w", 50, [50]), ("w128", 128, [32, 64, 96, 128])])
def test_im2col_wide(put, device, rank, mode, pixels, ends):
    values = drawn(np.random.default_rng(rank), (5, *[3] * (rank - 3), 41, 32), np.float16)
    row, step, swizzle = [1] * (rank - 3), rank - 2, 64 if rank == 4 else 128
    options = {
        "channels": 32,
        "pixels": pixels,
        "mode": mode,
        "element_strides": (1, *row, step, 1),
        "swizzle": swizzle,
    }
    if device.gpu.capability[0] not in {"w": (10, 11, 12), "w128": (10, 11)}[mode]:
        with pytest.raises(tw.UnsupportedError, match=r"compute capability .* wide im2col maps .*need 10"):
            tw.TensorMap.im2col_wide(put(values), lower=-1, upper=-2, **options)
        return
    tensor_map = tw.TensorMap.im2col_wide(put(values), lower=-1, upper=-2, **options)
    bases = filter_bases([41], [-1], [-2], [step])[3:]
    for halo, shift in ((0, 0), (3, 2)):
        images, widths = bases[[*range(pixels), *np.add.outer(range(halo), ends).ravel().astype(int)]].T[
            :, :, None
        ]
        expected = take(values[(slice(None), *row)], [images, widths + shift, np.arange(32)])
        assert_same(tensor_map.load((0, *row, bases[0, 1], 0), (halo, shift)), expected)


def test_a_map_describes_its_array_and_keeps_it_alive(put):
    x = put(np.ones((6, 4, 16), np.float16))[::2, :, :8]
    tensor_map, held = tw.TensorMap.tiled(x, (1, 2, 8)), weakref.ref(x)
    assert tensor_map.array is x
    assert (tensor_map.shape, tensor_map.strides, tensor_map.rank) == ((3, 4, 8), (128, 16, 1), 3)
    del x
    gc.collect()
    assert tensor_map.load((2, 0, 0)).numpy().sum() == 16
    del tensor_map
    assert held() is None


def test_each_option_reaches_the_128_bytes(put):
    x = put(np.ones((4, 4, 16), np.float16))
    options = [{}, {"swizzle": 32}, {"fill": "nan"}, {"interleave": 16}, {"element_strides": (1, 2, 1)}]
    encoded = [bytes(tw.TensorMap.tiled(x, (1, 1, 16), **one)) for one in options]
    assert {len(one) for one in encoded} == {128}
    assert len(set(encoded)) == len(options)
    assert bytes(tw.TensorMap.tiled(x, (1, 1, 16))) == encoded[0]


@pytest.mark.parametrize("name", map_probes.PROBES)
def test_probe(device, name):
    mode = {"im2col-w": "w", "im2col-w128": "w128"}.get(name, "tiled")
    assert map_probes.run(name, device) == (
        0 if map_rules.has_mode(device.gpu.capability, mode) else SKIPPED_STATUS
    )


@pytest.mark.parametrize("method", ["load", "store"])
def test_a_probe_fails_when_the_gpu_differs(put, device, monkeypatch, method):
    real = getattr(tw.TensorMap, method)
    shifted = {
        "load": lambda self, at, offsets: real(self, np.add(at, (1, 0, 0)), offsets),
        "store": lambda self, tile, at: real(self, tile, np.add(at, (1, 0, 0))),
    }
    monkeypatch.setattr(tw.TensorMap, method, shifted[method])
    assert map_probes.run("element-strides", device) == 1
