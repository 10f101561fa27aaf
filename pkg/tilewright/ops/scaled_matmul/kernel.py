"""The fp8 kernels: the dense main loops, each with a product that applies the scales."""

from __future__ import annotations

from typing import Any

from tilewright.core.cost import CONSTANTS
from tilewright.core.kernel import Cost, Kernel, Launch, SlowPath, Workspace
from tilewright.gemm.dense import DenseGemm
from tilewright.gemm.fp8.quantize import Quantize
from tilewright.hardware import MMA_SYNC, Gpu
from tilewright.ops.scaled_matmul.widening import WidenScales


class ScaledMatmul(DenseGemm):
    op = "scaled_matmul"

    @property
    def template(self) -> str:  # type: ignore[override]
        if self.mainloop.family == MMA_SYNC:
            return "scaled_matmul/mma_sync.cu.j2"
        return f"matmul/{self.mainloop.name}{'' if self.scheduler.persistent else '_split'}.cu.j2"

    @property
    def auxiliaries(self) -> tuple[Kernel[Any], ...]:
        return *super().auxiliaries, WidenScales(self.arch), Quantize(self.arch)

    def cost(self, problem: Any, gpu: Gpu) -> Cost:
        seconds, waves, bound = Quantize(self.arch).before(
            problem.quantizing, super().cost(problem, gpu), gpu
        )
        return Cost(
            seconds + problem.has_narrow_scales * CONSTANTS[gpu.family].auxiliary_seconds, waves, bound
        )

    def launches(self, problem: Any, gpu: Gpu, workspace: Workspace) -> list[Launch]:
        problem, widening = WidenScales(self.arch).widening(problem, workspace)
        quantizing = Quantize(self.arch).launches(problem.quantizing, gpu, workspace)
        return [*quantizing, *widening, *super().launches(problem, gpu, workspace)]

    def slow_path(self, problem: Any) -> SlowPath | None:
        of_x = problem.quantizing and Quantize(self.arch).slow_path(problem.quantizing)
        return of_x or super().slow_path(problem)
