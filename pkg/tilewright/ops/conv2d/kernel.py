"""A convolution as an implicit GEMM: a dense main loop whose loader reads windows in place of A."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from tilewright.core.kernel import Cost, Kernel, Launch, SlowPath, Workspace
from tilewright.dtypes import HALF_DTYPES
from tilewright.gemm.kernel import Gemm
from tilewright.gemm.packing import Pack, Unpack, packing_seconds
from tilewright.hardware import MMA_SYNC, Gpu
from tilewright.ops.conv2d.loaders import ImplicitGemm, WindowLoader, im2col_refusals
from tilewright.ops.conv2d.problem import ConvProblem


class Conv2d(Gemm):
    """tile_m counts the result's pixels, and tile_n its channels."""

    op = "conv2d"
    layout = property(lambda self: "nhwc")
    loader: WindowLoader

    @property
    def template(self) -> str:  # type: ignore[override]
        return f"conv2d/{self.mainloop.name}.cu.j2"

    @property
    def auxiliaries(self) -> tuple[Kernel[Any], ...]:
        return Pack(self.arch), Unpack(self.arch), *super().auxiliaries

    def _implicit(self, problem: ConvProblem) -> ImplicitGemm:
        return ImplicitGemm.of(problem, self.loader.piece_channels(self))

    def violations(self) -> Iterator[str]:
        yield from super().violations()
        if self.dtype not in HALF_DTYPES or self.mainloop.layout != "nt":
            yield f"there is no {self.dtype} {self.mainloop.layout} convolution"
        if self.tile_k * self.dtype.size > 128:
            yield "a k-block takes at most one cache line of each window"

    def refusals(self, problem: ConvProblem) -> Iterator[str]:
        return super().refusals(self._implicit(problem))

    def slow_path(self, problem: ConvProblem) -> SlowPath | None:
        """A gather is the fast way for a stem, whose merged taps overlap, and beside mma.sync."""
        if self.tma or self.arch.family == MMA_SYNC or problem.x.layout.may_overlap_itself():
            return None
        cure = "no fast kernel exists yet for this geometry"
        return next((SlowPath("im2col", reason, cure) for reason in im2col_refusals(problem)), None)

    def cost(self, problem: ConvProblem, gpu: Gpu) -> Cost:
        seconds, waves, bound = super().cost(self._implicit(problem), gpu)
        copies = packing_seconds(problem.packings, gpu) + packing_seconds(problem.unpackings, gpu)
        return Cost(seconds + copies, waves, bound if seconds > copies else "packing")

    def launches(self, problem: ConvProblem, gpu: Gpu, workspace: Workspace) -> list[Launch]:
        return [
            *Pack(self.arch).copying(problem.packings),
            *super().launches(self._implicit(problem), gpu, workspace),
            *Unpack(self.arch).copying(problem.unpackings),
        ]
