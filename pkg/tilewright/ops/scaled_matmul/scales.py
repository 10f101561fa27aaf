"""What an fp8 matmul on Hopper or Blackwell adds to the plain one: where its scales are."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from tilewright.core.arguments import Address, Arguments, Int64
from tilewright.dtypes import FLOAT8_E4M3
from tilewright.gemm.base import TmaKernel
from tilewright.gemm.cluster_split_k import SplitArguments
from tilewright.gemm.persistent import PersistentArguments
from tilewright.gemm.problem import MatmulProblem
from tilewright.ops.scaled_matmul.problem import ScaledMatmulProblem


@dataclass(frozen=True)
class ScaleArguments(Arguments):
    scale_a: Address
    scale_a_row_bytes: Int64
    scale_a_step_bytes: Int64
    scale_b: Address
    scale_b_col_bytes: Int64  # to the next column, or block of them
    scale_b_step_bytes: Int64
    blockwise: int


@dataclass(frozen=True)
class ScaledPersistentArguments(PersistentArguments, ScaleArguments):
    pass


@dataclass(frozen=True)
class ScaledSplitArguments(SplitArguments, ScaleArguments):
    pass


class ScaledKernel(TmaKernel):
    op = "scaled_matmul"
    dtypes = (FLOAT8_E4M3,)

    def loop_arguments(self, problem: MatmulProblem, a_slices: int = 1, b_slices: int = 1) -> dict[str, Any]:
        assert isinstance(problem, ScaledMatmulProblem)
        scale_a, scale_b = problem.scale_a, problem.scale_b
        return {
            **super().loop_arguments(problem, a_slices, b_slices),
            "scale_a": scale_a.address,
            "scale_a_row_bytes": scale_a.row_stride * scale_a.dtype.size,
            "scale_a_step_bytes": scale_a.col_stride * scale_a.dtype.size,
            "scale_b": scale_b.address,
            "scale_b_col_bytes": scale_b.row_stride * scale_b.dtype.size,
            "scale_b_step_bytes": scale_b.col_stride * scale_b.dtype.size,
            "blockwise": problem.blockwise,
        }
