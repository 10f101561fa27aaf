"""The four ops that take quantised weights, against float64 on the checkpoint's values."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tilewright as tw
from tests.ops.quantized_weight import checkpoints
from tests.ops.quantized_weight.checkpoints import E4M3, FORMATS, random_shape
from tests.ops.support import Scattered, get, kernels_of, ones, put, rounded

Weight = tw.QuantizedWeight
DTYPES = ("float16", "bfloat16")
HALF_ULP = {"float16": 2.0**-11, "bfloat16": 2.0**-8}


def activations(rng, shape, dtype):
    return rounded(rng.standard_normal(shape), dtype)


def assert_near(result, expected, spread, dtype):
    """A weight may be rounded to the dtype, or its scale and then itself. `spread` is the terms' norm."""
    errors = abs(get(result) - expected) / (HALF_ULP[dtype] * (abs(expected) + 4 * spread) + 1e-7)
    assert result.shape == expected.shape and errors.max(initial=0) <= 1


def product(x, values):
    return x @ values.T, np.sqrt(x**2 @ values.T**2)


def silu(x):
    return x / (1 + np.exp(-x))


def cases(rows, dtypes=DTYPES):
    """Each format, and in turn each dtype and each count of rows."""
    for seed, format in enumerate(FORMATS):
        for turn, m in enumerate(rows):
            yield np.random.default_rng([seed, turn]), format, dtypes[(seed + turn) % len(dtypes)], m


def one_dtype(device):
    """Each takes a kernel that is slow to compile, so the devices share them out."""
    return [DTYPES[device.ordinal % 2 == 0]]


@pytest.mark.every_device
def test_linear(device):
    for rng, format, dtype, m in cases([3, 27, 150]):
        checkpoint = format(rng, random_shape(rng, format, 200, 400))
        x = activations(rng, (m, checkpoint.values.shape[1]), dtype)
        assert_near(
            tw.linear(put(x, device, dtype), checkpoint.load(device)), *product(x, checkpoint.values), dtype
        )


def test_linear_of_any_layout_with_all_of_its_epilogue(device):
    for rng, format, dtype, m in cases([5]):
        checkpoint = format(rng, shape := random_shape(rng, format, 100, 300))
        x, bias, residual = (
            activations(rng, one, dtype) for one in ((2, m, shape[1]), shape[:1], (2, m, shape[0]))
        )
        out = Scattered(rng, residual, device, dtype, tidy=False)
        arrays = (
            Scattered(rng, x, device, dtype, tidy=False).tensor,
            checkpoint.load(device),
            put(bias, device, dtype),
        )
        tw.linear(*arrays, activation="relu", residual=out.tensor, out=out.tensor)
        sums, spread = product(x, checkpoint.values)
        out.read()
        assert_near(out.tensor, np.maximum(sums + bias, 0) + residual, spread, dtype)


def test_gated_linear(device):
    for rng, format, dtype, m in cases([9, 70], one_dtype(device)):
        shape = random_shape(rng, format, 100, 300)
        # The last pair is packed in two ways.
        gate, up = (
            format(rng, shape),
            (checkpoints.fp8_blocks if format is FORMATS[-1] else format)(rng, shape),
        )
        x = activations(rng, (m, shape[1]), dtype)
        (gates, gate_spread), (ups, up_spread) = product(x, gate.values), product(x, up.values)
        result = tw.gated_linear(put(x, device, dtype), gate.load(device), up.load(device))
        assert_near(result, silu(gates) * ups, gate_spread * abs(ups) + up_spread * abs(gates), dtype)


def test_grouped_matmul(device):
    for rng, format, dtype, tokens in cases([4, 90], one_dtype(device)):
        checkpoint = format(rng, (3, *random_shape(rng, format, 100, 300)))
        x, ids = (
            activations(rng, (tokens, checkpoint.values.shape[2]), dtype),
            rng.integers(3, size=(tokens, 2)),
        )
        sums, spread = np.stack([product(x, one) for one in checkpoint.values], 1)[
            :, ids, np.arange(tokens)[:, None]
        ]
        result = tw.grouped_matmul(put(x, device, dtype), checkpoint.load(device), put(ids, device, "int32"))
        assert_near(result, sums, spread, dtype)


def assert_moe(device, rng, gate_up, down, dtype, tokens):
    experts, _, hidden = gate_up.values.shape
    x, ids = activations(rng, (tokens, hidden), dtype), rng.integers(experts, size=(tokens, 2))
    shares = rounded(rng.uniform(size=ids.shape), "float32")
    routing = put(ids, device, "int32"), put(shares, device, "float32")
    result = get(tw.moe(put(x, device, dtype), gate_up.load(device), down.load(device), *routing))
    gates, ups = np.split(np.einsum("tk,tcnk->tcn", x, gate_up.values[ids]), 2, -1)
    expected = np.einsum("tc,tci,tchi->th", shares, silu(gates) * ups, down.values[ids])
    assert abs(result - expected).max() <= 4 * HALF_ULP[dtype] * abs(expected).max()


def test_moe(device):
    for rng, format, dtype, tokens in cases([3], one_dtype(device)):
        assert_moe(device, rng, format(rng, (3, 256, 128)), format(rng, (3, 128, 128)), dtype, tokens)
    assert_moe(
        device, rng, checkpoints.mxfp4(rng, (2, 192, 160)), checkpoints.gptq(rng, (2, 160, 96)), dtype, 120
    )


