"""What attention issues, reads and reserves: counted by the emulator, or in the disassembly."""

import itertools

import numpy as np
import pytest

import tilewright as tw
from generator.compile import compiler, sass
from generator.compile.toolchain import toolchain_for
from tests.ops.attention.plain_attention import visible
from tests.ops.support import put
from tests.ops.test_workload import ENTRIES, busiest_over_mean, is_decode, launch_rows
from tilewright.core.kernel import Workspace
from tilewright.dtypes import BFLOAT16, FLOAT16
from tilewright.hardware import GPUS, arch_named
from tilewright.ops.attention.tma import TmaAttention
from tilewright.ops.attention.wgmma import WgmmaAttention
from tilewright.runtime import library, selection

ROWS = {place: entry for place, entry in ENTRIES.items() if entry.op == "attention"}
TUNED_GPUS = ("h100", "a100", "l40s", "b200", "thor", "rtx5090")


def count_flops(device, emulator, seq_q, seq_k, **options):
    """Those issued by the kernel for prefill, and that kernel."""
    q, k = (tw.zeros((length, 128), "float16", device.ordinal) for length in (seq_q, seq_k))
    bounds = {
        name: put([value], device, "int32") for name, value in options.items() if name.startswith("kv_")
    }
    rows = 256 if library.shipped().arch_for(device.gpu).family == "tcgen05" else 128
    with emulator.options(checks="off"):
        tw.attention(q, k, k, config=tw.Config(tile_m=rows), **options | bounds)
    launch = emulator.take_launches()[0]
    return launch.tensor_flops, library.shipped().variants_on(device)[launch.kernel].kernel


