"""For rows that fill neither whole tiles nor whole waves: templates/gemm/scheduler/stream_k.cuh.

The kernel computes the transpose, so that the tokens lie on the MMA's N, which goes in steps of 16. On
tcgen05 each launch picks the width that wastes least; wgmma has a variant for each. A launch may also cut the
tiles of its last wave along K.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from tilewright.core.arguments import Address, Arguments, FastDivmod
from tilewright.core.checks import MAX_EXTENT
from tilewright.core.cost import CONSTANTS, start_seconds
from tilewright.core.kernel import AuxiliaryKernel, Cost, Kernel, Launch, Workspace
from tilewright.core.mma import MMA_M
from tilewright.core.nominal import nominal
from tilewright.core.tile import WARP_THREADS, WARPGROUP_WARPS, Tile, ceil_div, round_up
from tilewright.dtypes import FLOAT32
from tilewright.gemm import cost
from tilewright.gemm.cost import SHORTEST_SPLIT_K_BLOCKS, LastWave, Tiling
from tilewright.gemm.epilogues import OutputArguments, StorePath, TmaStore
from tilewright.gemm.kernel import Gemm, Scheduler
from tilewright.gemm.problem import MatmulProblem
from tilewright.gemm.raster import RasterArguments, RasterOrder
from tilewright.hardware import Gpu

CHUNK_TOKENS = 8  # of PartialChunk, and of a box that TMA stores
# The pieces of a tile are added up by one thread, one after another.
MOST_SPLITS = 8


@dataclass(frozen=True)
class StreamKArguments(RasterArguments):
    """`tiles` counts only the whole ones."""

    width: FastDivmod
    cut_tiles: FastDivmod
    long_pieces: int
    pieces: int
    partial_sums: Address | None


class Cut(NamedTuple):
    """Of the last wave's tiles. Each gives `splits` long pieces, and a short one if they leave k-blocks."""

    tiles: int = 0
    splits: int = 0
    k_blocks_per_split: int = 0
    short_k_blocks: int = 0
    helpers: int = 0  # the clusters that share the short pieces

    @classmethod
    def choices(cls, tiles: int, clusters: int, k_blocks: int) -> Iterator[Cut]:
        """Into equal pieces; and with helpers, so that all clusters end together."""
        most = min(clusters // tiles, k_blocks // SHORTEST_SPLIT_K_BLOCKS, MOST_SPLITS)
        if most > 1:
            each = ceil_div(k_blocks, most)
            yield cls(tiles, ceil_div(k_blocks, each), each)
        if most == clusters // tiles and (helpers := clusters % tiles):
            short = k_blocks // (1 + most * ceil_div(tiles, helpers))
            each = ceil_div(k_blocks - short, most)
            if (short := k_blocks - most * each) >= SHORTEST_SPLIT_K_BLOCKS:
                yield cls(tiles, most, each, short, helpers)

    @property
    def pieces(self) -> int:
        return self.tiles * (self.splits + (self.helpers > 0))

    @property
    def last_wave(self) -> LastWave:
        """No helper has more k-blocks than a long piece, but it has more pieces to store."""
        return LastWave(self.k_blocks_per_split, ceil_div(self.tiles, self.helpers) if self.helpers else 1)


class Plan(NamedTuple):
    cost: Cost
    order: RasterOrder  # of tiles as narrow as the launch makes them
    cut: Cut


class StreamK(Scheduler):
    arguments = StreamKArguments

    def suffix(self, gemm: Gemm) -> str:
        return "streamk"

    def auxiliaries(self, gemm: Gemm) -> tuple[Kernel[Any], ...]:
        return (StreamKFixup(gemm.arch),)

    def violations(self, gemm: Gemm) -> Iterator[str]:
        if (
            not gemm.mainloop.swapped
            or not gemm.mainloop.b.k_major
            or gemm.mainloop.b.atom_cols != gemm.tile_k
        ):
            yield "a tile can be narrowed only if its tokens lie on the MMA's N, in one K-major swizzle atom"

    def refusals(self, gemm: Gemm, problem: MatmulProblem) -> Iterator[str]:
        batch, m, n, _ = problem.sizes
        if batch * ceil_div(m, gemm.mainloop.widths[0]) * ceil_div(n, gemm.tile_n) > MAX_EXTENT // 2:
            yield "it may have 2^30 tiles or more"

    def plan(self, gemm: Gemm, problem: MatmulProblem, gpu: Gpu) -> Plan:
        return min(self._plans(gemm, problem, gpu), key=lambda plan: plan.cost.seconds)

    def _plans(self, gemm: Gemm, problem: MatmulProblem, gpu: Gpu) -> Iterator[Plan]:
        """A first call waits for this, so it skips those that even a perfect balance would not save."""
        (batch, m, n, k), loop, constants = problem.sizes, gemm.mainloop, CONSTANTS[gpu.family]
        slots, k_blocks = gpu.sms // loop.cta_group or 1, ceil_div(k, loop.tile_k)
        slowness, best = gemm.epilogue.slowness(gemm, problem), math.inf
        for width in sorted(_useful_widths(loop.widths, m), reverse=True):
            tiling = _narrowed(gemm.cost_terms, width)
            clocks, _ = cost.k_block_clocks(tiling, constants, gpu.tensor_flops_per_clock)
            tiles = batch * ceil_div(m, width) * ceil_div(n, loop.tile_n)
            if (least := start_seconds(gpu) + tiles * k_blocks * clocks / slots / gpu.clock) >= best:
                continue
            order = RasterOrder.over(batch, m, n, width, loop.tile_n, slots)
            price = cost.persistent_cost(problem, gpu, tiling, order, slowness)
            best = min(best, price.seconds)
            yield Plan(price, order, Cut())
            if problem.batch_invariant or not tiles % slots:
                continue
            for cut in Cut.choices(tiles % slots, slots, k_blocks):
                if least + (fixup := _fixup_seconds(cut, width * loop.tile_n, gpu)) < best:
                    price = cost.persistent_cost(problem, gpu, tiling, order, slowness, cut.last_wave)
                    best = min(best, price.seconds + fixup)
                    yield Plan(price._replace(seconds=price.seconds + fixup), order, cut)

    def least_seconds(self, gemm: Gemm, problem: MatmulProblem, gpu: Gpu) -> float:
        """It ends on whole waves, or pays for the fix-up. No narrower tile takes fewer clocks a token."""
        (batch, m, n, _), loop = problem.sizes, gemm.mainloop
        narrowest = loop.widths[0]
        share = batch * ceil_div(n, loop.tile_n) * loop.cta_group / gpu.sms
        if narrowest < loop.tile_m:
            return cost.least_seconds(problem, gpu, gemm.cost_terms, share * m / loop.tile_m)
        waves, fixup = share * ceil_div(m, narrowest), CONSTANTS[gpu.family].auxiliary_seconds
        whole = cost.least_seconds(problem, gpu, gemm.cost_terms, math.ceil(waves))
        return min(whole, cost.least_seconds(problem, gpu, gemm.cost_terms, waves) + fixup)

    def cost(self, gemm: Gemm, problem: MatmulProblem, gpu: Gpu) -> Cost:
        return self.plan(gemm, problem, gpu).cost

    def busiest_flops(self, gemm: Gemm, problem: MatmulProblem, gpu: Gpu) -> int:
        _, order, cut = self.plan(gemm, nominal(problem), gpu)
        k_blocks = ceil_div(order.tiles - cut.tiles, order.clusters) * ceil_div(problem.a.cols, gemm.tile_k)
        return _narrowed(gemm.cost_terms, order.tile_m).flops * (k_blocks + cut.k_blocks_per_split)

    def launches(self, gemm: Gemm, problem: MatmulProblem, gpu: Gpu, workspace: Workspace) -> list[Launch]:
        return self.following(self.plan(gemm, nominal(problem), gpu), gemm, problem, workspace)

    def following(self, plan: Plan, gemm: Gemm, problem: MatmulProblem, workspace: Workspace) -> list[Launch]:
        _, order, cut = plan
        piece_bytes = order.tile_m * order.tile_n * FLOAT32.size
        arguments = StreamKArguments.of(
            order._replace(tiles=order.tiles - cut.tiles),
            problem,
            gemm.tile_k,
            cut.k_blocks_per_split,
            width=FastDivmod.of(order.tile_m),
            cut_tiles=FastDivmod.of(cut.tiles or 1),
            long_pieces=cut.tiles * cut.splits,
            pieces=cut.pieces,
            partial_sums=workspace.reserve(cut.pieces * piece_bytes) if cut.pieces else None,
        )
        clusters = max(order.clusters, cut.tiles * cut.splits + cut.helpers)
        # Its tensor maps are those of a kernel whose tile is that narrow.
        narrow = gemm.resized(tile_m=order.tile_m)
        launch = narrow.launch(problem, arguments, clusters, gemm.mainloop.cta_group)._replace(kernel=gemm)
        return (
            [launch, StreamKFixup(gemm.arch).adding(problem, arguments, order.tile_n)]
            if cut.pieces
            else [launch]
        )


def _useful_widths(widths: range, m: int) -> set[int]:
    """The narrowest for each number of tiles."""
    return {max(widths[0], round_up(ceil_div(m, ceil_div(m, width)), widths.step)) for width in widths}


@functools.cache
def _narrowed(tiling: Tiling, width: int) -> Tiling:
    share, weight_bytes = width / tiling.tile_m, 2 * tiling.tile_n * tiling.tile_k
    return tiling._replace(
        tile_m=width,
        stage_bytes=round(weight_bytes + (tiling.stage_bytes - weight_bytes) * share),
        mma_flops=round(tiling.mma_flops * share),
        shared_read_bytes=weight_bytes + (tiling.shared_read_bytes - weight_bytes) * share,
    )


def _fixup_seconds(cut: Cut, tile_values: int, gpu: Gpu) -> float:
    """Its launch, one round trip to L2 for every four splits, and its traffic there."""
    constants = CONSTANTS[gpu.family]
    latency = ceil_div(cut.pieces // cut.tiles, 4) * constants.load_latency_clocks / 2 / gpu.clock
    nbytes = tile_values * (FLOAT32.size * cut.pieces + 2 * cut.tiles)
    return constants.auxiliary_seconds + latency + nbytes / constants.l2_bandwidth(gpu)


class TransposedStore(TmaStore):
    """Four warps turn their 64 weights of 32 tokens into rows of the result: transposed_store.cuh."""

    buffers = 4  # of each such group

    def buffer(self, gemm: Gemm) -> Tile:
        return Tile(gemm.dtype, WARPGROUP_WARPS * CHUNK_TOKENS, MMA_M)

    def box(self, gemm: Gemm) -> Tile:
        return Tile(gemm.dtype, CHUNK_TOKENS, MMA_M)

    def shared_bytes(self, gemm: Gemm) -> int:
        return int(gemm.mainloop.consumers) * self.buffers * self.buffer(gemm).nbytes

    def violations(self, gemm: Gemm) -> Iterator[str]:
        if gemm.dtype.size != 2 or self.pass_cols(gemm) < self.buffer(gemm).rows:
            yield f"it takes 16-bit operands, and {self.buffer(gemm).rows} tokens at a time"
        if gemm.tile_n != gemm.mainloop.cta_group * gemm.mainloop.consumers * MMA_M:
            yield f"each consumer must have {MMA_M} weights"

    def refusals(self, gemm: Gemm, problem: MatmulProblem) -> Iterator[str]:
        if self.path(gemm, problem) is StorePath.DIRECT:
            yield "the result and the residual need 16-bit rows that start and end on 16 bytes"


@dataclass(frozen=True)
class FixupArguments(Arguments):
    m: int
    n: int
    scheduler: StreamKArguments
    epilogue: OutputArguments
    warps_down: FastDivmod  # a tile's weights


@dataclass(frozen=True)
class StreamKFixup(AuxiliaryKernel):
    op = "matmul"
    template = "gemm/stream_k_fixup.cu.j2"
    arguments = FixupArguments
    warp_weights = 64

    @property
    def name(self) -> str:
        return f"matmul_{self.arch.short}_streamk_fixup"

    def adding(self, problem: MatmulProblem, cut: StreamKArguments, tile_n: int) -> Launch:
        warps_down = tile_n // self.warp_weights
        _, m, n, _ = problem.sizes
        arguments = FixupArguments(m, n, cut, OutputArguments.of(problem), FastDivmod.of(warps_down))
        warps = cut.cut_tiles.value * cut.width.value // CHUNK_TOKENS * warps_down
        return Launch(self, arguments, ceil_div(warps * WARP_THREADS, self.threads))
