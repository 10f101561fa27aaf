"""A GEMM of stored matrices, which first copies any operand that its loader cannot read where it lies."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import fields, replace
from typing import Any, NamedTuple

from tilewright.core.cost import start_seconds
from tilewright.core.kernel import Cost, Kernel, Launch, SlowPath, Workspace
from tilewright.core.layout import WIDEST_ALIGNMENT, Layout
from tilewright.core.matrices import Matrices, broadcast_strides
from tilewright.core.nominal import nominal
from tilewright.core.sizes import cached, unread_text
from tilewright.core.tile import VECTOR_BYTES, round_up, tma_refusals
from tilewright.dtypes import FLOAT32
from tilewright.gemm.kernel import Gemm
from tilewright.gemm.loaders import DenseLoader, vector_refusals
from tilewright.gemm.packing import SECTOR_BYTES, Pack, Packing, packing_seconds
from tilewright.gemm.problem import MatmulProblem
from tilewright.gemm.products import Fma
from tilewright.gemm.slow_path import why_synchronous
from tilewright.hardware import MIB, Gpu, tuning_target

# Copies that add more than this share to the least time of a product are worth a warning.
QUIET_SHARE = 0.5
# Past this size, a copy may take at most twice the memory of its operand, which a broadcast one would not.
LARGE_COPY_BYTES = 256 * MIB


class Prepared(NamedTuple):
    problem: MatmulProblem  # as the main loop gets it
    packings: list[Packing]  # which make its operands


class DenseGemm(Gemm):
    """The copies are part of its price, so synchronous loads still win wherever they are quicker."""

    loader: DenseLoader

    @property
    def auxiliaries(self) -> tuple[Kernel[Any], ...]:
        return *super().auxiliaries, *(Pack(self.arch),) * self.async_copy

    def refusals(self, problem: MatmulProblem) -> Iterator[str]:
        return super().refusals(self.prepared(problem, Workspace(0), with_padding=True).problem)

    def least_seconds(self, problem: MatmulProblem, gpu: Gpu) -> float:
        if problem.a.dtype is not self.mainloop.dtype or (self.loader.decodes and not problem.quantized):
            return math.inf
        return self.scheduler.least_seconds(self, problem, gpu)

    def cost(self, problem: MatmulProblem, gpu: Gpu) -> Cost:
        problem, packings = self.prepared(problem, Workspace(0))
        cost = super().cost(problem, gpu)
        if not packings:
            return cost
        copies = packing_seconds(packings, gpu)
        return Cost(cost.seconds + copies, cost.waves, cost.bound if cost.seconds > copies else "packing")

    def launches(self, problem: MatmulProblem, gpu: Gpu, workspace: Workspace) -> list[Launch]:
        problem, packings = self.prepared(problem, workspace)
        return [*Pack(self.arch).copying(packings), *super().launches(problem, gpu, workspace)]

    def slow_path(self, problem: MatmulProblem) -> SlowPath | None:
        if not (packings := self.prepared(problem, Workspace(0)).packings):
            return super().slow_path(problem)
        gpu = tuning_target(self.arch)
        if packing_seconds(packings, gpu) <= QUIET_SHARE * _roofline_seconds(nominal(problem), gpu):
            return None
        names = " and ".join(packing.name for packing in packings)
        return why_synchronous(problem, self.arch)._replace(effect=f"must copy {names} for its kernel")

    def prepared(self, problem: MatmulProblem, workspace: Workspace, with_padding: bool = False) -> Prepared:
        """`with_padding` shows the zeros after the copies' rows, which may be read."""
        if self.dequantizes(problem):  # which comes first, and then asks again
            return Prepared(problem, [])
        if self._transposes(problem):
            problem = _transposed(problem)
        if _suits_every_loader(problem.a) and _suits_every_loader(problem.b):
            return Prepared(problem, [])
        copies: dict[str, Any] = {}
        packings, layout = [], self.mainloop.layout
        for field, operand, k_major in (
            ("a", problem.a, layout[0] == "n"),
            ("b", problem.b, layout[1] == "t"),
        ):
            if not _may_copy(operand, k_major):
                continue
            stored = operand if k_major else operand.transposed
            with unread_text():
                if not any(self.loader.why_unreadable(self, field, stored)):
                    continue
            packing, copy = _reserve(stored, problem.batches, workspace)
            # Batch invariance rules out the synchronous loads that would otherwise take it.
            if packing.fits and (problem.batch_invariant or not _is_wasteful(packing)):
                copy = copy._replace(cols=packing.pixel_elements) if with_padding else copy
                copies[field] = copy if k_major else copy.transposed
                packings.append(packing)
        return Prepared(replace(problem, **copies) if copies else problem, packings)

    def _transposes(self, problem: MatmulProblem) -> bool:
        """FMAs are too slow to spend on padding, so a flat tile takes a matrix times a vector transposed.

        Epilogues find a bias by its column, so there may be only one of those.
        """
        if type(self.product) is not Fma or self.tile_m >= self.tile_n:
            return False
        return bool(problem.b.rows <= (1 if problem.bias else self.tile_m) and problem.a.rows > self.tile_m)


