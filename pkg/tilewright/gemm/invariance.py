"""Batch invariance: a row of the result has the same bits however many rows and batches the call has.

An MMA computes each element from its own row and column alone, and every main loop feeds it K in order. So
the size of a tile changes no bit, and nor does swapping the operands. Three things would:

- Splitting K. Every scheduler leaves it whole for such a problem.
- Another family of MMA, which may keep other bits of a sum. The refusals here leave one.
- Another order of scales, bias and activation. All products and epilogues share one.

Quantised weights keep to the one kernel that decodes them in registers.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from tilewright.dtypes import FLOAT32


def refusals(gemm: Any, problem: Any) -> Iterator[str]:
    """They depend on nothing that changes with the rows, so no price can bring in a kernel that differs."""
    has_one_family = problem.precision == "fp16" or (gemm.dtype is FLOAT32 and problem.precision == "strict")
    if has_one_family or problem.a.cols == 0 or gemm.loader.decodes:
        return
    if gemm.mainloop.family != gemm.arch.family:
        yield f"batch_invariant=True keeps to {gemm.arch.family}, which needs TMA"
    elif gemm.tf32 and not gemm.tma and gemm.arch.capability >= (9, 0):
        yield "batch_invariant=True leaves the rounding to tf32 to TMA"
