"""The biases, activations, limit and interleaved rows of tw.moe."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tilewright as tw
from tests.ops.grouped_matmul.grouped_support import (
    assert_is_layer,
    draw_ids,
    inexact_layer,
    matmul_variants,
    put_weights,
)
from tests.ops.support import Scattered, get, ones, put, rounded
from tilewright.hardware import tuning_target
from tilewright.ops.grouped_matmul.samples import GroupedMatmulRow
from tilewright.runtime import library, selection

GPT_OSS = {"activation": "swiglu_oai", "limit": 1.5, "interleaved": True}
SEEDS = [pytest.param(seed, marks=[pytest.mark.exhaustive] * (seed >= 3)) for seed in range(48)]


def draw_biases(rng, gate_up, down):
    shapes = {"gate_up_bias": gate_up.shape[:2], "down_bias": down.shape[:2]}
    return {name: rounded(rng.standard_normal(shape), "bfloat16") for name, shape in shapes.items()}


@pytest.mark.parametrize("seed", SEEDS)
def test_random_gates_match_float64(device, seed):
    rng = np.random.default_rng(seed)
    dtype, tidy = ["float16", "bfloat16"][seed // 6 % 2], seed % 3 != 2
    tokens, top_k, experts = rng.integers(1, 50), rng.integers(1, 4), rng.choice([1, 4])
    inner, k = rng.integers(1, 20, 2) * 8 - (0 if tidy else rng.integers(8, size=2))
    x, gate_up, down, shares = inexact_layer(rng, dtype, tokens, top_k, experts, inner, k)
    ids = draw_ids(rng, "invalid", (tokens, top_k), experts)
    biases = {name: bias for name, bias in draw_biases(rng, gate_up, down).items() if rng.random() < 0.6}
    gate = {
        "activation": str(rng.choice(["silu", "gelu_tanh", "swiglu_oai"])),
        "limit": rng.choice([None, 0.75]),
        "interleaved": seed % 2 == 0,
    }

    def place(values, dtype=dtype):
        return Scattered(rng, values, device, dtype, tidy).tensor

    operands = put(x, device, dtype), place(gate_up), place(down), put(ids, device, "int32"), place(shares)
    placed = {name: place(bias, rng.choice(["bfloat16", "float32"])) for name, bias in biases.items()}
    result = get(tw.moe(*operands, **placed, **gate))
    assert_is_layer(result, dtype, x, gate_up, down, ids, shares, **biases, **gate)


@pytest.mark.exhaustive
@pytest.mark.parametrize("gate", [GPT_OSS, {"interleaved": True}, {"activation": "gelu_tanh", "limit": 1}])
@pytest.mark.parametrize(("tokens", "inner", "k"), [(150, 200, 72), (3, 72, 1032)])
def test_every_variant(device, gate, tokens, inner, k):
    rng = np.random.default_rng(0)
    x, gate_up, down, shares = inexact_layer(rng, "float16", tokens, 2, 2, inner, k)
    ids = draw_ids(rng, "skewed", (tokens, 2), 2)
    biases = draw_biases(rng, gate_up, down) if "activation" in gate else {}
    placed = {name: put(bias, device, "float32") for name, bias in biases.items()}
    for variant in matmul_variants(device, "float16"):
        weights = (put_weights(one, device, variant.kernel.layout) for one in (gate_up, down))
        operands = put(x, device), *weights, put(ids, device, "int32"), put(shares, device)
        result = get(tw.moe(*operands, **placed, **gate, config=variant))
        assert_is_layer(result, "float16", x, gate_up, down, ids, shares, **biases, **gate)


@pytest.mark.parametrize("layout", ["nt", "nn"])
def test_interleaving_changes_no_bit(device, layout):
    rng = np.random.default_rng(0)
    x, gate_up, down, shares = inexact_layer(rng, "float16", 20, 2, 3, 72, 40)
    bias, order = draw_biases(rng, gate_up, down)["gate_up_bias"], np.arange(144).reshape(2, 72).T.ravel()
    routing = put(draw_ids(rng, "uniform", (20, 2), 3), device, "int32"), put(shares, device)

    def layer(rows, **gate):
        weights = (put_weights(one, device, layout) for one in (gate_up[:, rows], down))
        return get(
            tw.moe(put(x, device), *weights, *routing, gate_up_bias=put(bias[:, rows], device), **gate)
        )

    assert_array_equal(layer(order, **GPT_OSS), layer(slice(None), **GPT_OSS | {"interleaved": False}))


def biased_layer(device, gates, ups, **options):
    """Expert e's g and u are its biases, and every column of its output is their product."""
    experts = len(gates)
    bias = put(np.repeat(np.transpose([gates, ups]), 8, axis=1), device, "float32")
    weights = put(np.zeros((experts, 16, 8)), device), put(np.full((experts, 8, 8), 1 / 8), device)
    routing = put(np.arange(experts)[:, None], device, "int32"), ones((experts, 1), device)
    return get(tw.moe(ones((experts, 8), device), *weights, *routing, gate_up_bias=bias, **options))[:, 0]


