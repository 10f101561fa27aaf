import numpy as np
import pytest

import tilewright as tw
from tests.ops.support import get, kernels_of, put, small_integers

PRESETS = {
    "balanced": (128, 128, 64, 3, False),
    "blackwell_fp16": (128, 128, 64, 4, True),
    "compact_fp16": (64, 64, 32, 2, True),
}


def run(device, config, layout="nt"):
    """Checks the result, and gives the kernel that multiplied."""
    rng = np.random.default_rng(0)
    a, b = small_integers(rng, (136, 200)), small_integers(rng, (200, 72))
    left, right = (
        put(values.T.copy(), device).T if mark == "t" else put(values, device)
        for values, mark in zip((a, b), layout, strict=True)
    )
    plan = tw.plan(tw.matmul, left, right, config=config)
    assert np.array_equal(get(plan(left, right)), a @ b)
    return kernels_of(plan, device)[0]


@pytest.mark.parametrize("layout", ["nt", "nn", "tn", "tt"])
@pytest.mark.parametrize("name", PRESETS)
def test_a_preset_ships_wherever_it_fits(device, name, layout):
    tile_m, tile_n, tile_k, stages, _ = PRESETS[name]
    if stages * (tile_m + tile_n) * tile_k * 2 > device.gpu.shared_bytes:
        with pytest.raises(tw.UnsupportedError, match="the nearest are"):
            run(device, tw.Config.preset(name), layout)
        return
    kernel = run(device, tw.Config.preset(name), layout)
    assert (kernel.tile_m, kernel.tile_n, kernel.tile_k, kernel.stages, kernel.fp16_accumulate) == PRESETS[
        name
    ]


@pytest.mark.parametrize("choice", ["tma", "async_copy"])
def test_a_feature_can_be_turned_off(device, choice):
    assert not getattr(run(device, tw.Config(**{choice: False})), choice)


@pytest.mark.also_on_rtx
def test_tma_can_be_demanded_where_it_exists(device):
    if tw.tma_available(device.ordinal):
        assert run(device, tw.Config(tma=True)).tma
    else:
        with pytest.raises(tw.UnsupportedError):
            run(device, tw.Config(tma=True))


def test_a_config_that_nothing_fits_says_how_to_add_it(device):
    with pytest.raises(tw.UnsupportedError) as error:
        run(device, tw.Config(tile_m=128, tile_n=48, stages=7))
    assert "the nearest are matmul_" in str(error.value)
    assert "make generate CONFIGS=my.toml" in str(error.value)
    assert str(error.value).endswith("[[config]]\ntile_m = 128\ntile_n = 48\nstages = 7")


@pytest.mark.parametrize(
    "bad", [{"tile_m": 0}, {"stages": 2.0}, {"tile_k": True}, {"tma": 1}, {"fp16_accumulate": None}]
)
def test_a_bad_value_is_refused(bad):
    with pytest.raises(tw.ShapeError, match=next(iter(bad))):
        tw.Config(**bad)


def test_an_unknown_preset_lists_the_known():
    with pytest.raises(tw.ShapeError, match="'fast' is none of 'balanced'"):
        tw.Config.preset("fast")
