"""What only Blackwell's attention has: rescaling when it must, a polynomial, and two tiles in flight."""

import collections
import math

import numpy as np
import pytest

import tilewright as tw
from emulator.api import SCHEDULES
from generator.compile import compiler, sass
from generator.compile.render import render
from generator.compile.toolchain import toolchain_for
from tests.conftest import devices_by_arch
from tests.ops.attention.plain_attention import plain_attention
from tests.ops.attention.test_attention import assert_as_good_as_plain, normal
from tests.ops.support import get, put, rounded
from tilewright.dtypes import BFLOAT16, FLOAT16
from tilewright.hardware import arch_named
from tilewright.ops.attention.tcgen05 import Tcgen05Attention
from tilewright.runtime import library

TILE = 128
CONFIG = tw.Config(tile_m=2 * TILE)
# With this scale, P is 2^S.
LN2 = math.log(2)


@pytest.fixture(
    params=[
        # Thor runs the same source.
        pytest.param(name, marks=[pytest.mark.exhaustive] if name == "sm_110f" else [])
        for name in devices_by_arch()
        if arch_named(name).family == "tcgen05"
    ]
)
def blackwell(request):
    return devices_by_arch()[request.param]


def attend_unsplit(device, q, k, v, dtype="float16", config=CONFIG):
    """Of one head. Each SM gets a copy of it, so that a task goes through all the keys."""
    arrays = [put(np.stack([x] * device.gpu.sms), device, dtype) for x in (q, k, v)]
    plan = tw.plan(tw.attention, *arrays, scale=LN2, return_lse=True, config=config)
    (kernel,) = plan.kernels
    assert "tcgen05" in kernel
    return [get(result)[:1] for result in plan(*arrays)]


def first_column(values, dim=64):
    return np.pad(np.asarray(values, float)[:, None], ((0, 0), (0, dim - 1)))


@pytest.mark.parametrize("dtype, dim", [("float16", 128), ("bfloat16", 64)])
@pytest.mark.parametrize(
    "peaks",
    [
        pytest.param([0, 0, 0, 7.75], id="under the threshold"),
        pytest.param([0, 0, 0, 8.25], id="over it"),
        pytest.param([0, 7, 14, 21, 28], id="each time under it, and together past float16"),
        pytest.param([0, 3, 1, 200, 190], id="past float32"),
    ],
)
def test_maxima_that_grow_late(blackwell, dtype, dim, peaks):
    """Rows see different shares of the growth, so only some of a warp's need rescaling."""
    rng = np.random.default_rng(0)
    q = first_column(rng.choice([1, 1, 0.5, 0, -1], 2 * TILE), dim)
    below = rng.uniform(0, 3, (len(peaks), TILE))
    logits = np.array(peaks)[:, None] - (below - below.min(axis=1, keepdims=True))
    k, v = rounded(first_column(logits.ravel(), dim), dtype), normal(rng, logits.size, dim, dtype=dtype)
    out, lse = attend_unsplit(blackwell, q, k, v, dtype)
    assert_as_good_as_plain(out, lse, q[None], k[None], v[None], dtype, scale=LN2)
    # Plain attention rounds its logits, which is a wide allowance for large ones.
    exact, _ = plain_attention(q[None], k[None], v[None], scale=LN2)
    np.testing.assert_allclose(out, exact, atol=5e-4 if dtype == "float16" else 4e-3)


@pytest.mark.parametrize("growth, moves", [(7.75, False), (8.25, True)])
def test_a_maximum_moves_only_past_the_threshold(blackwell, growth, moves):
    """Values of P at 2^-26 of the largest vanish in float16, unless the maximum has stayed behind."""
    logits = [0] * TILE + [growth] + [growth - 26] * (TILE - 1)
    v = first_column([0] * (TILE + 1) + [2**15] * (TILE - 1))
    out, _ = attend_unsplit(blackwell, first_column([1]), first_column(logits), v)
    assert (out[0, 0, 0] == 0) == moves


