"""precision="fp8": the problem, and the kernels of templates/grouped_matmul/fp8."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

from tilewright.core.arguments import Arguments, FloatType
from tilewright.core.kernel import Cost, Kernel, Launch, SlowPath, Workspace
from tilewright.core.lowering import Operand
from tilewright.core.matrices import Matrices, Strided
from tilewright.core.storage import first_fault, why_no_vectors, why_ragged
from tilewright.core.tile import WARPGROUP_WARPS
from tilewright.dtypes import FLOAT8_E4M3
from tilewright.gemm.cost import Tiling
from tilewright.gemm.fp8 import SCALE_BLOCK, QuantizeProblem, quantize_into
from tilewright.gemm.fp8.lowering import Fp8Weights
from tilewright.gemm.fp8.products import LONE_PROMOTION_IDLES, PROMOTION_IDLES, ScaledMmaSync
from tilewright.gemm.fp8.quantize import Quantize
from tilewright.gemm.kernel import Gemm, Product
from tilewright.gemm.schedulers import Raster
from tilewright.gemm.space import warp_level
from tilewright.hardware import MMA_SYNC, Gpu
from tilewright.ops.grouped_matmul.kernel import GroupedMatmul
from tilewright.ops.grouped_matmul.loaders import GroupedTmaLoader
from tilewright.ops.grouped_matmul.problem import GroupedProblem
from tilewright.ops.grouped_matmul.rows import Rows

# The most weights in half a tile. They share a scale, so they must lie within one block.
HALF_ROWS = SCALE_BLOCK // 2
# An estimate. Beside wgmma and tcgen05, ptxas widens the operands of an fp8 mma.sync, which doubles its loop.
WIDENING_SLOWNESS = 1.5


@dataclass(frozen=True, kw_only=True)
class Fp8GroupedProblem(GroupedProblem):
    """Its x is the codes that `quantizing` makes, and its weights are plain fp8."""

    quantizing: QuantizeProblem
    weight_scales: Matrices

    @classmethod
    def of(cls, strict: GroupedProblem, weights: Operand, scratch: Workspace) -> Fp8GroupedProblem:
        codes, scales, blockwise = Fp8Weights.of(weights)
        quantizing = quantize_into(scratch, strict.x, blockwise, (strict.top_k, 1))
        quantizing = replace(quantizing, token_rows=1 if strict.gathers else max(strict.top_k, 1))
        others = {field.name: getattr(strict, field.name) for field in fields(strict)}
        others |= {"x": quantizing.codes, "weights": codes}
        return cls(**others, quantizing=quantizing, weight_scales=scales)

    @property
    def key(self) -> str:
        return f"{super().key} from={self.quantizing.x.dtype} scales={self.quantizing.kind}"


@dataclass(frozen=True)
class ExpertScaleArguments(Arguments):
    x_scales: Rows  # each row's are contiguous
    weight_scales: Strided  # a row for each column of the result; up's is the outer batch stride further on
    half_distance: int  # in columns of the result
    last_scale: int  # along K
    blockwise: bool
    result_type: FloatType


class ExpertProduct(Product):
    """Each k-block is summed alone, whichever scales it has. So one variant takes both kinds."""

    dtypes, promotes, arguments = (FLOAT8_E4M3,), True, ExpertScaleArguments
    on_mma_sync = ScaledMmaSync()

    def instruction(self, gemm: Gemm) -> Any:
        return self.on_mma_sync.instruction(gemm)

    def violations(self, gemm: Gemm) -> Iterator[str]:
        loop = gemm.mainloop
        if gemm.layout != "nt" or gemm.tile_k != SCALE_BLOCK or HALF_ROWS % (gemm.tile_n // 2):
            yield f"it takes nt, in k-blocks of {SCALE_BLOCK}, and half of tile_n must divide {HALF_ROWS}"
        elif loop.family != MMA_SYNC and loop.mma_m != HALF_ROWS * loop.consumers:
            yield "each consumer warp promotes one fragment"
        elif getattr(loop, "pingpong", False):
            yield "ping-pong would leave the tensor cores idle during each promotion"
        elif loop.swapped and gemm.epilogue.pass_cols(gemm) != loop.mma_n:
            yield "a tile with the weights as its rows is stored in one step"

    def cost_terms(self, gemm: Gemm, terms: Any) -> Any:
        if not isinstance(terms, Tiling):
            return self.on_mma_sync.cost_terms(gemm, terms)
        is_lone = gemm.mainloop.family == "wgmma" and gemm.mainloop.consumers == 1
        idles = LONE_PROMOTION_IDLES if is_lone else PROMOTION_IDLES
        return terms._replace(idle_fraction=idles, hides_epilogue=False)

    def values(self, gemm: Gemm, problem: Fp8GroupedProblem) -> ExpertScaleArguments:
        x_scales, glu = problem.quantizing.scale, problem.glu
        return ExpertScaleArguments(
            x_scales=Rows.of(x_scales, problem, by_slot=problem.gathers),
            weight_scales=Strided.of(glu.halves(problem.weight_scales) if glu else problem.weight_scales),
            half_distance=0 if glu else gemm.tile_n // 2,
            last_scale=x_scales.cols - 1,
            blockwise=problem.quantizing.blockwise,
            result_type=FloatType.of(problem.out.dtype),
        )


class Fp8GroupedTmaLoader(GroupedTmaLoader):
    def producer_warps(self, gemm: Gemm) -> int:
        """Eight would leave two consumers too few registers for a whole tile's totals."""
        return WARPGROUP_WARPS if gemm.mainloop.consumers > 1 else super().producer_warps(gemm)


class Fp8GroupedMatmul(GroupedMatmul):
    """It quantises its rows first, as part of its price."""

    takes_quantized = False

    @property
    def template(self) -> str:  # type: ignore[override]
        return f"grouped_matmul/fp8/{self.mainloop.name}.cu.j2"

    @property
    def row_step(self) -> int:
        is_whole = self.mainloop.family == "tcgen05" and not self.mainloop.swapped
        return int(self.tile_m) if is_whole else super().row_step

    @cached_property
    def dense(self) -> Gemm:
        _, *others = warp_level(self.loader.loads, ScaledMmaSync())
        return Gemm(self.arch, self.mainloop, Raster(split_k=False), *others)  # type: ignore[arg-type]

    @property
    def auxiliaries(self) -> tuple[Kernel[Any], ...]:
        return *super().auxiliaries, Quantize(self.arch)

    def violations(self) -> Iterator[str]:
        return Gemm.violations(self)

    def slow_path(self, problem: Any) -> SlowPath | None:
        if self.mainloop.family != self.arch.family and (
            fault := first_fault((why_no_vectors, why_ragged), [problem.out])
        ):
            return fault
        return Quantize(self.arch).slow_path(problem.quantizing)

    def cost(self, problem: Any, gpu: Gpu) -> Cost:
        product = super().cost(problem, gpu)
        if self.mainloop.family != self.arch.family:
            product = product._replace(seconds=product.seconds * WIDENING_SLOWNESS)
        return Quantize(self.arch).before(problem.quantizing, product, gpu)

    def launches(self, problem: Any, gpu: Gpu, workspace: Workspace) -> list[Launch]:
        quantizing = Quantize(self.arch).launches(problem.quantizing, gpu, workspace)
        return [*quantizing, *super().launches(problem, gpu, workspace)]