@pytest.mark.parametrize(
    "seq_q, seq_k, options",
    [
        (512, 512, {"causal": True}),
        (500, 130, {"causal": "bottom_right"}),
        (300, 700, {"causal": "bottom_right", "window": 100}),
        (600, 200, {"causal": "top_left", "window": 33}),
        (200, 2000, {"kv_start": 1000, "kv_end": 1250}),
    ],
)
def test_no_fully_masked_tile_is_issued(device, emulator, seq_q, seq_k, options):
    flops, kernel = count_flops(device, emulator, seq_q, seq_k, **options)
    seen = visible(seq_q, seq_k, **options).reshape(seq_q, seq_k)
    keys_by_row_tile = (
        seen[row : row + kernel.tile_m].any(axis=0).sum() for row in range(0, seq_q, kernel.tile_m)
    )
    assert flops == kernel.step_flops * sum(-(-keys // kernel.tile_n) for keys in keys_by_row_tile)


def test_windowed_flops_grow_linearly(device, emulator):
    flops = [
        count_flops(device, emulator, length, length, causal=True, window=128)[0]
        for length in (512, 1024, 2048)
    ]
    assert flops[2] - flops[1] == 2 * (flops[1] - flops[0]) > 0


def planned(problem, gpu):
    shipped, workspace = library.shipped(), Workspace(0)
    best = selection.rank(problem, gpu, shipped.variants(shipped.arch_for(gpu)).values())[0]
    return best.variant.kernel.launches(problem, gpu, workspace), workspace.nbytes


@pytest.mark.parametrize("gpu", TUNED_GPUS)
def test_workspace_is_at_most_twice_the_operands(gpu):
    for entry in ROWS.values():
        assert planned(entry.problems[0], GPUS[gpu])[1] <= entry.problems[0].nbytes * 2, entry


@pytest.mark.parametrize("gpu", TUNED_GPUS)
def test_keys_are_evicted_first_in_decode_and_kept_in_prefill(gpu):
    for entry in (
        entry for entry in ROWS.values() if not (1 < entry.row.seq_q <= 256 or entry.row.is_varlen)
    ):
        (launch, *_), _ = planned(entry.problems[0], GPUS[gpu])
        assert launch.arguments.scheduler.kv_read_once == (entry.row.seq_q == 1), entry


def long_decodes():
    for gpu, (place, entry) in itertools.product(TUNED_GPUS, ROWS.items()):
        if entry.row.seq_q == 1 and 30e6 < entry.problems[0].nbytes < 150e6:
            is_quick = gpu in ("h100", "a100") and entry.row.batch == 1 and entry.row.seq_k == 8192
            name = f"{gpu},{entry.row}".replace(" ", ",")
            yield pytest.param(gpu, place, id=name, marks=[] if is_quick else [pytest.mark.exhaustive])


@pytest.mark.parametrize("gpu, place", list(long_decodes()))
def test_decode_reads_the_cache_once_and_evenly(gpu, place):
    (launched,) = launch_rows(gpu, place, checks="off")
    row, by_block = ROWS[place].row, launched["bytes_by_block"]
    vector_bytes = row.head_dim * row.dtype.size
    cache = 2 * row.batch * row.heads_kv * row.seq_k * vector_bytes
    # Beyond the cache, a block reads only its group's queries.
    assert sum(by_block) - cache == len(by_block) * row.heads_q // row.heads_kv * vector_bytes
    ratio = busiest_over_mean(by_block, GPUS[gpu].sms)
    print(f"busiest SM over the mean: {ratio:.3f}")
    assert ratio <= 1.15


@pytest.mark.parametrize("gpu", ["b200", "thor"])
def test_prefill_plans_on_tcgen05_and_decode_does_not(gpu):
    for entry in ROWS.values():
        launches, _ = planned(entry.problems[0], GPUS[gpu])
        family = "mma_sync" if is_decode(entry.row) else "tcgen05"
        assert launches[entry.row.is_varlen].kernel.template == f"attention/{family}.cu.j2", entry


@pytest.mark.parametrize("gpu", [GPUS["h100"], GPUS["b200"]], ids=lambda gpu: gpu.name)
def test_the_persistent_order_ends_evenly(gpu):
    """Modelled in steps, with tasks dealt as scheduler.cuh deals them, where keys are not split."""
    for entry in ROWS.values():
        problem = entry.problems[0]
        if problem.causal and not problem.window and problem.q.rows >= 2048 and not problem.query_starts:
            ((kernel, arguments, blocks, _), *combine), _ = planned(problem, gpu)
            if combine or not isinstance(kernel, TmaAttention):
                continue
            order, index = kernel.unsplit(problem), np.arange(arguments.scheduler.tasks)
            by_rank = np.array([order.steps(tile) for tile in reversed(range(order.row_tiles))])
            section, rank = divmod(index // arguments.scheduler.section_packs.value, order.row_tiles)
            steps = np.where((arguments.scheduler.sections - section) % 2, by_rank[rank], by_rank[::-1][rank])
            wave, place = divmod(index, blocks)
            loads = np.bincount(np.where(wave % 2, blocks - 1 - place, place), steps)
            print(f"{entry}: busiest SM over the mean: {loads.max() / loads.mean():.3f}")
            assert loads.max() <= 1.07 * loads.mean(), entry


@pytest.mark.parametrize("dtype", [BFLOAT16, FLOAT16], ids=str)
@pytest.mark.parametrize("cuda", ["13", pytest.param("12", marks=pytest.mark.exhaustive)])
def test_hoppers_unmasked_loop_is_short_and_hides_its_exponentials(cuda, dtype):
    """Spills and serialised wgmma would fail the build."""
    kernel = WgmmaAttention(arch_named("sm_90a"), 128, 128, dtype, head_dim=128, stages=3)
    (code,) = (
        one.code for one in compiler.compile_all([kernel], toolchain_for(cuda)) if one.kernel == kernel
    )
    loop = min(sass.mma_loops(code), key=len)
    print(f"{len(loop)} instructions")
    assert sum(instruction.is_mma for instruction in loop) == 16 and len(loop) <= 480

    issued = max(index for index, instruction in enumerate(loop) if instruction.is_mma)
    _, awaited = (
        index for index, instruction in enumerate(loop) if instruction.opcode.startswith("WARPGROUP.DEPBAR")
    )
    exponentials = [index for index, instruction in enumerate(loop) if instruction.opcode == "MUFU.EX2"]
    assert len(exponentials) == 66 and issued < min(exponentials) and max(exponentials) < awaited


def shortest_lap(code, start):
    """The fewest instructions from one back to itself. The branches that it skips are for caps and holes."""
    reached, front = set(), {start}
    for length in itertools.count(1):
        front = {after for index in front for after in sass.successors(code, index)} - reached
        if start in front:
            return length
        assert front
        reached |= front


@pytest.mark.parametrize("dtype", [BFLOAT16, FLOAT16], ids=str)
def test_hoppers_masked_step_is_short_and_its_result_leaves_by_tma(dtype):
    kernel = WgmmaAttention(arch_named("sm_90a"), 128, 128, dtype, head_dim=128, stages=3)
    (code,) = (
        one.code for one in compiler.compile_all([kernel], toolchain_for("13")) if one.kernel == kernel
    )
    waits = (index for index, one in enumerate(code) if one.opcode.startswith("WARPGROUP.DEPBAR"))
    unmasked, masked = sorted(
        shortest_lap(code, index) for index in waits if code[index].operands.endswith("0x1")
    )
    print(f"{unmasked} instructions, and {masked} with the mask")
    assert unmasked + 64 < masked <= 620
    assert any(one.opcode.startswith("UTMASTG") for one in code)
