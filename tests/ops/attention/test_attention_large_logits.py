"""Logits so large that float32 cannot hold the difference between a scaled score and its rounding."""

import numpy as np
import pytest

import tilewright as tw
from tests.ops.attention.plain_attention import plain_attention
from tests.ops.attention.test_attention import FAMILIES, config_for, ramp
from tests.ops.support import get, put, rounded


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("sign", [1, -1])
def test_equal_huge_logits_share_the_weight(device, family, sign):
    q, k = put(np.full((1, 1, 64), sign * 6900.0), device), put(np.full((1, 3, 64), 6900.0), device)
    out, lse = tw.attention(
        q, k, put(ramp(3)[None], device), return_lse=True, config=config_for(family, device)
    )
    assert (get(out) == 2).all()
    np.testing.assert_allclose(get(lse), sign * 8 * 6900.0**2, rtol=1e-6)


def tied_keys(rng, queries, keys, dtype, largest):
    """Rows of every magnitude. Each has its maximum at many keys, spread unevenly over the tiles."""
    q, k = np.zeros((1, queries, 64)), np.zeros((1, keys, 64))
    q[0, :, 0] = rounded(np.geomspace(1, largest, queries) * rng.choice([-1, 1], queries), dtype)
    k[0, :, 0] = rounded(largest * np.where(rng.random(keys) < np.linspace(0.05, 0.6, keys), 1, 0.75), dtype)
    return q, k, rounded(np.linspace(-1, 1, keys)[None, :, None] * np.ones(64), dtype)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("dtype", "largest"), [("float16", 6e4), ("bfloat16", 5e18)])
def test_ties_across_tiles_at_every_magnitude(device, family, dtype, largest):
    q, k, v = tied_keys(np.random.default_rng(0), 64, 300, dtype, largest)
    options = {"scale": 0.93, "causal": "bottom_right"}
    arrays = (put(x, device, dtype) for x in (q, k, v))
    out, lse = tw.attention(*arrays, return_lse=True, config=config_for(family, device), **options)
    expected, expected_lse = plain_attention(q, k, v, **options)
    np.testing.assert_allclose(get(out), expected, atol=1e-3 if dtype == "float16" else 8e-3)
    np.testing.assert_allclose(get(lse), expected_lse, rtol=1e-6)


def test_splits_weigh_their_ties_by_number(device):
    q, k, v = tied_keys(np.random.default_rng(1), 16, 4096, "float16", 6e4)
    arrays = [put(x, device) for x in (q, k, v)]
    assert tw.plan(tw.attention, *arrays).kernels[-1].endswith("combine")
    np.testing.assert_allclose(get(tw.attention(*arrays)), plain_attention(q, k, v)[0], atol=1e-3)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("sink", "expected"), [(3.7e8, 2), (3.9e8, 0)])
def test_a_huge_sink_meets_the_true_logit(device, family, sink, expected):
    q, k = put(np.full((1, 1, 64), 6900.0), device), put(np.full((1, 3, 64), 6900.0), device)
    sinks, config = put([sink], device, "float32"), config_for(family, device)
    assert (get(tw.attention(q, k, put(ramp(3)[None], device), sinks=sinks, config=config)) == expected).all()