def _transposed(problem: MatmulProblem) -> MatmulProblem:
    arrays = {field.name: getattr(problem, field.name) for field in fields(problem)}
    turned: dict[str, Any] = {name: one.transposed for name, one in arrays.items() if type(one) is Matrices}
    return replace(problem, **turned | {"a": problem.b, "b": problem.a})


@cached
def _suits_every_loader(operand: Matrices) -> bool:
    """The usual case, which planning asks about for every variant."""
    with unread_text():
        return not (tma_refusals(operand) or any(vector_refusals(operand)))


def _may_copy(operand: Matrices, k_major: bool) -> bool:
    """Every 16-bit layout has kernels of its own, so a copy keeps it. Other types may be turned K-major."""
    is_transposed = not operand.is_row_major and operand.row_stride == 1
    return operand.cols > 0 and (k_major != is_transposed or (k_major and operand.dtype.size != 2))


def _reserve(stored: Matrices, batches: tuple[int, int], workspace: Workspace) -> tuple[Packing, Matrices]:
    (inner, outer), size = stored.distinct(batches), stored.dtype.size
    shape = outer, inner, stored.rows, stored.cols
    strides = *stored.batch_strides[::-1], stored.row_stride, stored.col_stride
    # Rows start on whole sectors, and so do the pieces of them that a k-block takes.
    pitch = round_up(
        stored.cols, (SECTOR_BYTES if stored.cols * size > VECTOR_BYTES else VECTOR_BYTES) // size
    )
    matrix = stored.rows * pitch
    address = workspace.reserve(outer * inner * matrix * size)
    packing = Packing(
        stored.name,
        stored.address,
        Layout(stored.dtype, shape, strides, stored.alignment),
        address,
        pitch,
        matrix,
    )
    outer_stride, inner_stride = broadcast_strides(shape[:2], (inner * matrix, matrix), 2)
    return packing, stored._replace(
        address=address,
        alignment=WIDEST_ALIGNMENT,
        row_stride=pitch,
        col_stride=1,
        batch_strides=(inner_stride, outer_stride),
    )


def _is_wasteful(packing: Packing) -> bool:
    begin, end = packing.layout.span
    return packing.packed_bytes > 2 * (end - begin) and packing.packed_bytes > LARGE_COPY_BYTES


def _roofline_seconds(problem: MatmulProblem, gpu: Gpu) -> float:
    """No variant's own price, so that all variants agree on whether a copy is dear."""
    dtype = problem.a.dtype
    on_fma = dtype is FLOAT32 and problem.precision == "strict"
    flops_per_clock = gpu.fma_flops_per_clock if on_fma else gpu.tensor_flops_per_clock * 2 / dtype.size
    math_seconds = problem.flops / (flops_per_clock * gpu.sms * gpu.clock)
    return start_seconds(gpu) + max(math_seconds, problem.nbytes / gpu.dram_bandwidth)
