import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tilewright as tw
from emulator import cuda
from tests.ops.grouped_matmul.grouped_support import (
    ROUTERS,
    assert_is_layer,
    draw_ids,
    inexact_layer,
    under_every_schedule,
)
from tests.ops.support import Scattered, get, ones, put, small_integers
from tests.runtime.support import address

SEEDS = [pytest.param(seed, marks=[pytest.mark.exhaustive] * (seed >= 3)) for seed in range(30)]


@pytest.mark.parametrize("router", ROUTERS)
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.also_on_rtx
def test_random_layers_match_float64(device, router, seed):
    rng = np.random.default_rng([seed, ROUTERS.index(router)])
    dtype, tidy = rng.choice(["float16", "bfloat16"]), seed % 3 != 2
    tokens, top_k, experts = rng.integers(1, 50), rng.integers(1, 7), rng.choice([1, 4, 9])
    inner, k = rng.integers(1, 20, 2) * 8 - (0 if tidy else rng.integers(8, size=2))
    x, gate_up, down, shares = inexact_layer(rng, dtype, tokens, top_k, experts, inner, k)
    ids = draw_ids(rng, router, (tokens, top_k), experts)
    shares[(ids < 0) | (ids >= experts)] = np.nan

    def place(values, dtype=dtype):
        return Scattered(rng, values, device, dtype, tidy)

    operands = (
        put(x, device, dtype) if tidy else place(x).tensor,
        place(gate_up).tensor,
        place(down).tensor,
        put(ids, device, rng.choice(["int32", "int64"])),
        place(shares, rng.choice([dtype, "float32"])).tensor,
    )
    result = under_every_schedule(lambda: tw.moe(*operands))
    assert_is_layer(result, dtype, x, gate_up, down, ids, shares)

    out = place(np.full(x.shape, np.nan))
    tw.moe(*operands, out=out.tensor)
    assert_array_equal(out.read(), result)


def simple_layer(device, tokens, ids):
    """The gate is 32, which SiLU leaves alone, and up is e + 1; so expert e gives 32 (e + 1)."""
    gate_up = np.concatenate([np.full((2, 8, 8), 4), np.arange(1, 3).repeat(64).reshape(2, 8, 8) / 8], axis=1)
    weights = put(gate_up, device), put(np.full((2, 8, 8), 1 / 8), device)
    return ones((tokens, 8), device), *weights, put(ids, device, "int32")


def test_the_sum_is_in_the_order_of_the_choices(device):
    shares = put([[2.0**30, 1, -(2.0**30)], [2.0**30, -(2.0**30), 1]], device, "float32")
    result = tw.moe(*simple_layer(device, 2, np.zeros((2, 3))), shares)
    assert_array_equal(get(result), [[0] * 8, [32] * 8])


@pytest.mark.parametrize("config", [None, tw.Config(async_copy=False)], ids=["fast", "general"])
@pytest.mark.parametrize("repeats", [1, 9])
def test_an_experts_row_may_overflow_either_with_its_routing_weight_or_without(device, repeats, config):
    """Expert 0 gives 2^17 and expert 1 gives 2^15. The largest float16 is just under 2^16."""
    gate_up, down = np.full((2, 128, 64), 0.5), np.repeat([2, 0.5], 64 * 64).reshape(2, 64, 64)
    ids, shares, expected = zip(
        ([0, -1], [0.25, 1], 32768),
        ([0, 0], [-0.375, 0.125], -32768),
        ([1, 1], [4, -3], 32768),
        ([1, 0], [1, 0], 32768),
        strict=True,
    )
    x, weights = ones((4 * repeats, 64), device), (put(gate_up, device), put(down, device))
    result = tw.moe(
        x, *weights, put(ids * repeats, device, "int32"), put(shares * repeats, device), config=config
    )
    assert_array_equal(get(result).T, [expected * repeats] * 64)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
@pytest.mark.parametrize("tidy", [True, False])
def test_a_residual_of_any_dtype_and_strides(device, dtype, tidy):
    rng = np.random.default_rng(0)
    ids, residual = np.arange(10).reshape(5, 2) % 4, small_integers(rng, (5, 8))
    ids[1] = -1
    stored = Scattered(rng, residual, device, dtype, tidy).tensor
    result = tw.moe(*simple_layer(device, 5, ids), ones((5, 2), device), residual=stored)
    assert_array_equal(get(result), residual + (32 * (ids + 1) * (ids < 2)).sum(1, keepdims=True))


