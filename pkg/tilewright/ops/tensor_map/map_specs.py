"""From tw.TensorMap's arguments, in the array's order of axes, to the checked MapSpec that kernels use."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Iterable
from typing import Any, NamedTuple, SupportsIndex

from tilewright.core import map_rules
from tilewright.core.arguments import Address, Im2col, MapSpec
from tilewright.core.layout import Layout
from tilewright.errors import ShapeError

Integers = SupportsIndex | Iterable[SupportsIndex]


class Options(NamedTuple):
    """The keywords of every mode, as the user gave them."""

    element_strides: Integers | None = None
    interleave: int | None = None
    swizzle: int | None = None
    l2_prefetch: int | None = None
    fill: str = "zero"


def integer(name: str, value: Any) -> int:
    with contextlib.suppress(TypeError):
        if not isinstance(value, bool):
            return operator.index(value)
    raise ShapeError(f"{name} must be an integer, not {value!r}")


def innermost_first(
    name: str, values: Integers, count: int, meaning: str = "one for each axis"
) -> tuple[int, ...]:
    try:
        listed: tuple[Any, ...] = tuple(values)  # type: ignore[arg-type]
    except TypeError:
        listed = (values,)
    if len(listed) != count:
        raise ShapeError(f"{name} is {values!r}; it must hold {count} integer(s), {meaning}")
    return tuple(integer(f"each of {name}", value) for value in reversed(listed))


def in_groups(spec: MapSpec, what: str, elements: int) -> int:
    """The driver counts the last axis of an interleaved map in groups of channels."""
    if not spec.interleave_bytes:
        return elements
    groups, rest = divmod(elements * spec.element_bytes, spec.interleave_bytes)
    if rest:
        raise ShapeError(
            f"{what} is {elements} elements, {elements * spec.element_bytes} bytes; it must be a multiple of "
            f"the interleave, {spec.interleave_bytes} bytes"
        )
    return groups


def tiled(x: Layout, box: Integers, options: Options) -> MapSpec:
    spec = _without_box(x, options, im2col=False)
    inner, *outer = innermost_first("box", box, len(x.shape))
    return map_rules.checked(spec._replace(box=(in_groups(spec, "the box's inner side", inner), *outer)))


def im2col(
    x: Layout,
    lower: Integers,
    upper: Integers,
    channels: int,
    pixels: int,
    options: Options,
    wide: str | None = None,
) -> MapSpec:
    spec = _without_box(x, options, im2col=True)
    count, meaning = (1, "for W") if wide else (len(x.shape) - 2, "one for each axis of an image")
    low, high = (innermost_first(*corner, count, meaning) for corner in (("lower", lower), ("upper", upper)))
    box = (integer("channels", channels), integer("pixels", pixels))
    return map_rules.checked(spec._replace(box=box, im2col=Im2col(low, high, wide)))


def _without_box(x: Layout, options: Options, im2col: bool) -> MapSpec:
    interleave, swizzle, l2_prefetch = (
        0 if (value := getattr(options, name)) is None else integer(name, value)
        for name in ("interleave", "swizzle", "l2_prefetch")
    )
    if options.fill not in ("zero", "nan"):
        raise ShapeError(f'fill is {options.fill!r}; it must be "zero" or "nan"')
    if wrong_rank := map_rules.rank_violation(len(x.shape), im2col, interleave != 0):
        raise ShapeError(f"x has shape {x.shape}: {wrong_rank}")
    if x.shape[-1] > 1 and x.strides[-1] != 1:
        raise ShapeError(
            f"x has strides {x.strides}; a tensor map needs the last to be 1: pass a view with the "
            "contiguous axis last, or a contiguous copy"
        )
    steps = options.element_strides
    spec = MapSpec(
        Address(0),
        x.dtype.size,
        extents=x.shape[::-1],
        byte_strides=_outer_strides(x),
        box=(),
        swizzle_bytes=swizzle,
        element_strides=(1,) * len(x.shape)
        if steps is None
        else innermost_first("element_strides", steps, len(x.shape)),
        interleave_bytes=interleave,
        l2_prefetch_bytes=l2_prefetch,
        nan_fill=x.dtype if options.fill == "nan" else None,
    )
    for violation in map_rules.option_violations(spec):
        raise ShapeError(violation)
    return spec._replace(extents=(in_groups(spec, "x's last axis", x.shape[-1]), *spec.extents[1:]))


def _outer_strides(x: Layout) -> tuple[int, ...]:
    """An axis of one element may have any stride, but the driver checks it: it gets one past the array."""
    unit = max(map_rules.INTERLEAVES)
    spare = min((x.span[1] // unit + 1) * unit, map_rules.STRIDE_LIMIT - unit)
    strides = [stride if size > 1 else spare for size, stride in zip(x.shape, x.byte_strides, strict=True)]
    return tuple(strides[-2::-1])
