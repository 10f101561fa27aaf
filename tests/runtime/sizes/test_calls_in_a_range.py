"""Calls whose plan was made for another size."""

import gc
import struct

import numpy as np
import pytest

import tilewright as tw
from tests.runtime import toy
from tests.runtime.support import (
    DLPackArray,
    N,
    address,
    assert_equal,
    device_case,
    full,
    integers,
)
from tilewright.core.lowering import Lowering
from tilewright.runtime import launch_plan, plan_cache
from tilewright.runtime.op import Op


@pytest.mark.parametrize("with_out", [False, True])
def test_one_plan_gives_the_right_rows_and_no_others(device, plans, with_out):
    x, weight, expected = device_case(device.ordinal, m=48)
    for m in (40, 33, 48, 41):
        room = full((64, N), 7, device.ordinal)
        assert_equal(tw.linear(x[:m], weight, out=room[:m] if with_out else None), expected[:m])
        assert (room[m:].numpy() == 7).all()
    assert len(plans) == 1


def test_arrays_that_only_python_can_read_have_ranges_too(plans):
    x, weight, expected = device_case(m=32)
    for m in (17, 32, 25, 25):
        assert_equal(tw.linear(DLPackArray(x[:m]), DLPackArray(weight)), expected[:m])
    assert len(plans) == 1


def test_the_bits_do_not_depend_on_which_size_came_first(device, plans):
    rng = np.random.default_rng(0)
    x, weight = (tw.asarray(rng.normal(size=(rows, 1024)), "float16", device.ordinal) for rows in (32, 16))
    results = [tw.plan(tw.linear, x[:23], weight)(x[:23], weight).numpy()]
    for first in (17, 32):
        plans.forget()
        tw.linear(x[:first], weight)
        results.append(tw.linear(x[:23], weight).numpy())
        assert len(plans) == 1
    assert len({result.tobytes() for result in results}) == 1


def test_a_growing_kv_cache_with_its_splits(device, plans):
    rng = np.random.default_rng(1)
    q, k, v = (rng.normal(size=(1, 1, rows, 64)).astype(np.float16) for rows in (1, 2112, 2112))
    on_gpu = [tw.asarray(one, device=device.ordinal) for one in (q, k, v)]
    for keys in (2049, 2112, 2077):
        result = tw.attention(on_gpu[0], *(cache[:, :, :keys] for cache in on_gpu[1:]))
        weights = np.exp(q.astype(float) @ k[:, :, :keys].astype(float).swapaxes(2, 3) / 8)
        np.testing.assert_allclose(result.numpy(), weights @ v[:, :, :keys] / weights.sum(), atol=1e-3)
    assert len(plans) == 1 and plans[0].workspace_bytes


def test_every_result_of_a_prefill_has_its_new_shape(plans):
    for tokens in (70, 65, 80):
        zeros = tw.zeros((2, tokens, 64), "float16")
        ramp = tw.asarray(np.broadcast_to(np.arange(tokens)[:, None], (2, tokens, 64)), "float16")
        result, lse = tw.attention(zeros, zeros, ramp, causal=True, return_lse=True)
        np.testing.assert_allclose(result.numpy(), ramp.numpy() / 2, rtol=1e-3)
        np.testing.assert_allclose(lse.numpy(), [np.log(np.arange(1, tokens + 1))] * 2, atol=1e-5)
    assert len(plans) == 1


def test_a_workspace_grows_with_the_size(axpy, plans):
    values = np.arange(8192, dtype=np.float32)
    vector = tw.asarray(values)
    # The emulator faults on a store past the end of an allocation.
    for size in (8065, 8192):
        assert_equal(toy.blend(vector[:size], vector[:size], config=axpy), 5 * values[:size])
    assert len(plans) == 1


def test_graphs_keep_the_sizes_that_they_captured(stream, plans):
    x, weight, expected = device_case(m=32)
    outs, replays = {m: full((32, N), 0) for m in (17, 30, 24)}, []
    for m, out in outs.items():
        with stream.capture() as replay:
            tw.linear(x[:m], weight, out=out[:m], stream=stream.handle)
        replays.append(replay)
    assert len(plans) == 1
    plans.forget()
    for (m, out), replay in zip(outs.items(), replays, strict=True):
        replay()
        assert_equal(stream.read(address(out), (32, N)), expected * (np.arange(32) < m)[:, None])


