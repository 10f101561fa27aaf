"""Quantised weights as planning sees them: one array of bytes, and a type that says how they are packed.

Each matrix has three parts, for its rows rounded up to 16 and its K rounded up to a *panel* of 128:

    codes    4 bits: [panels][rows][64 bytes], so that a k-block of a tile is one run of memory.
             fp8: [rows][K], as the fp8 matmuls take it
    scales   [panels][strips of 16 rows]: the strip's scales, row by row, and then its zeros, a byte each.
             If a group is a whole row, there is one panel
    factors  one for each row or one for all. NVFP4's global scale is one. Those of MXFP4 and fp8 are made
             as they are packed, and are no part of the values: see templates/gemm/quantized/packing.cuh

Nibble i of a word holds the even k of pair i, and nibble i + 4 its odd one. So one mask takes a pair out as
the two halves of a register. An e2m1 has its sign in the lowest bit.
"""

from __future__ import annotations

import functools
import re
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import Any

from tilewright.core.arguments import Arguments, FloatType, Int64
from tilewright.core.layout import Layout
from tilewright.dtypes import BFLOAT16, FLOAT8_E4M3, FLOAT32, UINT8, DType, as_dtype
from tilewright.errors import ShapeError

FORMATS = ("int4", "mxfp4", "nvfp4", "fp8")
PANEL, STRIP_ROWS = 128, 16
GROUP_SIZES = (16, 32, 64, PANEL)
WHOLE_ROW = 0  # as a group size
# The k, within its word, of each nibble from the lowest on.
NIBBLE_ORDER = (0, 2, 4, 6, 1, 3, 5, 7)

ZEROS = "zeros"  # int4 has them; without, each is 8
ROW_FACTORS = "row_factors"  # NVFP4 has a global scale for each row
BLOCKS = "blocks"  # each 128 rows of fp8, from the first on, have the same scales
MAYBE_HALVES = "maybe_halves"  # or so it was assumed, though each half of the rows might have its own blocks
WIDE = "wide"  # MXFP4 has a scale with which a weight could overflow float16
_FLAGS = (ZEROS, ROW_FACTORS, BLOCKS, MAYBE_HALVES, WIDE)

