"""Copies narrow scales to float32, which the main loops read: templates/scaled_matmul/widen_scales.cu.j2."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any

from tilewright.core.arguments import Address, Arguments, FastDivmod, FloatType
from tilewright.core.kernel import AuxiliaryKernel, Launch, Workspace
from tilewright.core.layout import WIDEST_ALIGNMENT
from tilewright.core.matrices import Strided
from tilewright.core.tile import ceil_div
from tilewright.dtypes import FLOAT8_E8M0, FLOAT32
from tilewright.gemm.fp8 import ScaledMatmulProblem


@dataclass(frozen=True)
class WideningArguments(Arguments):
    narrow: Strided
    type: FloatType | None  # unless it is e8m0
    is_e8m0: bool
    wide: Address
    cols: FastDivmod
    count: int


@dataclass(frozen=True)
class WidenScalesArguments(Arguments):
    """Both operands' scales take one launch."""

    scales: Annotated[Sequence[WideningArguments], 2]
    first_blocks: int


@dataclass(frozen=True)
class WidenScales(AuxiliaryKernel):
    op = "scaled_matmul"
    template = "scaled_matmul/widen_scales.cu.j2"
    arguments = WidenScalesArguments

    @property
    def name(self) -> str:
        return f"{self.op}_{self.arch.short}_widen_scales"

    def widening(
        self, problem: ScaledMatmulProblem, workspace: Workspace
    ) -> tuple[ScaledMatmulProblem, list[Launch]]:
        """The problem with float32 scales, and the launch that makes them, if it needs one."""
        copies: dict[str, Any] = {}
        widenings = []
        for field, scale in (("scale_a", problem.scale_a), ("scale_b", problem.scale_b)):
            if scale.dtype is FLOAT32 or scale.cols == 0:
                continue
            # A scale that is broadcast stays so.
            rows, cols = scale.rows if scale.row_stride else 1, scale.cols if scale.col_stride else 1
            address, is_e8m0 = workspace.reserve(rows * cols * FLOAT32.size), scale.dtype is FLOAT8_E8M0
            copies[field] = scale._replace(
                address=address,
                alignment=WIDEST_ALIGNMENT,
                dtype=FLOAT32,
                row_stride=cols if scale.row_stride else 0,
                col_stride=1 if scale.col_stride else 0,
            )
            kind = None if is_e8m0 else FloatType.of(scale.dtype)
            widenings.append(
                WideningArguments(Strided.of(scale), kind, is_e8m0, address, FastDivmod.of(cols), rows * cols)
            )
        if not widenings:
            return problem, []
        blocks = [ceil_div(one.count, self.threads) for one in widenings]
        launch = Launch(self, WidenScalesArguments(widenings, blocks[0]), sum(blocks))
        return replace(problem, **copies), [launch]
