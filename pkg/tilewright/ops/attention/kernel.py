"""What every attention kernel shares: how a problem becomes tasks, a cost and launches."""

from __future__ import annotations

import functools
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

from tilewright.core.kernel import Cost, Kernel, Launch, Workspace
from tilewright.core.tile import VECTOR_BYTES, OperandTile
from tilewright.core.traits import Size
from tilewright.dtypes import BFLOAT16, FLOAT16, DType
from tilewright.hardware import Gpu
from tilewright.ops.attention.arguments import (
    AttentionArguments,
    MaskArguments,
    PageArguments,
    Partials,
    PointerAttentionArguments,
    QkvPointers,
    ResultArguments,
    SoftmaxArguments,
)
from tilewright.ops.attention.combine import AttentionCombine
from tilewright.ops.attention.cost import Pace, best_schedule
from tilewright.ops.attention.prepare import AttentionPrepare, Dealing
from tilewright.ops.attention.problem import MLA_HEADS, MOST_DECODE_QUERIES, WIDEST_O, AttentionProblem
from tilewright.ops.attention.scheduler import MAX_TASKS, Records, TaskOrder

# The widths of V, by those of Q and K.
HEAD_DIMS = dict([(64, 64), (96, 96), (128, 128), (192, 128), (256, 256), MLA_HEADS])


@dataclass(frozen=True)
class AttentionKernel(Kernel[AttentionProblem]):
    op = "attention"
    arguments: ClassVar[type[AttentionArguments]] = PointerAttentionArguments

    tile_m: Size  # rows of Q
    tile_n: Size  # keys in a step

    @abstractmethod
    def pace(self, problem: AttentionProblem, gpu: Gpu) -> Pace: ...

    def pack_gqa_heads(self, problem: AttentionProblem) -> int:
        return problem.gqa_group

    @property
    def query_tiles(self) -> int:
        """Into which a task's rows are cut."""
        return 1

    def task_rows(self, problem: AttentionProblem) -> int:
        return self.tile_m

    def key_alignment(self, problem: AttentionProblem) -> int:
        return 1

    def blocks(self, tasks: int, gpu: Gpu) -> int:
        return tasks

    def own_arguments(self, problem: AttentionProblem) -> dict[str, Any]:
        """What its struct has beyond those that all share."""
        return {"qkv": QkvPointers.of(problem)}

    @property
    def auxiliaries(self) -> tuple[AttentionCombine, AttentionPrepare]:
        return AttentionCombine(self.arch), AttentionPrepare(self.arch)

    def unsplit(self, problem: AttentionProblem) -> TaskOrder:
        return TaskOrder(problem, self.task_rows(problem), self.tile_n, self.pack_gqa_heads(problem))

    def refusals(self, problem: AttentionProblem) -> Iterator[str]:
        order = self.unsplit(problem)
        most_tasks = MAX_TASKS // 16 if problem.is_dealt_on_device else MAX_TASKS  # room for the splits
        if order.tasks > most_tasks or order.rows + self.tile_m > MAX_TASKS:
            yield f"it has 2^{most_tasks.bit_length()} tiles or more, or 2^31 queries for one head of keys"

    def cost(self, problem: AttentionProblem, gpu: Gpu) -> Cost:
        order = self.unsplit(problem)._replace(problem=problem.typical)
        pace, splits = self.pace(problem, gpu), None
        if problem.is_dealt_on_device and order.problem.q.rows <= MOST_DECODE_QUERIES:
            splits = Dealing(order, gpu.sms, pace.resident).decode_splits
        return best_schedule(order, gpu, pace, splits).cost

    def launches(self, problem: AttentionProblem, gpu: Gpu, workspace: Workspace) -> list[Launch]:
        typical, order, (combine, prepare) = problem.nominal(), self.unsplit(problem), self.auxiliaries
        pace = self.pace(typical, gpu)
        if problem.is_dealt_on_device:
            dealing = Dealing(order, gpu.sms, pace.resident)
            records, tasks = dealing.reserve(workspace), dealing.tasks
            partial_rows, is_split = dealing.partial_rows, dealing.most_splits > 1
            launches = [prepare.preparing(dealing, records)]
        else:
            order = order._replace(splits=best_schedule(self.unsplit(typical), gpu, pace).order.splits)
            records, tasks, launches = None, order.tasks, []
            partial_rows, is_split = order.splits * order.packs * order.rows, order.splits > 1
        partials = Partials.reserve(problem, partial_rows, workspace) if is_split else None
        launches.append(self._launch(order, tasks, records, partials, gpu))
        return [*launches, combine.combining(order, partials, records, gpu)] if partials else launches

    def _launch(
        self, order: TaskOrder, tasks: int, records: Records | None, partials: Partials | None, gpu: Gpu
    ) -> Launch:
        problem = order.problem
        arguments = self.arguments(
            seq_q=problem.q.rows,
            seq_k=problem.seq_k,
            scheduler=order.arguments(gpu, tasks, records, self.query_tiles, self.key_alignment(problem)),
            mask=MaskArguments.of(problem),
            pages=PageArguments.of(problem),
            softmax=SoftmaxArguments.of(problem),
            result=ResultArguments.of(problem, partials),
            **self.own_arguments(problem),
        )
        return Launch(self, arguments, self.blocks(tasks, gpu))


