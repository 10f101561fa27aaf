"""EMULATOR_APPROX takes each `.approx` instruction to the edge of the PTX manual's bound, and no further."""

import numpy as np
import pytest

from tests.emulator.engine.test_arithmetic import COUNT, FLOAT_TYPES, evaluate

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

# The instruction, its function, the range of operands to try, and the manual's bound.
BOUNDS = [
    ("ex2.approx.f32 result, a", np.exp2, (-100, 100), "ulps", 2),
    ("rcp.approx.ftz.f32 result, a", np.reciprocal, (-100, 100), "ulps", 1),
    ("div.approx.f32 result, 3.0, a", lambda a: 3 / a, (-100, 100), "ulps", 2),
    ("div.full.f32 result, 3.0, a", lambda a: 3 / a, (-100, 100), "ulps", 2),
    ("sqrt.approx.f32 result, a", np.sqrt, (0.1, 100), "relative", 2**-23),
    ("rsqrt.approx.f32 result, a", lambda a: a**-0.5, (0.1, 100), "relative", 2**-22.9),
    ("lg2.approx.f32 result, a", np.log2, (0.51, 1.99), "absolute", 2**-22),
    ("lg2.approx.f32 result, a", np.log2, (2, 1e6), "relative", 2**-22),
    ("sin.approx.f32 result, a", np.sin, (-6, 6), "absolute", 2**-20.5),
    ("cos.approx.f32 result, a", np.cos, (7, 300), "absolute", 2**-14.7),
    ("tanh.approx.f32 result, a", np.tanh, (-5, 5), "relative", 2**-11),
    ("ex2.approx.f16 result, a", np.exp2, (-10, 10), "relative", 2**-9.9),
    ("ex2.approx.ftz.bf16 result, a", np.exp2, (-10, 10), "relative", 2**-7),
    ("tanh.approx.f16 result, a", np.tanh, (-5, 5), "absolute", 2**-10.987),
    ("tanh.approx.bf16 result, a", np.tanh, (-5, 5), "absolute", 2**-8),
]


@pytest.mark.parametrize(("approx", "sign"), [("up", 1), ("down", -1)])
@pytest.mark.parametrize(("code", "function", "ends", "kind", "bound"), BOUNDS, ids=range(len(BOUNDS)))
def test_the_result_is_the_last_value_within_the_bound(code, function, ends, kind, bound, approx, sign):
    dtype = FLOAT_TYPES[code.split()[0].rpartition(".")[2]]
    a = np.linspace(*ends, COUNT).astype(dtype)
    exact, found = function(a.astype(np.float64)), evaluate(code, dtype, a, approx=approx)
    outward = np.full(COUNT, sign * np.inf, dtype)
    if kind == "ulps":
        expected = exact.astype(dtype)
        for _ in range(bound):
            expected = np.nextafter(expected, outward)
        np.testing.assert_array_equal(found, expected)
    else:
        allowed = bound * np.abs(exact) if kind == "relative" else bound
        assert (np.abs(found.astype(np.float64) - exact) <= allowed).all()
        assert (sign * (np.nextafter(found, outward).astype(np.float64) - exact) > allowed).all()


@pytest.mark.parametrize("approx", ["up", "down", "mixed"])
@pytest.mark.parametrize("name", ["ex2", "rcp", "sqrt", "rsqrt", "lg2", "sin", "cos", "tanh"])
def test_zeros_infinities_and_nan_keep_their_results(name, approx):
    code, a = f"{name}.approx.f32 result, a", np.float32([0, -0.0, np.inf, -np.inf, np.nan])
    assert evaluate(code, np.uint32, a, approx=approx).tolist() == evaluate(code, np.uint32, a).tolist()


def test_no_error_changes_a_sign_or_undoes_an_overflow():
    a = np.float32([-200, 200])
    assert evaluate("ex2.approx.f32 result, a", np.float32, a, approx="down").tolist() == [0, np.inf]
    assert evaluate("ex2.approx.ftz.f32 result, a", np.float32, a, approx="up").tolist() == [0, np.inf]
    assert evaluate("div.approx.f32 result, 3.0, a", np.float32, np.float32([2e38]), approx="up") == 0


def test_mixed_errors_go_both_ways_and_depend_on_the_operand_alone():
    a = np.tile(np.linspace(-9, -1, COUNT // 2, dtype=np.float32), 2)
    up, down, mixed = (
        evaluate("ex2.approx.f32 result, a", np.float32, a, approx=approx)
        for approx in ("up", "down", "mixed")
    )
    assert ((mixed == up) | (mixed == down)).all() and 0.4 < (mixed == up).mean() < 0.6
    np.testing.assert_array_equal(*np.split(mixed, 2))


def test_both_halves_of_a_pair_err():
    a = np.linspace(-10, 10, 64).astype(np.float16)
    pairs = evaluate("ex2.approx.f16x2 result, a", np.uint32, a.view(np.uint32), approx="up")
    singles = evaluate("ex2.approx.f16 result, a", np.float16, a, approx="up")
    np.testing.assert_array_equal(pairs.view(np.float16), singles)


def test_instructions_that_round_correctly_still_do():
    a = np.linspace(1, 9, 64, dtype=np.float32)
    np.testing.assert_array_equal(evaluate("rcp.rn.f32 result, a", np.float32, a, approx="up"), 1 / a)
