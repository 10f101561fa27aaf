"""Why a product must copy an operand, or falls to synchronous loads, which take any."""

from __future__ import annotations

from tilewright.core.kernel import SlowPath
from tilewright.core.storage import (
    as_stored,
    first_fault,
    past_limits,
    why_no_map,
    why_no_vectors,
    why_ragged,
)
from tilewright.dtypes import FLOAT32
from tilewright.gemm.problem import MatmulProblem
from tilewright.hardware import Arch


def why_synchronous(problem: MatmulProblem, arch: Arch) -> SlowPath:
    # The larger operand comes first, since curing it gains more.
    operands, precision = sorted((problem.a, problem.b), key=lambda one: -one.rows), problem.precision
    transposed = next((one for one in operands if not one.is_row_major), None)
    # TMA clips a row anywhere, whereas cp.async copies whole vectors.
    by_cp_async = (
        arch.capability < (9, 0)
        or precision == "fp16"
        or (precision == "strict" and problem.a.dtype is FLOAT32)
        or (precision == "tf32" and transposed and arch.family != "tcgen05")
    )
    checks = why_no_vectors, why_ragged if by_cp_async else why_no_map
    if fault := first_fault(checks, list(map(as_stored, operands))):
        return fault
    if not transposed:
        return past_limits(operands)

    name, dtype = transposed.name, transposed.dtype
    mode = {"tf32": "tf32", "fp16": "fp16_accumulate"}.get(precision, dtype.name)
    # Only tcgen05 can transpose 8-bit operands.
    if dtype is FLOAT32 or (dtype.size == 1 and arch.family == "tcgen05"):
        otherwise = 'or put this call\'s row in my.csv, and build a wheel with WORKLOAD="default my.csv"'
    else:
        otherwise = "since no fast kernel exists yet for this layout"
    return SlowPath(
        f"{name} transposed",
        f"{name} has a stride of {transposed.col_stride} along K, and this wheel's fast {mode} kernels do "
        "not take that layout",
        f"store {name} with K contiguous, {otherwise}",
    )
