"""Our kernels keep their accuracy when every `.approx` instruction errs as far as the PTX manual allows."""

import numpy as np
import pytest

from tests.ops.attention import test_attention as attention
from tests.ops.matmul import test_matmul_numerics as matmul


# Errors of one sign cancel in a softmax, and errors of both signs in a sum.
@pytest.fixture(params=["up", "down", "mixed"], autouse=True)
def _worst(request, emulator):
    with emulator.options(approx=request.param):
        yield


@pytest.mark.parametrize("activation", ["gelu", "gelu_tanh", "silu"])
def test_activations(device, activation):
    matmul.test_activations_over_the_whole_range(device, activation, m=2)
    matmul.test_nan_and_infinity_come_through(device, activation, m=2)


@pytest.mark.parametrize("family", attention.FAMILIES)
def test_attention(device, family):
    """Scores that grow along the keys rescale the sums at every tile, so the errors pile up."""
    rng = np.random.default_rng(0)
    q, k, v = (attention.normal(rng, 1, rows, 64) for rows in (16, 700, 700))
    q[..., 0], k[..., 0] = 1, np.arange(700)
    attention.check(device, q, k, v, config=attention.config_for(family, device), sinks=np.array([80.0]))


def test_attention_in_splits(device):
    rng = np.random.default_rng(1)
    attention.check(device, *(attention.normal(rng, 1, rows, 64) for rows in (2, 4096, 4096)))
