import numpy as np
import pytest

import tilewright as tw
from tests.ops.support import Scattered, get, put, rounded, small_integers

FP8 = "float8_e4m3fn"


def test_small_terms_survive_a_large_one(device):
    """Unless each 128 of K is promoted, a GPU's tensor cores drop the small terms."""
    vector = np.array([256] + [0] * 127 + [0.125] * (4096 - 128))
    one = put(1.0, device, "float32")
    for m in (8, 136):
        a, b = put(np.tile(vector, (m, 1)), device, FP8), put(np.tile(vector, (24, 1)), device, FP8).T
        assert (get(tw.scaled_matmul(a, b, one, one, out_dtype="float32")) == 65598).all()


def scales_and_their_effect(rng, kind, m, n, k):
    def powers_of_two(*shape):
        return 2.0 ** rng.integers(-2, 3, shape)

    if kind == "block":
        left, right = powers_of_two(m, -(-k // 128)), powers_of_two(-(-k // 128), -(-n // 128))
        return left, right, left.repeat(128, 1)[:, :k], right.repeat(128, 0).repeat(128, 1)[:k, :n]
    left = powers_of_two(m, 1) if kind in ("row", "rows only") else powers_of_two()
    right = powers_of_two(1, n) if kind in ("row", "columns only") else powers_of_two()
    return left, right, left, right


@pytest.mark.parametrize("kind", ["tensor", "row", "rows only", "columns only", "block"])
def test_random_shapes_and_strides(device, kind):
    for seed in range(10):
        rng = np.random.default_rng(seed)
        m, n, k = (int(rng.choice([1, 5, 16, 127, 129, 272])) for _ in range(3))
        a, b, bias = (small_integers(rng, shape) for shape in ((m, k), (k, n), n))
        scale_a, scale_b, on_a, on_b = scales_and_their_effect(rng, kind, m, n, k)
        out_dtype, tidy = str(rng.choice(["bfloat16", "float16", "float32"])), seed % 3 > 0
        out = Scattered(rng, np.full((m, n), np.nan), device, out_dtype, tidy)
        tw.scaled_matmul(
            *(Scattered(rng, values, device, FP8, tidy).tensor for values in (a, b)),
            *(
                Scattered(rng, np.asarray(scale), device, "float32", False).tensor
                for scale in (scale_a, scale_b)
            ),
            bias=put(bias, device, "bfloat16"),
            out_dtype=out_dtype,
            out=out.tensor,
        )
        assert np.array_equal(out.read(), rounded((a * on_a) @ (b * on_b) + bias, out_dtype)), f"seed {seed}"


def test_every_fp8_value_is_read_exactly(device):
    values = np.arange(256, dtype=np.uint8).view(put(0, device, FP8).numpy().dtype).astype(np.float64)
    a = np.zeros((256, 16))
    a[:, 0] = values
    one = put(1.0, device, "float32")
    result = tw.scaled_matmul(
        put(a, device, FP8), put(np.eye(16), device, FP8).T, one, one, out_dtype="float32"
    )
    assert np.array_equal(get(result)[:, 0], values, equal_nan=True)


def test_the_result_is_bfloat16_by_default(device):
    a, half = put(np.ones((4, 16)), device, FP8), put([0.5], device, "float32")
    result = tw.scaled_matmul(a, a.T, half, half)
    assert result.dtype == "bfloat16"
    assert (get(result) == 4).all()


@pytest.mark.parametrize(
    "shapes, dtypes, message",
    [
        ([(4, 256), (256, 8), (4, 2), (1, 8)], {}, r"scale_a is \(4, 2\).*\(4, 1\) and \(1, 8\).*\(2, 1\)"),
        ([(4, 16), (16, 4), (4,), (4,)], {}, r"scale_a is \(4,\)"),
        ([(2, 4, 16), (16, 8), (), ()], {}, "a is .* two axes"),
        ([(4, 16), (32, 8), (), ()], {}, "16 and 32"),
        ([(4, 16), (16, 8), (), ()], {3: "float16"}, "scale_b is float16"),
        ([(4, 16), (16, 8), (), ()], {0: "float16", 1: "float16"}, "a is float16; it must be float8_e4m3fn"),
    ],
)
def test_a_bad_call_is_explained(shapes, dtypes, message):
    usual = (FP8, FP8, "float32", "float32")
    with pytest.raises(tw.Error, match=message):
        tw.scaled_matmul(*(tw.zeros(shape, dtypes.get(at, usual[at])) for at, shape in enumerate(shapes)))
