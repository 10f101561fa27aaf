"""Runs a sample call on the GPU, into poisoned memory between guards, and judges what comes out."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from typing import Any, Literal

import numpy as np

from tilewright import registry
from tilewright.core.call import Call
from tilewright.core.kernel import AuxiliaryKernel
from tilewright.core.layout import WIDEST_ALIGNMENT, Layout
from tilewright.core.row import row_op_of
from tilewright.core.samples import Expected, Window
from tilewright.dtypes import UINT8, DType, as_dtype
from tilewright.measure.packed import Readable, draw_packed
from tilewright.runtime._launcher import ffi
from tilewright.runtime.arrays import creation, ndarrays
from tilewright.runtime.arrays.ndarrays import Array
from tilewright.runtime.arrays.tensor import Tensor
from tilewright.runtime.cuda import streams
from tilewright.runtime.cuda.device import Device
from tilewright.runtime.launch_plan import make_plan
from tilewright.runtime.library import Variant

Values = Literal["integers", "normal"]

POISON = 0xFF  # a NaN in every floating-point type
GUARD_BYTES = 1024
# Larger arrays repeat this many values. It is prime, so no two rows are alike.
PATTERN_LENGTH = 1_000_003
# Past either of these, the reference is computed for two windows only, with sides of this many elements.
# Exact sums are much cheaper to check than sums with a tolerance.
WHOLE_REFERENCE_FLOPS = 2e10
WHOLE_REFERENCE_BYTES = {"integers": 128 << 20, "normal": 8 << 20}
WINDOW_SIDE = 144


class WrongResult(Exception):
    pass


def cases_of(variant: Variant, device: Device) -> list[Call]:
    """The op's cases that this variant takes, pinned to it."""
    kernel = variant.kernel
    if isinstance(kernel, AuxiliaryKernel):
        return []
    calls = (
        call._replace(config=variant) for call in registry.samples_of(kernel.op).cases(kernel, device.gpu)
    )
    return [
        call
        for call in calls
        if all(kernel.refusal(problem, device.gpu) is None for problem in call.lower().problems)
    ]


def cases_launching(variant: Variant, device: Device) -> list[Call]:
    """Its own cases; or, if it only ever serves other variants, those of the first one that launch it."""
    served = (
        other
        for other in variant.library.variants_on(device).values()
        if variant.kernel in other.kernel.auxiliaries
    )
    for owner in (variant, *served):
        calls = cases_of(owner, device)
        if calls := [call for call in calls if variant.kernel.name in make_plan(call, device.gpu).kernels]:
            return calls
    return []


