"""tw.attention's results, on each architecture."""

import numpy as np
import pytest

import tilewright as tw
from emulator.api import SCHEDULES
from tests.ops.attention.plain_attention import plain_attention
from tests.ops.support import Scattered, get, ones, put, rounded
from tilewright.core.layout import Layout
from tilewright.runtime import library

FAMILIES = ("prefill", "decode", "fma")


def config_for(family, device):
    """Pins a kind of kernel for heads of 64, whichever the model would choose."""
    rows = {"sync": 128, "wgmma": 192, "tcgen05": 256}[library.shipped().arch_for(device.gpu).family]
    prefill = tw.Config(tile_m=rows)
    return {"prefill": prefill, "decode": tw.Config(tile_m=16), "fma": tw.Config(async_copy=False)}[family]


@pytest.fixture(params=FAMILIES)
def config(request, device):
    return config_for(request.param, device)


def normal(rng, *shape, dtype="float16"):
    return rounded(rng.standard_normal(shape), dtype)


def ramp(keys):
    return np.arange(1.0, keys + 1)[:, None].repeat(64, axis=1)


def on_device(options, device):
    dtypes = {"sinks": "float32", "kv_start": "int32", "kv_end": "int32"}
    return {
        name: put(value, device, dtypes[name]) if name in dtypes else value for name, value in options.items()
    }


def assert_as_good_as_plain(result, lse, q, k, v, dtype, **options):
    exact, exact_lse = plain_attention(q, k, v, **options)
    plain, _ = plain_attention(q, k, v, dtype, **options)
    # Plain attention is lucky now and then, and no worse than a perfect result that is rounded.
    last_place = np.abs(exact).max() * 2.0**-23
    assert np.abs(result - exact).max() <= 2 * max(np.abs(plain - exact).max(), last_place)
    np.testing.assert_allclose(lse, exact_lse, rtol=1e-5, atol=1e-5)


def check(device, q, k, v, dtype="float16", config=None, **options):
    arrays = (put(x, device, dtype) for x in (q, k, v))
    out, lse = tw.attention(*arrays, return_lse=True, config=config, **on_device(options, device))
    assert_as_good_as_plain(get(out), get(lse), q, k, v, dtype, **options)


