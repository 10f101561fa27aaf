"""What tw.TensorMap refuses, and that its rules are the driver's."""

import collections
import random
import re

import numpy as np
import pytest

import tilewright as tw
from tests.conftest import devices_by_arch
from tilewright.core import map_rules
from tilewright.core.arguments import Address, Im2col, MapSpec
from tilewright.dtypes import FLOAT16
from tilewright.runtime.cuda import map_encoding

IM2COL = {"lower": (-1, -1), "upper": (-1, -1), "channels": 32, "pixels": 16}
WIDE = IM2COL | {"lower": -1, "upper": -1, "swizzle": 64}


@pytest.fixture(scope="module")
def newest():
    device = max(devices_by_arch().values(), key=lambda device: device.gpu.capability)
    if not tw.tma_available(device.ordinal):
        pytest.skip("no TMA")
    return device


@pytest.fixture
def zeros(newest):
    return lambda *shape, dtype="float16": tw.zeros(shape, dtype, newest.ordinal)


def refused(message, error=tw.ShapeError):
    return pytest.raises(error, match=".*".join(map(re.escape, message.split(" ... "))))


@pytest.mark.parametrize(
    ("box", "options", "message"),
    [
        ((384, 8), {}, "(384, 8) ... from 1 to 256"),
        ((0, 8), {}, "(0, 8) ... from 1 to 256"),
        ((8, 128), {"swizzle": 128}, "128 elements, 256 bytes ... the swizzle, 128 bytes"),
        ((8, 12), {}, "12 elements, 24 bytes ... multiple of 16"),
        ((8,), {}, "box is (8,); it must hold 2"),
        ((8.0, 8), {}, "must be an integer, not 8.0"),
        ((8, 8), {"swizzle": 16}, "swizzle is 16 ... (32, 64, 128)"),
        ((8, 8), {"swizzle": True}, "swizzle must be an integer"),
        ((8, 8), {"l2_prefetch": 32}, "l2_prefetch is 32 ... (64, 128, 256)"),
        ((8, 8), {"fill": 0}, 'fill is 0; it must be "zero" or "nan"'),
        ((8, 8), {"element_strides": (9, 1)}, "(9, 1) ... from 1 to 8"),
        ((8, 8), {"element_strides": (1, 2)}, "(1, 2); the last must be 1"),
        ((8, 8), {"interleave": 16}, "rank is 2 ... 3 to 5"),
    ],
)
def test_a_tiled_map_s_arguments(zeros, box, options, message):
    with refused(message):
        tw.TensorMap.tiled(zeros(512, 256), box, **options)


@pytest.mark.parametrize(
    ("array", "options", "message"),
    [
        (lambda zeros: zeros(), {}, "rank is 0 ... 1 to 5"),
        (lambda zeros: zeros(1, 1, 1, 1, 1, 16), {}, "rank is 6 ... 1 to 5"),
        (lambda zeros: zeros(0, 16), {}, "(0, 16) ... from 1 to 2^32"),
        (lambda zeros: zeros(4, 20), {}, "axis 0 has a stride of 40 bytes ... multiple of 16"),
        (lambda zeros: zeros(4, 16)[::-1], {}, "stride of -32 bytes ... positive"),
        (lambda zeros: zeros(16, 16).T, {}, "strides (1, 16) ... the last to be 1"),
        (lambda zeros: zeros(4, 32)[:, 1:], {}, "x starts at 0x ... multiple of 16"),
        (lambda zeros: zeros(4, 16, dtype="int16"), {"fill": "nan"}, "float64, not int16"),
        (lambda zeros: zeros(4, 16, dtype="fp8"), {"fill": "nan"}, "not float8_e4m3fn"),
        (lambda zeros: zeros(2, 2, 32), {"interleave": 8}, "interleave is 8 ... (16, 32)"),
        (
            lambda zeros: zeros(2, 2, 32),
            {"interleave": 32},
            "swizzle is None; interleave=32 needs swizzle=32",
        ),
        (lambda zeros: zeros(2, 2, 32)[..., :20], {"interleave": 16}, "20 elements, 40 bytes ... 16 bytes"),
        (lambda zeros: zeros(2, 2, 32)[..., 8:24], {"interleave": 32, "swizzle": 32}, "multiple of 32"),
        (lambda zeros: zeros(2, 2, 24)[..., :16], {"interleave": 32, "swizzle": 32}, "48 bytes ... of 32"),
        (lambda zeros: np.zeros((4, 16)), {}, "on the host ... tw.asarray"),
    ],
)
def test_a_tiled_map_s_array(zeros, array, options, message):
    x = array(zeros)
    with refused(message):
        tw.TensorMap.tiled(x, (*[1] * (x.ndim - 1), 16), **options)


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        ("im2col", IM2COL | {"lower": (-129, 0)}, "lower is (-129, 0) ... from -128 to 127"),
        ("im2col", IM2COL | {"upper": (0, 128)}, "upper is (0, 128) ... from -128 to 127"),
        ("im2col", IM2COL | {"upper": (0, -10)}, "(6, 0) pixels ... at least 1"),
        ("im2col", IM2COL | {"lower": (0,)}, "must hold 2"),
        ("im2col", IM2COL | {"channels": 264}, "channels is 264 ... 256"),
        ("im2col", IM2COL | {"pixels": 1025}, "pixels is 1025 ... 1024"),
        ("im2col", IM2COL | {"channels": 128, "pixels": 1024}, "262144 bytes ... shared memory"),
        ("im2col", IM2COL | {"swizzle": 32}, "64 bytes ... the swizzle, 32"),
        ("im2col_wide", WIDE | {"swizzle": None}, "swizzle is None ... 64 or 128"),
        ("im2col_wide", WIDE | {"lower": -32769}, "from -32768 to 32767"),
        ("im2col_wide", WIDE | {"interleave": 16}, "cannot be interleaved"),
        ("im2col_wide", WIDE | {"mode": "w128"}, "pixels is 16 ... 128"),
        ("im2col_wide", WIDE | {"mode": "h"}, "mode is 'h'"),
    ],
)
def test_an_im2col_map_s_arguments(zeros, make, options, message):
    with refused(message):
        getattr(tw.TensorMap, make)(zeros(2, 5, 9, 32), **options)


