import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tilewright as tw
from emulator import cuda
from tests.ops.grouped_matmul.grouped_support import (
    LAYOUTS,
    ROUTERS,
    draw_ids,
    matmul_variants,
    products,
    put_weights,
    tma_variants,
    under_every_schedule,
)
from tests.ops.support import Scattered, get, ones, put, rounded, small_integers
from tests.runtime.support import address

INT_MIN = -(2**31)


def constant_experts(values, n, k, device):
    return put(np.broadcast_to(np.reshape(values, (-1, 1, 1)), (len(values), n, k)), device)


def rows_of(values, n):
    return np.repeat(np.array(values, float)[:, None], n, axis=1)


def multiply(x, weights, *ids, **options):
    """Into NaN, so that zeros must be written."""
    shape = (*(ids[0].shape if ids else x.shape[:1]), weights.shape[1])

    def compute():
        out = tw.asarray(np.full(shape, np.nan), x.dtype, x.device)
        return tw.grouped_matmul(x, weights, *ids, out=out, **options)

    return under_every_schedule(compute)


def test_no_tile_spans_two_experts(device):
    x, weights = ones((384, 128), device), constant_experts([1, 2], 384, 128, device)
    expected = rows_of([128] * 128 + [256] * 256, 384)
    assert_array_equal(multiply(x, weights, put([0] * 128 + [1] * 256, device, "int32")), expected)
    assert_array_equal(multiply(x, weights, offsets=put([128, 384], device, "int32")), expected)


def test_experts_without_rows_may_hold_anything(device):
    weights = constant_experts([np.nan, 2, np.nan, 4, np.nan], 8, 64, device)
    result = multiply(ones((3, 64), device), weights, put([3, 1, 3], device, "int32"))
    assert_array_equal(result, rows_of([256, 128, 256], 8))


@pytest.mark.parametrize(
    ("ids", "dtype", "expected"),
    [
        ([0, -1, 1, 2, INT_MIN], "int32", [64, 0, 128, 0, 0]),
        ([2**32, 1, 2**32 + 1, -(2**32)], "int64", [0, 128, 0, 0]),
        ([2**31, 2**32 - 1, 1], "uint32", [0, 0, 128]),
        ([-1] * 70, "int32", [0] * 70),
    ],
)
def test_a_row_without_an_expert_gives_zeros_whatever_it_holds(device, ids, dtype, expected):
    x = put(np.where(rows_of(expected, 64) == 0, np.nan, 1), device)
    result = multiply(x, constant_experts([1, 2], 8, 64, device), put(np.array(ids, dtype), device, dtype))
    assert_array_equal(result, rows_of(expected, 8))
    assert not np.signbit(result).any()


@pytest.mark.parametrize(
    ("offsets", "experts"),
    [
        ([2, 2, 3], [0, 0, 2, -1, -1]),
        ([0, 0, 0], [-1] * 5),
        ([0, 0, 5], [2] * 5),
        ([1, 2**31 - 1, 7], [0, 1, 1, 1, 1]),
        ([INT_MIN, 3, 1], [1, 1, 1, -1, -1]),
    ],
)
def test_offsets_are_held_in_order_and_within_the_rows(device, offsets, experts):
    x, weights = ones((5, 64), device), constant_experts([1, 2, 3], 8, 64, device)
    result = multiply(x, weights, offsets=put(offsets, device, "int32"))
    assert_array_equal(result, rows_of(64 * (np.array(experts) + 1), 8))


@pytest.mark.parametrize(("m", "experts", "n", "k"), [(0, 2, 8, 8), (3, 0, 8, 8), (3, 2, 0, 8), (3, 2, 8, 0)])
def test_empty_sizes(device, m, experts, n, k):
    x, weights, bias = ones((m, k), device), ones((experts, n, k), device), ones((experts, n), device)
    expected = np.full((m, n), min(experts, 1))
    assert_array_equal(multiply(x, weights, put(np.zeros(m), device, "int32"), bias=bias), expected)
    assert_array_equal(multiply(x, weights, offsets=put([m] * experts, device, "int32"), bias=bias), expected)


@pytest.mark.parametrize(
    ("m", "experts", "launches"), [(32, 1024, 1), (33, 5, 2), (150, 1024, 2), (4096, 3, 2), (4097, 70, 3)]
)
def test_many_experts_and_many_rows(device, m, experts, launches):
    rng = np.random.default_rng(m)
    x, weights = small_integers(rng, (m, 8)), small_integers(rng, (experts, 8, 8))
    ids = draw_ids(rng, "invalid", m, experts)
    ids[:2] = experts - 1, 0
    operands = put(x, device), put(weights, device), put(ids, device, "int32")
    assert len(tw.plan(tw.grouped_matmul, *operands).kernels) == launches
    assert_array_equal(get(tw.grouped_matmul(*operands)), products(x, weights, ids))


