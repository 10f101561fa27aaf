"""The kernels of tw.matmul and tw.linear."""

from __future__ import annotations

from tilewright.gemm.dense import DenseGemm
from tilewright.gemm.products import Fma
from tilewright.gemm.stream_k import StreamK


class Matmul(DenseGemm):
    op, takes_quantized = "matmul", True

    @property
    def template(self) -> str:  # type: ignore[override]
        if isinstance(self.product, Fma):
            return "matmul/fma.cu.j2"
        if not (self.scheduler.persistent or self.loader.decodes):
            return f"matmul/{self.mainloop.name}_split.cu.j2"
        return f"matmul/{self.mainloop.name}{'_stream_k' * isinstance(self.scheduler, StreamK)}.cu.j2"