def test_a_box_that_no_block_could_hold_is_refused_before_the_driver_sees_it(zeros, newest):
    x = zeros(8, 256, dtype="float32")
    with refused(f"(256, 256) takes 262144 bytes ... {newest.gpu.shared_bytes} bytes"):
        tw.TensorMap.tiled(x, (256, 256))
    assert tw.TensorMap.tiled(x, (256, 256), element_strides=(4, 1)).load((0, 0)).shape == (64, 256)


def test_what_load_refuses(zeros, newest):
    x = zeros(2, 5, 9, 32)
    tiled, im2col = tw.TensorMap.tiled(x, (1, 1, 4, 8)), tw.TensorMap.im2col(x, **IM2COL)
    cases = [
        (tiled, [(0, 0, 0, 1)], "last coordinate is 1, 2 bytes ... multiple of 16 bytes"),
        (tiled, [(0, 0, 0)], "must hold 4"),
        (tiled, [(0, 2**31, 0, 0)], "2147483648 ... 2^31 - 1"),
        (tiled, [(0, 0, 0, 0), (0, 0)], "only an im2col map takes offsets"),
        (im2col, [(0, -2, 0, 0)], "along H is -2 ... from -1 to 3"),
        (im2col, [(0, 0, 8, 0)], "along W is 8 ... from -1 to 7"),
        (im2col, [(0, 0, 0, 0), (256, 0)], "(256, 0) ... from 0 to 255"),
        (im2col, [(0, 0, 0, 0), (0, -1)], "(0, -1) ... from 0 to 255"),
    ]
    if newest.gpu.capability >= (10, 0):
        wide = tw.TensorMap.im2col_wide(x, **WIDE)
        cases += [(wide, [(0, 0, 0, 0), offsets], "0 to 511 ... 0 to 31") for offsets in ((512, 0), (0, 32))]
    for tensor_map, arguments, message in cases:
        with refused(message):
            tensor_map.load(*arguments)

    for tensor_map, message in [
        (tw.TensorMap.tiled(x, (1, 8, 256, 8), swizzle=128), "262144 bytes of shared memory, and at most"),
        (tw.TensorMap.tiled(x, (1, 1, 1, 8), interleave=16, swizzle=64), "swizzle is 64 ... needs None"),
        (tw.TensorMap.tiled(x, (1, 2, 1, 8), interleave=16), "axis 1 is 2 ... takes 1"),
        (tw.TensorMap.im2col(x, **IM2COL, interleave=16), "channels is 32 ... one group of 8"),
        (tw.TensorMap.im2col(x, **IM2COL, element_strides=(2, 1, 1, 1)), "N's, to be 1"),
    ]:
        with refused(message, tw.UnsupportedError):
            tensor_map.load((0, 0, 0, 0))


