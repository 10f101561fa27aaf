"""Sizes that are bound at launch: integers that record what is done with them while a call is planned.

Arithmetic on a Size becomes a step of a program, which native/sizes.c runs again for other sizes. Whatever
else is learnt about one becomes a guard in that program: the outcome of a comparison, or its very value if it
is hashed, printed, used as an index or mixed with a float. So for any sizes that pass the guards, planning
would take the same branches, and the program gives the integers that it would give.
"""

from __future__ import annotations

import contextlib
import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

# As in launcher.h. The last four are guards, and have no result.
ADD, SUBTRACT, MULTIPLY, DIVIDE, MODULO, SHIFT, MIN, MAX, GCD, BIT_LENGTH = range(10)
EQUAL, UNEQUAL, LESS, AT_LEAST = range(10, 14)
_WIDEST_CONSTANT = 1 << 62

# An operation and two operands. Twice a number stands for that number, and one more for that register.
Step = tuple[int, int, int]


class Program(NamedTuple):
    """The first registers hold the variables."""

    variables: int
    registers: int
    steps: list[tuple[int, int, int, int]]  # the register that it writes, then a Step


class Trace:
    """What has been done with some variables. A Size counts as a plain integer outside its own trace."""

    def __init__(self, values: Sequence[int]) -> None:
        self.token = object()
        self.variables: list[Any] = [Size(value, 2 * at + 1, self.token) for at, value in enumerate(values)]
        self.steps: dict[Step, Size | None] = {}
        self.ranges: list[Step] = []  # the guards that tell this trace from those of other ranges
        self.quoted: list[Size] | None = None
        self.memo: dict[object, Any] = {}

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        previous = _current.get()
        try:
            _current.set(self)
            yield
        finally:
            _current.set(previous)

    def program(self) -> Program:
        """The guards on its ranges are run first as well, so that other ranges are ruled out at once."""
        first = len(self.variables)
        steps = [(register, *step) for register, step in enumerate(self.steps, first)]

        def leading_to(step: tuple[int, int, int, int]) -> Iterator[tuple[int, int, int, int]]:
            for operand in step[2:]:
                if operand & 1 and operand >> 1 >= first:
                    yield from leading_to(steps[(operand >> 1) - first])
            yield step

        early = dict.fromkeys(step for guard in self.ranges for step in leading_to((0, *guard)))
        return Program(first, first + len(steps), [*early, *steps])


_current: ContextVar[Trace | None] = ContextVar("trace", default=None)


def _operand(value: Any, trace: Trace) -> int:
    if type(value) is not Size:
        return int(2 * value)
    return value.operand if value.token is trace.token else 2 * value.value


def _is_integer(value: Any) -> bool:
    return type(value) is Size or (type(value) in (int, bool) and abs(value) < _WIDEST_CONSTANT)


def value_of(size: Any) -> Any:
    """With no guard, so nothing in a plan may depend on it."""
    return size.value if type(size) is Size else size


def _pinned(value: Any) -> Any:
    return value.__index__() if type(value) is Size else value


def _apply(code: int, function: Callable[[Any, Any], Any], left: Any, right: Any) -> Any:
    if not (_is_integer(left) and _is_integer(right)):
        return function(_pinned(left), _pinned(right))
    value = function(value_of(left), value_of(right))
    if not (trace := _current.get()):
        return value
    step = code, _operand(left, trace), _operand(right, trace)
    if not (step[1] | step[2]) & 1:
        return value
    if (size := trace.steps.get(step)) is None:
        register = len(trace.variables) + len(trace.steps)
        size = trace.steps[step] = Size(value, 2 * register + 1, trace.token)
    return size


def _arithmetic(code: int, function: Callable[[Any, Any], Any], neutral: int | None = None) -> Any:
    def forward(self: Size, other: Any) -> Any:
        return self if type(other) is int and other == neutral else _apply(code, function, self, other)

    def reflected(self: Size, other: Any) -> Any:
        return _apply(code, function, other, self)

    return forward, forward if code in (ADD, MULTIPLY) else reflected


def _comparison(function: Callable[[Any, Any], Any], if_true: int, if_false: int, swap: bool = False) -> Any:
    def compare(self: Size, other: Any) -> Any:
        if not _is_integer(other):
            return NotImplemented if other is None else function(self.__index__(), other)
        holds = function(self.value, value_of(other))
        if trace := _current.get():
            left, right = _operand(self, trace), _operand(other, trace)
            if left != right and (left | right) & 1:
                code = if_true if holds else if_false
                trace.steps[(code, right, left) if swap else (code, left, right)] = None
        return holds

    return compare


def _on_its_value(function: Callable[..., Any]) -> Any:
    """The method and its reflection."""
    return (
        lambda self, *others: function(self.__index__(), *map(_pinned, others)),
        lambda self, other: function(other, self.__index__()),
    )