def test_a_planned_call_keeps_to_its_own_size(plans):
    x, weight, expected = device_case(m=32)
    tw.linear(x[:21], weight)
    plan = tw.plan(tw.linear, x[:20], weight)
    assert_equal(plan(x[:20], weight), expected[:20])
    with pytest.raises(tw.ShapeError, match=r"x is .*\(21, 64\).*, but the plan was made for .*\(20, 64\)"):
        plan(x[:21], weight)


def test_a_wrong_call_in_a_seen_range_is_refused(emulator, plans):
    x, weight, _ = device_case(m=64)
    room = full((64, 64), 0)
    tw.linear(x[:20], weight, out=room[:20, :N])
    tw.add(x[:20], x[:20], out=x[22:42])
    tw.attention(x[:20], x[:20], x[:20], causal=True)
    emulator.take_launches()
    for call, words in (
        (
            lambda: tw.linear(x[:21], weight, out=room[:20, :N]),
            r"out is .*\(20, 40\); the result is .*\(21, 40\)",
        ),
        (lambda: tw.add(x[:21], x[:22], out=room[:21]), r"a is \(21, 64\) and b is \(22, 64\)"),
        (lambda: tw.add(x[:23], x[:23], out=x[22:45]), "out overlaps a"),
        (lambda: tw.attention(x[:21], x[:22], x[:22], causal=True), "21 queries and 22 keys"),
        (lambda: tw.attention(x[:21], x[:21], x[:22], causal=True), "lengths must be equal"),
    ):
        with pytest.raises(tw.ShapeError, match=words) as caught:
            call()
        assert caught.value.__context__ is None
    assert emulator.take_launches() == []


def test_arrays_that_only_seem_to_overlap_are_told_apart_at_the_new_size(plans):
    values = integers((32, 128))
    for m in (17, 32):
        both = tw.asarray(values)[:m]
        assert_equal(tw.add(both[:, :64], both[:, :64], out=both[:, 64:]), 2 * values[:m, :64])
    assert len(plans) == 1


def factor_by_type(size):
    if type(size) is not int:
        raise TypeError("no int")
    return float(size)


@pytest.mark.parametrize(
    "factor_of",
    [
        float,
        factor_by_type,
        np.float32,
        lambda size: float(f"{size}"),
        lambda size: struct.pack("B", size)[0],
    ],
)
def test_an_op_that_needs_the_very_size_gets_a_plan_for_each(axpy, plans, factor_of):
    def lower(a, out):
        result = out.holding(a.layout.dtype, a.layout.shape)
        return Lowering(result.layout, [toy.Steps(((result, a, factor_of(a.layout.shape[0]), a),))])

    op = Op(lambda a: None, lower, public=False)
    for size in (20, 21, 20):
        ones = np.ones(size, np.float32)
        assert_equal(op.run((tw.asarray(ones),), (axpy,), None, None), (1 + size) * ones)
    assert len(plans) == 2


def test_an_observer_sees_every_size(plans, monkeypatch):
    seen = []
    monkeypatch.setattr(launch_plan, "OBSERVERS", [lambda problem, _: seen.append(problem.a.rows)])
    x, weight, _ = device_case()
    for m in (17, 18):
        tw.linear(x[:m], weight)
    assert seen == [17, 18]


def test_the_oldest_range_goes_first(plans, monkeypatch):
    monkeypatch.setattr(plan_cache, "CACHED_RANGES", 2)
    x = full((80, 8), 1)
    for m, planned in ((17, 1), (33, 2), (18, 2), (49, 3), (34, 3), (19, 4)):
        assert (tw.add(x[:m], x[:m]).numpy() == 2).all()
        assert len(plans) == planned


def test_a_cached_size_gives_the_collector_next_to_nothing_to_walk(emulator, plans):
    x, sizes = tw.empty((8192, 8), "float16"), range(7169, 8193)

    def tracked_after(sizes):
        with emulator.options(execute=False):
            for m in sizes:
                tw.add(x[:m], x[:m], out=x[:m])
        plans.clear()
        emulator.take_launches()
        for _ in range(2):
            gc.collect()
        return len(gc.get_objects())

    before = tracked_after([7168])
    assert tracked_after(sizes) - before < 2 * len(sizes)
