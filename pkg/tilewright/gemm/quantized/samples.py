"""Quantised weights in workload rows and test cases."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any, Literal

from tilewright.core import quantized
from tilewright.core.quantized import GROUP_SIZES, PANEL, WHOLE_ROW, PackedWeight, Quantized
from tilewright.dtypes import FLOAT_DTYPES, DType
from tilewright.errors import ShapeError
from tilewright.gemm.quantized.decode import QuantizedMmaSync
from tilewright.hardware import Gpu

# "int4" is symmetric, and "int4_zeros" has zeros, as AWQ and GPTQ do.
Weights = Literal["int4", "int4_zeros", "mxfp4", "nvfp4", "fp8"]

_OWN_GROUPS = {"mxfp4": 32, "nvfp4": 16}
# With their group sizes, one for each way through the decoders. The last two are whole rows.
EVERY_PACKING: tuple[tuple[Weights, int | None], ...] = (
    ("int4", 128),
    ("int4_zeros", 32),
    ("int4_zeros", 16),
    ("mxfp4", None),
    ("nvfp4", None),
    ("fp8", 128),
    ("int4_zeros", 1 << 20),
    ("fp8", 1 << 20),
)
_DECODERS = ("int4", 128), ("int4_zeros", 32), ("mxfp4", None), ("nvfp4", None), ("fp8", 128)


def packed(weights: Weights, group_size: int | None, scale_dtype: DType, *shape: int) -> PackedWeight:
    """In place of such weights. Groups are of 128 by default; any other size from K up is a whole row."""
    if scale_dtype not in FLOAT_DTYPES:
        raise ShapeError(f"dtype is {scale_dtype}; with quantised weights it must be float16 or bfloat16")
    format, _, zeros = weights.partition("_")
    own = _OWN_GROUPS.get(format)
    allowed = (own,) if own else GROUP_SIZES if format == "int4" else (PANEL,)
    size = group_size or own or PANEL
    if size not in allowed and (own or size < shape[-1]):
        whole = "" if own else ", or k for a whole row"
        raise ShapeError(
            f"group_size is {size}; for {format} it must be {', '.join(map(str, allowed))}{whole}"
        )
    size = size if size in allowed else WHOLE_ROW
    flags = zeros, quantized.BLOCKS if format == "fp8" and size else None
    dtype = Quantized.of(format, shape, size, scale_dtype, *flags)
    return PackedWeight(dtype.storage, dtype)


def cells_of(dtype: DType) -> dict[str, Any]:
    """The columns `weights` and `group_size` of a row whose weights have this type."""
    if not isinstance(dtype, Quantized):
        return {}
    is_default = dtype.group_size == _OWN_GROUPS.get(dtype.format, PANEL)
    return {
        "weights": dtype.format + "_zeros" * (quantized.ZEROS in dtype.flags),
        "group_size": None if is_default else dtype.group_size or dtype.shape[-1],
    }


def every_loop(kernel: Any, gpu: Gpu) -> Iterator[tuple[int, dict[str, Any]]]:
    """Rows of x, and a row's other cells, that reach each loop of a decode kernel. None for any other."""
    if not isinstance(kernel.mainloop, QuantizedMmaSync):
        return

    def cells(n: int, k_blocks: int, weights: str, group_size: int | None = None) -> dict[str, Any]:
        return {
            "dtype": kernel.dtype,
            "n": n,
            "k": k_blocks * PANEL,
            "weights": weights,
            "group_size": group_size,
        }

    # Each decoder has one loop for up to 16 rows, and one for more. Three k-blocks are too few to split.
    for rows, decoder in itertools.product((3, 19), _DECODERS):
        yield rows, cells(24, 3, *decoder)
    # Tiles for every block leave K whole too. It ends in the stage that then serves the epilogue.
    yield 3, cells(2 * gpu.sms * kernel.tile_n, kernel.stages, "int4")
