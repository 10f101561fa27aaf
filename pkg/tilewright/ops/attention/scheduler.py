"""How attention is cut into tasks, and their order: templates/attention/task.cuh."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from tilewright.core.arguments import Arguments, FastDivmod
from tilewright.core.cost import CONSTANTS
from tilewright.core.sizes import nominal_size
from tilewright.core.tile import ceil_div
from tilewright.hardware import Gpu
from tilewright.ops.attention.problem import AttentionProblem

MAX_TASKS = (1 << 31) - 1

# This many blocks that walk the same keys side by side share them in L2, even if not all the keys fit there.
FEWEST_SHARERS = 8
SAMPLED_TILES = 16


@dataclass(frozen=True)
class SchedulerArguments(Arguments):
    tasks: int
    splits: FastDivmod
    sections: int
    section_packs: FastDivmod
    row_tiles: FastDivmod  # of a pack
    packs: FastDivmod  # of a sequence
    pack_gqa_heads: FastDivmod  # query heads in a pack
    gqa_group: FastDivmod  # query heads for each KV head
    kv_read_once: bool  # so L2 should evict it first


class TaskOrder(NamedTuple):
    """PackGQA puts query heads of one sequence that share a KV head into one matrix of rows, called a pack.
    Its rows are cut into tiles, and split-KV cuts each tile's keys into `splits` runs. Each run is a task."""

    problem: AttentionProblem
    tile_m: int
    tile_n: int
    pack_gqa_heads: int
    splits: int = 1

    @property
    def packs(self) -> int:
        return self.problem.batch * self.problem.heads // self.pack_gqa_heads

    @property
    def rows(self) -> int:
        return self.problem.q.rows * self.pack_gqa_heads

    @property
    def row_tiles(self) -> int:
        return ceil_div(self.rows, self.tile_m)

    @property
    def tasks(self) -> int:
        return self.packs * self.row_tiles * self.splits

    @property
    def reads_kv_once(self) -> bool:
        """As in decode, where one tile holds all the queries of a KV head."""
        problem = self.problem
        batches = (problem.kv_heads, problem.batch)
        is_shared = problem.k.distinct(batches) != batches or self.pack_gqa_heads < problem.gqa_group
        return not is_shared and self.rows <= self.tile_m

    def steps(self, row_tile: int) -> int:
        """How many tiles of keys it takes, over all its splits, if every key is valid."""
        first, last = row_tile * self.tile_m, min((row_tile + 1) * self.tile_m, self.rows) - 1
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
        head_bytes = nominal_size(problem.k.rows) * (problem.k.cols + problem.v.cols) * problem.k.dtype.size
        kv_heads = max(int(gpu.l2_bytes * CONSTANTS[gpu.family].usable_l2) // max(head_bytes, 1), 1)
        most = max(kv_heads * problem.gqa_group // self.pack_gqa_heads, gpu.sms // FEWEST_SHARERS)
        return next(size for size in range(min(most, self.packs, gpu.sms), 0, -1) if self.packs % size == 0)

    def arguments(self, gpu: Gpu) -> SchedulerArguments:
        section_packs = self.section_packs(gpu)
        return SchedulerArguments(
            tasks=self.tasks,
            splits=FastDivmod.of(self.splits),
            sections=self.packs // section_packs,
            section_packs=FastDivmod.of(section_packs),
            row_tiles=FastDivmod.of(self.row_tiles),
            packs=FastDivmod.of(self.problem.heads // self.pack_gqa_heads),
            pack_gqa_heads=FastDivmod.of(self.pack_gqa_heads),
            gqa_group=FastDivmod.of(self.problem.gqa_group),
            kv_read_once=self.reads_kv_once,
        )
