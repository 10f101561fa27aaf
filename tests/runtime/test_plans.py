import gc
import weakref

import numpy as np
import pytest

import tilewright as tw
from emulator import cuda
from tests.runtime.support import (
    DLPackArray,
    InterfaceArray,
    K,
    M,
    N,
    address,
    assert_equal,
    device_case,
    full,
    integers,
    linear_case,
)
from tests.runtime.toy import blend

VALUES = np.arange(100, dtype=np.float32)


@pytest.fixture
def staged(axpy):
    """A plan with a workspace, and an operand for it."""
    vector = tw.asarray(VALUES)
    return tw.plan(blend, vector, vector, config=axpy), vector


def test_planning_launches_nothing_and_a_call_launches_the_listed_kernels(emulator):
    x, weight, _ = device_case()
    plan = tw.plan(tw.linear, x, weight)
    assert emulator.take_launches() == []
    plan(x, weight)
    assert [launch.kernel for launch in emulator.take_launches()] == list(plan.kernels) != []


def test_a_plan_holds_no_array():
    x, weight, _ = device_case()
    out = full((M, N), 0)
    plan = tw.plan(tw.linear, x, weight, out=out)
    plan(x, weight, out=out)
    alive = [weakref.ref(array) for array in (x, weight, out)]
    del x, weight, out
    gc.collect()
    assert [array() for array in alive] == [None] * 3
    x, weight, expected = device_case(seed=5)
    assert_equal(plan(x, weight), expected)


@pytest.mark.parametrize("planned_on", [np.array, tw.asarray])
def test_a_plan_takes_any_kind_of_array_by_position_or_name(stream, planned_on):
    x, weight, expected = linear_case()
    plan = tw.plan(tw.linear, planned_on(x), weight=planned_on(weight), bias=None)
    assert_equal(plan(x, weight), expected)
    assert_equal(plan(weight=InterfaceArray(weight), x=DLPackArray(tw.asarray(x)), bias=None), expected)
    out = full((M, N), 0)
    assert plan(tw.asarray(x), tw.asarray(weight), out=out, workspace=None, stream=stream.handle) is out
    assert_equal(stream.read(address(out), (M, N)), expected)


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("x", lambda: full((M + 1, K), 0)),
        ("x", lambda: tw.zeros((M, K), "bfloat16")),
        ("x", lambda: full((M, 2 * K), 0)[:, :K]),
        ("weight", lambda: full((K, N), 0).T),
        ("bias", lambda: full(N, 0)),
        ("out", lambda: full((M, 2 * N), 0)[:, :N]),
    ],
)
def test_another_signature_is_refused(name, make):
    x, weight, _ = device_case()
    plan = tw.plan(tw.linear, x, weight)
    plan(x, weight)
    with pytest.raises(tw.ShapeError, match=f"{name} is .*, but the plan was made for"):
        plan(**{"x": x, "weight": weight, name: make()})


def test_less_alignment_is_another_signature():
    x, weight = full((M, K + 8), 1), full((N, K), 1)
    plan = tw.plan(tw.linear, x[:, :K], weight)
    assert (plan(x[:, 8:], weight).numpy() == K).all()
    with pytest.raises(tw.ShapeError, match="aligned to 2 bytes, but the plan"):
        plan(x[:, 1 : K + 1], weight)


def test_the_stride_of_a_single_row_is_no_part_of_the_signature():
    x, weight, expected = device_case()
    assert_equal(tw.plan(tw.linear, x[:1], weight)(x[3][None], weight), expected[3:4])


def test_a_plan_for_a_strided_out_needs_one():
    x, weight, _ = device_case()
    with pytest.raises(tw.ShapeError, match=r"out is .*, but the plan was made for"):
        tw.plan(tw.linear, x, weight, out=full((M, 2 * N), 0)[:, :N])(x, weight)


