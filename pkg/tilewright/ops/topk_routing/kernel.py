"""The kernel of tw.topk_routing: templates/topk_routing/tournament.cu.j2."""

from __future__ import annotations

from dataclasses import dataclass

from tilewright.core.arguments import Arguments, FastDivmod
from tilewright.core.kernel import Launch, Workspace
from tilewright.core.matrices import Strided
from tilewright.core.pieces import PIECE_ELEMENTS, PieceKernel, PieceRows, ceil_log2
from tilewright.core.sizes import largest, smallest
from tilewright.core.tile import WARP_THREADS, ceil_div
from tilewright.hardware import Gpu
from tilewright.ops.topk_routing import MAX_EXPERTS, RoutingProblem


@dataclass(frozen=True)
class RoutingArguments(Arguments):
    logits: PieceRows
    bias: PieceRows | None
    ids: Strided
    weights: Strided
    tokens: int
    tokens_per_block: int
    experts: int
    segment: int  # the experts of a lane
    top_k: int
    groups: int
    group_size: FastDivmod
    top_groups: int
    is_sigmoid: bool
    is_steered: bool  # by a bias or by groups, so that the order is not that of the logits
    normalize: bool
    scale: float


@dataclass(frozen=True)
class Tournament(PieceKernel[RoutingProblem]):
    """Its rounds take longer than its loads, so it takes its types at run time and one variant serves all."""

    op = "topk_routing"
    template = "topk_routing/tournament.cu.j2"
    arguments = RoutingArguments
    most_experts = MAX_EXPERTS

    @property
    def name(self) -> str:
        return f"topk_routing_{self.arch.short}_tournament"

    @property
    def dram_efficiency(self) -> float:
        """An estimate, from its instructions for 128 experts."""
        return 0.2

    @property
    def shared_bytes(self) -> int:
        """Each warp has two floats for an expert, and a word of padding after every 32."""
        return self.threads // WARP_THREADS * 2 * 4 * (MAX_EXPERTS + MAX_EXPERTS // WARP_THREADS)

    def launches(self, problem: RoutingProblem, gpu: Gpu, workspace: Workspace) -> list[Launch]:
        tokens, experts = problem.logits.rows, problem.logits.cols
        # Warps stay idle until every SM has a block.
        tokens_per_block = smallest(largest(tokens // gpu.sms, 1), self.threads // WARP_THREADS)
        arguments = RoutingArguments(
            logits=PieceRows.of(problem.logits),
            bias=PieceRows.of(problem.bias) if problem.bias else None,
            ids=Strided.of(problem.ids),
            weights=Strided.of(problem.weights),
            tokens=tokens,
            tokens_per_block=tokens_per_block,
            experts=experts,
            segment=max(1 << ceil_log2(ceil_div(experts, WARP_THREADS)), PIECE_ELEMENTS),
            top_k=problem.ids.cols,
            groups=problem.groups,
            group_size=FastDivmod.of(experts // problem.groups),
            top_groups=problem.top_groups,
            is_sigmoid=problem.score == "sigmoid",
            is_steered=bool(problem.bias) or problem.groups > 1,
            normalize=problem.normalize,
            scale=problem.scale,
        )
        return [Launch(self, arguments, ceil_div(tokens, tokens_per_block))]
