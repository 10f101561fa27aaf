"""The loaders of dense operands, in templates/gemm/loader: what each can address, and its arguments."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from tilewright.core.arguments import Arguments, MapSpec, Pair
from tilewright.core.matrices import Matrices, Strided
from tilewright.core.sizes import nominal_size
from tilewright.core.tile import VECTOR_BYTES, OperandTile, ceil_div, tma_refusals
from tilewright.gemm.cost import Tiling
from tilewright.gemm.kernel import Gemm, Loader
from tilewright.gemm.mma_sync_cost import Block
from tilewright.gemm.problem import MatmulProblem
from tilewright.hardware import KIB

# Up to this many rows, a product waits for its weights rather than for the tensor cores.
DECODE_ROWS = 256
# Of each block. On all SMs together, that is more than DRAM delivers between two kernels.
PREFETCH_BYTES = 64 * KIB
# A warp's tile of unaligned rows, and the stall clocks of its instructions, counted in the disassembly.
REALIGNED_BYTES, REALIGNING_CLOCKS = 16 * KIB, 1400


@dataclass(frozen=True)
class PointerArguments(Arguments):
    a: Strided
    b: Strided


@dataclass(frozen=True)
class Access(Arguments):
    """How an operand is read."""

    batches: Pair  # the distinct matrices along each batch axis
    prefetched_k_blocks: int  # into L2, before the previous kernel has ended
    read_once: bool  # so L2 should evict it first


@dataclass(frozen=True)
class AsyncCopyArguments(PointerArguments):
    b_access: Access


@dataclass(frozen=True)
class TmaArguments(Arguments):
    a: MapSpec
    b: MapSpec
    a_access: Access
    b_access: Access


@dataclass(frozen=True)
class RealigningArguments(Arguments):
    a: Strided
    b: MapSpec
    b_access: Access


class DenseLoader(Loader):
    """Its operands are stored matrices."""

    realigns = False

    def why_unreadable(self, gemm: Gemm, operand: str, stored: Matrices) -> Iterable[str]:
        """Of the problem's "a" or "b", with the axis that should be contiguous last."""
        return ()

    def refusals(self, gemm: Gemm, problem: MatmulProblem) -> Iterator[str]:
        for operand, stored in zip(
            "ba" if gemm.mainloop.swapped else "ab", gemm.mainloop.sources(problem), strict=True
        ):
            yield from self.why_unreadable(gemm, operand, stored)


class RegisterLoader(DenseLoader):
    """Synchronous loads, which take any strides and alignment."""

    loads, layout_name, arguments = "ld", "any", PointerArguments

    def violations(self, gemm: Gemm) -> Iterator[str]:
        if gemm.mainloop.layout != "nt" or gemm.tile_k * gemm.dtype.size > 128:
            yield "synchronous loads take any layout as nt, and at most 128 bytes of K at a time"
        yield from copy_violations(gemm, gemm.mainloop.a, gemm.mainloop.b)

    def cost_terms(self, gemm: Gemm, terms: Block) -> Block:
        """Until the elements are packed, each has a register of its own."""
        registers = 24 + gemm.mainloop.stage_bytes // gemm.threads // 2
        return terms._replace(load_registers=registers, stages_in_flight=0.6)

    def values(self, gemm: Gemm, problem: MatmulProblem) -> PointerArguments:
        return PointerArguments(Strided.of(problem.a), Strided.of(problem.b))


class AsyncCopyLoader(DenseLoader):
    loads, arguments = "cp", AsyncCopyArguments

    def violations(self, gemm: Gemm) -> Iterator[str]:
        return copy_violations(gemm, gemm.mainloop.a, gemm.mainloop.b)

    def why_unreadable(self, gemm: Gemm, operand: str, stored: Matrices) -> Iterable[str]:
        return vector_refusals(stored)

    def values(self, gemm: Gemm, problem: MatmulProblem) -> AsyncCopyArguments:
        a, b, loop = problem.a, problem.b, gemm.mainloop
        access = _access(b, a, a.rows <= nominal_size(b.rows), problem.batches, loop.b.nbytes, loop.tile_m)
        return AsyncCopyArguments(Strided.of(a), Strided.of(b), access)