@pytest.mark.parametrize("k", [24, 21])
def test_out_may_be_the_residual_but_no_other_part_of_it(device, k):
    rng = np.random.default_rng(0)
    x, gate_up, down, shares = (put(one, device) for one in inexact_layer(rng, "float16", 40, 2, 3, 8, k))
    operands = x, gate_up, down, put(draw_ids(rng, "invalid", (40, 2), 3), device, "int32"), shares
    buffer = put(rng.standard_normal((41, 24)), device)
    residual = buffer[:40, :k]
    expected = get(tw.moe(*operands, residual=residual))
    np.testing.assert_allclose(expected - get(residual), get(tw.moe(*operands)), atol=2**-7)
    tw.moe(*operands, residual=residual, out=residual)
    assert_array_equal(get(residual), expected)
    with pytest.raises(tw.Error, match="overlap"):
        tw.moe(*operands, residual=residual, out=buffer[1:, :k])
    with pytest.raises(tw.Error, match="overlap"):
        tw.moe(*operands, residual=x, out=x)


def test_the_residual_is_added_before_the_sum_is_rounded(device):
    """The sum alone is 2^16, which float16 cannot hold."""
    residual = put(np.full((1, 8), -40000), device)
    result = tw.moe(*simple_layer(device, 1, [[1]]), put([[1024]], device), residual=residual)
    assert_array_equal(get(result), [[25536] * 8])


@pytest.mark.parametrize(("tokens", "launches"), [(1, 3), (4, 3), (5, 4), (512, 4), (520, 5)])
def test_launches(device, tokens, launches):
    ids = np.arange(tokens * 8).reshape(tokens, 8) % 3
    operands = *simple_layer(device, tokens, ids), ones((tokens, 8), device)
    assert len(tw.plan(tw.moe, *operands).kernels) == launches
    assert_array_equal(get(tw.moe(*operands))[:, 0], (32 * (ids + 1) * (ids < 2)).sum(1))


def test_a_plan_replays_in_a_graph_with_new_ids(device):
    stream, out = cuda.Stream(device.ordinal), ones((1, 8), device)
    operands = *simple_layer(device, 1, [[0, 1]]), put([[1, 0.5]], device)
    plan = tw.plan(tw.moe, *operands)
    workspace = tw.empty(plan.workspace_bytes, "uint8", device.ordinal)
    cuda.synchronize(device.ordinal)
    with stream.capture() as replay:
        plan(*operands, out=out, workspace=workspace, stream=stream.handle)
    for ids, expected in [([0, 1], 64), ([-1, 0], 16), ([2, 2], 0)]:
        stream.copy(address(operands[3]), cuda.upload(np.array(ids, np.int32), device.ordinal), 8)
        replay()
        assert_array_equal(stream.read(address(out), 8), np.full(8, expected))


@pytest.mark.parametrize("empty", ["tokens", "top_k", "experts", "inner", "k"])
def test_empty_sizes(device, empty):
    tokens, top_k, experts, inner, k = (
        0 if name == empty else 8 for name in ["tokens", "top_k", "experts", "inner", "k"]
    )
    x, out, shares = ones((tokens, k), device), ones((tokens, k), device), ones((tokens, top_k), device)
    gate_up, down = ones((experts, 2 * inner, k), device), ones((experts, k, inner), device)
    tw.moe(x, gate_up, down, ones((tokens, top_k), device, "int32"), shares, out=out)
    assert_array_equal(get(out), np.zeros((tokens, k)))


@pytest.mark.parametrize(
    ("name", "shape", "dtype", "message"),
    [
        ("x", (3, 9), "float16", r"x is \(3, 9\); it must be \(3, 8\)"),
        ("gate_up", (2, 7, 8), "float16", "7 is odd"),
        ("down", (2, 4, 8), "float16", r"must be \(2, 8, 4\)"),
        ("down", (2, 8, 4), "float32", "down is float32"),
        ("expert_ids", (3,), "int32", r"\[M, top_k\]"),
        ("residual", (8,), "float16", r"residual is \(8,\); it must be \(3, 8\)"),
        ("residual", (3, 8), "int32", "residual is int32"),
        ("routing_weights", (3, 1), "float32", r"must be \(3, 2\)"),
        ("routing_weights", (3, 2), "float64", "routing_weights is float64"),
    ],
)
def test_errors_name_the_argument_and_the_rule(name, shape, dtype, message):
    arguments = {
        "x": np.zeros((3, 8), "float16"),
        "gate_up": np.zeros((2, 8, 8), "float16"),
        "down": np.zeros((2, 8, 4), "float16"),
        "expert_ids": np.zeros((3, 2), "int32"),
        "routing_weights": np.zeros((3, 2), "float32"),
    }
    with pytest.raises(tw.Error, match=message):
        tw.moe(**arguments | {name: np.zeros(shape, dtype)})
