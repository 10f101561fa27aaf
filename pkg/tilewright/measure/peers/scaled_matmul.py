"""cuBLASLt or CUTLASS, whichever torch picks for these scales; and DeepGEMM."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from tilewright.measure.peers import decline_if
from tilewright.ops.scaled_matmul.samples import ScaledMatmulRow


def scaled_mm(
    row: ScaledMatmulRow, a: Any, b: Any, scale_a: Any, scale_b: Any, bias: Any, out: Any
) -> Callable[[], Any]:
    if row.scales == "block":
        # torch takes both column-major. A model would keep them so, and the copy is not timed.
        scale_a, scale_b = (scale.t().contiguous().t() for scale in (scale_a, scale_b))
    # Without fast accumulation it promotes partial sums to float32, as we do.
    return lambda: torch._scaled_mm(
        a, b, scale_a, scale_b, bias, out_dtype=out.dtype, use_fast_accum=False, out=out
    )


def deep_gemm(
    row: ScaledMatmulRow, a: Any, b: Any, scale_a: Any, scale_b: Any, bias: Any, out: Any
) -> Callable[[], Any]:
    from deep_gemm import fp8_gemm_nt, get_mn_major_tma_aligned_tensor

    decline_if(scales=row.scales != "block", bias=row.bias)
    if torch.cuda.get_device_capability()[0] != 9:
        raise NotImplementedError("only on Hopper does it take scales that are not powers of two")
    # Left as they are, each call would launch a kernel to transpose a's scales.
    left, right = (a, get_mn_major_tma_aligned_tensor(scale_a)), (b.T, scale_b.T.contiguous())
    return functools.partial(fp8_gemm_nt, left, right, out)


PEERS = {"torch._scaled_mm": scaled_mm, "DeepGEMM": deep_gemm}
