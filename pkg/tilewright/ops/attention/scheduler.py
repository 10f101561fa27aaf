"""How attention is cut into tasks, and their order: templates/attention/scheduler.cuh."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from tilewright.core.arguments import Address, Arguments, FastDivmod
from tilewright.core.cost import CONSTANTS
from tilewright.core.sizes import nominal_size, smallest
from tilewright.core.tile import ceil_div
from tilewright.hardware import Gpu
from tilewright.ops.attention.problem import AttentionProblem

MAX_TASKS = (1 << 31) - 1

# This many blocks that walk the same keys side by side share them in L2, even if not all the keys fit there.
FEWEST_SHARERS = 8
SAMPLED_TILES = 16


class Records(NamedTuple):
    """Where the device leaves what it has found out about the sequences: see sequences.cuh."""

    sequences: Address
    length: int
    holes: Address | None


@dataclass(frozen=True)
class SchedulerArguments(Arguments):
    tasks: int  # at most, if there are records
    sequences: Address | None
    sequence_count: int
    holes: Address | None
    heads: int
    tile_rows: int  # that a tile of queries really holds
    task_rows: int
    key_alignment: int  # of a task's first key; a power of two
    splits: FastDivmod
    sections: int  # in all, or with records of each sequence
    section_packs: FastDivmod
    row_tiles: FastDivmod  # of a pack
    packs: FastDivmod  # of a sequence
    pack_gqa_heads: FastDivmod  # query heads in a pack
    gqa_group: FastDivmod  # query heads for each KV head
    kv_read_once: bool  # unless a pack has several tiles; L2 should then evict it first


class TaskOrder(NamedTuple):
    """PackGQA puts query heads of one sequence that share a KV head into one matrix of rows, called a pack.
    Its rows are cut into tiles, and split-KV cuts each tile's keys into `splits` runs. Each run is a task."""

    problem: AttentionProblem
    task_rows: int
    tile_n: int
    pack_gqa_heads: int
    splits: int = 1

    @property
    def sequence_packs(self) -> int:
        return self.problem.heads // self.pack_gqa_heads

    @property
    def packs(self) -> int:
        return self.problem.batch * self.sequence_packs

    @property
    def rows(self) -> int:
        return self.problem.q.rows * self.pack_gqa_heads

    @property
    def row_tiles(self) -> int:
        return ceil_div(self.rows, self.task_rows)

    @property
    def tasks(self) -> int:
        """At most, for packed sequences. Each of them, and the rows at either end, may end a tile early."""
        if not self.problem.query_starts:
            return self.packs * self.row_tiles * self.splits
        by_query = self.problem.q.rows * ceil_div(self.pack_gqa_heads, self.task_rows)
        return self.sequence_packs * smallest(by_query, self.row_tiles + self.problem.batch + 1)

    @property
    def reads_kv_once(self) -> bool:
        """As in decode, where one tile holds all the queries of a KV head."""
        problem = self.problem
        if self.pack_gqa_heads < problem.gqa_group:
            return False
        if problem.query_starts:
            return True
        return problem.k.distinct(problem.kv_batches) == problem.kv_batches and self.rows <= self.task_rows

    def steps(self, row_tile: int) -> int:
        """How many tiles of keys it takes, over all its splits, if every key is valid."""
        first, last = row_tile * self.task_rows, min((row_tile + 1) * self.task_rows, self.rows) - 1
        keys = self.problem.keys_seen(first // self.pack_gqa_heads, last // self.pack_gqa_heads)
        return ceil_div(keys, self.tile_n)

    def sampled_steps(self) -> list[int]:
        """The steps of a few row tiles, spread evenly over a pack."""
        tiles = self.row_tiles
        count = min(tiles, SAMPLED_TILES if self.problem.causal else 1)
        return [self.steps((2 * index + 1) * tiles // (2 * count)) for index in range(count)]

    def section_packs(self, gpu: Gpu) -> int:
        """How many packs form a section, whose tasks are sorted by length together. A larger section lets the
        SMs end more evenly, but its K and V should fit in L2."""
        problem = self.problem
        packs, most = self.packs, gpu.sms // FEWEST_SHARERS
        if problem.is_dealt_on_device:
            packs = self.sequence_packs
        if not problem.query_starts:
            head_bytes = nominal_size(problem.k.rows) * problem.key_bytes
            kv_heads = max(int(gpu.l2_bytes * CONSTANTS[gpu.family].usable_l2) // max(head_bytes, 1), 1)
            most = max(kv_heads * problem.gqa_group // self.pack_gqa_heads, most)
        return next(size for size in range(min(most or 1, packs, gpu.sms), 0, -1) if packs % size == 0)

    def arguments(
        self, gpu: Gpu, tasks: int, records: Records | None, query_tiles: int, key_alignment: int
    ) -> SchedulerArguments:
        section_packs = self.section_packs(gpu)
        return SchedulerArguments(
            tasks=tasks,
            sequences=records and records.sequences,
            sequence_count=records.length if records else 0,
            holes=records and records.holes,
            heads=self.problem.heads,
            tile_rows=self.task_rows // query_tiles,
            task_rows=self.task_rows,
            key_alignment=key_alignment,
            splits=FastDivmod.of(self.splits),
            sections=(self.sequence_packs if records else self.packs) // section_packs,
            section_packs=FastDivmod.of(section_packs),
            row_tiles=FastDivmod.of(1 if records else self.row_tiles),
            packs=FastDivmod.of(self.sequence_packs),
            pack_gqa_heads=FastDivmod.of(self.pack_gqa_heads),
            gqa_group=FastDivmod.of(self.problem.gqa_group),
            kv_read_once=self.reads_kv_once,
        )