class Size:
    """No subclass of int, whose value C could read unseen. `isinstance` takes it for one all the same."""

    __slots__ = ("operand", "token", "value")
    __class__ = property(lambda self: int)  # type: ignore[assignment]

    def __init__(self, value: int, operand: int, token: object) -> None:
        self.value, self.operand, self.token = value, operand, token

    def __index__(self) -> int:
        """From here on it is a constant. Its variables stay free: a count of tiles holds for many sizes."""
        if (trace := _current.get()) and self.token is trace.token and self.operand & 1:
            trace.steps[EQUAL, self.operand, 2 * self.value] = None
            self.operand = 2 * self.value
        return self.value

    __add__, __radd__ = _arithmetic(ADD, operator.add, 0)
    __sub__, __rsub__ = _arithmetic(SUBTRACT, operator.sub, 0)
    __mul__, __rmul__ = _arithmetic(MULTIPLY, operator.mul, 1)
    __floordiv__, __rfloordiv__ = _arithmetic(DIVIDE, operator.floordiv, 1)
    __mod__, __rmod__ = _arithmetic(MODULO, operator.mod)
    __lshift__, __rlshift__ = _arithmetic(SHIFT, operator.lshift, 0)

    __eq__ = _comparison(operator.eq, EQUAL, UNEQUAL)
    __ne__ = _comparison(operator.ne, UNEQUAL, EQUAL)
    __lt__ = _comparison(operator.lt, LESS, AT_LEAST)
    __ge__ = _comparison(operator.ge, AT_LEAST, LESS)
    __gt__ = _comparison(operator.gt, LESS, AT_LEAST, swap=True)
    __le__ = _comparison(operator.le, AT_LEAST, LESS, swap=True)

    __truediv__, __rtruediv__ = _on_its_value(operator.truediv)
    __pow__, __rpow__ = _on_its_value(pow)
    __rshift__, __rrshift__ = _on_its_value(operator.rshift)
    __and__, __rand__ = _on_its_value(operator.and_)
    __or__, __ror__ = _on_its_value(operator.or_)
    __hash__, _ = _on_its_value(hash)
    __int__ = __index__

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __neg__(self) -> Any:
        return 0 - self

    def __abs__(self) -> Any:
        return -self if self < 0 else self

    def __divmod__(self, other: Any) -> Any:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> Any:
        return other // self, other % self

    def bit_length(self) -> Any:
        return _apply(BIT_LENGTH, lambda value, _: value.bit_length(), self, 0)

    def __format__(self, spec: str) -> str:
        return format(self.__index__(), spec) if spec else repr(self)

    def __repr__(self) -> str:
        if (trace := _current.get()) and trace.quoted is not None and self >= 0:
            trace.quoted.append(self)
            return f"\0{len(trace.quoted) - 1}\0"
        return str(self.__index__())

    def __reduce__(self) -> tuple[Any, ...]:
        return (int, (self.__index__(),)) if _current.get() else (Size, (self.value, self.operand, None))


def _reduction(code: int, function: Callable[..., int]) -> Callable[..., int]:
    def reduce(*values: int) -> int:
        if Size not in map(type, values):
            return function(*values)
        result: int = functools.reduce(functools.partial(_apply, code, function), values)
        return result

    return reduce


# Of two or more. `min` and `max` are right too, but cut a range in two where the order changes within it.
smallest, largest, gcd = _reduction(MIN, min), _reduction(MAX, max), _reduction(GCD, math.gcd)

EXACT_SIZES = NARROWEST_RANGE = 16
RANGES_PER_OCTAVE = 32


def range_of(size: int) -> range:
    """The sizes that share their choices with this one. Up to 8192, no multiple of 128 cuts a range."""
    if size <= EXACT_SIZES:
        return range(size, size + 1)
    width = max(NARROWEST_RANGE, (1 << (size - 1).bit_length() - 1) // RANGES_PER_OCTAVE)
    start = (size - 1) // width * width + 1
    return range(start, start + width)


def last_of(size: Any, sizes: range) -> int:
    """The last of some sizes that include this one, as a plain integer that holds for all of them."""
    if (trace := _current.get()) and type(size) is Size and (operand := _operand(size, trace)) & 1:
        guards = (AT_LEAST, operand, 2 * sizes.start), (LESS, operand, 2 * sizes.stop)
        trace.ranges += guards
    return sizes[-1]


def nominal_size(size: int, tile: int = 0) -> int:
    """The last size of its range; given a tile, the last that also takes as many tiles."""
    sizes = range_of(value := value_of(size))
    if tile:
        before = (value - 1) // tile * tile + 1
        sizes = range(max(sizes.start, before), min(sizes.stop, before + tile))
    return last_of(size, sizes)