def test_the_polynomial_is_accurate_in_every_column(blackwell):
    """Each head has one key that counts in its second tile, in a column of its own and above the maximum."""
    q = first_column(np.linspace(0, 1, 2 * TILE, endpoint=False))
    q[:, 1] = 1
    columns = np.arange(8)
    k = np.zeros((len(columns), 2 * TILE, 64))
    k[:, 1:, 1] = -1000
    k[columns, TILE + columns, :2] = 1, 6
    arrays = (put(x, blackwell) for x in (np.stack([q] * len(columns)), k, k))
    _, lse = tw.attention(*arrays, scale=LN2, return_lse=True, config=CONFIG)
    errors = np.abs(get(lse) - np.log(1 + 2 ** (6 + q[:, 0]))).max(axis=1)
    assert 2e-6 < errors.max() < 4e-6, "some of these columns take the polynomial, and it is that good"


def edited(text, old, new):
    assert text.count(old) == 1, old
    return text.replace(old, new)


@pytest.mark.parametrize("frees_s_late", [False, True])
def test_each_softmax_can_span_two_mmas_of_the_other_tile(blackwell, emulator, frees_s_late):
    """Each softmax is made to stand still, with its S loaded, until the other tile's next Q K^T and P V have
    ended. Those MMAs cannot start before the load, so they run wholly within the softmax. If S is freed late,
    the tiles can only take turns, and standing still is a deadlock."""
    kernel = Tcgen05Attention(library.shipped().arch_for(blackwell.gpu), 2 * TILE, TILE, FLOAT16, 64, 4)
    source = render(kernel)
    stand_still = "(&barriers_)[tile_ ? -1 : 1].o_full.wait((tile_ ? step_ : step_.previous()).phase());"
    text = edited(source.text, "load_s(s);", f"load_s(s); {stand_still}")
    if frees_s_late:
        free = "tmem_arrive(barriers_.s_empty);"
        p_is_stored = "tmem_arrive(barriers_.p_full_o_ready);"
        text = edited(edited(text, free, ""), p_is_stored, free + p_is_stored)
    source = source._replace(text=text)
    variant = library.Library(library.shipped().folder).variants(kernel.arch)[kernel.name]
    variant.read = compiler.compile_source(kernel, source, toolchain_for("13")).ptx.encode

    rng = np.random.default_rng(1)
    q, k, v = normal(rng, 2 * TILE, 64) / 4, *normal(rng, 2, 4 * TILE, 64)
    if frees_s_late:
        with pytest.raises(tw.DriverError):
            attend_unsplit(blackwell, q, k, v, config=variant)
        assert "deadlock" in emulator.take_fault().lower()
        return
    for schedule in SCHEDULES:
        with emulator.options(schedule=schedule):
            out, lse = attend_unsplit(blackwell, q, k, v, config=variant)
        assert_as_good_as_plain(out, lse, q[None], k[None], v[None], "float16", scale=LN2)


def shortest_loop(code, through):
    paths, seen = collections.deque([[through]]), set()
    while True:
        path = paths.popleft()
        for index in sass.successors(code, path[-1]):
            if index == through:
                return [code[at] for at in sorted(path) if not code[at].is_padding]
            if index not in seen:
                seen.add(index)
                paths.append([*path, index])


@pytest.mark.parametrize("dim, stages, exponentials, most", [(128, 2, 97, 640), (64, 4, 87, 690)])
@pytest.mark.parametrize("cuda", ["13", pytest.param("12", marks=pytest.mark.exhaustive)])
def test_the_unmasked_softmax_is_short_and_frees_s_first(cuda, dim, stages, exponentials, most):
    """Spills would fail the build."""
    kernel = Tcgen05Attention(arch_named("sm_100f"), 2 * TILE, TILE, BFLOAT16, dim, stages)
    code = compiler.compile_source(kernel, render(kernel), toolchain_for(cuda)).code
    opcodes = [instruction.opcode for instruction in code]
    # All but a task's first step send their acc_scale, with the first store after the maximum.
    loop = [one.opcode for one in shortest_loop(code, opcodes.index("STS", opcodes.index("FMNMX3")))]
    print(f"{len(loop)} instructions")
    assert len(loop) <= most and loop.count("MUFU.EX2") == exponentials

    freed = next(index for index, opcode in enumerate(loop) if opcode.startswith("SYNCS.ARRIVE"))
    assert freed < loop.index("MUFU.EX2")