def test_routing_of_more_rows_than_its_blocks_take_at_once(emulator):
    """Only the routing is of interest, so few rows have an expert."""
    ids = np.full(270_000, -1, np.int32)
    ids[::997] = np.arange(len(ids[::997])) % 3
    weights = np.arange(1, 4, dtype=np.float16).reshape(3, 1, 1)
    with emulator.options(checks="off"):
        result = tw.grouped_matmul(np.ones((len(ids), 1), np.float16), weights, ids)
    assert_array_equal(result[:, 0], ids + 1)


def test_one_expert_with_more_rows_than_a_band_of_tiles(device):
    rng = np.random.default_rng(0)
    fast = (one for one in matmul_variants(device, "float16") if "_nt_" in one.kernel.name)
    variant = min(fast, key=lambda one: one.kernel.tile_m)
    m, n = 18 * variant.kernel.tile_m + 1, variant.kernel.tile_n + 8
    x, weights = small_integers(rng, (m, 8)), small_integers(rng, (2, n, 8))
    stored = put(weights, device)
    result = tw.grouped_matmul(put(x, device), stored, put(np.ones(m), device, "int32"), config=variant)
    assert_array_equal(get(result), x @ weights[1].T)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_experts_that_end_around_a_box_or_half_a_tile(device, layout):
    """The second consumer, or the second block of a pair, may have one row or none."""
    rng = np.random.default_rng(0)
    for variant in tma_variants(device, layout):
        half = variant.kernel.tile_m // 2
        counts = [half + 1, 16, 0, half, 17, 3 * half + 1, 8, 9]
        ids = np.repeat(range(len(counts)), counts)
        x, weights = small_integers(rng, (len(ids), 8)), small_integers(rng, (len(counts), 8, 8))
        stored = put_weights(weights, device, layout)
        for routing in ({"expert_ids": ids}, {"offsets": np.cumsum(counts)}):
            on_device = {name: put(values, device, "int32") for name, values in routing.items()}
            result = tw.grouped_matmul(put(x, device), stored, **on_device, config=variant)
            assert_array_equal(get(result), products(x, weights, ids), err_msg=str(variant))


SEEDS = [pytest.param(seed, marks=[pytest.mark.exhaustive] * (seed >= 4)) for seed in range(40)]


@pytest.mark.parametrize("router", ROUTERS)
@pytest.mark.parametrize("seed", SEEDS)
def test_random_problems(device, router, seed):
    rng = np.random.default_rng([seed, ROUTERS.index(router)])
    dtype, tidy = rng.choice(["float16", "bfloat16"]), seed % 4 != 3
    m, experts = rng.integers(1, 140), rng.choice([1, 3, 8, 40])
    n, k = rng.integers(1, 20, 2) * 8 - (0 if tidy else rng.integers(8, size=2))
    ids = draw_ids(rng, router, (m, *rng.integers(1, 4, rng.integers(2))), experts)
    x = small_integers(rng, (*ids.shape[: rng.integers(1, 3)], k))
    weights, bias = small_integers(rng, (experts, n, k)), small_integers(rng, (experts, n))

    def place(values, dtype=dtype):
        return Scattered(rng, values, device, dtype, tidy).tensor

    id_dtype = rng.choice(["int32", "int64"])
    spaced_ids = put(np.stack([ids, ids], -1), device, id_dtype)[..., 0]
    operands = put(x, device, dtype) if tidy else place(x), place(weights), spaced_ids
    options = {"bias": place(bias, rng.choice([dtype, "float32"]))} if seed % 2 else {}
    by_slot = x if x.ndim > ids.ndim else np.repeat(x[:, None], ids.shape[1], 1)
    expected = rounded(products(by_slot, weights, ids, bias if options else None), dtype)
    assert_array_equal(multiply(*operands, **options), expected)

    out = Scattered(rng, np.full(expected.shape, np.nan), device, dtype, tidy)
    tw.grouped_matmul(*operands, out=out.tensor, **options)
    assert_array_equal(out.read(), expected)


def test_a_row_has_the_same_bits_wherever_it_is_sorted_to(device):
    rng = np.random.default_rng(0)
    x, weights = (rounded(rng.standard_normal(shape), "float16") for shape in [(200, 200), (3, 40, 200)])
    ids = draw_ids(rng, "skewed", 200, 3)
    result = multiply(put(x, device), put(weights, device), put(ids, device, "int32"))
    np.testing.assert_allclose(result, products(x, weights, ids), rtol=2**-10, atol=1e-4)
    backwards = multiply(put(x[::-1], device), put(weights, device), put(ids[::-1], device, "int32"))
    assert_array_equal(backwards[::-1], result)