class Guarded:
    """An array in poisoned device memory, with room on both sides.

    It is no better aligned than its layout promises, unless it is `for_timing`: rows that straddle cache
    lines would slow every kernel, and allocators give whole lines.
    """

    def __init__(self, layout: Layout, device: Device, for_timing: bool = False) -> None:
        begin, end = layout.span
        unit = GUARD_BYTES if for_timing else WIDEST_ALIGNMENT
        self.start = GUARD_BYTES + (-begin // unit + 1) * unit
        self.start += layout.alignment % WIDEST_ALIGNMENT
        self.layout, self.device = layout, device
        self.memory = creation.empty(self.start + end + GUARD_BYTES, UINT8, device.ordinal)
        self.tensor = Tensor._over(
            self.memory._address + self.start, layout, device.ordinal, self.memory._owner
        )

    def poison(self) -> None:
        self.device.call("cuMemsetD8_v2", self.memory._address, POISON, self.memory.shape[0])
        creation.ready(self.memory)

    def fill(self, values: Values | Array, random: np.random.Generator) -> Guarded:
        """Gaps between the rows of a small array stay poisoned."""
        self.poison()
        begin, end = self.layout.span
        if not isinstance(values, str) or self.layout.size <= PATTERN_LENGTH:
            image = np.full(self.memory.shape, POISON, np.uint8)
            if isinstance(values, str):
                values = draw(values, self.layout.shape, self.layout.dtype, random)
            self.within(image)[...] = values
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
        self.device.call("cuMemcpyHtoD_v2", self.memory._address + offset, ffi.from_buffer(data), data.size)

    def read(self) -> Array:
        """The array's values, provided that nothing around or between them has changed."""
        return self.peek().copy()

    def peek(self) -> Array:
        """As `read`, but only good until the next one."""
        streams.synchronize(self.device)
        image = self._image
        self.device.call("cuMemcpyDtoH_v2", ffi.from_buffer(image), self.memory._address, image.size)
        values = self.within(image)
        begin, end = (self.start + reach for reach in self.layout.span)
        untouched = [(0, begin), (end, image.size)]
        if values.nbytes < end - begin:
            values, untouched = values.copy(), [(0, image.size)]
            bits_of(self.within(image))[...] = poison_of(values)
        for first, last in untouched:
            if image[first:last].min() != POISON:
                byte = first + int(image[first:last].argmin()) - self.start
                raise WrongResult(f"wrote outside its result, at byte {byte}")
        return values

    @functools.cached_property
    def _image(self) -> Array:
        """Kept, since a large copy into pages that were never touched is several times slower."""
        return np.empty(self.memory.shape, np.uint8)


def bits_of(array: Array) -> Array:
    return array.view(f"u{array.itemsize}")


def poison_of(array: Array) -> int:
    return int.from_bytes(bytes([POISON]) * array.itemsize, "little")


def draw(values: Values, shape: tuple[int, ...], dtype: DType, random: np.random.Generator) -> Array:
    if values == "normal":
        return np.asarray(random.standard_normal(shape, np.float32)).astype(ndarrays.numpy_dtype(dtype))
    # A look-up is much quicker than a conversion to a narrow type.
    choices = np.arange(-3, 4, dtype=np.float32).astype(ndarrays.numpy_dtype(dtype))
    return np.asarray(bits_of(choices).take(random.integers(7, size=shape))).view(choices.dtype)


class Case:
    """A call with random operands, which any number of variants may attempt.

    The op's outputs are its results and then the operands that it mutates. `out` is the first of them.
    """

    def __init__(
        self, call: Call, device: Device, values: Values, seed: int = 0, for_timing: bool = False
    ) -> None:
        random = np.random.default_rng(seed)
        self.call, self.device = call, device
        self._lowering = lowering = call.lower()
        # An op without samples of its own shares those of the op whose kernels it runs on.
        samples = registry.workload_samples().get(call.op.name) or registry.samples_of(
            row_op_of(lowering.problems[0])
        )
        chosen, self._views = samples.chosen_operands(call, random), samples.views(call)
        for name, dtype in call.packings.items():
            chosen = {**chosen, name: draw_packed(dtype, values == "integers", random)}
        arrays = {
            name: layout and Guarded(layout, device, for_timing).fill(chosen.get(name, values), random)
            for name, layout in call.op.arrays(call.operands, None).items()
            if name not in self._views
        }
        self.own_operands = {name: array.tensor for name, array in arrays.items() if array}
        self.operands = self.with_views(self.own_operands)
        self._mutated = [(array, array.read()) for name in call.op.mutates if (array := arrays[name])]
        self.out = (
            Guarded(lowering.results[0], device, for_timing) if lowering.results else self._mutated[0][0]
        )
        self._returned: tuple[Tensor, ...] = ()

        further = samples.further_references if len(lowering.results) + len(self._mutated) > 1 else None
        self._expected: list[tuple[Window, list[Expected]]] = []
        for window in self._windows(values, random):
            others = further(call, self.operands, window) if further else []
            self._expected.append((window, [samples.reference(call, self.operands, window), *others]))

    def with_views(self, own: Mapping[str, Tensor]) -> tuple[Any, ...]:
        """All the operands, from those that have memory of their own."""
        operands: dict[str, Any] = {
            name: own[self._views[name]]._view(operand.layout)
            if operand and name in self._views
            else own.get(name)
            for name, operand in self.call.named.items()
        }
        operands |= {name: Readable(own[name], dtype) for name, dtype in self.call.packings.items()}
        return tuple(operands.values())

    def _windows(self, values: Values, random: np.random.Generator) -> Iterator[Window]:
        shape, problems = self.out.layout.shape, self._lowering.problems
        flops, nbytes = sum(one.flops for one in problems), sum(one.nbytes for one in problems)
        # A mutated operand, such as a cache, need not share an axis with the other outputs.
        if self._mutated or (flops <= WHOLE_REFERENCE_FLOPS and nbytes <= WHOLE_REFERENCE_BYTES[values]):
            yield (slice(None),) * len(shape)
            return
        sides = [*[4] * (len(shape) - 2), *[WINDOW_SIDE] * len(shape[-2:])]
        # The far corner, where tiles are ragged; and a lattice, whose odd steps fall all over the tiles.
        yield tuple(slice(max(size - side, 0), size) for size, side in zip(shape, sides, strict=True))
        steps = [-(-size // side) | 1 for size, side in zip(shape, sides, strict=True)]
        yield tuple(slice(int(random.integers(step)), None, step) for step in steps)

    def reset(self) -> None:
        """Poisons `out`, and gives the mutated operands their first values again."""
        self.out.poison()
        for array, values in self._mutated:
            array.fill(values, np.random.default_rng(0))

    def launch(self, config: object, stream: int = streams.LEGACY) -> None:
        op, options = self.call.op, (*self.call.options.values(), config)
        returned = op.run(self.operands, options, self.out.tensor if "out" in op.returns else None, stream)
        self._returned = (returned,) if isinstance(returned, Tensor) else returned or ()

    def attempt(self, config: object) -> float:
        """Raises WrongResult, or gives the largest error in `out` as a fraction of its largest value."""
        self.reset()
        self.launch(config)
        return self.judge()

    def judge(self, share: float = 0) -> float:
        """As `attempt`, for whatever has written the outputs. `share` of the largest value is tolerated."""
        outputs = [self.out.peek()] if "out" in self.call.op.returns else []
        for result in outputs:
            _require_written(result)
        outputs += [tensor.numpy() for tensor in self._returned[len(outputs) :]]
        outputs += [array.peek() for array, _ in self._mutated]
        errors = []
        for window, expected in self._expected:
            found = []
            for output, (values, tolerance) in zip(outputs, expected, strict=True):
                allowed = tolerance + share * np.abs(values).max(initial=0) if share else tolerance
                found.append(
                    compare(output[window[: output.ndim]], Expected(values, allowed), as_dtype(output.dtype))
                )
            errors.append(found[0])
        return max(errors)


def _require_written(result: Array) -> None:
    bits, poison = bits_of(result), poison_of(result)
    if bits.max() == poison:
        raise WrongResult(f"left {np.count_nonzero(bits == poison)} of {result.size} elements unwritten")
    # Arithmetic on poison gives the NaN that has every bit but the sign set.
    if bits.view(f"i{bits.itemsize}").max() == poison >> 1:
        raise WrongResult(f"{np.count_nonzero(bits == poison >> 1)} of {result.size} elements are NaN")


def compare(result: Array, expected: Expected, dtype: DType) -> float:
    """Rounding keeps order, so a right value lies between the roundings of the tolerance's two ends."""
    got = result.astype(np.float64)
    # Only a value further off than the tolerance needs rounding, which is slow, to excuse it.
    with np.errstate(invalid="ignore"):
        error = np.where(got == expected.values, 0, np.abs(got - expected.values))
    doubtful = ~(error <= expected.tolerance)
    values, tolerance = expected.values[doubtful], np.broadcast_to(expected.tolerance, got.shape)[doubtful]
    with np.errstate(over="ignore"):
        low, high = (
            (values + sign * tolerance).astype(ndarrays.numpy_dtype(dtype)).astype(np.float64)
            for sign in (-1, 1)
        )
    wrong = ~((low <= got[doubtful]) & (got[doubtful] <= high))
    if wrong.any():
        first = tuple(int(index) for index in np.argwhere(doubtful)[wrong.argmax()])
        raise WrongResult(
            f"{np.count_nonzero(wrong)} of {got.size} elements are wrong; at {first} it gave {got[first]:g} "
            f"for {expected.values[first]:g}"
        )
    largest = max(expected.values.max(initial=0), -expected.values.min(initial=0))
    return float(error.max(initial=0) / (largest or 1))