_OWN_SCALES = {"mxfp4": UINT8, "nvfp4": FLOAT8_E4M3, "fp8": FLOAT32}
_NAME = re.compile(
    rf"({'|'.join(FORMATS)})_(\d+(?:x\d+){{1,2}})_g({'|'.join(map(str, (*GROUP_SIZES, WHOLE_ROW)))})"
    rf"(?:_(f16|bf16|f32))?((?:\+(?:{'|'.join(_FLAGS)}))*)"
)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Quantized(DType):
    """Its name says all of it, as `int4_4096x4096_g128_f16+zeros` does. There is one object for each name."""

    format: str
    shape: tuple[int, ...]  # [N, K] or [E, N, K]
    group_size: int
    scale_dtype: DType
    flags: frozenset[str]

    @staticmethod
    def of(
        format: str, shape: tuple[int, ...], group_size: int, scale_dtype: DType, *flags: str | None
    ) -> Quantized:
        scales = f"_{scale_dtype.short}" if format == "int4" else ""
        marks = "".join(f"+{flag}" for flag in _FLAGS if flag in flags)
        return quantized_named(f"{format}_{'x'.join(map(str, shape))}_g{group_size}{scales}{marks}")

    def __reduce__(self) -> tuple[object, tuple[str]]:
        return quantized_named, (self.name,)

    @property
    def size(self) -> int:
        """So that the strides of `layout` count bytes."""
        return 1

    @property
    def matrices(self) -> int:
        return self.shape[0] if self.shape[2:] else 1

    @property
    def rows(self) -> int:
        return -(-self.shape[-2] // STRIP_ROWS) * STRIP_ROWS

    @property
    def panels(self) -> int:
        return -(-self.shape[-1] // PANEL)

    @property
    def code_strides(self) -> tuple[int, int]:
        """In bytes, of a row and of a panel."""
        return (self.panels * PANEL, PANEL) if self.bits == 8 else (PANEL // 2, self.rows * PANEL // 2)

    @property
    def panel_groups(self) -> int:
        return PANEL // (self.group_size or PANEL)

    @property
    def strip_bytes(self) -> int:
        return STRIP_ROWS * self.panel_groups * (self.scale_dtype.size + (ZEROS in self.flags))

    @property
    def scale_panel_bytes(self) -> int:
        return self.rows // STRIP_ROWS * self.strip_bytes

    @property
    def scales_offset(self) -> int:
        return self.rows * self.panels * PANEL * self.bits // 8

    @property
    def factors_offset(self) -> int:
        return self.scales_offset + self.scale_panel_bytes * (self.panels if self.group_size else 1)

    @property
    def factor_dtype(self) -> DType | None:
        return {"int4": None, "nvfp4": FLOAT32}.get(self.format, BFLOAT16)

    @property
    def factor_stride(self) -> int:
        is_shared = self.format == "nvfp4" and ROW_FACTORS not in self.flags
        return self.factor_dtype.size if self.factor_dtype and not is_shared else 0

    @property
    def used_bytes(self) -> int:
        factors = max(self.rows * self.factor_stride, FLOAT32.size) if self.factor_dtype else 0
        return self.factors_offset + factors

    @cached_property
    def matrix_bytes(self) -> int:
        """Each starts on a sector."""
        return -(-self.used_bytes // 32) * 32

    @cached_property
    def storage(self) -> Layout:
        return Layout.dense(UINT8, (self.matrices, self.matrix_bytes))

    @cached_property
    def layout(self) -> Layout:
        """The weights, as a lowering is shown them. Only the stride of an expert is one in memory."""
        return Layout(self, self.shape, (self.matrix_bytes, self.panels * PANEL, 1)[-len(self.shape) :])

    @property
    def key(self) -> str:
        """All but the shape that a kernel's speed depends on."""
        marks = "".join(f"+{flag}" for flag in (ZEROS, WIDE) if flag in self.flags)
        return f"{self.format}g{self.group_size}s{self.scale_dtype.bits}{marks}"


@functools.cache
def quantized_named(name: str) -> Quantized:
    if not (found := _NAME.fullmatch(name)) or (found[1] == "int4") != bool(found[4]):
        raise ShapeError(f"{name!r} names no packing of quantised weights")
    format, shape, group_size, scales, flags = found.groups()
    return Quantized(
        name,
        format,
        8 if format == "fp8" else 4,
        -1,
        None,
        format=format,
        shape=tuple(map(int, shape.split("x"))),
        group_size=int(group_size),
        scale_dtype=as_dtype(scales) if scales else _OWN_SCALES[format],
        flags=frozenset(flags.split("+")[1:]),
    )


class PackedWeight:
    """What an op needs of a tw.QuantizedWeight. `data` is an array of any kind, or its Layout."""

    def __init__(self, data: Any, dtype: Quantized) -> None:
        self._data, self._dtype, self._name = data, dtype, dtype.name


WeightFormat = IntEnum("WeightFormat", [name.upper() for name in FORMATS], start=0)  # type: ignore[misc]


@dataclass(frozen=True)
class WeightPacking(Arguments):
    """A Quantized, as kernels are told it."""

    format: WeightFormat
    matrix_bytes: Int64
    rows: int  # with their padding
    row_bytes: int  # of codes
    panel_bytes: int
    scales_offset: Int64
    scale_panel_bytes: int  # 0 if a group is a whole row
    strip_bytes: int
    panel_groups: int
    group_shift: int  # from a k within a panel to its group
    scale_bytes: int
    scale_type: FloatType | None  # of int4 and fp8
    has_zeros: bool
    factors_offset: Int64
    factor_bytes: int  # from one row's to the next's

    @staticmethod
    def of(dtype: Quantized) -> WeightPacking:
        row_bytes, panel_bytes = dtype.code_strides
        return WeightPacking(
            format=WeightFormat[dtype.format.upper()],
            matrix_bytes=Int64(dtype.matrix_bytes if dtype.shape[2:] else 0),
            rows=dtype.rows,
            row_bytes=row_bytes,
            panel_bytes=panel_bytes,
            scales_offset=Int64(dtype.scales_offset),
            scale_panel_bytes=dtype.scale_panel_bytes if dtype.group_size else 0,
            strip_bytes=dtype.strip_bytes,
            panel_groups=dtype.panel_groups,
            group_shift=(dtype.group_size or PANEL).bit_length() - 1,
            scale_bytes=dtype.scale_dtype.size,
            scale_type=FloatType.of(dtype.scale_dtype) if dtype.scale_dtype.size > 1 else None,
            has_zeros=ZEROS in dtype.flags,
            factors_offset=Int64(dtype.factors_offset),
            factor_bytes=dtype.factor_stride,
        )
