"""What the grouped matmul reads and multiplies, by the emulator's counters, and its main loop."""

from dataclasses import replace

import numpy as np
import pytest

import tilewright as tw
from benchmarks.host.experts import launches_of
from generator import WORKLOADS
from generator.compile import compiler, sass
from generator.compile.toolchain import toolchain_for
from tests.ops.grouped_matmul.grouped_support import ROUTERS, draw_ids, matmul_variants, tma_variants
from tests.ops.support import ones, put
from tilewright.core.tile import round_up
from tilewright.gemm.space import cluster_split_k, persistent
from tilewright.hardware import GPUS, tuning_target
from tilewright.measure import workload
from tilewright.ops.grouped_matmul.cost import rows_multiplied, tile_heights
from tilewright.ops.grouped_matmul.samples import GroupedMatmulRow
from tilewright.ops.matmul.kernel import Matmul
from tilewright.runtime import library, selection

ENTRIES = workload.read([WORKLOADS / "grouped_matmul.csv"])
N = 256  # whole tiles of every variant


def pick_for(problem, device):
    """What it gets on a whole GPU."""
    gpu = tuning_target(library.shipped().arch_for(device.gpu))
    return selection.rank(problem, gpu, matmul_variants(device, "bfloat16"))[0].variant


def counted(emulator, device, variant, ids, experts, k):
    x, weights = (
        ones((len(ids), k), device, "bfloat16"),
        tw.empty((experts, N, k), "bfloat16", device.ordinal),
    )
    if variant.kernel.layout == "nn":
        weights = tw.empty((experts, k, N), "bfloat16", device.ordinal).transpose(0, 2, 1)
    with emulator.options(checks="off"):
        tw.grouped_matmul(x, weights, put(ids, device, "int32"), config=variant)
    return emulator.take_launches()[-1]


def decode_entries():
    distinct = {replace(one.row, n=N, k=N): one for one in ENTRIES if "decode" in one.name}
    for entry in (entry for entry in ENTRIES if "decode" in entry.name):
        quick = entry in distinct.values() and entry.row.tokens * entry.row.top_k <= 256
        yield pytest.param(
            entry, id=str(entry.row).replace(" ", ","), marks=[pytest.mark.exhaustive] * (not quick)
        )


@pytest.mark.parametrize("entry", list(decode_entries()))
def test_decode_reads_each_active_experts_weights_once(emulator, device, entry):
    """Reads of the routing do not grow with K. What does is x, once for each column of tiles, and weights."""
    row, variant = entry.row, pick_for(entry.problems[0], device)
    ids = np.random.default_rng(0).random((row.tokens, row.experts)).argsort()[:, : row.top_k]
    shallow, deep = (
        counted(emulator, device, variant, ids, row.experts, k).global_bytes_read for k in (8, 16)
    )
    rows_read = (deep - shallow) / (8 * 2)
    assert rows_read - ids.size * N / variant.kernel.tile_n == len(np.unique(ids)) * N


def rows_multiplied_by_block(emulator, device, variant, ids, experts):
    """As a share of the rows that span all the columns."""
    k = variant.kernel.tile_k
    return np.array(counted(emulator, device, variant, ids, experts, k).tensor_flops_by_block) / (2 * N * k)


@pytest.mark.parametrize("router", ROUTERS)
def test_an_expert_wastes_less_than_a_step_of_rows_and_an_empty_one_none(emulator, device, router):
    ids, experts = draw_ids(np.random.default_rng(0), router, 300, 6) * 2, 12
    ids = np.where(abs(ids) > 2**30, -1, ids)
    counts = [np.count_nonzero(ids == expert) for expert in range(experts)]
    for variant in matmul_variants(device, "bfloat16"):
        loop = variant.kernel.mainloop
        step = {"tcgen05": 16, "wgmma": min(loop.tile_m, 64)}.get(loop.family, loop.tile_m)
        rows = rows_multiplied_by_block(emulator, device, variant, ids, experts)
        assert rows.sum() == sum(round_up(count, step) for count in counts), variant