def test_a_plan_lists_its_kernels_and_workspace(device):
    x, weights = ones((17, 64), device), ones((4, 64, 64), device)
    routed = tw.plan(tw.grouped_matmul, x, weights, put(np.zeros((17, 2)), device, "int64"))
    assert ["route" in name for name in routed.kernels] == [True, False]
    assert 2 * 32 * 4 <= routed.workspace_bytes <= 2048
    presorted = tw.plan(tw.grouped_matmul, x, weights, offsets=put(np.zeros(4), device, "int32"))
    few = tw.plan(tw.grouped_matmul, x[:16], weights, put(np.zeros((16, 2)), device, "int64"))
    assert [(len(plan.kernels), plan.workspace_bytes) for plan in (presorted, few)] == [(1, 0)] * 2


def replace_ids(stream, ids, values):
    stream.copy(address(ids), cuda.upload(np.array(values, np.int32), stream.device), 4 * len(values))


@pytest.mark.parametrize("planned", [False, True])
def test_a_graph_replays_with_new_ids(device, planned):
    stream, n = cuda.Stream(device.ordinal), 8 + 8 * planned
    x, weights = ones((2, 64), device), constant_experts([1, 2], n, 64, device)
    ids, out = put([0, 1], device, "int32"), ones((2, n), device)
    call = tw.plan(tw.grouped_matmul, x, weights, ids) if planned else tw.grouped_matmul
    cuda.synchronize(device.ordinal)
    with stream.capture() as replay:
        call(x, weights, ids, out=out, stream=stream.handle)
    replay()
    assert_array_equal(stream.read(address(out), (2, n)), rows_of([64, 128], n))
    replace_ids(stream, ids, [1, -1])
    replay()
    assert_array_equal(stream.read(address(out), (2, n)), rows_of([128, 0], n))


def test_neither_a_larger_call_nor_another_stream_disturbs_a_graph(device):
    weights, streams = constant_experts([1, 2], 8, 8, device), [cuda.Stream(device.ordinal) for _ in range(2)]
    ids = [np.arange(8) % 2, np.arange(8192) % 3, np.arange(100) % 3 - 1]
    small, large, other = ((ones((len(one), 8), device), weights, put(one, device, "int32")) for one in ids)
    out = ones((8, 8), device)
    cuda.synchronize(device.ordinal)
    with streams[0].capture() as replay:
        tw.grouped_matmul(*small, out=out, stream=streams[0].handle)
    eager = [
        tw.grouped_matmul(*one, stream=on.handle) for one, on in zip((large, other), streams, strict=True)
    ]
    replay()
    cuda.synchronize(device.ordinal)
    for result, chosen in zip((out, *eager), ids, strict=True):
        assert_array_equal(get(result), rows_of(8 * (chosen + 1) * (chosen < 2), 8))


def zeros(*shape, dtype="float16"):
    return np.zeros(shape, dtype)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"expert_ids": None}, tw.ShapeError, "not neither"),
        ({"offsets": zeros(2, dtype="int32")}, tw.ShapeError, "not both"),
        ({"expert_ids": None, "offsets": zeros(3, dtype="int32")}, tw.ShapeError, r"offsets is \(3,\)"),
        ({"expert_ids": None, "offsets": zeros(2, dtype="int64")}, tw.UnsupportedError, "must be int32"),
        ({"expert_ids": zeros(3, dtype="int16")}, tw.UnsupportedError, "expert_ids is int16"),
        ({"expert_ids": zeros(3, 1, 1, dtype="int32")}, tw.ShapeError, r"\[M\] or \[M, top_k\]"),
        ({"expert_ids": zeros(4, 2, dtype="int32")}, tw.ShapeError, r"\(4, 8\) or \(4, 2, 8\)"),
        ({"x": zeros(3, 9)}, tw.ShapeError, r"x is \(3, 9\)"),
        ({"x": zeros(3, 8, dtype="float32")}, tw.ShapeError, "convert one"),
        ({"weights": zeros(4, 8)}, tw.ShapeError, r"\[E, N, K\]"),
        ({"weights": zeros(1025, 4, 8)}, tw.UnsupportedError, "1024 experts"),
        ({"bias": zeros(4)}, tw.ShapeError, r"must be \(2, 4\)"),
        ({"out": zeros(3, 5)}, tw.ShapeError, "out is"),
    ],
)
def test_errors_name_the_argument_and_the_rule(changes, error, message):
    arguments = {"x": zeros(3, 8), "weights": zeros(2, 4, 8), "expert_ids": zeros(3, dtype="int32")}
    with pytest.raises(error, match=message):
        tw.grouped_matmul(**arguments | changes)
