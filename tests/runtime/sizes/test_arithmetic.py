"""A Size against the integer that it stands for, and sizes.c against Python."""

import functools
import math
import operator
import random
import struct
from array import array

import pytest

from tilewright.core import sizes
from tilewright.core.sizes import Trace, range_of
from tilewright.runtime._repeat import resize

STEPS = (
    *(operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod),
    *(sizes.smallest, sizes.largest, sizes.gcd),
    lambda a, b: a << b % 40,
    lambda a, b: -a + b.bit_length(),
    lambda a, b: divmod(a, b)[1],
)
BRANCHES = (
    *(min, max),
    lambda a, b: abs(a) if b else 3,
    lambda a, b: (a < b) + 2 * (a <= b) + 4 * (a == b) + 8 * (a != b) + 16 * (a >= b) + 32 * (a > b),
)
ESCAPES = (
    *(math.gcd, operator.and_, operator.or_),
    lambda a, b: int(a * 0.5) + b,
    lambda a, b: round(a / 3) + b,
    lambda a, b: len(f"{a}") + len(format(b, "x")),
    lambda a, b: {4: 1, 5: 2}.get(a, b),
    lambda a, b: (10, 20, 30)[a % 3] + b,
    lambda a, b: sum(range(a % 5)) + (b >> 1),
    lambda a, b: struct.pack("q", a % 256)[0] + b,
)


def compiled(function, inputs):
    """The function as sizes.c would run it. It gives None where a guard fails."""
    trace = Trace(inputs, range(len(inputs)))
    result = trace.record(function, *trace.inputs)
    steps = trace.program()
    counts, patch = (len(inputs), len(trace.steps), 1), (0, 8, True, trace.operand(result))

    def run(*others):
        if steps is None:
            return None
        image = resize(
            bytes(8), b"".join((array("q", counts), steps, array("q", patch))), bytes(array("q", others))
        )
        return image and struct.unpack("q", image)[0]

    return run


def random_function(rng, operations):
    choices = [(rng.choice(operations), rng.randrange(5 + at), rng.randrange(5 + at)) for at in range(5)]
    constants = rng.randint(-9, 9), rng.randint(1, 300)

    def function(*inputs):
        values = [*inputs, *constants]
        for operation, left, right in choices:
            values.append(operation(values[left], values[right]))
        return sum(values[5:])

    return function


def outcome(function, inputs):
    try:
        return function(*inputs)
    except (ZeroDivisionError, OverflowError):
        return None


@pytest.mark.parametrize(
    ("operations", "least_served"), [(STEPS, 0.85), (STEPS + BRANCHES, 0.5), (STEPS + ESCAPES, 0.05)]
)
def test_a_program_gives_what_python_would_or_refuses(operations, least_served):
    rng, served = random.Random(0), []
    for _ in range(300):
        function, first = random_function(rng, operations), [rng.randint(-40, 40) for _ in range(3)]
        if abs(outcome(function, first) or 1 << 62) < 1 << 62:
            run = compiled(function, first)
            for _ in range(10):
                inputs = [value + rng.randint(-9, 9) for value in first]
                result = run(*inputs)
                assert result in (None, outcome(function, inputs))
                served.append(result is not None)
    assert sum(served) > least_served * len(served)


def test_what_python_would_refuse_or_widen_is_not_served():
    assert [compiled(operator.floordiv, (7, 2))(7, divisor) for divisor in (-2, 0)] == [-4, None]
    assert [compiled(operator.mul, (7, 2))(1 << 40, factor) for factor in (4, 1 << 40)] == [1 << 42, None]
    assert [compiled(operator.lshift, (7, 2))(1, bits) for bits in (62, 63, -1)] == [1 << 62, None, None]


def test_a_memo_shares_nothing_between_traces():
    for memo in (functools.cache, sizes.cached):
        doubled = memo(lambda pair: 2 * pair[0])
        for _ in range(2):
            run = compiled(lambda a, b, doubled=doubled: doubled((a,)) + b, (20, 1))
            assert (run(20, 2), run(21, 2)) == (42, None if memo is functools.cache else 44)


def test_a_size_among_texts_leaves_its_range_alone():
    def find(m, n):
        return n + sizes.is_among(
            lambda: f"linear {m}x64 row16", {"linear 24x64 row16", "linear 25x32 row16"}
        )

    run = compiled(find, (20, 0))
    assert [run(m, 0) for m in (23, 24, 25)] == [0, None, 0]
    assert [compiled(find, (24, 0))(m, 0) for m in (24, 25)] == [1, None]


def test_ranges_cover_the_sizes_once_and_end_on_multiples_of_16():
    assert [len(range_of(size)) for size in range(17)] == [1] * 17
    size = 17
    while size < 1 << 31:
        own = range_of(size)
        assert own.start == size and range_of(own[-1]) == own and own[-1] % 16 == 0
        assert 16 <= len(own) <= max(16, size // 32)
        size = own.stop