def test_options_are_fixed_and_arrays_are_given_once():
    x, weight, _ = device_case()
    plan = tw.plan(tw.linear, x, weight)
    for arrays, named in (((x, weight), {"activation": "relu"}), ((x, weight), {"x": x}), ((x,) * 5, {})):
        with pytest.raises(tw.ShapeError, match="takes x, weight, bias, residual, out, workspace and stream"):
            plan(*arrays, **named)
    with pytest.raises(tw.ShapeError, match="weight is a NoneType"):
        plan(x)


@pytest.mark.parametrize("op", ["matmul", np.matmul, []])
def test_only_an_op_can_be_planned(op):
    with pytest.raises(tw.ShapeError, match=r"op must be one of .*tw\.matmul"):
        tw.plan(op)


def test_batch_axes_that_do_not_merge_take_several_launches():
    a, b = integers((3, 3, 3, 8, 16)), integers((2, 2, 2, 16, 8), seed=1)
    corner = (slice(2),) * 3
    operands = tw.asarray(a)[corner], tw.asarray(b)
    plan = tw.plan(tw.matmul, *operands)
    assert len(plan.kernels) == 2
    assert_equal(plan(*operands), a[corner] @ b)


def test_a_call_allocates_and_frees_its_own_workspace(emulator, staged):
    plan, vector = staged
    assert (plan.kernels, plan.workspace_bytes) == (("axpy", "axpy"), 256 + VALUES.nbytes)
    outs, before = [tw.zeros(100, "float32") for _ in range(2)], cuda.free_bytes()
    for out in outs:
        assert_equal(plan(vector, vector, out=out), 5 * VALUES)
    assert cuda.free_bytes() >= before


def test_two_streams_share_a_plan_but_no_workspace(staged):
    plan, _ = staged
    streams = [cuda.Stream(), cuda.Stream()]
    operands = [tw.asarray(VALUES), tw.asarray(-VALUES)]
    results = [plan(x, x, stream=stream.handle) for x, stream in zip(operands, streams, strict=True)]
    for sign, result, stream in zip((1, -1), results, streams, strict=True):
        assert_equal(stream.read(address(result), 100, np.float32), sign * 5 * VALUES)


def test_a_given_workspace_is_used(staged):
    plan, vector = staged
    workspace = tw.zeros(plan.workspace_bytes // 4, "float32")
    assert_equal(plan(vector, vector, workspace=workspace), 5 * VALUES)
    assert_equal(workspace[64:], 4 * VALUES)


def test_a_given_workspace_outlives_its_launch(staged, stream):
    plan, vector = staged
    result = plan(vector, vector, workspace=tw.empty(plan.workspace_bytes, "uint8"), stream=stream.handle)
    cuda.legacy_stream().synchronize()
    assert_equal(stream.read(address(result), 100, np.float32), 5 * VALUES)


@pytest.mark.parametrize(
    "make",
    [
        lambda nbytes: tw.empty(nbytes - 1, "uint8"),
        lambda nbytes: tw.empty(2 * nbytes, "uint8")[::2],
        lambda nbytes: tw.empty(2 * nbytes, "uint8")[4:],
        lambda nbytes: InterfaceArray(np.zeros(nbytes, np.uint8), read_only=True),
        lambda nbytes: np.zeros(nbytes, np.uint8),
    ],
    ids=["small", "strided", "misaligned", "read-only", "host"],
)
def test_an_unfit_workspace_is_refused(staged, make):
    plan, vector = staged
    with pytest.raises(tw.ShapeError, match=r"^workspace"):
        plan(vector, vector, workspace=make(plan.workspace_bytes))


def test_a_workspace_may_overlap_nothing(staged):
    plan, vector = staged
    buffer = tw.zeros(1000, "float32")
    with pytest.raises(tw.ShapeError, match="workspace overlaps b"):
        plan(vector, buffer[:100], workspace=buffer)
    with pytest.raises(tw.ShapeError, match="workspace overlaps out"):
        plan(vector, vector, out=buffer[100:200], workspace=buffer)
