"""The kernel that deals attention's work by the real lengths: templates/attention/prepare.cu.j2."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from tilewright.core.arguments import Address, Arguments
from tilewright.core.kernel import AuxiliaryKernel, Launch, Workspace
from tilewright.core.sizes import largest, smallest
from tilewright.core.tile import WARP_THREADS, ceil_div
from tilewright.dtypes import INT32
from tilewright.ops.attention.arguments import MaskArguments, PageArguments, StridedVector
from tilewright.ops.attention.problem import MOST_DECODE_QUERIES, WIDEST_O
from tilewright.ops.attention.scheduler import Records, TaskOrder

SEQUENCE_BYTES = 64  # see sequences.cuh
# A split sequence's tasks are under twice the steps asked for. So with this many asked of each SM, none is
# over a sixth of its share. Tiles of more than FEW_ROWS rows get fewer, in proportion.
DECODE_TASKS_PER_SM, FEW_ROWS = 12, 32
# A split reads at least this many keys for each row of its partial result.
LEAST_KEYS_PER_ROW = 4
# Under batch invariance, only a sequence of one query is split, and by its own length alone.
INVARIANT_SPLIT_KEYS, MOST_INVARIANT_SPLITS = 1024, 8


@dataclass(frozen=True)
class PrepareArguments(Arguments):
    query_starts: StridedVector | None
    mask: MaskArguments
    pages: PageArguments | None
    sequences: Address
    holes: Address | None
    batch: int
    count: int  # of records
    seq_q: int
    seq_k: int
    heads: int
    v_dim: int
    packs: int  # of a sequence
    pack_gqa_heads: int
    task_rows: int
    tile_n: int
    decode_tasks: int
    prefill_tasks: int
    wave_tasks: int
    most_splits: int
    invariant_steps: int


class Dealing(NamedTuple):
    """What the host can say of the work, whatever the lengths turn out to be."""

    order: TaskOrder
    sms: int
    resident: int  # blocks on one SM

    @property
    def decode_tasks(self) -> int:
        return DECODE_TASKS_PER_SM * self.sms

    @property
    def prefill_tasks(self) -> int:
        return self.sms * self.resident * (self.order.problem.q.rows > MOST_DECODE_QUERIES)

    @property
    def wave_tasks(self) -> int:
        """0 unless partial results are large enough to be worth avoiding: see `even_splits` in the kernel."""
        problem = self.order.problem
        return self.sms * self.resident * (problem.v.cols > WIDEST_O and not problem.batch_invariant)

    @property
    def invariant_steps(self) -> int:
        return ceil_div(INVARIANT_SPLIT_KEYS, self.order.tile_n) * self.order.problem.batch_invariant

    @property
    def most_splits(self) -> int:
        order, problem = self.order, self.order.problem
        keys = smallest(problem.seq_k, problem.span + order.task_rows - 1) if problem.span else problem.seq_k
        steps = ceil_div(keys, order.tile_n)
        if problem.batch_invariant:
            may_decode = problem.query_starts or problem.q.rows == 1
            return (
                largest(smallest(steps // self.invariant_steps, MOST_INVARIANT_SPLITS), 1)
                if may_decode
                else 1
            )
        fewest_rows = order.pack_gqa_heads if problem.query_starts else order.rows
        return largest(
            steps // ceil_div(smallest(fewest_rows, order.task_rows) * LEAST_KEYS_PER_ROW, order.tile_n), 1
        )

    @property
    def decode_splits(self) -> int:
        """What a sequence of the mean length gets, if all are decoding. It is for the cost model."""
        rows = max(min(self.order.rows, self.order.task_rows), FEW_ROWS)
        return max(min(self.decode_tasks * FEW_ROWS // rows // self.order.tasks, self.most_splits), 1)

    @property
    def tasks(self) -> int:
        """At most."""
        whole = self.order.tasks
        budget = (
            whole * MOST_INVARIANT_SPLITS if self.invariant_steps else self.decode_tasks + self.prefill_tasks
        )
        return smallest(whole * self.most_splits, whole + budget)

    @property
    def partial_rows(self) -> int:
        """At most. Whatever the lengths, it is bounded by the SMs or, if batch-invariant, by the batch."""
        problem, rows = self.order.problem, self.order.task_rows
        queries = problem.q.rows if problem.query_starts else problem.q.rows * problem.batch
        if problem.batch_invariant:
            return smallest(queries, problem.batch) * problem.heads * self.most_splits
        budget = self.decode_tasks * min(rows, FEW_ROWS) + self.prefill_tasks * rows
        return smallest(queries * problem.heads * self.most_splits, budget)

    def reserve(self, workspace: Workspace) -> Records:
        problem = self.order.problem
        count = problem.batch + (2 if problem.query_starts else 0)
        sequences = workspace.reserve((count + 1) * SEQUENCE_BYTES)
        has_table = problem.page_table and problem.batch > 0
        return Records(sequences, count, workspace.reserve(problem.batch * INT32.size) if has_table else None)


@dataclass(frozen=True)
class AttentionPrepare(AuxiliaryKernel):
    op = "attention"
    template = "attention/prepare.cu.j2"
    arguments = PrepareArguments
    most_decode_queries, few_rows, least_keys_per_row = MOST_DECODE_QUERIES, FEW_ROWS, LEAST_KEYS_PER_ROW

    @property
    def name(self) -> str:
        return f"attention_{self.arch.short}_prepare"

    @property
    def threads(self) -> int:
        return 256

    @property
    def shared_bytes(self) -> int:
        return (4 * self.threads + self.threads // WARP_THREADS) * INT32.size

    def preparing(self, dealing: Dealing, records: Records) -> Launch:
        order, problem = dealing.order, dealing.order.problem
        arguments = PrepareArguments(
            query_starts=StridedVector.of(problem.query_starts),
            mask=MaskArguments.of(problem),
            pages=PageArguments.of(problem),
            sequences=records.sequences,
            holes=records.holes,
            batch=problem.batch,
            count=records.length,
            seq_q=problem.q.rows,
            seq_k=problem.seq_k,
            heads=problem.heads,
            v_dim=problem.v.cols,
            packs=order.sequence_packs,
            pack_gqa_heads=order.pack_gqa_heads,
            task_rows=order.task_rows,
            tile_n=order.tile_n,
            decode_tasks=dealing.decode_tasks,
            prefill_tasks=dealing.prefill_tasks,
            wave_tasks=dealing.wave_tasks,
            most_splits=dealing.most_splits,
            invariant_steps=dealing.invariant_steps,
        )
        return Launch(self, arguments, 1 + (problem.batch if records.holes else 0))
