"""Ops with several results, with mutated operands, and with no result at all."""

import functools

import numpy as np
import pytest

import tilewright as tw
from emulator import cuda
from tests.runtime import toy
from tests.runtime.support import DLPackArray, InterfaceArray, address, assert_equal
from tilewright import registry
from tilewright.cli.check import check_variant
from tilewright.core.lowering import Lowering
from tilewright.measure.case import Case, WrongResult, cases_of
from tilewright.runtime import binder
from tilewright.runtime.cuda.device import get_device
from tilewright.runtime.op import Op

A, B = np.arange(100, dtype=np.float32), np.full(100, 3, np.float32)
PLACES = {"device": tw.asarray, "host": np.array}
on_host_and_device = pytest.mark.parametrize("place", PLACES.values(), ids=PLACES)


@pytest.fixture
def accumulate(axpy):
    return functools.partial(toy.accumulate, config=axpy)


@pytest.fixture
def butterfly(axpy):
    return functools.partial(toy.butterfly, config=axpy)


@on_host_and_device
def test_an_op_without_a_result_runs_once_and_gives_none(accumulate, place):
    total, x = place(B), place(A)
    for calls in (1, 2, 3):
        assert accumulate(total, x, factor=2.0) is None
        assert_equal(total, B + 2 * calls * A)
    assert_equal(x, A)


def test_its_repeat_call_stays_in_c(accumulate, monkeypatch):
    total, x = tw.asarray(B), tw.asarray(A)
    accumulate(total, x)
    monkeypatch.delattr(binder.BoundPlan, "run")
    assert accumulate(total, x) is None
    assert_equal(total, B + 2 * A)


@on_host_and_device
@pytest.mark.parametrize("with_out", [False, True])
def test_several_results_and_a_mutated_operand(butterfly, place, with_out):
    total, out = place(B), place(0 * A) if with_out else None
    for calls in (1, 2):
        plus, minus = butterfly(place(A), place(B), total, out=out)
        assert type(plus) is type(minus) is type(total) and (plus is out) == with_out
        for found, expected in ((plus, A + B), (minus, A - B), (total, B + calls * A)):
            assert_equal(found, expected)


@on_host_and_device
def test_an_op_with_no_rule_may_have_several_results_too(axpy, place):
    def lower(a, b, total, out):
        plus = out.holding(a.layout.dtype, a.layout.shape)
        minus = plus._replace(slot=out.slot + 1)
        return Lowering([plus.layout] * 2, [toy.Steps(((plus, a, 1.0, b), (minus, a, -1.0, b)))])

    results = Op(toy.butterfly, lower, public=False).run((place(A), place(B), None), (axpy,), None, None)
    for found, expected in zip(results, (A + B, A - B), strict=True):
        assert_equal(found, expected)


@on_host_and_device
def test_only_the_elements_of_a_mutated_view_change(accumulate, place):
    """Interleaved, as q and k are in one fused buffer, so only the exact check tells them apart."""
    expected = np.arange(300, dtype=np.float32)
    buffer = place(expected)
    for _ in range(2):
        accumulate(buffer[0::3], buffer[1::3], buffer[2::3])
        expected[0::3] += expected[1::3]
        expected[2::3] += expected[1::3]
        assert_equal(buffer, expected)


@on_host_and_device
def test_a_mutated_operand_may_overlap_nothing(accumulate, butterfly, place):
    values = np.arange(400, dtype=np.float32)
    buffer = place(values)
    first, second, third, astride = buffer[:100], buffer[100:200], buffer[200:300], buffer[52:152]
    # A signature that is cached is checked too.
    accumulate(place(A), place(A), place(A))
    butterfly(place(A), place(A), place(A), out=place(A))
    for words, call in (
        ("total overlaps x", lambda: accumulate(first, first, third)),
        ("total overlaps x", lambda: accumulate(astride, second, third)),
        ("twin overlaps total", lambda: accumulate(first, third, astride)),
        ("total overlaps b", lambda: butterfly(third, first, astride, out=buffer[300:])),
        ("out overlaps total", lambda: butterfly(third, third, first, out=first)),
    ):
        with pytest.raises(tw.ShapeError, match=words):
            call()
    assert_equal(buffer, values)


