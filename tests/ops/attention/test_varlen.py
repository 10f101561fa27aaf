"""tw.varlen_attention's results, on each architecture."""

import contextlib
import math

import numpy as np
import pytest

import tilewright as tw
from emulator.api import SCHEDULES, hooks
from tests.ops.attention import ragged
from tests.ops.attention.ragged import FP8, Sequence, assert_right, attend, packed_keys, paged_keys
from tests.ops.attention.test_attention import FAMILIES, config_for, ramp
from tests.ops.support import get, put

HEAD_DIMS = [
    (64, 64),
    (64, 64),
    (128, 128),
    (128, 128),
    (96, 96),
    (192, 128),
    (256, 256),
    (48, 32),
    (512, 512),
    (576, 512),
]


@pytest.fixture(params=FAMILIES)
def config(request, device):
    return config_for(request.param, device)


def under(schedule):
    return hooks().options(schedule=schedule) if hooks() else contextlib.nullcontext()


def indices(device, *arrays):
    return [put(values, device, "int32") for values in arrays]


def random_options(rng, heads, kv_heads, kv_dtype):
    options = {"causal": bool(rng.random() < 0.7)}
    if rng.random() < 0.35:
        options["window"] = tuple(None if rng.random() < 0.15 else int(rng.integers(200)) for _ in "lr")
    if rng.random() < 0.2:
        options["softcap"] = float(rng.choice([1, 30]))
    if rng.random() < 0.15:
        options["scale"] = float(rng.choice([-0.1, 0.02]))
    if rng.random() < 0.3:
        options["sinks"] = rng.integers(-4, 5, heads).astype(float)
    for name in ("k_scale", "v_scale") if kv_dtype == FP8 else ():
        options[name] = rng.integers(3, 12, rng.choice([1, kv_heads])) / 8
    return options


