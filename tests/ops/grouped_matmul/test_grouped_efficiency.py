"""What the grouped matmul reads and multiplies, by the emulator's counters, and its main loop."""

import dataclasses

import numpy as np
import pytest

import tilewright as tw
from generator import WORKLOADS
from generator.compile import compiler, sass
from generator.compile.toolchain import toolchain_for
from tests.ops.grouped_matmul.grouped_support import ROUTERS, draw_ids, matmul_variants
from tests.ops.support import ones, put
from tilewright.hardware import tuning_target
from tilewright.measure import workload
from tilewright.ops.matmul.kernel import Matmul
from tilewright.runtime import library, selection

ENTRIES = workload.read([WORKLOADS / "grouped_matmul.csv"])
N = 256  # whole tiles of every variant


def pick_for(entry, device):
    """What the row gets at full size, on a whole GPU."""
    gpu = tuning_target(library.shipped().arch_for(device.gpu))
    return selection.rank(entry.problems[0], gpu, matmul_variants(device, "bfloat16"))[0].variant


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
    distinct = {dataclasses.replace(one.row, n=N, k=N): one for one in ENTRIES if "decode" in one.name}
    for entry in (entry for entry in ENTRIES if "decode" in entry.name):
        quick = entry in distinct.values() and entry.row.tokens * entry.row.top_k <= 256
        yield pytest.param(
            entry, id=str(entry.row).replace(" ", ","), marks=[pytest.mark.exhaustive] * (not quick)
        )


@pytest.mark.parametrize("entry", list(decode_entries()))
def test_decode_reads_each_active_experts_weights_once(emulator, device, entry):
    """Reads of the routing do not grow with K. What does is x, once for each column of tiles, and weights."""
    row, variant = entry.row, pick_for(entry, device)
    ids = np.random.default_rng(0).random((row.tokens, row.experts)).argsort()[:, : row.top_k]
    shallow, deep = (
        counted(emulator, device, variant, ids, row.experts, k).global_bytes_read for k in (8, 16)
    )
    rows_read = (deep - shallow) / (8 * 2)
    assert rows_read - ids.size * N / variant.kernel.tile_n == len(np.unique(ids)) * N


@pytest.mark.parametrize("router", ROUTERS)
def test_an_expert_wastes_less_than_a_tile_of_rows_and_an_empty_one_none(emulator, device, router):
    ids, experts = draw_ids(np.random.default_rng(0), router, 300, 6) * 2, 12
    ids = np.where(abs(ids) > 2**30, -1, ids)
    counts = [np.count_nonzero(ids == expert) for expert in range(experts)]
    for variant in matmul_variants(device, "bfloat16"):
        tile_m, k = variant.kernel.tile_m, variant.kernel.tile_k
        rows_multiplied = counted(emulator, device, variant, ids, experts, k).tensor_flops / (2 * N * k)
        assert rows_multiplied == sum(-(-count // tile_m) * tile_m for count in counts), variant


def test_tma_loads_the_sorted_rows_of_a_short_tile_sixteen_at_a_time(emulator, device):
    """The weights' map is the same either way, so the one that x adds shows in what is read: whole boxes."""
    kernels = {one: one.kernel for one in matmul_variants(device, "float16")}
    short = [one for one, kernel in kernels.items() if kernel.tma and kernel.tile_m == 64]
    if not short:
        pytest.skip("only Hopper's and Blackwell's kernels load by TMA")
    variant = next(one for one in short if one.kernel.layout == "nt")
    x, weights = ones((256, 64), device), ones((1, 64, 64), device)
    reads = []
    for rows in (1, 16, 17, 64):
        tw.grouped_matmul(x, weights, offsets=put([rows], device, "int32"), config=variant)
        (launch,) = emulator.take_launches()
        reads.append(launch.global_bytes_read)
    assert [(nbytes - reads[0]) / (16 * 64 * 2) for nbytes in reads] == [0, 0, 1, 3]


@pytest.mark.parametrize("dtype", ["bfloat16", pytest.param("float16", marks=pytest.mark.exhaustive)])
def test_the_main_loop_is_within_eight_instructions_of_the_dense_one(device, dtype):
    for kernel in (one.kernel for one in matmul_variants(device, dtype) if one.kernel.async_copy):
        # The dense epilogue's larger buffers may leave room for one stage less.
        twin = Matmul(kernel.arch, *kernel.dense.parts)
        twin = twin.resized(stages=twin.stages - any(twin.violations()))
        compiled = {one.kernel: one for one in compiler.compile_all([kernel, twin], toolchain_for("13"))}
        grouped, dense = (sass.main_loop(compiled[one].code) for one in (kernel, twin))
        print(f"{kernel.name}: {grouped}; dense: {dense}")
        assert grouped.mma == dense.mma and grouped.other <= dense.other + 8, kernel.name
