import ml_dtypes
import numpy as np
import pytest

import tilewright as tw
from tests.ops.support import Scattered, get, put, rounded, small_integers

FP8 = "float8_e4m3fn"
SCALE_DTYPES = ["float32", "bfloat16", "float16", "float8_e8m0fnu"]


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


@pytest.mark.every_device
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


@pytest.mark.parametrize("kind", ["tensor", "row", "rows only", "block"])
def test_leading_axes_and_narrow_scales(device, kind):
    for seed, leading in enumerate([(), (3, 5), (2, 1, 3, 2), (2, 70), (2, 0)]):
        rng = np.random.default_rng(seed)
        n, k = (int(rng.choice([8, 136, 272])) for _ in range(2))
        a, b, bias = (small_integers(rng, shape) for shape in ((np.prod(leading, dtype=int), k), (k, n), n))
        scale_a, scale_b, on_a, on_b = scales_and_their_effect(rng, kind, len(a), n, k)
        expected = ((a * on_a) @ (b * on_b) + bias).reshape(*leading, n)
        a, scale_a = (x.reshape(*leading, x.shape[1]) if x.ndim else x for x in (a, np.asarray(scale_a)))
        weights, dtypes = put(b.T.copy(), device, FP8).T, rng.permutation(SCALE_DTYPES)
        scale_b = Scattered(rng, np.asarray(scale_b), device, dtypes[0], False).tensor
        options = {"bias": put(bias, device), "out_dtype": "float32"}
        dense = put(a, device, FP8), weights, put(scale_a, device, dtypes[1]), scale_b
        assert np.array_equal(get(tw.scaled_matmul(*dense, **options)), expected), f"seed {seed}"
        if a.size:
            a, scale_a, out = (
                Scattered(rng, values, device, dtype, True)
                for values, dtype in ((a, FP8), (scale_a, dtypes[2]), (expected * np.nan, "float32"))
            )
            tw.scaled_matmul(a.tensor, weights, scale_a.tensor, scale_b, **options, out=out.tensor)
            assert np.array_equal(out.read(), expected), f"seed {seed}"


@pytest.mark.parametrize(("dtype", "launches"), [("float32", 1), ("bfloat16", 2)])
def test_dense_leading_axes_are_more_rows(device, dtype, launches):
    shapes = [((4, 2, 8, 256), FP8), ((128, 256), FP8), ((4, 2, 8, 2), dtype), ((2, 1), dtype)]
    a, weight, *scales = (tw.zeros(*one, device.ordinal) for one in shapes)
    assert len(tw.plan(tw.scaled_matmul, a, weight.T, *scales).kernels) == launches


def test_every_e8m0_scale_is_read_exactly(device):
    scale_a = np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e8m0fnu)[:, None]
    a, b = put(np.ones((256, 16)), device, FP8), put(np.eye(16), device, FP8).T
    scales = tw.asarray(scale_a, device=device.ordinal), put(1.0, device, "float16")
    result = get(tw.scaled_matmul(a, b, *scales, out_dtype="float32"))
    np.testing.assert_array_equal(result[:, 0], [*2.0 ** np.arange(-127, 128), np.nan])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_block_scales_of_no_k(device, dtype):
    shapes = [((2, 3, 0), FP8), ((0, 8), FP8), ((2, 3, 0), dtype), ((0, 1), dtype)]
    operands = (tw.zeros(*one, device.ordinal) for one in shapes)
    assert (get(tw.scaled_matmul(*operands, bias=put(np.ones(8), device))) == np.ones((2, 3, 8))).all()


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
        ([(4, 16), (2, 16, 8), (), ()], {}, "b is .* two axes"),
        ([(), (16, 8), (), ()], {}, "a is a scalar"),
        ([(2, 4, 16), (16, 8), (4, 1), ()], {}, r"scale_a is \(4, 1\).*\(2, 4, 1\) and \(1, 8\)"),
        ([(4, 16), (32, 8), (), ()], {}, "16 and 32"),
        ([(4, 16), (16, 8), (), ()], {3: "uint8"}, "scale_b is uint8; it must be .* or float8_e8m0fnu"),
        ([(4, 16), (16, 8), (), ()], {0: "float16", 1: "float16"}, "a is float16; it must be float8_e4m3fn"),
    ],
)
def test_a_bad_call_is_explained(shapes, dtypes, message):
    usual = (FP8, FP8, "float32", "float32")
    with pytest.raises(tw.Error, match=message):
        tw.scaled_matmul(*(tw.zeros(shape, dtypes.get(at, usual[at])) for at, shape in enumerate(shapes)))
