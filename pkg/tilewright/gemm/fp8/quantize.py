"""The kernel of tw.quantize_fp8, and of precision="fp8": templates/quantize_fp8/quantize.cu.j2."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from tilewright.core.arguments import Arguments, FastDivmod
from tilewright.core.cost import CONSTANTS
from tilewright.core.kernel import Cost, Kernel, Launch, SlowPath, Workspace
from tilewright.core.matrices import Strided, StridedFloats
from tilewright.core.nominal import nominal
from tilewright.core.storage import first_fault, why_no_vectors, why_ragged
from tilewright.core.tile import VECTOR_BYTES, WARP_THREADS, ceil_div
from tilewright.dtypes import FLOAT32
from tilewright.gemm.fp8 import SCALE_BLOCK, QuantizeProblem
from tilewright.hardware import Gpu

# Any fewer lanes would store less than a sector of codes from 16-bit elements.
NARROWEST_TEAM = 4


@dataclass(frozen=True)
class QuantizeArguments(Arguments):
    x: StridedFloats
    codes: Strided
    scale: Strided
    has_vectors: bool
    k: int
    padding: int  # codes of zero after each row
    groups: int
    group_cols: int
    row_groups: FastDivmod
    rows: FastDivmod
    inner: FastDivmod
    log2_team: int


@dataclass(frozen=True)
class Quantize(Kernel[QuantizeProblem]):
    """It waits for memory alone, so it takes its type at run time and one variant serves all."""

    op = "quantize_fp8"
    template = "quantize_fp8/quantize.cu.j2"
    arguments = QuantizeArguments
    thread_vectors = 8
    blocks_per_sm = 2

    @property
    def name(self) -> str:
        return f"{self.op}_{self.arch.short}_quantize"

    @property
    def threads(self) -> int:
        return 512

    @property
    def shared_bytes(self) -> int:
        return self.threads // WARP_THREADS * FLOAT32.size

    def refusals(self, problem: QuantizeProblem) -> Iterator[str]:
        return iter(())

    def slow_path(self, problem: QuantizeProblem) -> SlowPath | None:
        if _has_vectors(problem):
            return None
        return first_fault([why_no_vectors, why_ragged], [problem.x])

    def _log2_team(self, problem: QuantizeProblem, gpu: Gpu) -> int:
        """A thread takes one vector, which is quickest, unless the GPU has too few threads for that."""
        vectors = max(ceil_div(_group_cols(problem) * problem.x.dtype.size, VECTOR_BYTES), 1)
        spare = gpu.sms * self.blocks_per_sm * self.threads // max(nominal(problem).groups, 1)
        wanted = max(
            min(vectors, max(spare // 2 + 1, NARROWEST_TEAM)), ceil_div(vectors, self.thread_vectors)
        )
        return (min(wanted, self.threads) - 1).bit_length()

    def cost(self, problem: QuantizeProblem, gpu: Gpu) -> Cost:
        constants, threads = CONSTANTS[gpu.family], problem.groups << self._log2_team(problem, gpu)
        seconds = constants.launch_seconds + problem.nbytes / constants.dram_bandwidth(gpu)
        return Cost(seconds, threads / (gpu.sms * self.blocks_per_sm * self.threads), "DRAM")

    def before(self, problem: QuantizeProblem | None, product: Cost, gpu: Gpu) -> Cost:
        """The cost of a product, with that of any quantising that comes first."""
        seconds = self.cost(nominal(problem), gpu).seconds if problem else 0
        return product._replace(seconds=product.seconds + seconds)

    def launches(self, problem: QuantizeProblem | None, gpu: Gpu, workspace: Workspace) -> list[Launch]:
        if not problem or problem.groups == 0:
            return []
        log2_team = self._log2_team(problem, gpu)
        arguments = QuantizeArguments(
            x=StridedFloats.of(problem.x),
            codes=Strided.of(problem.codes),
            scale=Strided.of(problem.scale),
            has_vectors=_has_vectors(problem),
            k=problem.x.cols,
            padding=problem.codes.cols - problem.x.cols,
            groups=problem.groups,
            group_cols=_group_cols(problem),
            row_groups=FastDivmod.of(problem.scale.cols),
            rows=FastDivmod.of(problem.x.rows),
            inner=FastDivmod.of(problem.batches[0]),
            log2_team=log2_team,
        )
        return [Launch(self, arguments, ceil_div(problem.groups, self.threads >> log2_team))]


def _group_cols(problem: QuantizeProblem) -> int:
    return min(SCALE_BLOCK, problem.x.cols) if problem.blockwise else problem.x.cols


def _has_vectors(problem: QuantizeProblem) -> bool:
    """The codes of a vector of x are stored at once too."""
    return problem.x.has_vectors and problem.codes.row_alignment >= VECTOR_BYTES // problem.x.dtype.size