def test_the_limit_follows_the_bias_and_keeps_nan(device):
    """At 20 and over, the sigmoid is 1."""
    gates, ups = [100, 20, np.inf, -100, np.nan, 20], [-100, 100, 2, 2, 2, np.nan]
    result = biased_layer(device, gates, ups, activation="swiglu_oai", limit=32)
    assert_array_equal(result, [32 * -31, 20 * 33, 32 * 3, 0, np.nan, np.nan])


def test_down_bias_is_weighted_and_only_for_experts_that_exist(device):
    weights = put(np.zeros((2, 16, 8)), device), ones((2, 8, 8), device)
    routing = put([[0, 1], [1, -1], [2, 2]], device, "int32"), put([[0.25, 2]] * 3, device)
    bias = put(np.repeat([[4], [100]], 8, axis=1), device)
    result = tw.moe(ones((3, 8), device), *weights, *routing, down_bias=bias, residual=ones((3, 8), device))
    assert_array_equal(get(result).T, [[202, 26, 1]] * 8)


@pytest.mark.parametrize("layout", ["nt", "nn"])
@pytest.mark.parametrize("tokens", [1, 64, 4096])
def test_gpt_oss_runs_on_the_fast_kernels(device, layout, tokens):
    sizes = {"tokens": tokens, "top_k": 4, "experts": 32, "n": 5760, "k": 2880, "layout": layout}
    call = GroupedMatmulRow(**sizes, form="moe", bias=True, **GPT_OSS | {"limit": True}).call()
    gpu = tuning_target(library.shipped().arch_for(device.gpu))
    for problem in call.lower().problems:
        kernel = selection.rank(problem, gpu, matmul_variants(device, "bfloat16"))[0].variant.kernel
        assert kernel.layout == layout and kernel.slow_path(problem) is None


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gate_up_bias": np.zeros((2, 4), "float16")}, r"gate_up_bias is \(2, 4\); it must be \(2, 8\)"),
        ({"down_bias": np.zeros(16, "float16")}, r"down_bias is \(16,\); it must be \(2, 16\)"),
        ({"down_bias": np.zeros((2, 16), "int32")}, "down_bias is int32"),
        ({"activation": "gelu"}, "activation is 'gelu'; it must be one of 'silu', 'gelu_tanh', 'swiglu_oai'"),
        *(({"limit": bad}, f"limit is {bad!r}; it must be None or") for bad in (0, -7, np.nan, "7", True)),
        ({"interleaved": "no"}, "interleaved is 'no'; it must be True or False"),
    ],
)
def test_errors_name_the_argument_and_the_rule(options, message):
    x, gate_up, down = (np.zeros(shape, "float16") for shape in [(3, 16), (2, 8, 16), (2, 16, 4)])
    with pytest.raises(tw.Error, match=message):
        tw.moe(x, gate_up, down, np.zeros((3, 2), "int32"), np.zeros((3, 2), "float32"), **options)
