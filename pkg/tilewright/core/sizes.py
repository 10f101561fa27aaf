"""Sizes that are bound at launch: integers that record what is done with them while a call is planned.

Arithmetic on a Size becomes a step of a program, which native/sizes.c runs again for other sizes. Whatever
else is learnt about one becomes a guard in that program: the outcome of a comparison, or its very value if it
is hashed, printed, used as an index or mixed with a float. So for any sizes that pass the guards, planning
would take the same branches, and the program gives the integers that it would give.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import operator
import re
from array import array
from collections.abc import Callable, Collection, Iterator, Sequence
from contextvars import ContextVar, copy_context
from typing import Any, TypeVar

# As in sizes.h. The last four are guards, and have no result.
ADD, SUBTRACT, MULTIPLY, DIVIDE, MODULO, SHIFT, MIN, MAX, GCD, BIT_LENGTH = range(10)
EQUAL, UNEQUAL, LESS, AT_LEAST = range(10, 14)
MAX_REGISTERS = 2048

# An operation and two operands. Twice a number stands for that number, and one more for that register.
Step = tuple[int, int, int]
T = TypeVar("T")


class Trace:
    """What has been done with some numbers. A Size counts as a plain integer outside its own trace.

    The numbers are in the first registers, and each step has the next one.

    Attributes:
        inputs: The numbers, with a Size for each one that may vary.
    """

    def __init__(self, numbers: Sequence[int], varying: Collection[int]) -> None:
        self.token = object()
        self.inputs: list[Any] = list(numbers)
        self.steps: dict[Step, Size | None] = {}
        self.memo: dict[object, Any] = {}
        self.quoted: list[Size] | None = None  # while printing a size tells nothing of it
        for register, number in enumerate(numbers):
            if register in varying:
                self.inputs[register] = Size(number, 2 * register + 1, self.token)
            else:
                self.steps[EQUAL, 2 * register + 1, 2 * number] = None

    def record(self, function: Callable[..., T], *arguments: Any) -> T:
        """Calls it in a context of its own, which not even an interrupt can leave in force."""
        context = copy_context()
        context.run(_current.set, self)
        return context.run(function, *arguments)

    def operand(self, value: Any) -> int:
        if type(value) is not Size:
            return int(2 * value)
        return value.operand if value.token is self.token else 2 * value.value

    def program(self) -> bytes | None:
        """Each step as a tw_step. None if no other numbers could pass, or if sizes.c could not run it."""
        is_free = any(self.operand(one) & 1 for one in self.inputs if type(one) is Size)
        if is_free and len(self.inputs) + len(self.steps) <= MAX_REGISTERS:
            with contextlib.suppress(OverflowError):
                return array("q", itertools.chain.from_iterable(self.steps)).tobytes()
        return None


_current: ContextVar[Trace | None] = ContextVar("trace", default=None)


def value_of(size: Any) -> Any:
    """With no guard, so nothing in a plan may depend on it."""
    return size.value if type(size) is Size else size


def pin(*values: object) -> None:
    """Makes a constant of every Size in them."""
    hash(values)


def _pinned(value: Any) -> Any:
    return value.__index__() if type(value) is Size else value


def _arithmetic(code: int, function: Callable[[Any, Any], Any], neutral: int | None = None) -> Any:
    """The method and its reflection."""

    def method(reflected: bool) -> Any:
        def apply(self: Size, other: Any) -> Any:
            if (kind := type(other)) is Size:
                number = other.value
            elif kind is not int and kind is not bool:
                return function(other, self.__index__()) if reflected else function(self.__index__(), other)
            elif (number := other) == neutral and not reflected:
                return self
            value = function(number, self.value) if reflected else function(self.value, number)
            if not (trace := _current.get()):
                return value
            mine = self.operand if self.token is trace.token else 2 * self.value
            theirs = trace.operand(other) if kind is Size else 2 * number
            if not (mine | theirs) & 1:
                return value
            step, steps = (code, theirs, mine) if reflected else (code, mine, theirs), trace.steps
            if (size := steps.get(step)) is None:
                size = steps[step] = Size(value, 2 * (len(trace.inputs) + len(steps)) + 1, trace.token)
            return size

        return apply

    return method(False), method(code not in (ADD, MULTIPLY))


def _comparison(function: Callable[[Any, Any], Any], if_true: int, if_false: int, swap: bool = False) -> Any:
    def compare(self: Size, other: Any) -> Any:
        if (kind := type(other)) is not int and kind is not Size and kind is not bool:
            return NotImplemented if other is None else function(self.__index__(), other)
        holds = function(self.value, other.value if kind is Size else other)
        if trace := _current.get():
            mine = self.operand if self.token is trace.token else 2 * self.value
            theirs = trace.operand(other) if kind is Size else 2 * other
            if mine != theirs and (mine | theirs) & 1:
                code = if_true if holds else if_false
                trace.steps[(code, theirs, mine) if swap else (code, mine, theirs)] = None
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
    __class__ = property(lambda self: int)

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
        return _bit_length(self, 0)

    def __format__(self, spec: str) -> str:
        return format(self.__index__(), spec) if spec else repr(self)

    def __repr__(self) -> str:
        trace = _current.get()
        if trace and trace.quoted is not None and trace.operand(self) & 1:
            trace.quoted.append(self)
            return chr(_FIRST_MARK + len(trace.quoted) - 1)
        return str(self.__index__())

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (self.__index__(),)


_bit_length, _ = _arithmetic(BIT_LENGTH, lambda value, _: value.bit_length())


def _reduction(code: int, function: Callable[..., int]) -> Callable[..., int]:
    apply, _ = _arithmetic(code, function)

    def of_two(first: Any, second: Any) -> Any:
        if type(first) is Size:
            return apply(first, second)
        return apply(second, first) if type(second) is Size else function(first, second)

    def reduce(*values: Any) -> Any:
        for value in values:
            if type(value) is Size:
                return functools.reduce(of_two, values)
        return function(*values)

    return reduce


# Of two or more. `min` and `max` are right too, but cut a range in two where the order changes within it.
smallest, largest, gcd = _reduction(MIN, min), _reduction(MAX, max), _reduction(GCD, math.gcd)


def cached(function: Callable[[Any], T]) -> Callable[[Any], T]:
    """As lru_cache, for a function of one tuple, but without hashing the sizes in it."""
    of_numbers = functools.lru_cache(maxsize=16)(function)

    @functools.wraps(function)
    def recall(fields: Any) -> T:
        if not (trace := _current.get()):
            return of_numbers(fields)
        # By the tuple, or else by what is in it. An entry keeps the tuple, and so all those ids stay taken.
        if not (known := trace.memo.get((function, id(fields)))):
            contents = function, len(fields), *map(id, fields)
            value = (trace.memo.get(contents) or [function(fields)])[0]
            known = trace.memo[function, id(fields)] = trace.memo[contents] = value, fields
        result: T = known[0]
        return result

    return recall


_FIRST_MARK = 0xE000  # of Unicode's private use area
_MARKS = "[\ue000-\uefff]"


@contextlib.contextmanager
def unread_text() -> Iterator[list[Size]]:
    """For text that is thrown away. A size is printed as a mark, and joins the list in place of a guard."""
    trace = _current.get() or Trace((), ())
    outer = trace.quoted
    try:
        trace.quoted = []
        yield trace.quoted
    finally:
        trace.quoted = outer


def is_among(write: Callable[[], str], texts: Collection[str]) -> bool:
    """Whether `write()` is one of the texts. If it is not, the sizes in it need only differ from theirs."""
    with unread_text() as sizes:
        marked = write()
    if not sizes:
        return marked in texts
    # Numbers alternate with the words between them.
    parts = re.split(rf"((?:\d|{_MARKS})+)", marked)
    marks = {chr(_FIRST_MARK + index): size for index, size in enumerate(sizes)}
    if not marks.keys() <= set(parts) or any(size < 0 for size in sizes):
        return write() in texts

    def matches(others: list[str]) -> bool:
        pairs = list(zip(parts, others, strict=False))
        alike = len(parts) == len(others) and all(mine in marks or mine == theirs for mine, theirs in pairs)
        return alike and all(marks[mine] == int(theirs) for mine, theirs in pairs if mine in marks)

    head, *_, tail = re.split(_MARKS, marked)
    near = (text for text in texts if text.startswith(head) and text.endswith(tail))
    return any(matches(re.split(r"(\d+)", text)) for text in near)


EXACT_SIZES = NARROWEST_RANGE = 16
RANGES_PER_OCTAVE = 32


def range_of(size: int) -> range:
    """The sizes that share their choices with this one. Up to 8192, no multiple of 128 cuts a range."""
    if size <= EXACT_SIZES:
        return range(size, size + 1)
    width = max(NARROWEST_RANGE, (1 << (size - 1).bit_length() - 1) // RANGES_PER_OCTAVE)
    start = (size - 1) // width * width + 1
    return range(start, start + width)


def nominal_size(size: int, tile: int = 0) -> int:
    """The last size of its range, as a plain integer. Given a tile, the last that takes as many tiles."""
    sizes = range_of(value := value_of(size))
    if tile:
        before = (value - 1) // tile * tile + 1
        sizes = range(max(sizes.start, before), min(sizes.stop, before + tile))
    # Comparing leaves the guards under which the answer holds.
    return sizes[-1] if sizes.start <= size < sizes.stop else size
