"""cuBLASLt or CUTLASS, whichever torch picks for these scales."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from tilewright.ops.scaled_matmul.samples import ScaledMatmulRow


def scaled_mm(
    row: ScaledMatmulRow, a: Any, b: Any, scale_a: Any, scale_b: Any, bias: None, out: Any
) -> Callable[[], Any]:
    if row.scales == "block":
        # torch takes both column-major. A model would keep them so, and the copy is not timed.
        scale_a, scale_b = (scale.t().contiguous().t() for scale in (scale_a, scale_b))
    # Without fast accumulation it promotes partial sums to float32, as we do.
    return lambda: torch._scaled_mm(
        a, b, scale_a, scale_b, out_dtype=out.dtype, use_fast_accum=False, out=out
    )


PEERS = {"torch._scaled_mm": scaled_mm}
