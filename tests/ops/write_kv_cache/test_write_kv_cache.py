"""tw.write_kv_cache."""

import numpy as np
import pytest
from ml_dtypes import float8_e4m3fn

import tilewright as tw
from tests.ops.support import get, put, rounded

FP8 = "float8_e4m3fn"


def stored(values, dtype, scale=1):
    quotient = values.astype(np.float32) / np.reshape(scale, (-1, 1)).astype(np.float32)
    return rounded(quotient.clip(-448, 448) if dtype == FP8 else quotient, dtype)


@pytest.mark.every_device
@pytest.mark.filterwarnings("ignore::tilewright.PerformanceWarning")
def test_random_writes_change_their_slots_and_nothing_else(device):
    rng = np.random.default_rng(device.ordinal)
    for _ in range(25):
        dtype = rng.choice(["float16", "bfloat16", "float32"])
        kv_dtype = rng.choice([dtype, dtype, FP8, "float16"])
        tokens, heads, pages, page = (int(n) for n in rng.integers(1, [40, 4, 6, 18]))
        dims = [int(n) for n in rng.choice([8, 16, 64, 128, 5, 20], 2)]
        # Fused projections give k and v as columns of one array, and vLLM's cache has them side by side.
        fused = rounded(30 * rng.standard_normal((tokens, heads, sum(dims))), dtype)
        pool = rounded(rng.standard_normal((pages, heads, page, sum(dims))), kv_dtype)
        slots = rng.permutation(max(pages * page, tokens) + 6)[:tokens] - 3
        scales = [rng.uniform(0.1, 2, rng.choice([1, heads])) if rng.random() < 0.5 else None for _ in "kv"]

        new, cache = put(fused, device, dtype), put(pool, device, kv_dtype)
        parts = slice(dims[0]), slice(dims[0], None)
        k_scale, v_scale = (None if scale is None else put(scale, device, "float32") for scale in scales)
        tw.write_kv_cache(
            *(new[..., part] for part in parts),
            *(cache.transpose(0, 2, 1, 3)[..., part] for part in parts),
            put(slots, device, rng.choice(["int32", "int64"])),
            k_scale=k_scale,
            v_scale=v_scale,
        )
        inside = (slots >= 0) & (slots < pages * page)
        for part, scale in zip(parts, scales, strict=True):
            values = stored(fused[inside][..., part], kv_dtype, 1 if scale is None else scale)
            pool[slots[inside] // page, :, slots[inside] % page, part] = values
        np.testing.assert_array_equal(get(cache), pool)


@pytest.mark.every_device
@pytest.mark.filterwarnings("ignore:invalid value")
def test_every_float16_rounds_to_the_nearest_fp8_and_saturates(device):
    values = np.arange(1 << 16, dtype=np.uint16).view(np.float16).reshape(64, 8, 128)
    cache = tw.zeros((4, 16, 8, 128), FP8, device.ordinal)
    tw.write_kv_cache(put(values, device), None, cache, None, put(np.arange(64), device, "int32"))
    expected = values.astype(np.float32).clip(-448, 448).astype(float8_e4m3fn)
    np.testing.assert_array_equal(get(cache).ravel(), expected.astype(float).ravel())


def test_a_64_bit_slot_is_not_cut_to_32(device):
    k, cache = put(np.ones((2, 1, 8)), device), put(np.zeros((1, 4, 1, 8)), device)
    tw.write_kv_cache(
        k, None, cache, None, tw.asarray([(1 << 32) + 1, 2 - (1 << 32)], "int64", device.ordinal)
    )
    assert not get(cache).any()


@pytest.mark.parametrize("tokens, pages", [(0, 2), (3, 0)])
def test_no_tokens_or_no_pages_is_no_work(device, tokens, pages):
    k, cache = put(np.ones((tokens, 1, 8)), device), put(np.zeros((pages, 4, 1, 8)), device)
    assert not tw.plan(tw.write_kv_cache, k, None, cache, None, put([0] * tokens, device, "int32")).kernels


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"v": None}, "v and v_cache must both"),
        ({"v": None, "v_cache": None, "v_scale": ((1,), "float32")}, "with no v_scale"),
        ({"k": ((3, 16), "float16")}, r"k is \(3, 16\).*\[T, Hk, D\]"),
        ({"v": ((4, 2, 8), "float16")}, r"v is \(4, 2, 8\); it must be \(3, 2, 8\)"),
        ({"k_cache": ((5, 4, 2, 16), "float16")}, r"k_cache is .*must be \(5, 4, 2, 8\)"),
        ({"v_cache": ((6, 4, 2, 8), "float16")}, "with the pages of k_cache"),
        ({"k_cache": ((5, 4, 2, 8), "uint8")}, "k_cache is uint8"),
        ({"slots": ((4,), "int32")}, "a slot for each token"),
        ({"slots": ((3,), "float32")}, "slots is float32"),
        ({"k_scale": ((3,), "float32")}, "one for each KV head"),
    ],
    ids=str,
)
def test_errors(device, changes, message):
    new, cache = ((3, 2, 8), "float16"), ((5, 4, 2, 8), "float16")
    forms = {"k": new, "v": new, "k_cache": cache, "v_cache": cache, "slots": ((3,), "int32")} | changes
    with pytest.raises(tw.Error, match=message):
        tw.write_kv_cache(**{name: form and tw.zeros(*form, device.ordinal) for name, form in forms.items()})


def test_the_caches_may_not_be_one_array_or_hold_the_tokens(device):
    cache, other = (put(np.zeros((2, 4, 1, 8)), device) for _ in "kv")
    k, slots = put(np.ones((1, 1, 8)), device), put([0], device, "int32")
    with pytest.raises(tw.ShapeError, match="overlaps"):
        tw.write_kv_cache(k, k, cache, cache, slots)
    with pytest.raises(tw.ShapeError, match="overlaps"):
        tw.write_kv_cache(k, cache[1, :1], cache, other, slots)