def test_each_block_multiplies_the_rows_that_the_model_gives_its_tile(emulator, device):
    """An expert has one tile and a little more. Blocks take the tiles in turn, down the columns."""
    for variant in (one for one in matmul_variants(device, "bfloat16") if one.kernel.layout == "nt"):
        kernel, loop = variant.kernel, variant.kernel.mainloop
        ids = np.zeros(loop.tile_m + 3)
        rows = rows_multiplied_by_block(emulator, device, variant, ids, 1)
        heights = tile_heights(len(ids), loop.tile_m, kernel.row_step, evenly=loop.swapped)
        tiles = [height for height, count in heights for _ in range(count)] * (N // loop.tile_n)
        clusters = len(rows) // loop.cta_group
        share = loop.tile_n / loop.cta_group / N
        expected = [sum(tiles[cluster::clusters]) * share for cluster in range(clusters)]
        assert list(rows) == list(np.repeat(expected, loop.cta_group)), variant


@pytest.mark.parametrize("mean_rows", [3, 70])
def test_the_model_expects_the_rows_that_a_uniform_router_has_multiplied(emulator, device, mean_rows):
    row = GroupedMatmulRow(tokens=48 * mean_rows, experts=48, n=N, k=64)
    (problem,) = row.call().lower().problems
    variant = pick_for(replace(row, n=4096, k=4096).call().lower().problems[0], device)
    ids = np.random.default_rng(0).integers(row.experts, size=row.tokens)
    rows = rows_multiplied_by_block(emulator, device, variant, ids, row.experts)
    assert rows.sum() == pytest.approx(rows_multiplied(variant.kernel, problem), rel=0.06)


@pytest.mark.parametrize("gpu", ["h100", "b200"])
def test_one_token_of_deepseek_is_three_launches_that_each_matmul_spreads_over_120_sms(gpu):
    call = GroupedMatmulRow(tokens=1, top_k=8, experts=256, n=512, k=7168, form="moe").call()
    first, second, _ = launches_of(call, GPUS[gpu])
    assert 120 <= first.blocks <= GPUS[gpu].sms and first.cluster_blocks == 2
    assert second.blocks >= 120
    ahead = first.arguments.scheduler.next_weights
    assert ahead.share_bytes >= 64 * 1024 and ahead.shares.value * 8 == first.blocks
    assert first.arguments.loader.read_once and second.arguments.loader.read_once


def test_weights_that_several_tiles_read_are_not_evicted_first():
    call = GroupedMatmulRow(tokens=4096, top_k=2, experts=8, n=512, k=512, form="moe").call()
    _, _, *matmuls, _ = launches_of(call, GPUS["h100"])
    assert [(one.arguments.loader.read_once, one.arguments.scheduler.next_weights) for one in matmuls] == [
        (False, None)
    ] * 2


def test_tma_loads_only_the_boxes_that_hold_an_experts_sorted_rows(emulator, device):
    """The weights' map is the same either way, so the one that x adds shows in what is read: whole boxes."""
    variant = next(one for one in tma_variants(device, "nt") if one.kernel.tile_m in (64, 128))
    box = {64: 16, 128: 64}[variant.kernel.tile_m]
    x, weights = ones((256, 64), device), ones((1, 64, 64), device)
    reads = []
    for rows in (1, box, box + 1, 2 * box):
        tw.grouped_matmul(x, weights, offsets=put([rows], device, "int32"), config=variant)
        (launch,) = emulator.take_launches()
        reads.append(launch.global_bytes_read)
    assert [(nbytes - reads[0]) / (box * 64 * 2) for nbytes in reads] == [0, 0, 1, 1]


def dense_twin(kernel):
    """With the same MMAs. The dense epilogue's larger buffers may leave room for one stage less."""
    loop, policies = kernel.mainloop, persistent() if kernel.tma else kernel.dense.policies
    if kernel.scheduler.may_split:
        policies = cluster_split_k()
    elif loop.swapped:
        layout = {"nt": "nt", "nn": "tt"}[loop.layout]
        loop = replace(loop, tile_m=loop.tile_n, tile_n=loop.tile_m, layout=layout, swap=False)
    twin = Matmul(kernel.arch, loop, *policies)
    return twin.resized(stages=twin.stages - any(twin.violations()))


@pytest.mark.exhaustive
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_the_main_loop_is_within_eight_instructions_of_the_dense_one(device, dtype):
    for kernel in (one.kernel for one in matmul_variants(device, dtype) if one.kernel.async_copy):
        twin = dense_twin(kernel)
        compiled = {one.kernel: one for one in compiler.compile_all([kernel, twin], toolchain_for("13"))}
        grouped, dense = (sass.main_loop(compiled[one].code) for one in (kernel, twin))
        print(f"{kernel.name}: {grouped}; dense: {dense}")
        assert grouped.mma == dense.mma and grouped.other <= dense.other + 8, kernel.name
