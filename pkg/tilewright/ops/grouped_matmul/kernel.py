"""The grouped matmul: a dense main loop, between the sorting of a router's ids and a layer's weighted sum."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

from tilewright.core.kernel import SlowPath
from tilewright.core.mma import MMA_M
from tilewright.core.storage import (
    as_stored,
    first_fault,
    past_limits,
    why_no_map,
    why_no_vectors,
    why_ragged,
)
from tilewright.core.tile import tma_refusals
from tilewright.dtypes import HALF_DTYPES
from tilewright.gemm.kernel import Gemm
from tilewright.gemm.schedulers import Raster
from tilewright.gemm.space import warp_level
from tilewright.hardware import MMA_SYNC
from tilewright.ops.grouped_matmul.epilogues import SwappedScatter
from tilewright.ops.grouped_matmul.problem import VECTOR, GroupedProblem

# tcgen05 takes its columns as an operand, and a wgmma's rows can be left out whole. mma.sync takes every row.
ROW_STEPS = {"tcgen05": 16, "wgmma": MMA_M}


def _suits_tma(problem: GroupedProblem) -> bool:
    """As far as that does not depend on the rows."""
    weights = problem.weights
    has_experts = problem.experts == 1 or (problem.experts > 1 and weights.batch_strides[0] != 0)
    is_ragged = problem.x.cols % VECTOR or problem.out.cols % VECTOR
    return has_experts and not (is_ragged or tma_refusals(as_stored(weights)))


class GroupedMatmul(Gemm):
    op, takes_quantized = "grouped_matmul", True

    @property
    def template(self) -> str:  # type: ignore[override]
        loop = self.mainloop
        return f"grouped_matmul/{loop.name}{'_swapped' * (loop.swapped and loop.family == 'wgmma')}.cu.j2"

    @property
    def row_step(self) -> int:
        """A tile's MMAs take a multiple of this many rows of x."""
        return int(min(self.tile_m, ROW_STEPS.get(self.mainloop.family, self.tile_m)))

    @cached_property
    def dense(self) -> Gemm:
        """On mma.sync, the same main loop with a dense matmul's policies, whose cost model it borrows."""
        _, loader, product, epilogue = warp_level(self.loader.loads)
        return Gemm(self.arch, self.mainloop, Raster(split_k=False), loader, product, epilogue)

    def violations(self) -> Iterator[str]:
        if self.dtype not in HALF_DTYPES or self.layout not in ("nt", "nn"):
            yield f"there is no {self.dtype} {self.layout} kernel"
        elif self.tile_k not in (32, 64) and not self.loader.decodes:
            yield "a gather takes a k-block of 32 or 64"
        elif self.mainloop.swapped != isinstance(self.epilogue, SwappedScatter):
            yield f"only a tile of fewer than {MMA_M} rows has the weights as the rows of a wgmma"
        else:
            yield from super().violations()

    def refusals(self, problem: GroupedProblem) -> Iterator[str]:
        # Where the weights alone rule out the fast kernels, every batch gets the general one.
        keeps_to_tma = problem.batch_invariant and self.arch.family != MMA_SYNC and not problem.quantized
        if keeps_to_tma and not _suits_tma(problem):
            if self.tma:
                yield f"batch_invariant=True leaves such {problem.weights.name} to the general kernel"
            problem = replace(problem, batch_invariant=False)
        yield from super().refusals(problem)

    def slow_path(self, problem: GroupedProblem) -> SlowPath | None:
        if self.async_copy:
            return None
        if self.dequantizes(problem):
            return super().slow_path(problem)
        # In a layer, these are the lengths of rows in the workspace, which only other weights can change.
        sizes = (problem.x.cols, problem.out.cols) if problem.gated or problem.mixture else ()
        if ragged := next((size for size in sizes if size % VECTOR), None):
            cause = f"the experts have a K or I of {ragged}, and the fast kernels need multiples of {VECTOR}"
            return SlowPath("sizes", cause, f"pad gate_up and down with zeros to a multiple of {VECTOR}")
        operands = as_stored(problem.weights), problem.x
        return (
            first_fault((why_no_vectors, why_ragged, why_no_map), operands)
            or first_fault((why_no_vectors, why_ragged), [problem.out])
            or past_limits(operands)
        )
