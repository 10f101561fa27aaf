"""Quantised operands of a test case: random ones, and their values for a reference."""

from __future__ import annotations

from typing import Any

import numpy as np

from tilewright.core.quantized import BLOCKS, PANEL, STRIP_ROWS, PackedWeight, Quantized
from tilewright.dtypes import BFLOAT16, FLOAT8_E4M3, FLOAT32, DType
from tilewright.gemm.quantized import on_host
from tilewright.runtime.arrays.ndarrays import Array, numpy_dtype

# Larger weights repeat this many bytes of codes, which is prime. Past the second, all experts are alike.
PATTERN_BYTES, DISTINCT_BYTES = 1_000_003, 256 << 20


def draw_packed(dtype: Quantized, small_integers: bool, random: np.random.Generator) -> Array:
    """Every value is exact in both 16-bit types, so that all kernels multiply by the same ones."""
    data = np.zeros(
        (dtype.matrices if dtype.storage.size <= DISTINCT_BYTES else 1, dtype.matrix_bytes), np.uint8
    )
    # Experts' weights are small, so that two matmuls in a row stay within float16.
    unit = 1 / 8 if dtype.shape[2:] else 1 if small_integers else 1 / 64
    mantissas = np.array([1, 2] if small_integers or dtype.format == "mxfp4" else [1, 1.25, 1.5, 1.75, 2])

    def as_bytes(values: Any, kind: DType) -> Array:
        return np.asarray(values, np.float32).astype(numpy_dtype(kind)).view(np.uint8)

    for matrix in data:
        codes, scales, zeros, factors = on_host.sections(dtype, matrix)
        pattern = random.integers(256, size=min(codes.size, PATTERN_BYTES), dtype=np.uint8)
        if dtype.format == "fp8":
            pattern = as_bytes(np.arange(256) % 15 - 7, FLOAT8_E4M3)[pattern]
        matrix[: codes.size] = np.resize(pattern, codes.size)
        if zeros is not None:
            zeros[...] = random.integers(6, 10, zeros.shape, np.uint8)

        values = random.choice(mantissas, (*scales.shape[:-1], dtype.panel_groups))
        if BLOCKS in dtype.flags:
            values = values[np.arange(len(values)) // (PANEL // STRIP_ROWS), :1]
        if dtype.format == "mxfp4":
            scales[...] = np.log2(2 * unit * values) + 127
            factors[...] = as_bytes(2 * unit * values.max(axis=(2, 3)).ravel(), BFLOAT16)
        elif dtype.format == "nvfp4":
            scales[...] = as_bytes(2 * values, FLOAT8_E4M3)
            factors[...] = as_bytes(unit * random.choice([1, -1], factors.size // FLOAT32.size), FLOAT32)
        else:
            scales[...] = as_bytes(unit * values, dtype.scale_dtype)
            factors[...] = as_bytes(np.ones(factors.size // BFLOAT16.size), BFLOAT16)
    return data


class Readable(PackedWeight):
    """To a reference it is a tw.Tensor of its values, which can be indexed by expert and by rows."""

    def __init__(self, data: Any, dtype: Quantized, index: tuple[Any, ...] = ()) -> None:
        super().__init__(data, dtype)
        self._index, self.shape = index, dtype.shape

    def __getitem__(self, index: Any) -> Readable:
        return Readable(self._data, self._dtype, index if isinstance(index, tuple) else (index,))

    def numpy(self) -> Array:
        index = (*self._index, slice(None), slice(None))
        experts, rows, *_ = index if self.shape[2:] else (0, *index)

        def of_expert(expert: int) -> Any:
            parts = on_host.unpacked(self._dtype, self._data[expert].numpy(), np, rows)
            return on_host.values_of(self._dtype, parts)

        chosen = range(self._dtype.matrices)[experts]
        return np.stack(list(map(of_expert, chosen))) if isinstance(chosen, range) else of_expert(chosen)
