import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tilewright as tw
from emulator import cuda
from tests.ops.grouped_matmul.grouped_support import ROUTERS, draw_ids, products, under_every_schedule
from tests.ops.support import Scattered, get, ones, put, rounded
from tests.runtime.support import address


def layer(x, gate_up, down, ids, shares):
    """In float64, and a bound on what each rounding may add, in units of the dtype's precision."""
    gate, up = np.split(products(np.repeat(x[:, None], ids.shape[1], 1), gate_up, ids), 2, axis=-1)
    hidden = gate / (1 + np.exp(-gate)) * up
    shares = np.where((ids >= 0) & (ids < len(down)), shares, 0)[..., None]
    terms = shares * products(hidden, down, ids)
    from_hidden = abs(shares) * products(abs(hidden), abs(down), ids)
    return terms.sum(1), (from_hidden + 2 * abs(terms)).sum(1)


SEEDS = [pytest.param(seed, marks=[pytest.mark.exhaustive] * (seed >= 3)) for seed in range(30)]


@pytest.mark.parametrize("router", ROUTERS)
@pytest.mark.parametrize("seed", SEEDS)
def test_random_layers_match_float64(device, router, seed):
    rng = np.random.default_rng([seed, ROUTERS.index(router)])
    dtype, tidy = rng.choice(["float16", "bfloat16"]), seed % 3 != 2
    tokens, top_k, experts = rng.integers(1, 50), rng.integers(1, 7), rng.choice([1, 4, 9])
    inner, k = rng.integers(1, 20, 2) * 8 - (0 if tidy else rng.integers(8, size=2))
    shapes = [(tokens, k), (experts, 2 * inner, k), (experts, k, inner), (tokens, top_k)]
    scales = [1, k**-0.5, inner**-0.5, 1]
    x, gate_up, down, shares = (
        rounded(rng.standard_normal(shape) * scale, dtype)
        for shape, scale in zip(shapes, scales, strict=True)
    )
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
    expected, roundings = layer(x, gate_up, down, ids, shares)
    precision = 2.0**-11 if dtype == "float16" else 2.0**-8
    assert (abs(result - expected) <= precision * roundings + 1e-5 * (roundings > 0)).all()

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
