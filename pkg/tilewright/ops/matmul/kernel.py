"""The kernels of tw.matmul and tw.linear."""

from __future__ import annotations

from tilewright.gemm.dense import DenseGemm
from tilewright.gemm.products import Fma


class Matmul(DenseGemm):
    op = "matmul"

    @property
    def template(self) -> str:  # type: ignore[override]
        if isinstance(self.product, Fma):
            return "matmul/fma.cu.j2"
        return f"matmul/{self.mainloop.name}{'' if self.scheduler.persistent else '_split'}.cu.j2"
