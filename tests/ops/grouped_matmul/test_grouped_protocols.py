"""The barriers that only the experts' kernels have: split-K, idle consumers, and several loading warps."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tilewright as tw
from tests.ops.grouped_matmul.grouped_support import (
    LAYOUTS,
    assert_is_layer,
    inexact_layer,
    products,
    put_weights,
    tma_variants,
    under_every_schedule,
)
from tests.ops.support import get, put, small_integers


def splitting_variant(device, layout):
    return next(one for one in tma_variants(device, layout) if one.kernel.scheduler.may_split)


def parking(emulator, variant, every_warp):
    """Holds back each warp in turn; or else a loading one, the last leading one, and two consumers."""
    kernel = variant.kernel
    warps, leading = kernel.threads // 32, kernel.loader.producer_warps(kernel)
    for warp in range(warps) if every_warp else (1, leading - 1, leading, warps - 1):
        with emulator.options(schedule=f"parked:{warp}"):
            yield f"{kernel.name}, with warp {warp} parked"


EVERY_WARP = [False, pytest.param(True, marks=pytest.mark.exhaustive)]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("splits", "k_blocks"), [(3, 14), (4, 35)])
@pytest.mark.parametrize("rows", [1, 16])
def test_a_cluster_splits_k(emulator, device, layout, splits, k_blocks, rows):
    """With one row, some blocks have no token to finish. The first splits take a k-block more."""
    rng, k = np.random.default_rng(0), 64 * k_blocks - 8
    x, weights, bias = (small_integers(rng, shape) for shape in [(rows, k), (1, 56, k), (1, 56)])
    operands = put(x, device), put_weights(weights, device, layout)
    options = {"bias": put(bias, device), "config": splitting_variant(device, layout)}
    for routing in ({"expert_ids": np.zeros(rows)}, {"offsets": [rows]}):
        options_here = options | {name: put(values, device, "int32") for name, values in routing.items()}
        result = under_every_schedule(lambda options=options_here: tw.grouped_matmul(*operands, **options))
        assert_array_equal(result, x @ weights[0].T + bias)
        launch = emulator.take_launches()[-1]
        flops = np.array(launch.tensor_flops_by_block)
        assert launch.cluster[0] == splits
        assert list(flops * k_blocks / flops.sum()) == [
            len(part) for part in np.array_split(range(k_blocks), splits)
        ]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("inner", "k", "split"), [(24, 1024, [True, False]), (1024, 56, [False, True])])
@pytest.mark.parametrize("every_warp", EVERY_WARP)
def test_either_matmul_of_a_layer_may_be_split(emulator, device, layout, inner, k, split, every_warp):
    """SwiGLU must follow the whole sum. One expert has no rows, so its cluster finds no tile."""
    x, gate_up, down, shares = inexact_layer(np.random.default_rng(0), "float16", 5, 2, 2, inner, k)
    ids, variant = np.array([[1, 1], [1, -1], [2, 1], [1, 1], [1, 1]]), splitting_variant(device, layout)
    weights = (put_weights(one, device, layout) for one in (gate_up, down))
    operands = put(x, device), *weights, put(ids, device, "int32"), put(shares, device)
    result = get(tw.moe(*operands, config=variant))
    assert [launch.cluster[0] > 1 for launch in emulator.take_launches()[:2]] == split
    assert_is_layer(result, "float16", x, gate_up, down, ids, shares)
    for parked in parking(emulator, variant, every_warp):
        assert_array_equal(get(tw.moe(*operands, config=variant)), result, parked)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("every_warp", EVERY_WARP)
def test_no_warp_mistakes_a_phase_however_long_another_is_held_back(emulator, device, layout, every_warp):
    """Each block has several tiles, some half empty, and each tile takes the stages round more than once."""
    rng = np.random.default_rng(0)
    for variant in tma_variants(device, layout):
        kernel = variant.kernel
        tiles = (
            (3 if kernel.mainloop.family == "wgmma" else 2)
            * device.gpu.sms
            * kernel.blocks_per_sm
            // kernel.mainloop.cta_group
        )
        counts = np.resize([1, kernel.tile_m // 2 + 1, 2], tiles)
        ids, k = rng.permutation(np.repeat(range(tiles), counts)), 64 * (kernel.stages + 1)
        x, weights = small_integers(rng, (len(ids), k)), small_integers(rng, (tiles, 8, k))
        operands = put(x, device), put_weights(weights, device, layout), put(ids, device, "int32")
        for parked in parking(emulator, variant, every_warp):
            assert_array_equal(
                get(tw.grouped_matmul(*operands, config=variant)), products(x, weights, ids), parked
            )


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("every_warp", EVERY_WARP)
def test_a_layer_whose_tiles_leave_in_several_steps(emulator, device, layout, every_warp):
    """Each step's buffer, and each tile's table of routing weights, is used again by the next but one."""
    rng = np.random.default_rng(0)
    x, gate_up, down, shares = inexact_layer(rng, "float16", 170, 2, 5, 72, 72)
    ids = rng.choice(5, (170, 2), p=[0.8, 0.1, 0.05, 0.03, 0.02])
    weights = (put_weights(one, device, layout) for one in (gate_up, down))
    operands = put(x, device), *weights, put(ids, device, "int32"), put(shares, device)
    variant = max(tma_variants(device, layout), key=lambda one: one.kernel.tile_m)
    for _ in parking(emulator, variant, every_warp):
        assert_is_layer(get(tw.moe(*operands, config=variant)), "float16", x, gate_up, down, ids, shares)