@dataclass(frozen=True)
class TensorCoreAttention(AttentionKernel):
    """A head smaller than `head_dim` is padded with zeros as it is loaded."""

    dtype: DType
    head_dim: Size  # of Q and K
    stages: Size  # each holds a tile of K and one of V; with wide heads, only one of the two

    @property
    def head_dim_v(self) -> int:
        return HEAD_DIMS.get(self.head_dim, self.head_dim)

    @property
    def is_wide(self) -> bool:
        """Whether several warps must share out the columns of O."""
        return self.head_dim_v > WIDEST_O

    @property
    def stem(self) -> str:
        tile = f"{self.tile_m}x{self.tile_n}"
        heads = f"d{self.head_dim}" + f"v{self.head_dim_v}" * (self.head_dim_v != self.head_dim)
        return f"attention_{self.arch.short}_{self.dtype.short}_{heads}_{tile}_s{self.stages}"

    @functools.cached_property
    def q(self) -> OperandTile:
        return OperandTile(self.dtype, self.tile_m // self.query_tiles, self.head_dim, k_major=True)

    @functools.cached_property
    def k(self) -> OperandTile:
        return OperandTile(self.dtype, self.tile_n, self.head_dim, k_major=True)

    @functools.cached_property
    def v(self) -> OperandTile:
        return OperandTile(self.dtype, self.tile_n, self.head_dim_v, k_major=False)

    @property
    def step_flops(self) -> int:
        return 2 * self.tile_m * self.tile_n * (self.head_dim + self.head_dim_v)

    def violations(self) -> Iterator[str]:
        yield from super().violations()
        if self.dtype not in (FLOAT16, BFLOAT16) or self.head_dim not in HEAD_DIMS:
            yield f"there is no {self.dtype} kernel for heads of {self.head_dim}"
        if self.tile_n % 16:
            yield "an MMA takes 16 keys at a time"

    def refusals(self, problem: AttentionProblem) -> Iterator[str]:
        if problem.q.dtype is not self.dtype:
            yield f"q is {problem.q.dtype}, not {self.dtype}"
        if problem.q.cols > self.head_dim or problem.v.cols > self.head_dim_v:
            yield f"its heads hold at most {self.head_dim} of q and k, and {self.head_dim_v} of v"
        elif self.is_wide and max(problem.q.cols, problem.v.cols) <= WIDEST_O:
            yield f"it is for heads over {WIDEST_O}"
        yield from super().refusals(problem)
        for matrices in (problem.q, problem.k, problem.v, problem.out):
            whole_vectors = matrices.cols * matrices.dtype.size % VECTOR_BYTES == 0
            if not (matrices.is_row_major and whole_vectors and matrices.row_alignment >= VECTOR_BYTES):
                yield f"{matrices.name} needs contiguous rows that start and end on {VECTOR_BYTES} bytes"
