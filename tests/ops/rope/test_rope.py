"""tw.rope."""

import numpy as np
import pytest

import tilewright as tw
from tests.ops.support import Scattered, get, put, rounded
from tests.ops.traffic import traffic
from tilewright.core.samples import Expected
from tilewright.dtypes import as_dtype
from tilewright.measure.case import bits_of, compare

DTYPES, FP8 = ["float16", "bfloat16", "float32"], "float8_e4m3fn"


def table(rng, rows, rotary):
    angles = rng.uniform(0, 7, (rows, rotary // 2))
    return np.hstack([np.cos(angles), np.sin(angles)])


def rotated(x, cos_sin, interleaved, norm):
    """Each pair is a complex number."""
    x, half = x.copy(), cos_sin.shape[1] // 2
    if norm is not None:
        x *= norm / np.sqrt(np.square(x).mean(-1, keepdims=True) + 1e-6)
    real, imaginary = (
        np.arange(2 * half).reshape(half, 2).T if interleaved else np.arange(2 * half).reshape(2, -1)
    )
    turned = (x[..., real] + 1j * x[..., imaginary]) * (cos_sin[:, :half] + 1j * cos_sin[:, half:])[:, None]
    x[..., real], x[..., imaginary] = turned.real, turned.imag
    return Expected(x, np.abs(x).max(-1, keepdims=True) * 2.0**-20)


@pytest.mark.every_device
@pytest.mark.parametrize(("interleaved", "expected"), [(False, [-3, -4, 1, 2]), (True, [-2, 1, -4, 3])])
def test_a_quarter_turn(device, interleaved, expected):
    q, k = (put([[np.arange(1, 9)]], device) for _ in "qk")
    tw.rope(q, k, put([[0, 0, 1, 1]], device), put([0], device, "int32"), interleaved=interleaved)
    assert get(q).ravel().tolist() == get(k).ravel().tolist() == [*expected, 5, 6, 7, 8]


@pytest.mark.every_device
@pytest.mark.parametrize("width", [6, 32])
@pytest.mark.parametrize(
    ("dtype", "positions"), [("int32", [-1, 2, -(1 << 31)]), ("int64", [-1, 1 << 32, 1 - (1 << 32)])]
)
def test_a_position_outside_the_table_is_not_rotated_but_is_cached(device, width, dtype, positions):
    x = np.arange(3 * width).reshape(3, 1, width)
    q, k, cache = put(x, device), put(x, device), put(np.zeros((1, 3, 1, width)), device)
    nans, slots = put(np.full((2, width), np.nan), device), put([0, 1, 2], device, dtype)
    tw.rope(q, k, nans, put(positions, device, dtype), k_cache=cache, slots=slots)
    assert (get(q) == x).all() and (get(k) == x).all() and (get(cache)[0] == x).all()


def test_random_shapes_strides_and_dtypes(device):
    rng = np.random.default_rng(device.ordinal)
    for _ in range(20):
        tokens, width, tidy = (
            int(rng.integers(1, 9)),
            int(rng.choice([2, 7, 24, 64, 80, 256])),
            rng.random() < 0.5,
        )
        rotary = int(rng.choice([r for r in (2, 6, 16, 20, 32, width // 2 * 2) if r <= width]))
        dtypes, interleaved = rng.choice(DTYPES, 4), rng.random() < 0.5
        values = [rng.standard_normal((tokens, heads, width)) for heads in rng.integers(1, 6, 2)]
        values += [table(rng, 5, rotary), rng.standard_normal(width)]
        *heads, cos_sin, norm = values = [rounded(*pair) for pair in zip(values, dtypes, strict=True)]
        q, k, *others = (
            Scattered(rng, x, device, dtype, tidy) for x, dtype in zip(values, dtypes, strict=True)
        )
        positions, normed = rng.integers(5, size=tokens), rng.random(2) < 0.5
        norms = {f"{name}_norm": others[1].tensor for name, is_on in zip("qk", normed, strict=True) if is_on}
        spaced = put(positions.repeat(2), device, rng.choice(["int32", "int64"]))[::2]
        tw.rope(q.tensor, k.tensor, others[0].tensor, spaced, interleaved=interleaved, **norms)
        for result, x, dtype, is_on in zip((q, k), heads, dtypes, normed, strict=False):
            compare(
                result.read(),
                rotated(x, cos_sin[positions], interleaved, norm if is_on else None),
                as_dtype(dtype),
            )


def test_the_caches_get_the_bits_of_write_kv_cache(device):
    rng = np.random.default_rng(device.ordinal)
    for _ in range(15):
        dtype, tokens, heads = rng.choice(DTYPES), int(rng.integers(1, 20)), int(rng.integers(1, 4))
        kv_dtype, (width, v_width) = (
            rng.choice([dtype, FP8, FP8, "float16"]),
            rng.choice([16, 64, 128, 20], 2),
        )
        # One projection gives q, k and v, and vLLM's cache has K and V side by side.
        fused = put(30 * rng.standard_normal((tokens, heads, 2 * width + v_width)), device, dtype)
        q, k, v = fused[..., :width], fused[..., width : 2 * width], fused[..., 2 * width :]
        pools = [tw.zeros((4, heads, 4, width + v_width), kv_dtype, device.ordinal) for _ in range(2)]
        ours, theirs = (
            {"k_cache": pool[..., :width], "v_cache": pool[..., width:]}
            for pool in (one.transpose(0, 2, 1, 3) for one in pools)
        )
        shared = {"v": v, "slots": put(rng.permutation(22)[:tokens] - 3, device, "int64")}
        for name in rng.permutation(["k_scale", "v_scale"])[: rng.integers(3)]:
            shared[name] = put(rng.uniform(0.1, 2, rng.choice([1, heads])), device, "float32")
        norm = put(30 * rng.standard_normal(width), device, dtype) if rng.random() < 0.5 else None
        angles = put(table(rng, tokens, 16), device, "float32"), put(np.arange(tokens), device, "int32")
        tw.rope(q, k, *angles, k_norm=norm, **ours, **shared)
        tw.write_kv_cache(k, **theirs, **shared)
        np.testing.assert_array_equal(*(bits_of(pool.numpy()) for pool in pools))


def test_a_tokens_bits_depend_on_neither_the_batch_nor_the_kernel(device):
    """In the whole batch, each thread takes several heads."""
    rng, tokens = np.random.default_rng(0), 20 * device.gpu.sms
    x, cos_sin = rng.standard_normal((tokens, 9, 128)), put(table(rng, tokens, 128), device, "float32")
    positions, norm = put(np.arange(tokens), device, "int32"), put(rng.standard_normal(128), device)

    def first(count, shift):
        both = put(np.pad(x[:count], ((0, 0), (0, 0), (shift, 0))), device)[..., shift:]
        options = {"q_norm": norm, "config": tw.Config(batch_invariant=True)}
        tw.rope(both[:, :7], both[:, 7:], cos_sin, positions[:count], **options)
        return get(both)

    whole = first(tokens, 0)
    for count, shift in ((1, 0), (3, 1)):
        np.testing.assert_array_equal(first(count, shift), whole[:count])


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_each_byte_moves_once_and_as_vectors(device, emulator, dtype):
    tokens, size = 32 * device.gpu.sms, as_dtype(dtype).size
    fused, pool = (
        tw.zeros(shape, dtype, device.ordinal) for shape in ((tokens, 16, 128), (2, tokens, 1, 4, 128))
    )
    places, cos_sin = (
        put(np.arange(tokens), device, "int32"),
        tw.zeros((tokens, 128), "float32", device.ordinal),
    )
    cache = {"v": fused[:, 12:], "k_cache": pool[0], "v_cache": pool[1], "slots": places}
    whole, wide = traffic(device, tw.rope, fused[:, :8], fused[:, 8:12], cos_sin, places, **cache)
    # A team of eight lanes takes four heads. It reads a row of the table, and each lane its indices.
    assert wide == (tokens * (16 * 128 * size + 3 * 128 * 4), tokens * (12 + 8) * 128 * size)
    assert whole == (wide[0] + tokens * (3 + 2) * 8 * 4, wide[1])


def test_channels_that_do_not_turn_are_not_touched(device, emulator):
    q, k = (tw.zeros((1, 2, 256), "float16", device.ordinal) for _ in "qk")
    tw.rope(q, k, tw.zeros((1, 32), "float16", device.ordinal), put([0], device, "int32"))
    (launch,) = emulator.take_launches()
    assert (launch.global_bytes_read, launch.global_bytes_written) == (4 * (64 + 64 + 2 * 4), 4 * 64)


def arguments(tokens=3, **changes):
    forms = {
        "q": (tokens, 4, 8),
        "k": (tokens, 2, 8),
        "cos_sin": (5, 8),
        "positions": np.zeros(tokens, "int32"),
    }
    return {name: np.zeros(x, "float16") if type(x) is tuple else x for name, x in (forms | changes).items()}


def test_no_tokens_is_no_work_and_k_may_have_no_heads():
    assert not tw.plan(tw.rope, **arguments(0)).kernels
    given = arguments(q=np.ones((3, 4, 8), "float16"), k=(3, 0, 8))
    tw.rope(**given)
    assert not given["q"].any()


SLOTS = np.zeros(3, "int32")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"q": (3, 32)}, r"q is \(3, 32\).*\[T, H, D\]"),
        ({"k": (3, 2, 16)}, r"k is \(3, 2, 16\); it must be \(3, 2, 8\)"),
        ({"k": np.zeros((3, 2, 8))}, "k is float64"),
        ({"cos_sin": (5, 10)}, r"cos_sin is \(5, 10\).*from 2 to 8"),
        ({"cos_sin": (5, 3)}, "R even"),
        ({"positions": (3,)}, "positions is float16"),
        ({"positions": SLOTS[1:]}, "a position for each token"),
        ({"q_norm": (4, 8)}, r"q_norm is \(4, 8\); it must be \(8,\)"),
        ({"q": (3, 1, 512), "k": (3, 1, 512), "k_norm": (512,)}, "k_norm is .*may have 512 channels"),
        ({"interleaved": "yes"}, "interleaved must be True or False"),
        ({"eps": -1.0}, "eps is -1.0"),
        ({"v": (3, 2, 8)}, "v is given.*needs both k_cache and slots"),
        ({"k_cache": (1, 4, 2, 8)}, "k_cache is given"),
        ({"k_cache": (1, 4, 2, 8), "slots": SLOTS, "v": (3, 2, 8)}, "v and v_cache must both"),
        ({"k_cache": (1, 4, 4, 8), "slots": SLOTS}, r"k_cache is \(1, 4, 4, 8\)"),
    ],
    ids=lambda value: "" if isinstance(value, dict) else value,
)
def test_errors(changes, message):
    with pytest.raises(tw.Error, match=message):
        tw.rope(**arguments(**changes))


def test_q_and_k_may_not_overlap_even_after_a_call_in_which_they_did_not():
    fused, others = tw.zeros((3, 4, 8), "float16"), (tw.zeros((1, 8), "float16"), tw.zeros(3, "int32"))
    for _ in range(2):
        tw.rope(fused[:, :2], fused[:, 2:], *others)
        with pytest.raises(tw.ShapeError, match="k overlaps q"):
            tw.rope(fused[:, :2], fused[:, 1:3], *others)
