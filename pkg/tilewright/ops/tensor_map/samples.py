"""Sample boxes, and what a load of one gives. No workload names them, so they have no row."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from tilewright.core import map_rules
from tilewright.core.call import Call
from tilewright.core.layout import Layout
from tilewright.core.row import Row
from tilewright.core.samples import Expected, Samples, Window
from tilewright.dtypes import FLOAT16
from tilewright.hardware import Gpu
from tilewright.ops.tensor_map import map_specs
from tilewright.ops.tensor_map.boxes import LOAD, STORE, Box
from tilewright.ops.tensor_map.map_specs import Options
from tilewright.runtime.arrays.ndarrays import Array


def cases(kernel: Any, gpu: Gpu) -> Iterator[Call]:
    """Only modes that peers' kernels use too. A misread one could hang, so the others are left to probes."""
    for rank, swizzle in zip(range(1, 6), (None, 128, 64, 32, None), strict=True):
        cols = (swizzle or 48) // FLOAT16.size
        sides = (*(2, 3, 4, 19)[5 - rank :], cols)
        # The box hangs over every edge, and the rows end within a chunk.
        x = Layout.dense(FLOAT16, sides)._replace(shape=(*(side - 1 for side in sides[:-1]), cols - 3))
        spec = map_specs.tiled(x, sides, Options(swizzle=swizzle))
        yield LOAD.describe(x, box=Box.to_load(spec, (*[-1] * (rank - 1), 8)))
        transposed = Layout.dense(FLOAT16, sides[::-1]).permuted(range(rank)[::-1])
        yield STORE.describe(transposed, box=Box.to_store(spec, [0] * rank), out=x)
    for axes in (1, 2, 3):
        x = Layout.dense(FLOAT16, (2, *(3, 4, 7)[-axes:], 64))
        lower, upper, steps, tap = (one[-axes:] for one in ((0, -1, -2), (-1, 0, 1), (1, 1, 2), (1, 0, 2)))
        spec = map_specs.im2col(x, lower, upper, 64, 40, Options((1, *steps, 1), swizzle=128))
        yield LOAD.describe(x, box=Box.to_load(spec, (0, *lower, 0), tap))


def loaded(array: Array, box: Box) -> Array:
    """What NVIDIA's documents say that a load gives."""
    spec = box.spec
    group = spec.interleave_bytes // spec.element_bytes
    if group:
        array = array.reshape(*array.shape[:-1], -1, group)
    tile = np.full(
        (np.prod(box.shape) // (group or 1), group or 1), np.nan if spec.nan_fill else 0, array.dtype
    )
    for row, place in zip(tile, _pixels(box) if spec.im2col else _lattice(box), strict=True):
        if all(0 <= index < size for index, size in zip(place, array.shape, strict=False)):
            row[:] = array[place]
    return tile.reshape(box.shape)


def _lattice(box: Box) -> Iterator[tuple[int, ...]]:
    axes = zip(box.at, box.spec.box, box.spec.element_strides, strict=True)
    return itertools.product(*[range(first, first + side, step) for first, side, step in axes][::-1])


def _pixels(box: Box) -> Iterator[tuple[int, ...]]:
    spec, at = box.spec, list(box.at)
    assert spec.im2col
    (channels, pixels), width_axis = spec.box, 0 if spec.interleave_bytes else 1
    halo, shifts = (box.offsets[0], box.offsets[1:]) if spec.im2col.wide else (0, box.offsets)
    walked = []
    for _ in range(pixels + halo):
        walked.append(np.add(at, [*[0] * width_axis, *shifts, *[0] * len(at)][: len(at)]).tolist())
        for axis, bases in enumerate(map_rules.filter_bases(spec, spec.im2col), width_axis):
            at[axis] += spec.element_strides[axis]
            if at[axis] < bases.stop:
                break
            at[axis] = bases.start
        else:
            at[-1] += 1
    ends = (32, 64, 96, 128) if box.spec.mode == "w128" else (pixels,)
    for inner, *outer in walked[:pixels] + [walked[end + step] for step in range(halo) for end in ends]:
        for channel in range(1 if spec.interleave_bytes else channels):
            yield *outer[::-1], inner + channel


def reference(call: Call, operands: tuple[Any, ...], window: Window) -> Expected:
    values = operands[0].numpy().astype(np.float64)
    if call.out and call.op is STORE:
        return Expected(values[tuple(map(slice, call.out.shape))][window], 0.0)
    return Expected(loaded(values, call.options["box"])[window], 0.0)


SAMPLES = Samples(Row, cases, reference, in_workloads=False)  # type: ignore[type-abstract]
