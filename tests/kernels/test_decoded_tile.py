"""The weights that wgmma and tcgen05 are given are the checkpoint's, rounded to the type of x."""

import ml_dtypes
import numpy as np
import pytest

import tilewright as tw
from tests.ops.support import get, put
from tilewright.gemm.quantized.prefill import DecodingLoader
from tilewright.runtime import library


def test_fp8_scales_that_float16_cannot_hold(device):
    """A scale is a 448th of the largest weight, so it is subnormal in float16 long before the weights are."""
    variants = [
        variant
        for variant in library.shipped().variants_on(device).values()
        if variant.kernel.op == "matmul"
        and isinstance(getattr(variant.kernel, "loader", None), DecodingLoader)
        and variant.kernel.dtype.name == "float16"
    ]
    if not variants:
        pytest.skip("no kernel decodes into shared memory here")
    rng = np.random.default_rng(0)
    scales = np.geomspace(1e-8, 1e4, 64, dtype=np.float32)[:, None]
    largest = np.minimum(448, 6e4 / scales)
    codes = (largest * rng.uniform(-1, 1, (64, 128))).astype(ml_dtypes.float8_e4m3fn)
    weight = tw.QuantizedWeight.from_fp8(*(tw.asarray(one, device=device.ordinal) for one in (codes, scales)))

    decoded = get(tw.linear(put(np.eye(128), device, "float16"), weight, config=variants[0])).T
    exact = codes.astype(np.float64) * scales
    # One rounding, and two steps of float16's subnormals.
    np.testing.assert_allclose(decoded, exact, rtol=1.01 * 2.0**-11, atol=2.0**-23)
