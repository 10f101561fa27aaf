"""Operands of any layout for the ops' tests."""

import numpy as np

import tilewright as tw
from tilewright.dtypes import as_dtype
from tilewright.runtime import library
from tilewright.runtime.arrays.ndarrays import numpy_dtype


def put(values, device, dtype="float16"):
    return tw.asarray(values, dtype, device.ordinal)


def ones(shape, device, dtype="float16"):
    return put(np.ones(shape), device, dtype)


def get(tensor):
    return tensor.numpy().astype(np.float64)


def rounded(values, dtype):
    return np.asarray(values).astype(numpy_dtype(as_dtype(dtype))).astype(np.float64)


def small_integers(rng, shape):
    return rng.integers(-3, 4, shape).astype(np.float64)


def amid_nans(values, device, margin=(3, 5), dtype="float16"):
    """A view of `values` inside a larger buffer of NaN."""
    inside = tuple(slice(edge, edge + size) for edge, size in zip(margin, values.shape, strict=True))
    buffer = np.full([size + 2 * edge for edge, size in zip(margin, values.shape, strict=True)], np.nan)
    buffer[inside] = values
    return put(buffer, device, dtype)[inside]


class Scattered:
    """`values` in a buffer of NaN with its axes in a random order: padded, and unless `tidy` also offset,
    stepped or reversed."""

    def __init__(self, rng, values, device, dtype, tidy):
        order = list(rng.permutation(values.ndim))
        if tidy and values.ndim > 2:
            order = [*rng.permutation(values.ndim - 2), *(values.ndim - 2 + rng.permutation(2))]
        self._index = tuple(self._slice(rng, values.shape[axis], tidy) for axis in order)
        shape = [self._room(index, tidy and at == len(order) - 1) for at, index in enumerate(self._index)]
        self._axes = [int(axis) for axis in np.argsort(order)]
        self._shape = values.shape
        host = np.full(shape, np.nan)
        self._view(host)[...] = values
        self._buffer = put(host, device, dtype)
        self.tensor = self._view(self._buffer)

    @staticmethod
    def _slice(rng, size, tidy):
        start, step = (0, 1) if tidy else (int(rng.integers(1, 4)), int(rng.choice([1, 1, 1, 2, -1])))
        return slice(start + size - 1, start - 1, -1) if step < 0 else slice(start, start + size * step, step)

    @staticmethod
    def _room(index, aligned):
        end = max(index.start, index.stop) + 1
        return -(-end // 16) * 16 if aligned else end

    def _view(self, buffer):
        return buffer[(*self._index, ...)].transpose(*self._axes)

    def read(self):
        """Its values now, provided that the rest of the buffer is still NaN."""
        host = get(self._buffer)
        values = self._view(host).copy()
        self._view(host)[...] = np.nan
        assert np.isnan(host).all(), "wrote outside the view"
        return values


def kernels_of(plan, device):
    variants = library.shipped().variants_on(device)
    return [variants[name].kernel for name in plan.kernels]
