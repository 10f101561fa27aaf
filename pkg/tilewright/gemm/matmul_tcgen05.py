"""Blackwell's matmuls: templates/matmul/tcgen05.cu.j2 and tcgen05_split.cu.j2."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from tilewright.core.mma import MMA_M
from tilewright.gemm.cluster_split_k import SplitKernel
from tilewright.gemm.persistent import PersistentKernel
from tilewright.gemm.tcgen05 import TMEM_COLUMNS, Tcgen05Kernel
from tilewright.hardware import Gpu

# A promoted step is short, so more of them wait in TMEM where there is room.
MOST_PROMOTED_STEPS = 4
# Each row of a pass fills two sectors. A wider one would lengthen the activations' code in proportion.
PASS_COLS = 32


@dataclass(frozen=True)
class Tcgen05Matmul(Tcgen05Kernel, PersistentKernel):
    template = "matmul/tcgen05.cu.j2"

    @property
    def suffix(self) -> str:
        return "pair" if self.paired else "single"

    @property
    def cluster(self) -> tuple[int, int]:
        return 1, 1

    @property
    def hides_epilogue(self) -> bool:
        """Consumers that promote are needed at every step."""
        return not self.promotes

    @property
    def accumulators(self) -> int:
        return min(MOST_PROMOTED_STEPS, TMEM_COLUMNS // self.mma_n) if self.promotes else 2

    @property
    def pass_cols(self) -> int:
        return min(PASS_COLS, self.mma_n & -self.mma_n)

    def violations(self) -> Iterator[str]:
        if self.swapped:
            yield f"tile_m must be at least {MMA_M}"
        else:
            yield from super().violations()


@dataclass(frozen=True)
class SplitTcgen05Matmul(Tcgen05Kernel, SplitKernel):
    template = "matmul/tcgen05_split.cu.j2"

    @property
    def accumulators(self) -> int:
        """A block has one tile, and leaves most of TMEM to others, perhaps of the next kernel."""
        return (MOST_PROMOTED_STEPS if self.mma_n <= 32 else 2) if self.promotes else 1

    def most_splits_on(self, gpu: Gpu) -> int:
        """A cluster lies within one GPC, and a GPU as small as Thor may have none of eight SMs."""
        return self.most_splits if gpu.sms > 32 else 4

    def violations(self) -> Iterator[str]:
        if self.mma_n > 128:
            yield "a tile has at most 128 of the MMA's columns"
        # Blocks are placed by their shared memory, and then wait for TMEM, which others hold while they wait
        # for their own clusters.
        elif self.tmem_columns / TMEM_COLUMNS > self.shared_bytes / self.arch.shared_bytes:
            yield "its share of TMEM is larger than that of shared memory, so two clusters could deadlock"
        yield from super().violations()
