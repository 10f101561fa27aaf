"""An op's bound plans: by signature for repeat calls, and by range of sizes for the calls in between."""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import functools
import numbers
import threading
import types
from collections import OrderedDict, deque
from typing import Any

from tilewright.core.sizes import range_of
from tilewright.dtypes import DType
from tilewright.runtime.arrays.foreign import is_instance
from tilewright.runtime.binder import BoundPlan
from tilewright.runtime.library import Variant

CACHED_SIGNATURES = CACHED_RANGES = 4096

# The kinds of the arrays and of the options; the arrays' shapes and then their strides; the options.
Signature = tuple[object, bytes, tuple[Any, ...]]

_UNCHANGING = (type(None), str, bytes, numbers.Integral, enum.Enum, type, types.FunctionType, DType, Variant)
_UNCHANGING_ELSEWHERE = (("numpy", "bool_"), ("numpy", "dtype"), ("torch", "dtype"))


def is_constant(option: Any) -> bool:
    """Whether it will always mean the same. A tensor, for one, hashes alike whatever it comes to hold."""
    if isinstance(option, _UNCHANGING) or any(is_instance(option, *kind) for kind in _UNCHANGING_ELSEWHERE):
        return True
    # reader.c tells 0.0 from -0.0 only in a float.
    if type(option) is float or (isinstance(option, numbers.Number) and option):
        return True
    if isinstance(option, tuple | frozenset):
        return all(map(is_constant, option))
    is_frozen = dataclasses.is_dataclass(option) and type(option).__dataclass_params__.frozen  # type: ignore[union-attr]
    return is_frozen and all(is_constant(getattr(option, one.name)) for one in dataclasses.fields(option))


class PlanCache:
    """The oldest goes first: keeping track of use would slow every repeat call. Readers take no lock.

    Attributes:
        exact: What repeat.c looks a call up in.
    """

    def __init__(self) -> None:
        self.exact: OrderedDict[object, BoundPlan] = OrderedDict()
        self._ranges: dict[object, tuple[BoundPlan, ...]] = {}  # newest first
        self._range_order: deque[object] = deque()
        self._lock = threading.Lock()

    def find(self, key: object) -> BoundPlan | None:
        try:
            return self.exact.get(key)
        except TypeError:  # an option cannot be hashed, so the call is planned each time
            return None

    def find_in_range(self, key: object, signature: Signature) -> BoundPlan | None:
        """Binds a plan that was made for other sizes, and remembers it under the key."""
        try:
            candidates = self._ranges.get(_range_key(signature), ())
        except TypeError:
            return None
        for candidate in candidates:
            if bound := candidate.resized(signature[1]):
                self._add_exact(key, bound)
                return bound
        return None

    def add(self, key: object, signature: Signature, bound: BoundPlan) -> None:
        with contextlib.suppress(TypeError):
            self._add_exact(key, bound)
            if bound.program:
                self._add_range(_range_key(signature), bound)

    def _add_exact(self, key: object, bound: BoundPlan) -> None:
        with self._lock:
            self.exact[key] = bound
            while len(self.exact) > CACHED_SIGNATURES:
                self.exact.popitem(last=False)

    def _add_range(self, key: object, bound: BoundPlan) -> None:
        with self._lock:
            self._range_order.append(key)
            self._ranges[key] = bound, *self._ranges.get(key, ())
            while len(self._range_order) > CACHED_RANGES:
                oldest = self._range_order.popleft()
                if others := self._ranges.pop(oldest, ())[:-1]:
                    self._ranges[oldest] = others


def _range_key(signature: Signature) -> object:
    """It only narrows the search. Whether a plan serves a call is for its guards to say."""
    kinds, axes, options = signature
    return kinds, options, *map(_start_of_range, memoryview(axes)[: len(axes) // 2].cast("q"))


@functools.lru_cache(maxsize=1024)
def _start_of_range(size: int) -> int:
    return range_of(size).start