def test_a_mutated_operand_may_not_overlap_itself(accumulate):
    on_device = InterfaceArray(A, strides=(0,))
    on_host = np.lib.stride_tricks.as_strided(A.copy(), strides=(0,))
    for place, total in ((tw.asarray, on_device), (np.array, on_host)):
        with pytest.raises(tw.ShapeError, match=r"total has strides \(0,\), so its elements may overlap"):
            accumulate(total, place(A))


def test_a_mutated_operand_must_be_writable(accumulate, axpy):
    frozen, on_host = InterfaceArray(A, read_only=True), A.copy()
    on_host.flags.writeable = False
    for total, x in ((tw.asarray(frozen), tw.asarray(A)), (frozen, InterfaceArray(A)), (on_host, A.copy())):
        accumulate(x, total)
        for call in (accumulate, functools.partial(tw.plan, toy.accumulate, config=axpy)):
            with pytest.raises(tw.ShapeError, match=r"total is read-only; tw\.accumulate writes it"):
                call(total, x)


def test_a_mutated_operand_outlives_its_launch(accumulate, stream):
    total = tw.asarray(B)
    for _ in range(2):
        accumulate(DLPackArray(total), tw.asarray(A), stream=stream.handle)
    cuda.legacy_stream().synchronize()
    assert_equal(stream.read(address(total), 100, np.float32), B + 2 * A)


@on_host_and_device
def test_plans(axpy, place):
    total, a, b = place(B), place(A), place(B)
    plan = tw.plan(toy.accumulate, total, a, factor=-1.0, config=axpy)
    assert (plan.kernels, plan.workspace_bytes) == (("axpy",), 0)
    assert_equal(total, B)
    assert plan(total, x=a) is None
    assert_equal(total, B - A)
    with pytest.raises(tw.ShapeError, match="takes total, x, twin, workspace and stream"):
        plan(total, a, out=b)
    with pytest.raises(tw.ShapeError, match=r"twin is .*, but the plan was made for None"):
        plan(total, a, b)

    plus, minus = tw.plan(toy.butterfly, a, b, total, config=axpy)(a, b, total)
    for found, expected in ((plus, A + B), (minus, A - B), (total, B)):
        assert_equal(found, expected)


def test_each_replay_of_a_graph_mutates_again(accumulate, stream):
    total, x = tw.asarray(B), tw.asarray(A)
    with stream.capture() as replay:
        accumulate(total, x, stream=stream.handle)
    for replays in (1, 2):
        replay()
        assert_equal(stream.read(address(total), 100, np.float32), B + replays * A)


def test_a_graph_cannot_own_a_further_result(butterfly, stream):
    a, out = tw.asarray(A), tw.asarray(B)
    with stream.capture(), pytest.raises(tw.UnsupportedError, match="a graph cannot own"):
        butterfly(a, a, out=out, stream=stream.handle)


@pytest.fixture
def with_samples(axpy, monkeypatch):
    samples_of = registry.samples_of
    monkeypatch.setattr(registry, "samples_of", lambda op: toy.SAMPLES if op == "blend" else samples_of(op))
    return cases_of(axpy, get_device(0))


def test_check_passes_them(axpy, with_samples):
    assert len(with_samples) == 4
    assert check_variant(axpy, get_device(0)) is None


def test_check_judges_every_output_and_starts_each_attempt_afresh(axpy, with_samples):
    spoiled = 0
    for call in with_samples:
        case = Case(call, get_device(0), "integers")
        for index in range(len(toy.answers(call, case.operands, (slice(None),)))):
            case.attempt(axpy)
            output = [*case._returned, *(array.tensor for array, _ in case._mutated)][index]
            toy.accumulate(output[7:8], tw.asarray(B[:1]), config=axpy)
            with pytest.raises(WrongResult, match=r"1 of 100 elements are wrong; at \(7,\)"):
                case.judge()
            spoiled += 1
    assert spoiled == 8
