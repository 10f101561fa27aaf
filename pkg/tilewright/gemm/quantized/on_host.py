"""Packed weights as NumPy or torch sees their bytes: for references, for test cases, and to save a model."""

from __future__ import annotations

from typing import Any, NamedTuple

from tilewright.core.quantized import NIBBLE_ORDER, PANEL, STRIP_ROWS, ZEROS, Quantized

E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


class Sections(NamedTuple):
    """Views of one matrix's bytes. The first three are `[strips, 16, panels, a row's bytes in a panel]`."""

    codes: Any
    scales: Any
    zeros: Any
    factors: Any


def sections(dtype: Quantized, matrix: Any) -> Sections:
    strips, scale_bytes = dtype.rows // STRIP_ROWS, dtype.panel_groups * dtype.scale_dtype.size

    def by_row(by_panel: Any) -> Any:
        return by_panel.swapaxes(0, 1).swapaxes(1, 2)

    codes = matrix[: dtype.scales_offset]
    if dtype.bits == 8:
        codes = codes.reshape(strips, STRIP_ROWS, dtype.panels, PANEL)
    else:
        codes = by_row(codes.reshape(dtype.panels, strips, STRIP_ROWS, PANEL // 2))
    records = matrix[dtype.scales_offset : dtype.factors_offset].reshape(-1, strips, dtype.strip_bytes)
    shape, middle = (len(records), strips, STRIP_ROWS), STRIP_ROWS * scale_bytes
    scales = by_row(records[..., :middle].reshape(*shape, scale_bytes))
    zeros = (
        by_row(records[..., middle:].reshape(*shape, dtype.panel_groups)) if ZEROS in dtype.flags else None
    )
    return Sections(codes, scales, zeros, matrix[dtype.factors_offset : dtype.used_bytes])


def unpacked(dtype: Quantized, matrix: Any, xp: Any, rows: Any = None) -> Sections:
    """Bytes, row by row, with a byte for each code as a checkpoint has it. `xp` is the array's module."""
    (n, k), views = dtype.shape[-2:], sections(dtype, matrix)
    rows = xp.arange(n, device=matrix.device) if xp.__name__ == "torch" else xp.arange(n)[rows or slice(None)]
    groups = -(-k // (dtype.group_size or k))

    def of_rows(view: Any) -> Any:
        return view[rows // STRIP_ROWS, rows % STRIP_ROWS].reshape(len(rows), -1)

    codes = of_rows(views.codes)
    if dtype.bits == 4:
        nibbles = xp.stack([codes & 15, codes >> 4], -1).reshape(len(rows), -1, len(NIBBLE_ORDER))
        codes = nibbles[..., [NIBBLE_ORDER.index(place) for place in range(8)]].reshape(len(rows), -1)
        codes = codes if dtype.format == "int4" else codes >> 1 | (codes & 1) << 3
    factors = (
        views.factors.reshape(-1, 4)[rows * bool(dtype.factor_stride)] if dtype.format == "nvfp4" else None
    )
    scales = of_rows(views.scales)[:, : groups * dtype.scale_dtype.size]
    return Sections(
        codes[:, :k], scales, None if views.zeros is None else of_rows(views.zeros)[:, :groups], factors
    )


def values_of(dtype: Quantized, parts: Sections) -> Any:
    """In float64, of what `unpacked` gives for NumPy."""
    import ml_dtypes
    import numpy as np

    def typed(array: Any, name: str) -> Any:
        return np.ascontiguousarray(array).view(getattr(ml_dtypes, name, name)).astype(np.float64)

    def for_each_k(by_group: Any) -> Any:
        k = parts.codes.shape[1]
        return by_group.repeat(dtype.group_size or k, axis=1)[:, :k]

    scales = typed(parts.scales, dtype.scale_dtype.name)
    if dtype.format == "int4":
        codes = parts.codes - (8.0 if parts.zeros is None else for_each_k(parts.zeros).astype(np.float64))
    elif dtype.format == "fp8":
        codes = typed(parts.codes, "float8_e4m3fn")
    else:
        codes = np.array([*E2M1, *(-value for value in E2M1)])[parts.codes]
    if dtype.format == "mxfp4":
        scales = np.where(scales == 255, np.nan, 2.0 ** (scales - 127))
    return codes * for_each_k(scales) * (1 if parts.factors is None else typed(parts.factors, "float32"))
