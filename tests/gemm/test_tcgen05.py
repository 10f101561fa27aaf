"""Blackwell's matmul loop: its length, its use of TMEM, and the designs that no default wheel ships."""

import re

import pytest

import tilewright as tw
from emulator.api import SCHEDULES
from generator.compile import compiler, sass
from generator.compile.publish import publish
from generator.compile.render import render
from generator.compile.toolchain import toolchain_for
from tests.kernels.test_variants import faults_of, one_of_each, variants_on
from tilewright import registry
from tilewright.core.kernel import Workspace
from tilewright.dtypes import BFLOAT16, FLOAT8_E4M3, FLOAT16, FLOAT32
from tilewright.gemm.fp8.products import ScaledTcgen05
from tilewright.gemm.space import cluster_split_k, persistent
from tilewright.gemm.tcgen05 import Tcgen05
from tilewright.hardware import ARCHS, GPUS
from tilewright.ops.grouped_matmul.space import grouped
from tilewright.ops.matmul.kernel import Matmul
from tilewright.ops.matmul.samples import MatmulRow
from tilewright.ops.scaled_matmul.kernel import ScaledMatmul
from tilewright.runtime import library

SM100 = ARCHS["sm_100f"]
UNSHIPPED = (
    Matmul(SM100, Tcgen05(BFLOAT16, "nt", 64, 48, 64, 2), *persistent()),
    Matmul(SM100, Tcgen05(BFLOAT16, "nt", 256, 224, 128, 3), *persistent()),
    Matmul(SM100, Tcgen05(FLOAT32, "tn", 256, 128, 32, 4), *persistent()),
    Matmul(SM100, Tcgen05(FLOAT32, "tt", 128, 64, 32, 4), *persistent()),
    Matmul(SM100, Tcgen05(FLOAT16, "nn", 32, 128, 64, 4), *cluster_split_k()),
    ScaledMatmul(SM100, Tcgen05(FLOAT8_E4M3, "nn", 256, 256, 128, 4), *persistent(ScaledTcgen05())),
    ScaledMatmul(
        SM100, Tcgen05(FLOAT8_E4M3, "tn", 128, 128, 128, 4), *persistent(ScaledTcgen05(promotes=True))
    ),
    ScaledMatmul(SM100, Tcgen05(FLOAT8_E4M3, "tt", 128, 64, 128, 4), *persistent(ScaledTcgen05())),
    ScaledMatmul(
        SM100, Tcgen05(FLOAT8_E4M3, "nt", 32, 128, 128, 4), *cluster_split_k(ScaledTcgen05(promotes=True))
    ),
    grouped(SM100, Tcgen05(FLOAT16, "nn", 128, 256, 64, 4)),
    grouped(SM100, Tcgen05(BFLOAT16, "nt", 256, 128, 64, 4)),
)


@pytest.mark.parametrize("cuda", ["13", "12"])
def test_the_loop_of_a_pair_is_short(cuda):
    """A spill would fail the build."""
    kernel = Matmul(SM100, Tcgen05(FLOAT16, "nt", 256, 256, 64, 6), *persistent())
    compiled = compiler.compile_source(kernel, render(kernel), toolchain_for(cuda))
    (loop,) = sass.mma_loops(compiled.code)
    assert [one.opcode for one in loop if one.is_mma] == ["UTCHMMA.2CTA"] * 4
    assert len(loop) <= 4 + 36


def test_a_tile_is_stored_while_the_next_is_multiplied(device, emulator):
    if device.gpu.capability != SM100.capability:
        pytest.skip("needs a B200")

    variants = library.shipped().variants_on(device)
    (pair,) = (
        variants[name] for name in variants if re.fullmatch(r"matmul_\w+_f16_nt_256x256x64_s\d_pair", name)
    )

    def loads_beside_mmas(tiles_each):
        sizes = device.gpu.sms // 2, tiles_each
        a, b = (tw.zeros((256 * tiles, 256), "float16", device.ordinal) for tiles in sizes)
        with emulator.options(schedule="late"):
            tw.linear(a, b, config=pair).numpy()
        (launch,) = (one for one in emulator.take_launches() if one.kernel.endswith("_pair"))
        return launch.tensor_memory_loads_during_mma / launch.tensor_memory_loads

    assert loads_beside_mmas(tiles_each=1) == 0
    assert loads_beside_mmas(tiles_each=4) >= 1 / 4


@pytest.mark.every_device
def test_each_template_on_thor(device):
    if device.gpu.capability != ARCHS["sm_110f"].capability:
        pytest.skip("test_variants.py has the others")
    ours = [
        variant for variant in variants_on(device) if variant.kernel.template.startswith("matmul/tcgen05")
    ]
    assert faults_of(one_of_each(ours, lambda kernel: kernel.template), device, SCHEDULES[0]) == {}


@pytest.mark.exhaustive
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_the_designs_that_another_workload_may_ship(device, schedule, tmp_path):
    if not SM100.runs_on(device.gpu.capability):
        pytest.skip("needs sm_100f")
    tools = toolchain_for("13")
    publish(tmp_path / "cubins", compiler.compile_all(UNSHIPPED, tools), tools)
    variants = library.Library(tmp_path / "cubins").variants_on(device)
    assert faults_of(list(variants.values()), device, schedule) == {}


@pytest.mark.parametrize("gpu, arch, blocks", [("b200", "sm_100f", 8), ("thor", "sm_110f", 4)])
def test_a_split_fits_the_smallest_gpc(gpu, arch, blocks):
    (problem,) = MatmulRow(m=1, n=64, k=65536).call().lower().problems
    kernel = Matmul(ARCHS[arch], Tcgen05(BFLOAT16, "nt", 16, 64, 128, 5), *cluster_split_k())
    (launch,) = kernel.launches(problem, GPUS[gpu], Workspace(0))
    assert launch.cluster_blocks == blocks


def test_a_block_that_waits_for_its_cluster_cannot_starve_another_of_tmem():
    greedy = ScaledMatmul(
        SM100, Tcgen05(FLOAT8_E4M3, "nt", 64, 128, 128, 2), *cluster_split_k(ScaledTcgen05(promotes=True))
    )
    (violation,) = greedy.violations()
    assert "share of TMEM" in violation
    for op in ("matmul", "scaled_matmul"):
        for kernel, *_ in registry.spaces()[op].valid_groups(SM100):
            if not kernel.scheduler.persistent and isinstance(kernel.mainloop, Tcgen05):
                columns = kernel.mainloop.tmem_columns(kernel)
                assert SM100.shared_bytes // kernel.shared_bytes * columns <= 512, kernel.name
