"""Routings for the tests of grouped_matmul and moe, and the variants to try them on."""

import contextlib

import numpy as np
import pytest

from emulator.api import SCHEDULES, hooks
from tests.ops.support import put, rounded
from tilewright.runtime import library

LAYOUTS = ["nt", pytest.param("nn", marks=pytest.mark.exhaustive)]
ROUTERS = ("uniform", "skewed", "invalid")


def draw_ids(rng, router, shape, experts):
    if router == "skewed":
        return rng.permutation(experts)[np.minimum(rng.geometric(0.6, shape), experts) - 1]
    ids = rng.integers(experts, size=shape)
    if router == "invalid":
        strays = rng.choice([-1, experts, 1024, 2**31 - 1, -(2**31)], shape)
        ids = np.where(rng.random(shape) < 0.4, strays, ids)
    return ids


def products(x, weights, ids, bias=None):
    """In float64, for x with a row for each id."""
    result = np.zeros((*ids.shape, weights.shape[1]))
    for expert in np.intersect1d(ids, range(len(weights))):
        result[ids == expert] = x[ids == expert] @ weights[expert].T + (0 if bias is None else bias[expert])
    return result


def gated(both, activation="silu", limit=None, interleaved=False):
    gate, up = (both[..., ::2], both[..., 1::2]) if interleaved else np.split(both, 2, axis=-1)
    if limit is not None:
        gate, up = np.minimum(gate, limit), np.clip(up, -limit, limit)
    if activation == "gelu_tanh":
        return gate * (1 + np.tanh((2 / np.pi) ** 0.5 * (gate + 0.044715 * gate**3))) / 2 * up
    if activation == "swiglu_oai":
        return gate / (1 + np.exp(-1.702 * gate)) * (up + 1)
    return gate / (1 + np.exp(-gate)) * up


def layer(x, gate_up, down, ids, shares, gate_up_bias=None, down_bias=None, **gate):
    """In float64, and a bound on what each rounding may add, in units of the dtype's precision."""
    hidden = gated(products(np.repeat(x[:, None], ids.shape[1], 1), gate_up, ids, gate_up_bias), **gate)
    shares = np.where((ids >= 0) & (ids < len(down)), shares, 0)[..., None]
    terms = shares * products(hidden, down, ids, down_bias)
    from_hidden = abs(shares) * products(abs(hidden), abs(down), ids)
    return terms.sum(1), (from_hidden + 2 * abs(terms)).sum(1)


def inexact_layer(rng, dtype, tokens, top_k, experts, inner, k):
    """x, gate_up, down and the routing weights, whose sums all stay near 1."""
    shapes = [(tokens, k), (experts, 2 * inner, k), (experts, k, inner), (tokens, top_k)]
    scales = [1, k**-0.5, inner**-0.5, 1]
    return [
        rounded(rng.standard_normal(shape) * scale, dtype)
        for shape, scale in zip(shapes, scales, strict=True)
    ]


def assert_is_layer(result, dtype, *operands, **options):
    expected, roundings = layer(*operands, **options)
    precision = 2.0**-11 if dtype == "float16" else 2.0**-8
    assert (abs(result - expected) <= precision * roundings + 1e-5 * (roundings > 0)).all()


def put_weights(weights, device, layout, dtype="float16"):
    if layout == "nt":
        return put(weights, device, dtype)
    return put(weights.mT.copy(), device, dtype).transpose(0, 2, 1)


def tma_variants(device, layout):
    """In float16."""
    variants = [
        one for one in matmul_variants(device, "float16") if one.kernel.tma and one.kernel.layout == layout
    ]
    return variants or pytest.skip("only Hopper's and Blackwell's kernels load by TMA")


def matmul_variants(device, dtype):
    return [
        variant
        for variant in library.shipped().variants_on(device).values()
        if variant.kernel.op == "grouped_matmul"
        and str(variant.kernel.settings.dtype) == dtype
        and not variant.kernel.loader.decodes
        and variant.kernel.shared_bytes <= device.gpu.shared_bytes
    ]


def under_every_schedule(compute):
    """The values of the tensor that `compute` gives, which must have the same bits each time."""
    results = []
    for schedule in SCHEDULES:
        with hooks().options(schedule=schedule) if hooks() else contextlib.nullcontext():
            results.append(compute().numpy())
    assert len({result.tobytes() for result in results}) == 1
    return results[0].astype(np.float64)
