"""precision="fp8" in the dense and grouped ops, against float64 on the quantised values."""

import numpy as np
import pytest

import tilewright as tw
from tests.ops.grouped_matmul.grouped_support import draw_ids, gated, products
from tests.ops.support import get, put, rounded
from tilewright.runtime.cuda.device import get_device

E4M3 = "float8_e4m3fn"
BY_SCALES = pytest.mark.parametrize("blocks", [True, False], ids=["blocks", "rows"])


def spread(scales, shape):
    """Scales for blocks of 128x128, at each of their elements."""
    return scales.repeat(128, -2).repeat(128, -1)[..., : shape[-2], : shape[-1]]


def fp8_weight(rng, device, blocks, *shape, unit=1.0):
    """It and its values. Neighbouring scales differ."""
    codes = rng.integers(-2, 3, shape).astype(np.float64)
    grid = (*shape[:-2], *(-(-size // 128) for size in shape[-2:])) if blocks else (*shape[:-1], 1)
    scales = unit * 2.0 ** (np.indices(grid).sum(0) % 3 - 1)
    weight = tw.QuantizedWeight.from_fp8(put(codes, device, E4M3), put(scales, device, "float32"))
    return weight, codes * (spread(scales, shape) if blocks else scales)


def activations(rng, *shape):
    """Every scale is a power of two, and many values, such as 17, have no code. All sums are exact."""
    x = rng.integers(-20, 21, shape).astype(np.float64)
    x[..., ::128] = 448
    return (
        x * 2.0 ** rng.integers(-4, -1, (*shape[:-1], -(-shape[-1] // 128))).repeat(128, -1)[..., : shape[-1]]
    )


def quantized(x, blocks):
    width = 128 if blocks else x.shape[-1]
    largest = np.maximum.reduceat(abs(x), range(0, x.shape[-1], width), axis=-1).astype(np.float32)
    scales = np.maximum(largest / np.float32(448), 2.0**-100).repeat(width, -1)[..., : x.shape[-1]]
    return rounded(x.astype(np.float32) / scales, E4M3) * scales


def assert_close(result, expected, share):
    assert abs(get(result) - expected).max() <= share * abs(expected).max()


@BY_SCALES
def test_linear_with_leading_axes_and_every_epilogue(device, blocks):
    rng = np.random.default_rng(0)
    x, bias, residual = (
        activations(rng, 2, 4, 259),
        rng.integers(9, size=136),
        rng.integers(9, size=(2, 3, 136)),
    )
    weight, values = fp8_weight(rng, device, blocks, 136, 259)
    out, rows = (
        put(residual, device, "float32"),
        put(np.pad(x, [(0, 0), (0, 0), (0, 5)]), device)[:, :3, :259],
    )
    options = {"activation": "relu", "out_dtype": "float32", "residual": out, "out": out}
    tw.linear(rows, weight, put(bias, device), precision="fp8", **options)
    assert (quantized(x, blocks) != x).any()
    assert (get(out) == np.maximum(quantized(x[:, :3], blocks) @ values.T + bias, 0) + residual).all()


@pytest.mark.parametrize(("up_blocks", "quantizings"), [(True, 1), (False, 2)])
def test_gated_linear_quantises_once_for_each_kind_of_scale(device, up_blocks, quantizings):
    rng = np.random.default_rng(1)
    x = activations(rng, 5, 256)
    (gate, gates), (up, ups) = (fp8_weight(rng, device, one, 136, 256) for one in (True, up_blocks))
    operands = put(x, device, "bfloat16"), gate, up
    plan = tw.plan(tw.gated_linear, *operands, activation="relu", precision="fp8")
    expected = np.maximum(quantized(x, True) @ gates.T, 0) * (quantized(x, up_blocks) @ ups.T)
    assert (get(plan(*operands)) == rounded(expected.astype(np.float32), "bfloat16")).all()
    assert sum(name.endswith("quantize") for name in plan.kernels) == quantizings


@BY_SCALES
@pytest.mark.parametrize(("tile_m", "dtype"), [(16, "bfloat16"), (128, "float16")])
def test_gathered_rows_keep_their_own_scales(device, blocks, tile_m, dtype):
    rng = np.random.default_rng(2)
    x, ids, bias = (
        activations(rng, 21, 648),
        draw_ids(rng, "invalid", (21, 2), 2),
        rng.integers(9, size=(2, 136)),
    )
    weights, values = fp8_weight(rng, device, blocks, 2, 136, 648)
    operands = put(x, device, dtype), weights, put(ids, device, "int32")
    result = tw.grouped_matmul(
        *operands, bias=put(bias, device), precision="fp8", config=tw.Config(tile_m=tile_m)
    )
    expected = products(quantized(x, blocks)[:, None].repeat(2, 1), values, ids, bias)
    assert (get(result) == rounded(expected, dtype)).all()


@pytest.mark.parametrize(
    ("tile_m", "blocks", "gate"),
    [
        (16, True, {}),
        (128, True, {}),
        pytest.param(16, False, {"interleaved": True}, marks=pytest.mark.exhaustive),
        pytest.param(128, False, {"activation": "gelu_tanh"}, marks=pytest.mark.exhaustive),
        pytest.param(128, True, {"interleaved": True, "limit": 3.0}, marks=pytest.mark.exhaustive),
    ],
    ids=str,
)
def test_a_layer_whose_up_starts_within_a_block_quantises_its_hidden_rows(device, tile_m, blocks, gate):
    rng = np.random.default_rng(3)
    x, ids, shares = activations(rng, 17, 136), draw_ids(rng, "uniform", (17, 2), 2), rng.random((17, 2))
    gate_up, first = fp8_weight(rng, device, blocks, 2, 2 * 192, 136, unit=1 / 64)
    down, second = fp8_weight(rng, device, blocks, 2, 136, 192, unit=1 / 8)
    operands = put(x, device), gate_up, down, put(ids, device, "int32"), put(shares, device, "float32")
    result = tw.moe(*operands, precision="fp8", config=tw.Config(tile_m=tile_m), **gate)

    def mixed(hidden):
        return (shares[..., None] * products(hidden, second, ids)).sum(1)

    hidden = rounded(
        gated(products(quantized(x, blocks)[:, None].repeat(2, 1), first, ids), **gate), "float16"
    )
    assert_close(result, mixed(quantized(hidden, blocks)), 2e-3)
    with pytest.raises(AssertionError):
        assert_close(result, mixed(hidden), 2e-3)


@pytest.mark.parametrize("blocks", [True, pytest.param(False, marks=pytest.mark.exhaustive)])
def test_batch_invariance_holds_across_the_kernels(device, blocks):
    rng = np.random.default_rng(4)
    x, ids = put(rng.standard_normal((40, 1024)), device), put(rng.integers(2, size=(40, 1)), device, "int32")
    experts, weight = (fp8_weight(rng, device, blocks, *shape, 64, 1024, unit=0.3)[0] for shape in ([2], []))

    def last_rows(tokens, tile_m):
        config, at = tw.Config(batch_invariant=True, tile_m=tile_m), slice(-tokens, None)
        grouped = tw.grouped_matmul(x[at], experts, ids[at], precision="fp8", config=config)
        dense = tw.linear(x[at], weight, precision="fp8", config=tw.Config(batch_invariant=True))
        return get(grouped)[-1].tolist(), get(dense)[-1].tolist()

    assert last_rows(1, 16) == last_rows(40, 16) == last_rows(40, 128)


def test_experts_write_a_result_of_any_strides(device):
    rng = np.random.default_rng(5)
    x, (weights, values) = activations(rng, 3, 16), fp8_weight(rng, device, True, 2, 5, 16)
    out = put(np.zeros((5, 3)), device).transpose(1, 0)
    tw.grouped_matmul(put(x, device), weights, offsets=put([1, 3], device, "int32"), precision="fp8", out=out)
    assert (get(out) == rounded(products(quantized(x, True), values, np.array([0, 1, 1])), "float16")).all()


def test_no_rows_give_no_result():
    device = get_device(0)
    weight, _ = fp8_weight(np.random.default_rng(6), device, True, 8, 16)
    assert tw.linear(tw.zeros((0, 16), "float16"), weight, precision="fp8").shape == (0, 8)


def test_errors_say_which_weights_the_kernels_take():
    x, ids, shares = tw.zeros((1, 256), "float16"), tw.zeros((1, 1), "int32"), tw.zeros((1, 1), "float32")

    def fp8(shape, scales):
        return tw.QuantizedWeight.from_fp8(tw.zeros(shape, E4M3), tw.zeros(scales, "float32"))

    plain, good = tw.zeros((8, 256), "float16"), fp8((8, 256), (1, 2))
    with pytest.raises(tw.UnsupportedError, match="'fp8' and weight is float16; it must be a tw"):
        tw.linear(x, plain, precision="fp8")
    with pytest.raises(tw.UnsupportedError, match="up is quantised as int4"):
        tw.gated_linear(x, good, tw.QuantizedWeight.quantize(plain, "int4"), precision="fp8")
    with pytest.raises(tw.UnsupportedError, match="scales of weights may differ within such a block"):
        tw.grouped_matmul(x, fp8((2, 8, 256), (2, 8, 2)), ids, precision="fp8")
    with pytest.raises(tw.ShapeError, match="precision is 'tf32'; it must be one of 'strict', 'fp8'"):
        tw.gated_linear(x, good, good, precision="tf32")
    with pytest.raises(tw.ShapeError, match="precision is 'fp8'; it must be one of 'strict', 'tf32'"):
        tw.matmul(x, plain.T, precision="fp8")
    # Up's blocks count from its own first row; or half a tile would straddle two blocks.
    for inner, blocks in ((192, 4), (160, 3)):
        weights = fp8((2, 2 * inner, 256), (2, blocks, 2)), fp8((2, 256, inner), (2, 2, 2))
        with pytest.raises(tw.UnsupportedError, match=f"I is {inner}; with precision='fp8'"):
            tw.moe(x, *weights, ids, shares, precision="fp8")
