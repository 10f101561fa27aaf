"""Runs a sample call on the GPU, into poisoned memory between guards, and judges what comes out."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Literal

import numpy as np

from tilewright import samples
from tilewright.dtypes import UINT8, DType
from tilewright.runtime import creation, driver, ndarrays, streams
from tilewright.runtime._launcher import ffi
from tilewright.runtime.device import Device
from tilewright.runtime.layout import WIDEST_ALIGNMENT, Layout
from tilewright.runtime.library import Variant
from tilewright.runtime.ndarrays import Array
from tilewright.runtime.op import Call
from tilewright.runtime.tensor import Tensor
from tilewright.samples import Expected, Window

Values = Literal["integers", "normal"]

POISON = 0xFF  # a NaN in every floating-point type
GUARD_BYTES = 1024
# Larger arrays repeat this many values. It is prime, so no two rows are alike.
PATTERN_LENGTH = 1_000_003
# Above this many FLOPs the reference is computed for a few windows only.
WHOLE_REFERENCE_FLOPS = 4e10


class WrongResult(Exception):
    pass


def trials_of(variant: Variant, device: Device) -> list[Call]:
    """The op's trials that this variant takes, pinned to it."""
    kernel = variant.kernel
    calls = (call._replace(config=variant) for call in samples.by_op()[kernel.op].trials(kernel, device.gpu))
    return [
        call
        for call in calls
        if all(kernel.refusal(problem, device.gpu) is None for problem in call.state().problems)
    ]


class Guarded:
    """An array in poisoned device memory, with room on both sides."""

    def __init__(self, layout: Layout, device: Device) -> None:
        begin, end = layout.span
        self.start = GUARD_BYTES + (-begin // WIDEST_ALIGNMENT + 1) * WIDEST_ALIGNMENT
        self.start += layout.alignment % WIDEST_ALIGNMENT
        self.layout, self.device = layout, device
        self.memory = creation.empty(self.start + end + GUARD_BYTES, UINT8, device.ordinal)
        self.tensor = Tensor._over(
            self.memory._address + self.start, layout, device.ordinal, self.memory._owner
        )

    def poison(self) -> None:
        with self.device.current():
            driver.call("cuMemsetD8_v2", self.memory._address, POISON, self.memory.shape[0])
        creation.ready(self.memory)

    def fill(self, values: Values, random: np.random.Generator) -> Guarded:
        """Gaps between the rows of a small array stay poisoned."""
        self.poison()
        begin, end = self.layout.span
        if self.layout.size <= PATTERN_LENGTH:
            image = np.full(self.memory.shape, POISON, np.uint8)
            self.within(image)[...] = draw(values, self.layout.shape, self.layout.dtype, random)
            self._upload(image, 0)
        else:
            pattern = draw(values, (PATTERN_LENGTH,), self.layout.dtype, random).view(np.uint8)
            for offset in range(begin, end, pattern.size):
                self._upload(pattern[: end - offset], self.start + offset)
        creation.ready(self.memory)
        return self

    def within(self, image: Array) -> Array:
        """The array, in a host copy of all the memory."""
        return ndarrays.view(image.ctypes.data + self.start, self.layout, image)

    def _upload(self, data: Array, offset: int) -> None:
        with self.device.current():
            driver.call("cuMemcpyHtoD_v2", self.memory._address + offset, ffi.from_buffer(data), data.size)

    def read(self) -> Array:
        """The array's values, provided that nothing around or between them has changed."""
        image = self.memory.numpy()
        inside = self.within(image)
        values = inside.copy()
        inside.view(f"u{self.layout.dtype.size}")[...] = 256**self.layout.dtype.size - 1
        if image.min() != POISON:
            raise WrongResult(f"wrote outside its result, at byte {int(image.argmin()) - self.start}")
        return values


def draw(values: Values, shape: tuple[int, ...], dtype: DType, random: np.random.Generator) -> Array:
    drawn = (
        random.integers(-3, 4, shape) if values == "integers" else random.standard_normal(shape, np.float32)
    )
    return np.asarray(drawn).astype(np.float32).astype(ndarrays.numpy_dtype(dtype))


class Trial:
    """A call with random operands, which any number of variants may attempt."""

    def __init__(self, call: Call, device: Device, values: Values, seed: int = 0) -> None:
        random = np.random.default_rng(seed)
        self.call, self.device = call, device
        self._statement = call.state()
        self.operands = tuple(
            None if layout is None else Guarded(layout, device).fill(values, random).tensor
            for layout in call.operands
        )
        self.out = Guarded(self._statement.result, device)
        reference = samples.by_op()[self._statement.problems[0].op].reference
        self._expected = [
            (window, reference(call, self.operands, window)) for window in self._windows(random)
        ]

    def _windows(self, random: np.random.Generator) -> Iterator[Window]:
        shape = self._statement.result.shape
        if sum(problem.flops for problem in self._statement.problems) <= WHOLE_REFERENCE_FLOPS:
            yield (slice(None),) * len(shape)
            return
        sides = [*[1] * (len(shape) - 2), *(min(size, 272) for size in shape[-2:])]
        last = [size - side for size, side in zip(shape, sides, strict=True)]
        for corner in ([0] * len(shape), last, [int(random.integers(end + 1)) for end in last]):
            yield tuple(
                itertools.starmap(slice, ((at, at + side) for at, side in zip(corner, sides, strict=True)))
            )

    def launch(self, config: object, stream: int = streams.LEGACY) -> None:
        self.call.op.run(self.operands, (*self.call.options.values(), config), self.out.tensor, stream)

    def attempt(self, config: object) -> float:
        """Raises WrongResult, or gives the largest error as a fraction of the largest value."""
        self.out.poison()
        self.launch(config)
        result = self.out.read()
        unwritten = result.view(f"u{result.itemsize}") == 256**result.itemsize - 1
        if unwritten.any():
            raise WrongResult(f"left {int(unwritten.sum())} of {result.size} elements unwritten")
        dtype = self._statement.result.dtype
        return max(compare(result[window], expected, dtype) for window, expected in self._expected)


def compare(result: Array, expected: Expected, dtype: DType) -> float:
    """Rounding keeps order, so a right value lies between the roundings of the slack's two ends."""
    with np.errstate(over="ignore"):
        low, high = (
            (expected.values + sign * expected.slack).astype(ndarrays.numpy_dtype(dtype)).astype(np.float64)
            for sign in (-1, 1)
        )
    got = result.astype(np.float64)
    wrong = ~((low <= got) & (got <= high))
    if wrong.any():
        first = tuple(int(index) for index in np.unravel_index(wrong.argmax(), wrong.shape))
        raise WrongResult(
            f"{int(wrong.sum())} of {wrong.size} elements are wrong; at {first} it gave {got[first]:g} "
            f"for {expected.values[first]:g}"
        )
    return float(np.abs(got - expected.values).max() / (np.abs(expected.values).max() or 1))