def test_what_store_refuses_leaves_the_array_alone(zeros, newest):
    x, tile = zeros(8, 16), tw.asarray(np.ones((4, 8), np.float16), device=newest.ordinal)
    tensor_map = tw.TensorMap.tiled(x, (4, 8))
    for arguments, message in [
        ((tile, (-1, 0)), "(-1, 0) ... from 0 to 2^31 - 1 for a store"),
        ((tile, (0, 4)), "multiple of 16 bytes"),
        ((tile[:2], (0, 0)), "tile is float16 (2, 8); this map stores float16 (4, 8)"),
        ((zeros(4, 8, dtype="int16"), (0, 0)), "tile is int16"),
        ((tile.numpy(), (0, 0)), "tile must be on device"),
        ((x[:4, :8], (2, 0)), "overlaps tile"),
    ]:
        with refused(message):
            tensor_map.store(*arguments)
    with refused("only a tiled map stores", tw.UnsupportedError):
        tw.TensorMap.im2col(x[None], lower=0, upper=0, channels=8, pixels=4).store(tile, (0, 0, 0))
    assert not x.numpy().any()


class Foreign:
    def __init__(self, tensor):
        self.tensor, self.__cuda_array_interface__ = tensor, tensor.__cuda_array_interface__


def test_an_array_that_is_read_only_or_has_changed(zeros):
    x = Foreign(zeros(8, 16))
    x.__cuda_array_interface__["data"] = (x.__cuda_array_interface__["data"][0], True)
    tensor_map = tw.TensorMap.tiled(x, (4, 8))
    with refused("read-only"):
        tensor_map.store(tensor_map.load((0, 0)), (0, 0))
    x.__cuda_array_interface__["shape"] = (4, 16)
    with refused("moved or reshaped"):
        tensor_map.load((0, 0))


def test_a_gpu_without_tma(device):
    if tw.tma_available(device.ordinal):
        pytest.skip("it has TMA")
    with refused("compute capability 8. ... need TMA", tw.UnsupportedError):
        tw.TensorMap.tiled(tw.zeros((8, 8), "float16", device.ordinal), (8, 8))


def random_spec(rng, modes):
    def edge(usual, *rare):
        return rng.choice(rare) if rng.random() < 0.05 else usual

    mode, rank = rng.choice(modes), rng.choice([1, 2, 3, 3, 4, 4, 5, 5])
    interleave = rng.choice([0, 0, 0, 16, 32])
    corners = [
        tuple(
            edge(0, 15, 16, -16, -17, 127, 128, -128, -129, -32768, -32769, 32767, 32768)
            for _ in range(max(rank - 2, 1) if mode == "im2col" else 1)
        )
        for _ in range(2)
    ]
    outer = (
        [edge(2, 0, 256, 257) for _ in range(rank - 1)]
        if mode == "tiled"
        else [rng.choice([8, 8, 0, 1024, 1025])]
    )
    return MapSpec(
        Address(0),
        element_bytes=2,
        extents=tuple(edge(rng.choice([16, 128, 40000]), 0, 1, 2**32, 2**32 + 1) for _ in range(rank)),
        byte_strides=tuple(edge(64, 8, 16, 48, 2**40 - 32, 2**40) for _ in range(rank - 1)),
        box=(rng.choice([8, 16, 16, 32, 64, edge(16, 0, 4), edge(256, 264)]), *outer),
        swizzle_bytes=rng.choice([0, 32, 64, 128]),
        element_strides=(edge(1, 0, 9, 8 if interleave else 1), *(edge(1, 0, 8, 9) for _ in range(rank - 1))),
        im2col=None if mode == "tiled" else Im2col(*corners, None if mode == "im2col" else mode),
        interleave_bytes=interleave,
        l2_prefetch_bytes=rng.choice([0, 64, 128, 256]),
        nan_fill=rng.choice([None, FLOAT16]),
    )


def test_our_rules_are_the_emulated_driver_s(emulator, newest, monkeypatch):
    monkeypatch.setattr(map_rules, "checked", lambda spec: spec)
    rng, verdicts = random.Random(0), collections.Counter()
    modes = [mode for mode in ("tiled", "im2col", "w") if map_rules.has_mode(newest.gpu.capability, mode)]
    for spec in (random_spec(rng, modes) for _ in range(4000)):
        try:
            accepted = bool(map_encoding.encode(spec, 4096, newest))
        except tw.DriverError:
            accepted = False
        assert accepted != any(map_rules.violations(spec)), (spec, emulator.take_fault())
        verdicts[spec.mode, accepted] += 1
    assert min(verdicts[mode, accepted] for mode in modes for accepted in (False, True)) > 50