class TmaLoader(DenseLoader):
    """The blocks of a cluster each load a slice of their common operand, and multicast it."""

    loads, arguments = "tma", TmaArguments

    def violations(self, gemm: Gemm) -> Iterator[str]:
        if gemm.arch.capability < (9, 0):
            yield f"{gemm.arch} has no TMA"
        down, across = gemm.scheduler.cluster
        yield from gemm.mainloop.a.violations(slices=across)
        yield from gemm.mainloop.b.violations(slices=down)

    def why_unreadable(self, gemm: Gemm, operand: str, stored: Matrices) -> Iterable[str]:
        return tma_refusals(stored)

    def values(self, gemm: Gemm, problem: MatmulProblem) -> TmaArguments:
        loop, batches = gemm.mainloop, problem.batches
        (a, b), (down, across) = loop.sources(problem), gemm.scheduler.cluster
        maps = loop.a.tensor_map(a, batches, slices=across), loop.b.tensor_map(b, batches, slices=down)
        if gemm.tf32:
            maps = maps[0]._replace(tf32=True), maps[1]._replace(tf32=True)
        of_a, of_b = (problem.b, problem.a) if loop.swapped else (problem.a, problem.b)
        first_is_taller = (problem.a.rows > nominal_size(problem.b.rows)) != loop.swapped
        accesses = (
            _access(of_a, of_b, first_is_taller, batches, loop.a.nbytes // across, loop.mma_n),
            _access(of_b, of_a, not first_is_taller, batches, loop.b.nbytes // down, loop.mma_m),
        )
        return TmaArguments(*maps, *accesses)


class RealigningLoader(DenseLoader):
    """On wgmma: B comes by TMA, and the producer's warps shift rows of A that start anywhere into place."""

    loads, arguments, realigns = "tma", RealigningArguments, True

    def suffix(self, gemm: Gemm) -> str:
        return "realign"

    def violations(self, gemm: Gemm) -> Iterator[str]:
        loop, (down, across) = gemm.mainloop, gemm.scheduler.cluster
        if loop.family != "wgmma" or loop.swapped or not gemm.scheduler.persistent or across > 1:
            yield "rows are realigned only by persistent wgmma kernels, each block for itself"
        if loop.dtype.size != 2 or loop.a.nbytes != REALIGNED_BYTES or loop.a.swizzle_bytes != 128:
            yield f"a warp realigns {REALIGNED_BYTES} bytes of 16-bit elements, in lines of 128"
        yield from loop.b.violations(slices=down)

    def why_unreadable(self, gemm: Gemm, operand: str, stored: Matrices) -> Iterable[str]:
        if operand == "b":
            return tma_refusals(stored)
        return () if stored.is_row_major else vector_refusals(stored)

    def cost_terms(self, gemm: Gemm, terms: Tiling) -> Tiling:
        """A line straddles five sectors or six in place of four, and is read and written once more."""
        return terms._replace(
            stage_bytes=terms.stage_bytes + REALIGNED_BYTES * 3 // 8,
            shared_read_bytes=terms.shared_read_bytes + 2 * REALIGNED_BYTES,
            fill_clocks=REALIGNING_CLOCKS,
        )

    def values(self, gemm: Gemm, problem: MatmulProblem) -> RealigningArguments:
        tile, batches = gemm.mainloop.b, problem.batches
        spec = tile.tensor_map(tile.stored(problem.b), batches, slices=gemm.scheduler.cluster[0])
        access = Access(Pair(*problem.b.distinct(batches)), prefetched_k_blocks=0, read_once=False)
        return RealigningArguments(Strided.of(problem.a), spec, access)


def _access(
    operand: Matrices,
    other: Matrices,
    is_taller: bool,
    batches: tuple[int, int],
    k_block_bytes: int,
    other_tile_rows: int,
) -> Access:
    """Weights are the operand that meets only a few rows, so that reading it is what takes the time."""
    distinct = operand.distinct(batches)
    are_weights = other.rows <= DECODE_ROWS and is_taller
    return Access(
        Pair(*distinct),
        prefetched_k_blocks=ceil_div(PREFETCH_BYTES, k_block_bytes) if are_weights else 0,
        read_once=are_weights and other.rows <= other_tile_rows and distinct[0] == batches[0],
    )


# By the instruction that reads global memory.
LOADERS = {loader.loads: loader for loader in (RegisterLoader(), AsyncCopyLoader(), TmaLoader())}


def copy_violations(gemm: Gemm, *tiles: OperandTile) -> Iterator[str]:
    """Why the block's threads cannot copy these tiles together, 16 bytes each at a time."""
    pass_bytes = gemm.threads * VECTOR_BYTES
    for tile in tiles:
        yield from tile.violations()
        lines = pass_bytes // tile.swizzle_bytes
        if tile.nbytes % pass_bytes or max(lines, tile.rows) % min(lines, tile.rows) or lines % 8:
            yield f"{gemm.threads} threads do not share {tile.rows} rows evenly, in multiples of eight"


def vector_refusals(*arrays: Matrices) -> Iterator[str]:
    """Why their rows cannot be moved as whole vectors."""
    for stored in arrays:
        if not stored.is_row_major:
            yield f"{stored.name} has a stride of {stored.col_stride} where the kernel needs 1"
        elif stored.row_alignment < VECTOR_BYTES or stored.cols * stored.dtype.size % VECTOR_BYTES:
            yield f"{stored.name} has rows that do not start and end on multiples of {VECTOR_BYTES} bytes"
