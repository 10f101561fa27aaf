"""precision="tf32" rounds its operands to nearest, in every kernel."""

import numpy as np
import pytest

import tilewright as tw
from tests.ops.support import get, put
from tilewright.runtime import library


def tf32_variants(device):
    variants = library.shipped().variants_on(device).values()
    return [variant for variant in variants if variant.kernel.settings.tf32]


def product_by(variant, a, b, device):
    """With the operands laid out as the variant takes them."""
    layout = variant.kernel.settings.layout
    a = put(a, device, "float32") if layout[0] == "n" else put(a.T.copy(), device, "float32").T
    b = put(b, device, "float32") if layout[1] == "n" else put(b.T.copy(), device, "float32").T
    return get(tw.matmul(a, b, precision="tf32", config=variant))


def test_products_have_no_bias(device):
    """Truncation would give -6.5e-4."""
    rng = np.random.default_rng(0)
    a, b = rng.random((64, 1024), np.float32), rng.random((1024, 64), np.float32)
    exact = a.astype(np.float64) @ b
    bias = {
        variant.kernel.name: np.mean(product_by(variant, a, b, device) / exact - 1)
        for variant in tf32_variants(device)
    }
    assert len(bias) >= 3
    assert bias == pytest.approx(dict.fromkeys(bias, 0), abs=1e-5)


def test_each_operand_is_rounded_and_nan_stays(device):
    all_ones_nan = np.uint32(0x7FFFFFFF).view(np.float32)
    values = [1 + 2**-11 + 2**-20, 1 + 2**-11 - 2**-20, -2 + 2**-20, 2**-20, np.inf, -np.inf, all_ones_nan, 0]
    expected = np.tile([1 + 2**-10, 1, -2, 2**-20, np.inf, -np.inf, np.nan, 0], (8, 1))
    first_row, first_column = np.zeros((2, 8, 8), np.float32)
    first_row[0], first_column[:, 0] = values, 1
    for variant in tf32_variants(device):
        as_b = product_by(variant, first_column, first_row, device)
        as_a = product_by(variant, first_row.T.copy(), first_column.T.copy(), device)
        assert np.array_equal(as_b, expected, equal_nan=True), variant.kernel.name
        assert np.array_equal(as_a.T, expected, equal_nan=True), variant.kernel.name