def random_options(rng, batch, heads, seq_k):
    options = {"causal": [False, "top_left", "bottom_right", "bottom_right"][rng.integers(4)]}
    if options["causal"] and rng.random() < 0.4:
        options["window"] = int(rng.integers(1, seq_k + 2))
    elif rng.random() < 0.3:
        options["window"] = tuple(None if rng.random() < 0.2 else int(rng.integers(seq_k)) for _ in "lr")
    if rng.random() < 0.2:
        options["softcap"] = float(rng.choice([0.5, 5, 50, 1e4]))
    if rng.random() < 0.3:
        options["scale"] = float(rng.choice([-0.2, 0.02, 0.3]))
    if rng.random() < 0.4:
        options["sinks"] = normal(rng, heads) * 4
    if rng.random() < 0.4:
        options["kv_start"] = rng.integers(-2, seq_k // 2 + 2, batch)
    if rng.random() < 0.5:
        options["kv_end"] = rng.integers(seq_k // 3, seq_k + 3, batch)
    return options


def spoil_invalid_keys(array, kv_start=0, kv_end=np.inf, **_):
    keys = np.arange(array.shape[-2])[:, None]
    start, end = (np.asarray(bound)[..., None, None, None] for bound in (kv_start, kv_end))
    return np.where((start <= keys) & (keys < end), array, np.nan)


def transposed_view(values, device, dtype):
    """Stored [..., S, H, D]."""
    axes = (*range(values.ndim - 3), values.ndim - 2, values.ndim - 3, values.ndim - 1)
    return put(np.ascontiguousarray(values.transpose(axes)), device, dtype).transpose(*axes)


@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.exhaustive) for n in range(1, 8))])
def test_random_problems_are_within_twice_the_error_of_plain_attention(device, seed):
    rng = np.random.default_rng([seed, device.ordinal])
    for _ in range(40):
        batch = [(), (2,), (3,), (2, 2)][rng.integers(4)]
        kv_heads, group = int(rng.integers(1, 3)), int(rng.choice([1, 1, 2, 3, 4, 8]))
        qk_dim = int(
            rng.choice([64, 128, 256, 8 * rng.integers(1, 33), 8 * rng.integers(1, 65), rng.integers(1, 300)])
        )
        # One dtype for each size, as in test_varlen.py, which halves what `make test` compiles.
        dtype = "float32" if rng.random() < 0.1 else ("float16", "bfloat16")[(seed + (qk_dim > 96)) % 2]
        v_dim = qk_dim if rng.random() < 0.8 else 8 * int(rng.integers(1, 20))
        scattered = rng.random() < 0.12
        is_slow = scattered or dtype == "float32" or qk_dim % 8 or qk_dim > 256
        seq_q = int(
            rng.choice([1, rng.integers(1, 9), rng.integers(1, 1 + (60 if is_slow else 400) // group)])
        )
        seq_k = int(rng.integers(1, 70 if is_slow else 450))

        options = random_options(rng, batch, kv_heads * group, seq_k)
        q = normal(rng, *batch, kv_heads * group, seq_q, qk_dim, dtype=dtype)
        k, v = (
            spoil_invalid_keys(normal(rng, *batch, kv_heads, seq_k, dim, dtype=dtype), **options)
            for dim in (qk_dim, v_dim)
        )
        if scattered:
            arrays = [Scattered(rng, x, device, dtype, tidy=False).tensor for x in (q, k, v)]
            target = Scattered(rng, np.zeros((*q.shape[:-1], v_dim)), device, dtype, tidy=False)
        else:
            arrays = [
                transposed_view(x, device, dtype) if rng.random() < 0.5 else put(x, device, dtype)
                for x in (q, k, v)
            ]
            target = None
        out, lse = tw.attention(
            *arrays, out=target and target.tensor, return_lse=True, **on_device(options, device)
        )
        assert_as_good_as_plain(target.read() if target else get(out), get(lse), q, k, v, dtype, **options)


@pytest.mark.parametrize("heads, kv_heads", [(48, 1), (6, 2)])
def test_grouped_heads(device, config, heads, kv_heads):
    rng = np.random.default_rng(1)
    q, k, v = normal(rng, 1, heads, 5, 64), *normal(rng, 2, 1, kv_heads, 37, 64)
    check(device, q, k, v, config=config, causal="bottom_right")


@pytest.mark.parametrize(
    "seq_q, seq_k, causal, expected, keys_seen",
    [
        (2, 5, "bottom_right", [2.5, 3], [4, 5]),
        (2, 5, "top_left", [1, 1.5], [1, 2]),
        (5, 2, "bottom_right", [0, 0, 0, 1, 1.5], [0, 0, 0, 1, 2]),
    ],
)
def test_alignment_of_the_causal_mask(device, config, seq_q, seq_k, causal, expected, keys_seen):
    q, k, v = (put(x, device) for x in (np.zeros((seq_q, 64)), np.zeros((seq_k, 64)), ramp(seq_k)))
    out, lse = tw.attention(q, k, v, causal=causal, return_lse=True, config=config)
    np.testing.assert_array_equal(get(out), np.array(expected)[:, None].repeat(64, axis=1))
    np.testing.assert_allclose(np.exp(get(lse)), keys_seen, rtol=1e-6)
    assert list(np.isneginf(get(lse))) == [count == 0 for count in keys_seen]


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_no_keys_give_zeros(device, dtype):
    nothing = ones((0, 64), device, dtype)
    out, lse = tw.attention(
        ones((5, 64), device, dtype), nothing, nothing, causal="bottom_right", return_lse=True
    )
    np.testing.assert_array_equal(get(out), np.zeros((5, 64)))
    assert np.isneginf(get(lse)).all()


@pytest.mark.parametrize("shape", [(0, 2, 3, 64), (1, 0, 3, 64), (1, 2, 0, 64)])
def test_no_queries_give_empty_results(device, shape):
    kv = ones((*shape[:2], 4, 64), device)
    out, lse = tw.attention(ones(shape, device), kv, kv, return_lse=True)
    assert (out.shape, lse.shape) == (shape, shape[:-1])


@pytest.mark.parametrize("scale", [0, -1, 1e-45])
def test_a_scale_that_is_not_positive(device, config, scale):
    q = ones((4, 64), device)
    out = tw.attention(q, q, put(ramp(4), device), causal=True, scale=scale, config=config)
    np.testing.assert_array_equal(get(out)[:, 0], [1, 1.5, 2, 2.5])


@pytest.mark.parametrize("scale", [-0.5, 30.0])
def test_logits_far_from_zero_in_unmasked_tiles(device, config, scale):
    rng = np.random.default_rng(2)
    q, k, v = normal(rng, 1, 3, 64) * 4, *normal(rng, 2, 1, 300, 64) * 4
    out = tw.attention(*(put(x, device) for x in (q, k, v)), scale=scale, config=config)
    np.testing.assert_allclose(get(out), plain_attention(q, k, v, scale=scale)[0], atol=0.02)


@pytest.mark.parametrize("sign", [1, -1])
def test_logits_at_the_documented_limit(device, config, sign):
    rng = np.random.default_rng(3)
    q, k = (rounded(rng.uniform(950, 1118, (1, rows, 1)), "float16").repeat(64, axis=2) for rows in (40, 150))
    k[0, 77] = 1118 if sign > 0 else 949
    out = tw.attention(*(put(x, device) for x in (q, k * sign, ramp(150)[None])), config=config)
    np.testing.assert_allclose(get(out), plain_attention(q, k * sign, ramp(150)[None])[0], rtol=2**-10)


@pytest.mark.parametrize("causal", [False, "bottom_right"])
def test_nan_outside_the_valid_keys(device, config, causal):
    rng = np.random.default_rng(3)
    bounds = {"kv_start": np.array([0, 7, 130, 200, 90, -5]), "kv_end": np.array([1, 135, 259, 200, 20, 999])}
    k, v = (spoil_invalid_keys(x, **bounds) for x in normal(rng, 2, 6, 1, 270, 64))
    check(device, normal(rng, 6, 2, 3, 64), k, v, config=config, causal=causal, **bounds)


def test_nan_in_a_valid_key_shows(device, config):
    k = np.ones((40, 64))
    k[33, 5] = np.nan
    out, lse = tw.attention(
        ones((2, 64), device), put(k, device), ones((40, 64), device), return_lse=True, config=config
    )
    assert np.isnan(get(out)).all() and np.isnan(get(lse)).all()


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_sinks_count_once_however_keys_are_split(device, config, dtype):
    q, k = tw.zeros((2, 4, 1, 64), "float16", device.ordinal), ones((2, 1, 1024, 64), device)
    sinks = np.array([-np.inf, 0, 7, 512])
    kv_end = put([1024, 0], device, "int32")
    out, lse = tw.attention(
        q, k, k, sinks=put(sinks, device, dtype), kv_end=kv_end, return_lse=True, config=config
    )
    np.testing.assert_allclose(get(out)[0, :, 0, 0], 1024 / (1024 + np.exp(sinks)), atol=1e-3)
    np.testing.assert_allclose(get(lse)[..., 0], [np.logaddexp(np.log(1024), sinks), sinks], rtol=1e-6)
    assert not get(out)[1].any()


@pytest.mark.parametrize("dim", [8, 72, 96, 200])
def test_slices_of_a_fused_buffer_run_on_tensor_cores(device, dim):
    fused = normal(np.random.default_rng(4), 2, 33, 8, dim)
    cuts = (slice(4), slice(4, 6), slice(6, 8))
    q, k, v = (put(fused, device)[:, :, cut].transpose(0, 2, 1, 3) for cut in cuts)
    plan = tw.plan(tw.attention, q, k, v, causal=True, return_lse=True)
    assert not any("fma" in name for name in plan.kernels)
    host = (fused[:, :, cut].transpose(0, 2, 1, 3) for cut in cuts)
    assert_as_good_as_plain(*map(get, plan(q, k, v)), *host, "float16", causal=True)


@pytest.mark.parametrize("shape", [(4, 9, 64), (1, 9, 64), (9, 64)], ids=str)
def test_a_q_with_fewer_axes_is_broadcast(device, shape):
    rng = np.random.default_rng(5)
    q, (k, v) = normal(rng, *shape), normal(rng, 2, 3, 1 if shape[0] == 1 else 2, 50, 64)
    out, lse = tw.attention(*(put(x, device) for x in (q, k, v)), return_lse=True)
    whole = np.broadcast_to(q, (3, shape[0] if len(shape) == 3 else 2, 9, 64))
    assert out.shape == whole.shape
    assert_as_good_as_plain(get(out), get(lse), whole, k, v, "float16")


def test_the_cap_comes_before_the_mask(device, config):
    zeros, v = put(np.zeros((2, 64)), device), put(100 * (ramp(2) - 1), device)
    out = tw.attention(zeros, zeros, v, causal=True, softcap=1, config=config)
    np.testing.assert_array_equal(get(out)[:, 0], [0, 50])


@pytest.mark.parametrize(
    "window, causal, expected",
    [
        ((1, 1), False, [3, 4, 4.5]),
        ((0, None), False, [4, 4.5, 5]),
        ((None, 1), False, [2.5, 3, 3]),
        ([0, 0], False, [3, 4, 5]),
        ((1, 9), "top_left", [1, 1.5, 2.5]),
    ],
)
def test_two_sided_windows(device, config, window, causal, expected):
    q, k, v = (put(x, device) for x in (np.zeros((3, 64)), np.zeros((5, 64)), ramp(5)))
    out = tw.attention(q, k, v, window=window, causal=causal, config=config)
    np.testing.assert_array_equal(get(out)[:, 0], expected)


def test_keys_shared_by_a_batch(device, config):
    rng = np.random.default_rng(5)
    check(
        device, normal(rng, 3, 4, 9, 64), normal(rng, 1, 2, 50, 64), normal(rng, 3, 2, 50, 64), config=config
    )


def test_offsets_past_32_bits(device, config):
    rng = np.random.default_rng(6)
    values = normal(rng, 3, 3, 1, 3, 64)
    room = tw.empty((1 << 31) + (1 << 13), "float16", device.ordinal)
    strides = [(1 << 30, 0, 64, 1), (64, 0, 1 << 30, 1), (64, 0, 1 << 30, 1), (1 << 30, 0, 64, 1)]
    q, k, v, out = (
        room[256 * index :]._view(Layout(room._layout.dtype, (3, 1, 3, 64), each))
        for index, each in enumerate(strides)
    )
    for view, host in zip((q, k, v), values, strict=True):
        tw.add(put(host, device), put(0 * host, device), out=view)
    _, lse = tw.attention(q, k, v, out=out, return_lse=True, config=config)
    dense = tw.add(out, put(0 * values[0], device))
    assert_as_good_as_plain(get(dense), get(lse), *values, "float16")


def test_a_batch_past_the_grids_second_axis_launches(device, config, emulator):
    q = tw.empty((70_000, 1, 1, 8), "float16", device.ordinal)
    with emulator.options(execute=False):
        tw.attention(q, q, q, config=config)
    (launch,) = emulator.take_launches()
    assert launch.grid in ([70_000, 1, 1], [device.gpu.sms, 1, 1])


def test_split_keys_give_the_same_bits_under_every_schedule(device, emulator):
    rng = np.random.default_rng(7)
    q, k, v = (put(normal(rng, *shape), device) for shape in ((4, 1, 64), (1, 6000, 64), (1, 6000, 64)))
    assert "combine" in tw.plan(tw.attention, q, k, v).kernels[-1]
    results = set()
    for schedule in SCHEDULES:
        with emulator.options(schedule=schedule):
            results.add(tw.attention(q, k, v).numpy().tobytes())
    assert len(results) == 1


def test_one_plan_serves_a_growing_cache(device):
    rng = np.random.default_rng(8)
    q, k, v = normal(rng, 1, 4, 1, 64), *normal(rng, 2, 1, 1, 3000, 64)
    arrays = [put(x, device) for x in (q, k, v)]
    options = {"causal": "bottom_right", "window": 2000}
    plan = tw.plan(tw.attention, *arrays, kv_end=put([0], device, "int32"), return_lse=True, **options)
    workspace = tw.empty(plan.workspace_bytes, "uint8", device.ordinal)
    for length in (1, 65, 2999):
        out, lse = plan(*arrays, kv_end=put([length], device, "int32"), workspace=workspace)
        assert_as_good_as_plain(get(out), get(lse), q, k, v, "float16", kv_end=np.array([length]), **options)


def test_host_arrays_get_both_results_on_the_host():
    q, k, v = normal(np.random.default_rng(9), 3, 2, 10, 64).astype(np.float16)
    target = np.empty_like(q)
    for out in (None, target):
        result, lse = tw.attention(q, k, v, return_lse=True, out=out)
        assert (result is target, type(lse), lse.dtype) == (out is target, np.ndarray, np.float32)
        assert_as_good_as_plain(result, lse, q, k, v, "float16")
