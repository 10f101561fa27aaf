"""tw.gated_linear: its values for any views, and what it launches and writes."""

import numpy as np
import pytest

import tilewright as tw
from tests.ops.support import Scattered, get, put, rounded, small_integers
from tilewright.core.samples import Expected
from tilewright.gemm.samples import finish

VIEWS = {
    "halves": lambda w: (w[: len(w) // 2], w[len(w) // 2 :]),
    "up first": lambda w: (w[len(w) // 2 :], w[: len(w) // 2]),
    "interleaved": lambda w: (w[::2], w[1::2]),
    "different strides": lambda w: (w[::2], w[: len(w) // 2]),
    "the same": lambda w: (w, w),
    "backwards": lambda w: (w[::-2], w[::2]),
}


def reglu(x, gate, up, dtype="float16"):
    return rounded(np.maximum(x @ gate.T, 0) * (x @ up.T), dtype)


@pytest.mark.parametrize("m", [3, 260])
@pytest.mark.parametrize("views", VIEWS)
def test_any_two_views(device, views, m):
    rng = np.random.default_rng(0)
    x, w = small_integers(rng, (m, 72)), small_integers(rng, (272, 72))
    arrays = put(x, device), *VIEWS[views](put(w, device))
    assert np.array_equal(get(tw.gated_linear(*arrays, activation="relu")), reglu(x, *VIEWS[views](w)))
    if views != "backwards":
        (kernel,) = tw.plan(tw.gated_linear, *arrays).kernels
        assert kernel.startswith("gated_linear")


@pytest.mark.parametrize("seed", range(6))
def test_any_strides_and_dtypes(device, seed):
    rng, dtype = np.random.default_rng(seed), "float32" if seed == 5 else "float16"
    batch, n, k = [(), (5,), (2, 9), (2, 3, 2, 4)][seed % 4], rng.choice([1, 19, 40]), rng.choice([7, 64])
    values = [small_integers(rng, shape) for shape in ((*batch, k), (n, k), (n, k), (*batch, n))]
    x, gate, up, out = (Scattered(rng, one, device, dtype, tidy=seed == 2) for one in values)
    tw.gated_linear(x.tensor, gate.tensor, up.tensor, activation="relu", out=out.tensor)
    assert np.array_equal(out.read(), reglu(*values[:3], dtype))


@pytest.mark.parametrize("k", [64, 63])
@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_tanh", None])
def test_each_activation(device, activation, k):
    rng = np.random.default_rng(0)
    x, gate, up = (small_integers(rng, shape) / 4 for shape in ((7, k), (40, k), (40, k)))
    options = {} if activation == "silu" else {"activation": activation}
    result = tw.gated_linear(*(put(one, device) for one in (x, gate, up)), **options)
    expected = finish(Expected(x @ gate.T, 0.0), None, activation).values * (x @ up.T)
    assert np.allclose(get(result), expected, rtol=2**-11 + 2**-20, atol=1e-5)


@pytest.mark.parametrize("k", [64, 63])
def test_neither_factor_is_rounded(device, k):
    """The up value is beyond float16, and the gate value under its least."""
    x, gate, up = np.zeros((3, 8, k))
    x[:, :2], gate[:, 0], up[:, 1] = (2**-14, 2**10), 2**-14, 2**15
    result = tw.gated_linear(*(put(one, device) for one in (x, gate, up)), activation=None)
    assert np.array_equal(get(result), np.full((8, 8), 2**-3))


def test_empty_sizes(device):
    def zeros(*shape):
        return tw.zeros(shape, "float16", device.ordinal)

    assert tw.gated_linear(zeros(0, 8), zeros(4, 8), zeros(4, 8)).shape == (0, 4)
    assert tw.gated_linear(zeros(3, 8), zeros(0, 8), zeros(0, 8)).shape == (3, 0)
    out = put(np.full((3, 4), np.nan), device)
    assert np.array_equal(
        get(tw.gated_linear(zeros(3, 0), zeros(4, 0), zeros(4, 0), out=out)), np.zeros((3, 4))
    )


@pytest.mark.parametrize("m, n, k", [(1, 32, 4096), (16, 200, 512), (300, 264, 128)])
def test_one_launch_writes_the_result_and_no_more(device, emulator, m, n, k):
    x, w = (tw.zeros(shape, "float16", device.ordinal) for shape in ((m, k), (2 * n, k)))
    emulator.take_launches()
    tw.gated_linear(x, w[::2], w[1::2]).numpy()
    (launch,) = emulator.take_launches()
    assert launch.global_bytes_written == 2 * m * n


def test_a_row_has_the_same_bits_in_any_batch(device):
    rng, config = np.random.default_rng(0), tw.Config(batch_invariant=True)
    rows = rng.standard_normal((300, 1024))
    x, w = put(rows, device), put(rng.standard_normal((80, 1024)) / 32, device)
    # Rows that are not aligned take the two matmuls.
    shifted = put(np.pad(rows[:20], ((0, 0), (1, 0))), device)[:, 1:]
    whole, *parts = (
        tw.gated_linear(some, w[:40], w[40:], config=config).numpy().view("u2")
        for some in (x, x[:1], x[:17], x[:130], shifted)
    )
    assert all(np.array_equal(part, whole[: len(part)]) for part in parts)


def array(*shape, dtype="float16"):
    return tw.zeros(shape, dtype)


@pytest.mark.parametrize(
    "message, change",
    {
        r"gate is \(16, 8\) and up is \(8, 8\)": lambda: {"up": array(8, 8)},
        r"x is \(4, 8\) and up is \(16, 16\)": lambda: {"up": array(16, 16)},
        r"gate is \(8,\); they must be \[..., K\] and \[N, K\]": lambda: {"gate": array(8)},
        r"x is \(\)": lambda: {"x": array()},
        r"x is float16 and up is bfloat16": lambda: {"up": array(16, 8, dtype="bfloat16")},
        r"activation is 'swish'.*'silu'": lambda: {"activation": "swish"},
        r"out is float16 \(4, 32\); the result is float16 \(4, 16\)": lambda: {"out": array(4, 32)},
        r"out overlaps x": lambda: (lambda both: {"x": both[:, :8], "out": both})(array(4, 16)),
    }.items(),
)
def test_a_bad_call_is_explained(emulator, message, change):
    with pytest.raises(tw.ShapeError, match=message):
        tw.gated_linear(**{"x": array(4, 8), "gate": array(16, 8), "up": array(16, 8)} | change())
    assert emulator.take_launches() == []
