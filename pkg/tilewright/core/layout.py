"""How an array lies in memory: all that planning may know of it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from tilewright.core.sizes import gcd
from tilewright.dtypes import DType

# No kernel asks for more.
WIDEST_ALIGNMENT = 16


def alignment_of(*byte_offsets: int) -> int:
    return gcd(WIDEST_ALIGNMENT, *byte_offsets)


def dense_strides(shape: Sequence[int]) -> tuple[int, ...]:
    strides, stride = [], 1
    for size in reversed(shape):
        strides.append(stride)
        stride *= size or 1
    return tuple(reversed(strides))


def inverse(axes: Sequence[int]) -> list[int]:
    """The permutation that undoes this one."""
    return sorted(range(len(axes)), key=axes.__getitem__)


class Layout(NamedTuple):
    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements
    alignment: int = WIDEST_ALIGNMENT  # of the first element's address, in bytes

    @classmethod
    def dense(cls, dtype: DType, shape: Sequence[int], order: Sequence[int] | None = None) -> Layout:
        """Row-major, or else with the axes in that order in memory, outermost first."""
        if order is None:
            return cls(dtype, tuple(shape), dense_strides(shape))
        return cls.dense(dtype, [shape[axis] for axis in order]).permuted(inverse(order))

    def __str__(self) -> str:
        misaligned = f", aligned to {self.alignment} bytes" if self.alignment < WIDEST_ALIGNMENT else ""
        return f"{self.dtype} {self.shape} with strides {self.strides}{misaligned}"

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def byte_strides(self) -> tuple[int, ...]:
        return tuple(stride * self.dtype.size for stride in self.strides)

    @property
    def span(self) -> tuple[int, int]:
        """The bytes that it can reach, relative to its first element."""
        if self.size == 0:
            return 0, 0
        reaches = [(size - 1) * stride for size, stride in zip(self.shape, self.byte_strides, strict=True)]
        backwards = sum(reach for reach in reaches if reach < 0)
        return backwards, sum(reaches) - backwards + self.dtype.size

    @property
    def is_dense(self) -> bool:
        """Row-major, without gaps."""
        return self.serves_as(self._replace(strides=dense_strides(self.shape)))

    @property
    def memory_order(self) -> list[int]:
        """Its axes, from the widest stride to the narrowest."""
        return sorted(range(len(self.shape)), key=lambda axis: -abs(self.strides[axis]))

    @property
    def without_gaps(self) -> Layout:
        return Layout.dense(self.dtype, self.shape, self.memory_order)

    def permuted(self, axes: Sequence[int]) -> Layout:
        shape, strides = (tuple(values[axis] for axis in axes) for values in (self.shape, self.strides))
        return self._replace(shape=shape, strides=strides)

    def serves_as(self, planned: Layout) -> bool:
        """The stride of an axis of size 1 means nothing, and more alignment never hurts."""
        if (self.dtype, self.shape) != (planned.dtype, planned.shape):
            return False
        axes = zip(self.shape, self.strides, planned.strides, strict=True)
        same_strides = all(size == 1 or mine == theirs for size, mine, theirs in axes)
        return self.size == 0 or (same_strides and self.alignment >= planned.alignment)

    def may_overlap_itself(self) -> bool:
        """False if each axis steps clear of all the smaller ones, as every slice of a dense array does."""
        reach = 0
        for stride, size in sorted(zip(map(abs, self.strides), self.shape, strict=True)):
            if size > 1 and stride <= reach:
                return self.size > 0
            reach += (size - 1) * stride
        return False