def random_lengths(rng, most_queries, most_keys):
    """Decode, drafts, prompts, chunks of prompts, and the empty sequences with which engines pad."""
    all_decode = rng.random() < 0.3
    for _ in range(rng.integers(1, 6)):
        queries = 1 if all_decode else int(rng.choice([0, 1, 1, 4, *rng.integers(1, most_queries + 1, 2)]))
        yield queries, int(rng.choice([0, 1, queries, *rng.integers(most_keys, size=4)]))
    yield from [(0, 0)] * rng.integers(3)


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.exhaustive) for n in range(1, 8))])
def test_random_batches_are_within_twice_the_error_of_plain_attention(device, seed, schedule):
    rng = np.random.default_rng([seed, device.ordinal, SCHEDULES.index(schedule)])
    for dims in HEAD_DIMS:
        # One dtype for each size, which halves what `make test` compiles.
        dtype = (
            "float32"
            if dims[0] == 48 and rng.random() < 0.5
            else ("float16", "bfloat16")[(seed + (dims[0] > 96)) % 2]
        )
        kv_dtype, mla = FP8 if rng.random() < 0.3 else dtype, dims[0] > 500 and rng.random() < 0.7
        kv_heads, group = int(rng.integers(1, 3)), int(rng.choice([1, 2, 4, 7, 8]))
        is_slow = dtype == "float32" or dims[0] > 500
        sequences = [
            Sequence.random(rng, *lengths, (kv_heads * group, kv_heads), dims, dtype, kv_dtype, mla)
            for lengths in random_lengths(rng, (80 if is_slow else 320) // group, 200 if is_slow else 700)
        ]
        options = random_options(rng, kv_heads * group, kv_heads, kv_dtype)
        if page := int(rng.choice([0, 0, 1, 5, 16, 16, 24, 64, 256])):
            for one in sequences:
                one.present[
                    rng.integers(len(one.k), size=2) if len(one.k) and rng.random() < 0.15 else []
                ] = False
            engine = rng.choice(["plain", "vllm", "transformers"])
            keys = paged_keys(rng, sequences, device, kv_dtype, page, engine, mla, **options)
        else:
            keys = packed_keys(sequences, device, kv_dtype, mla)
        with under(schedule):
            out, lse = attend(sequences, device, dtype, keys, int(rng.choice([0, 0, 3, 40])), **options)
        assert_right(out, lse, sequences, dtype, **options)


@pytest.mark.parametrize("table", [[2, 0], [2, 0, -1, 1 << 30]], ids=str)
def test_a_last_pages_tail_and_later_entries_may_hold_anything(device, config, table):
    k, v = np.full((2, 4, 16, 1, 64), np.nan)
    k[2], k[0, 0], v[2, :, 0], v[0, 0] = 0, 0, ramp(16), 17
    starts, lengths, table = indices(device, [0, 1], [17], [table])
    q, k, v = (put(x, device) for x in (np.zeros((1, 1, 64)), k, v))
    out = tw.varlen_attention(q, k, v, starts, seqlens_k=lengths, page_table=table, config=config)
    assert (get(out) == 9).all()


@pytest.mark.parametrize("page", [16, 3, 128])
def test_a_page_outside_the_pool_is_masked(device, config, page):
    v = 10 * np.arange(1.0, 4)[:, None, None, None] * np.ones((page, 1, 64))
    starts, lengths, table = indices(device, [0, 1], [2 * page], [[1, 99]])
    q, k, v = (put(x, device) for x in (np.zeros((1, 1, 64)), 0 * v, v))
    out = tw.varlen_attention(q, k, v, starts, seqlens_k=lengths, page_table=table, config=config)
    assert (get(out) == 20).all()


def test_sequences_without_queries_keep_their_keys(device, config):
    q, k, v = (
        put(x, device) for x in (np.zeros((2, 4, 64)), np.zeros((9, 2, 64)), ramp(9)[:, None].repeat(2, 1))
    )
    out = tw.varlen_attention(q, k, v, *indices(device, [0, 0, 1, 1, 2], [0, 2, 5, 5, 9]), config=config)
    assert (get(out) == np.array([4, 7.5])[:, None, None]).all()


@pytest.mark.parametrize(
    "starts, expected",
    [
        ([0, 2, 5], [1, 1.5, 3, 3.5, 4, 0, 0, 0]),
        ([1, 2, 5], [0, 2, 3, 3.5, 4, 0, 0, 0]),
        pytest.param([0, 2, 5, 0, -7], [1, 1.5, 3, 3.5, 4, 0, 0, 0], id="boundaries that go back"),
        pytest.param([5], [0] * 8, id="no sequences"),
    ],
)
def test_rows_outside_all_sequences_give_zeros(device, config, starts, expected):
    q, v = np.zeros((8, 1, 64)), ramp(8)[:, None]
    q[5:] = v[5:] = np.nan
    q, v = put(q, device), put(v, device)
    out = tw.varlen_attention(q, q, v, *indices(device, starts, starts), causal=True, config=config)
    assert (get(out) == np.array(expected)[:, None, None]).all()


@pytest.mark.parametrize(
    "form, copies", [("packed", 1), ("paged", 1), ("paged", 600)], ids=["packed", "paged", "split"]
)
def test_the_scales_of_an_fp8_cache(device, config, form, copies):
    k, v = np.zeros((2, 2 * copies, 1, 64))
    k[copies:, 0, 0], v[:copies], v[copies:] = 4, 8, 16
    sequences = [Sequence(np.eye(1, 64)[None], k, v, np.ones(len(k), bool))]
    rng = np.random.default_rng(0)
    keys = (
        packed_keys(sequences, device, FP8)
        if form == "packed"
        else paged_keys(rng, sequences, device, FP8, 16)
    )
    scales = {"k_scale": np.array([math.log(3) / 4]), "v_scale": np.array([0.5])}
    out, lse = attend(sequences, device, "float16", keys, config=config, scale=1, **scales)
    np.testing.assert_allclose(out, 7, rtol=2**-10)
    np.testing.assert_allclose(lse, math.log(4 * copies), rtol=1e-5)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_every_fp8_code_is_widened_exactly(device, dtype):
    from ml_dtypes import float8_e4m3fn

    values = np.arange(256, dtype=np.uint8).view(float8_e4m3fn).astype(float).reshape(1, 2, 128)
    sequences = [Sequence(np.zeros((1, 2, 128)), np.zeros((1, 2, 128)), values, np.ones(1, bool))]
    out, _ = attend(sequences, device, dtype, packed_keys(sequences, device, FP8))
    np.testing.assert_array_equal(out, values)


@pytest.mark.every_device
@pytest.mark.parametrize("page", [0, 64])
def test_mla_takes_v_from_the_first_columns_of_k(device, page):
    cache = np.zeros((2, 1, 576))
    cache[0, 0, :512], cache[1, 0, :512], cache[1, 0, 512] = 2, 6, 8
    sequences = [Sequence(np.eye(1, 576, 512)[None], cache, cache[..., :512], np.ones(2, bool))]
    rng = np.random.default_rng(0)
    keys = (
        paged_keys(rng, sequences, device, "bfloat16", page, mla=True)
        if page
        else packed_keys(sequences, device, "bfloat16", True)
    )
    out, lse = attend(sequences, device, "bfloat16", keys, scale=math.log(3) / 8)
    assert (out == 5).all() and lse == pytest.approx(math.log(4), 1e-5)


@pytest.mark.parametrize("k_shape, table_shape", [((0, 16, 1, 64), (1, 2)), ((2, 16, 1, 64), (1, 0))])
def test_an_empty_pool_or_table_gives_zeros(device, config, k_shape, table_shape):
    q, k = put(np.ones((3, 1, 64)), device), put(np.ones(k_shape), device)
    starts, lengths, table = indices(device, [0, 3], [20], np.zeros(table_shape))
    out = tw.varlen_attention(q, k, k, starts, seqlens_k=lengths, page_table=table, config=config)
    assert not get(out).any()


def test_more_sequences_than_one_search_or_one_sort_takes(device):
    rng = np.random.default_rng(1)
    lengths = [(int(rng.random() < 0.1), int(rng.integers(40))) for _ in range(1100)]
    lengths[700] = (1, 2000)
    sequences = [Sequence.random(rng, *pair, heads=(1, 1)) for pair in lengths]
    keys = paged_keys(rng, sequences, device, "float16", 16)
    assert_right(*attend(sequences, device, "float16", keys), sequences, "float16")


def test_one_plan_serves_every_step(device):
    """And its workspace may hold anything."""
    rng, plan = np.random.default_rng(2), None
    for lengths in (
        [(30, 30), (1, 900), (0, 0)],
        [(1, 31), (1, 901), (2, 2)],
        [(0, 0)] * 3,
        [(40, 1000), (0, 5), (0, 0)],
    ):
        sequences = [Sequence.random(rng, *pair) for pair in lengths]
        k, v = (
            ragged.packed(
                [getattr(one, name) for one in sequences], 0, 1005 - sum(len(one.k) for one in sequences)
            )
            for name in "kv"
        )
        keys = {
            "k": put(k, device),
            "v": put(v, device),
            "cu_seqlens_k": put(ragged.starts_of([one.k for one in sequences]), device, "int32"),
        }
        operands = ragged.operands_of(
            sequences, device, "float16", keys, 40 - sum(len(one.q) for one in sequences)
        )
        plan = plan or tw.plan(tw.varlen_attention, **operands, causal=True, return_lse=True)
        workspace = put(rng.integers(256, size=plan.workspace_bytes), device, "uint8")
        assert_right(*map(get, plan(**operands, workspace=workspace)), sequences, "float16", causal=True)


@pytest.mark.parametrize("options", [{}, {"window": (300, 0)}], ids=str)
def test_a_sequences_bits_do_not_depend_on_the_batch(device, options):
    rng, config = np.random.default_rng(3), tw.Config(batch_invariant=True)
    sequences = [Sequence.random(rng, *pair) for pair in ((1, 2500), (70, 600), (3, 1100), (1, 9), (1, 1300))]

    def results(some):
        keys = paged_keys(rng, some, device, "float16", 16, causal=True, **options)
        return attend(some, device, "float16", keys, config=config, causal=True, **options)

    out, lse = results(sequences)
    assert_right(out, lse, sequences, "float16", causal=True, **options)
    for one, first in zip(sequences, ragged.starts_of([one.q for one in sequences]), strict=False):
        alone, alone_lse = results([one])
        np.testing.assert_array_equal(alone, out[first : first + len(one.q)])
        np.testing.assert_array_equal(alone_lse, lse[:, first : first + len(one.q)])


@pytest.mark.parametrize("queries", [1, 5])
def test_nor_do_they_in_a_dense_batch_or_with_more_padding(device, queries):
    rng = np.random.default_rng(4)
    q, (k, v) = rng.standard_normal((5, 2, queries, 64)), rng.standard_normal((2, 5, 1, 3300, 64))
    options = {"causal": "bottom_right", "return_lse": True, "config": tw.Config(batch_invariant=True)}
    together = tw.attention(
        *(put(x, device) for x in (q, k, v)), kv_end=put([2100, 9, 9, 9, 3300], device, "int32"), **options
    )
    alone = tw.attention(*(put(x[:1, :, :2100], device) for x in (q, k, v)), **options)
    for mine, whole in zip(alone, together, strict=True):
        np.testing.assert_array_equal(get(mine), get(whole)[:1])
