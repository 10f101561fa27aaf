"""The kernels of tw.gated_linear: the matmul's loops, on a tile of weights that has two halves."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar

from tilewright.core.arguments import Arguments, MapSpec
from tilewright.core.kernel import Launch
from tilewright.core.matrices import Strided
from tilewright.core.tile import OperandTile
from tilewright.gemm.epilogues import ClusterReduce, TmaStore
from tilewright.gemm.kernel import Gemm
from tilewright.gemm.loaders import Access, AsyncCopyLoader, TmaLoader, copy_violations
from tilewright.gemm.products import Mma


class GatedLinear(Gemm):
    """`tile_n` counts the rows of both weights, so the result's tile is half as wide."""

    op, takes_quantized = "gated_linear", True

    @property
    def template(self) -> str:  # type: ignore[override]
        is_split = not (self.scheduler.persistent or self.loader.decodes)
        return f"gated_linear/{self.mainloop.name}{'_split' * is_split}.cu.j2"

    @property
    def half(self) -> OperandTile:
        """Of its tile of weights."""
        return OperandTile.of(self.dtype, self.tile_n // 2, self.tile_k, k_major=True)

    def violations(self) -> Iterator[str]:
        if self.dtype.size != 2 or self.layout != "nt" or self.tile_n % 32:
            yield "it takes 16-bit operands as nt, and a multiple of 16 rows of each weight"
        elif self.mainloop.swapped == self.scheduler.persistent and not self.loader.decodes:
            yield "it swaps the operands for cluster split-K, and only for that"
        elif self.scheduler.cluster[1] > 1:
            yield "the blocks of a cluster share the weights, and not x"
        else:
            yield from super().violations()

    def launch(self, problem: Any, *others: Any, **named: Any) -> Launch:
        launch = super().launch(problem, *others, **named)
        return launch._replace(arguments=replace(launch.arguments, n=problem.c.cols))  # type: ignore[call-arg]


@dataclass(frozen=True)
class GatedTmaArguments(Arguments):
    x: MapSpec
    halves: Annotated[Sequence[MapSpec], 2]
    x_access: Access
    weights_access: Access


class GatedTmaLoader(TmaLoader):
    arguments: ClassVar[Any] = GatedTmaArguments

    def values(self, gemm: Any, problem: Any) -> Any:
        dense = super().values(gemm, problem)
        halves = [gemm.half.tensor_map(weight, problem.batches) for weight in (problem.b, problem.up)]
        if gemm.mainloop.swapped:
            return GatedTmaArguments(dense.b, halves, dense.b_access, dense.a_access)
        return GatedTmaArguments(dense.a, halves, dense.a_access, dense.b_access)


@dataclass(frozen=True)
class GatedPointerArguments(Arguments):
    x: Strided
    halves: Annotated[Sequence[Strided], 2]
    weights_access: Access


class GatedAsyncCopyLoader(AsyncCopyLoader):
    arguments: ClassVar[Any] = GatedPointerArguments

    def violations(self, gemm: Any) -> Iterator[str]:
        return copy_violations(gemm, gemm.mainloop.a, gemm.half)

    def values(self, gemm: Gemm, problem: Any) -> Any:
        dense = super().values(gemm, problem)
        return GatedPointerArguments(dense.a, [dense.b, Strided.of(problem.up)], dense.b_access)


class GatedTmemProduct(Mma):
    """Each pass takes the same columns of both halves out of TMEM."""

    def tmem_load_cols(self, pass_cols: int) -> int:
        return pass_cols // 2


class GatedTmaStore(TmaStore):
    halves = 2


class GatedClusterReduce(ClusterReduce):
    halves = 2
