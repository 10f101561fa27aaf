"""What the references of the fp8 ops share: quantising, and a product of quantised values, in float64."""

from __future__ import annotations

from typing import Any

from tilewright.core.quantized import Quantized
from tilewright.core.samples import Expected
from tilewright.dtypes import BFLOAT16, FLOAT8_E4M3, FLOAT16, DType

LARGEST_CODE, LEAST_SCALE = 448, 2.0**-100
# Within each 128 of K, tensor cores keep about 13 bits below the largest partial sum.
SUM_ERROR = 2.0**-11
_LEAST_NORMALS = {FLOAT8_E4M3: 2.0**-6, FLOAT16: 2.0**-14, BFLOAT16: 2.0**-126}


def scales_of(rows: Any, width: int) -> Any:
    """One for each `width` elements of a row."""
    import numpy as np

    largest = np.maximum.reduceat(np.abs(rows), np.arange(0, rows.shape[-1], width), axis=-1)
    return np.maximum(largest / LARGEST_CODE, LEAST_SCALE).astype("float32").astype("float64")


def _nearest(values: Any, dtype: DType) -> Any:
    import numpy as np

    _, exponents = np.frexp(np.maximum(np.abs(values), _LEAST_NORMALS[dtype]))
    step = np.ldexp(1.0, exponents - 1 - (dtype.fraction_bits or 0))
    return np.rint(values / step) * step


def multiply_in_fp8(x: Expected, right: Any, packing: Quantized, stored_as: DType | None = None) -> Expected:
    """x is quantised to suit the weights, after any rounding to `stored_as`. `right` is their values.

    Rounding keeps order. So an x that is known only to a tolerance ends between where its bounds do.
    """
    import numpy as np

    k = right.shape[0]
    width, bounds = packing.group_size or k, [x.values - x.tolerance, x.values + x.tolerance]
    low, high = (_nearest(one, stored_as) for one in bounds) if stored_as else bounds
    magnitudes = np.clip(0, low, high), np.maximum(-low, high)
    scales = [scales_of(one, width).repeat(width, axis=-1)[..., :k] for one in magnitudes]
    quotients = (np.clip(one / scale, -LARGEST_CODE, LARGEST_CODE) for one in (low, high) for scale in scales)
    codes = [_nearest(one.astype("float32").astype("float64"), FLOAT8_E4M3) for one in quotients]
    corners = [code * scale for code in codes for scale in scales]
    low, high = np.min(corners, axis=0), np.max(corners, axis=0)
    doubt = (high - low) / 2 + SUM_ERROR * np.maximum(-low, high)
    return Expected((low + high) / 2 @ right, doubt @ np.abs(right))