def test_fp8_experts_whose_halves_have_blocks_of_their_own(device):
    rng = np.random.default_rng(0)

    def stacked(inner):
        gate, up = (checkpoints.fp8_blocks(rng, (2, inner, 128)) for _ in "gu")
        arrays = tuple(np.concatenate(pair, 1) for pair in zip(gate.arrays, up.arrays, strict=True))
        return gate._replace(arrays=arrays, values=np.concatenate([gate.values, up.values], 1))

    assert_moe(device, rng, stacked(192), checkpoints.fp8_blocks(rng, (2, 128, 192)), *one_dtype(device), 5)
    # Its four blocks could as well count from the first row.
    with pytest.raises(tw.Error, match=r"I\b.*224"):
        assert_moe(device, rng, stacked(224), checkpoints.fp8_blocks(rng, (2, 128, 224)), "bfloat16", 5)


def test_the_zeros_of_gptq_and_awq(device):
    def full(shape, nibble):
        return put(np.full(shape, 0x11111111 * nibble, np.uint32).view(np.int32), device, "int32")

    x, scales = ones((1, 128), device), put(np.full((1, 8), 0.5), device)
    first, second = (
        Weight.from_gptq(full((16, 8), 9), full((1, 1), 7), scales, v2=v2) for v2 in (False, True)
    )
    awq = Weight.from_awq(full((128, 1), 9), full((1, 1), 0), scales)
    assert [get(tw.linear(x, one)).tolist() for one in (first, second, awq)] == [
        [[n] * 8] for n in (64, 128, 576)
    ]

    awq = Weight.from_awq(full((128, 1), 8), put([[0x76543210]], device, "int32"), ones((1, 8), device))
    assert_array_equal(get(tw.linear(put(np.eye(1, 128), device), awq)), [[8, 4, 7, 3, 6, 2, 5, 1]])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("m", [1, 300])
def test_an_mxfp4_weight_past_float16_and_a_scale_of_nan(device, dtype, m):
    blocks = np.zeros((3, 1, 16), np.uint8)
    blocks[:, 0, 0] = 7
    weight = Weight.from_mxfp4(put(blocks, device, "uint8"), put([[143], [255], [127]], device, "uint8"))
    result = tw.linear(put(np.full((m, 32), 2.0**-10), device, dtype), weight)
    assert_array_equal(get(result), [[384, np.nan, 6 / 1024]] * m)


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_fp8_code_is_exact_and_nan_stays_in_its_row(device, dtype):
    codes = np.arange(256, dtype=np.uint8).view(E4M3)[:, None]
    weight = Weight.from_fp8(tw.asarray(codes, device=device.ordinal), 1.0)
    assert_array_equal(
        get(tw.linear(ones((2, 1), device, dtype), weight)), [codes[:, 0].astype(np.float64)] * 2
    )


def test_host_arrays_no_rows_and_a_plan():
    rng = np.random.default_rng(0)
    checkpoint = checkpoints.awq(rng, (24, 128))
    weight, x = Weight.from_awq(*checkpoint.arrays), activations(rng, (2, 128), "float16").astype(np.float16)
    result = tw.linear(x, weight)
    assert_near(tw.asarray(result), *product(x.astype(np.float64), checkpoint.values), "float16")
    assert isinstance(result, np.ndarray) and tw.linear(x[:0], weight).shape == (0, 24)

    plan = tw.plan(tw.linear, tw.asarray(x), weight)
    assert_array_equal(plan(tw.asarray(x), weight).numpy(), result)
    with pytest.raises(tw.ShapeError, match="weight"):
        plan(tw.asarray(x), Weight.quantize(np.zeros((24, 128), np.float16), "mxfp4"))


def test_batch_invariance(device):
    rng, config = np.random.default_rng(0), tw.Config(batch_invariant=True)
    weight, x = checkpoints.gptq(rng, (72, 1024)).load(device), put(rng.standard_normal((150, 1024)), device)
    whole = get(tw.linear(x, weight, out_dtype="float32", config=config))
    for rows in (slice(7, 8), slice(100, 120)):
        assert_array_equal(get(tw.linear(x[rows], weight, out_dtype="float32", config=config)), whole[rows])


def test_many_rows_run_on_the_best_mma(device):
    weight = checkpoints.symmetric(np.random.default_rng(0), (512, 512)).load(device)
    plan = tw.plan(tw.linear, tw.empty((4096, 512), "bfloat16", device.ordinal), weight)
    kernel = kernels_of(plan, device)[-1]
    assert device.gpu.family in f"{kernel.template} {kernel.name}"


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda w, x: tw.linear(x((2, 96)), w(16, 128)), "96.*128"),
        (lambda w, x: tw.linear(x((2, 128), "float32"), w(16, 128)), "float32.*float16"),
        (lambda w, x: tw.linear(x((2, 128)), w(2, 16, 128)), r"weight is .*\(2, 16, 128\)"),
        (lambda w, x: tw.linear(w(16, 128), x((2, 128))), r"x is .*QuantizedWeight"),
        (lambda w, x: tw.matmul(x((2, 16)), w(16, 128)), r"b is .*QuantizedWeight"),
        (lambda w, x: tw.gated_linear(x((2, 128)), w(16, 128), w(32, 128)), "16.*32|32.*16"),
        (
            lambda w, x: tw.grouped_matmul(x((2, 128)), w(16, 128), x(2, "int32")),
            r"weights? is .*\(16, 128\)",
        ),
    ],
)
def test_errors(call, message):
    with pytest.raises(tw.Error, match=message):
        call(
            lambda *shape: Weight.quantize(tw.zeros(shape, "float16"), "int4"),
            lambda shape, dtype="float16": tw.zeros(shape, dtype),
        )
