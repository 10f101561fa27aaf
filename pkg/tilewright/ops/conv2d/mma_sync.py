"""The convolution on mma.sync: templates/conv2d/mma_sync.cu.j2."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from tilewright.core.tile import VECTOR_BYTES
from tilewright.gemm.mma_sync import SyncMatmul
from tilewright.ops.conv2d.kernel import ConvKernel

# For each row that a thread gathers: its window's place in x, its row and its column.
ROW_REGISTERS = 3
# For each row and step: its address, its two bounds and its size.
ROW_INSTRUCTIONS = 8
# For each step: its tap and channel.
STEP_INSTRUCTIONS = 16


@dataclass(frozen=True)
class GatheringMatmul(SyncMatmul):
    """The dense kernel, with what a gather adds to its registers and instructions."""

    @property
    def _rows(self) -> int:
        return self.a.nbytes // VECTOR_BYTES // self.threads

    @property
    def math_registers(self) -> int:
        # The first four rows fit in the registers that a dense copy has.
        return super().math_registers + ROW_REGISTERS * max(self._rows - 4, 0)

    def _instructions(self) -> float:
        return super()._instructions() + STEP_INSTRUCTIONS + ROW_INSTRUCTIONS * self._rows


@dataclass(frozen=True)
class SyncConv(ConvKernel):
    template = "conv2d/mma_sync.cu.j2"

    warps_m: int
    warps_n: int
    loads: str  # "tma" for im2col, or "cp" to gather

    @cached_property
    def dense(self) -> SyncMatmul:
        kind = GatheringMatmul if self.loads == "cp" else SyncMatmul
        return kind(self.arch, self.dtype, "nt", *self.sizes, self.warps_m, self.warps_n, self.loads)

    def violations(self) -> Iterator[str]:
        if self.loads in ("cp", "tma"):
            yield from super().violations()
        else:
            yield "loads must be cp or tma"
