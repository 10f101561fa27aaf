"""The model is held to what has been published about each GPU. None of this is a measurement of ours."""

import itertools
import math
import random

import numpy as np
import pytest

from generator import WORKLOADS
from generator.select import tuner
from tilewright import registry
from tilewright.dtypes import BFLOAT16
from tilewright.gemm.cost import persistent_cost
from tilewright.gemm.quantized.decode import QuantizedMmaSync
from tilewright.gemm.space import persistent
from tilewright.gemm.tcgen05 import Tcgen05
from tilewright.gemm.wgmma import Wgmma
from tilewright.hardware import ARCHS, GPUS
from tilewright.measure import workload
from tilewright.ops.matmul.kernel import Matmul
from tilewright.ops.matmul.samples import MatmulRow
from tilewright.runtime import library, selection

H100, SM90 = GPUS["h100"], ARCHS["sm_90a"]
B200, SM100 = GPUS["b200"], ARCHS["sm_100f"]


def problem(m, n, k):
    return MatmulRow(m=m, n=n, k=k).call().lower().problems[0]


def variant(tile_m, tile_n, stages=4, cluster=(1, 1)):
    return Matmul(SM90, Wgmma(BFLOAT16, "nt", tile_m, tile_n, 64, stages), *persistent(cluster=cluster))


def order_of(kernel, case, gpu):
    return kernel.scheduler.schedule(kernel, case, gpu).order


def test_it_climbs_the_ladder_at_4096_cubed():
    cube = problem(4096, 4096, 4096)
    wide = variant(128, 256)
    row_by_row = order_of(wide, cube, H100)._replace(band_rows=1)
    rungs = [
        variant(64, 64).cost(cube, H100),
        variant(128, 128).cost(cube, H100),
        persistent_cost(cube, H100, wide.cost_terms, row_by_row),
        wide.cost(cube, H100),
        variant(128, 256, cluster=(2, 1)).cost(cube, H100),
    ]
    teraflops = [cube.flops / rung.seconds / 1e12 for rung in rungs]
    print("modelled TFLOP/s:", *(f"{rate:.0f}" for rate in teraflops))
    assert teraflops == sorted(set(teraflops))
    assert 716 < teraflops[-1] < 830


def test_it_climbs_the_ladder_of_blackwell():
    cube = problem(4096, 4096, 4096)
    single, pair = (
        Matmul(SM100, Tcgen05(BFLOAT16, "nt", rows, 256, 64, 4), *persistent()) for rows in (128, 256)
    )
    rungs = [
        persistent_cost(cube, B200, one.cost_terms._replace(hides_epilogue=False), order_of(one, cube, B200))
        for one in (single, pair)
    ]
    teraflops = [cube.flops / rung.seconds / 1e12 for rung in (*rungs, pair.cost(cube, B200))]
    print("modelled TFLOP/s:", *(f"{rate:.0f}" for rate in teraflops))
    assert teraflops == sorted(set(teraflops))
    assert teraflops == pytest.approx([1209, 1302, 1476], rel=0.15)


@pytest.mark.parametrize("gpu", [GPUS["h100"], GPUS["b200"], GPUS["thor"]], ids=lambda gpu: gpu.name)
def test_few_rows_decode_in_registers_even_where_dram_bounds_every_kernel(gpu):
    variants = library.shipped().variants(ARCHS[gpu.target]).values()
    calls = (
        "matmul m={}",
        "gated_linear m={}",
        "grouped_matmul tokens={} top_k=8 experts=128",
        "grouped_matmul tokens={} top_k=2 experts=8",
    )
    sizes = "n=2048 k=768", "n=5760 k=2880"
    for call, rows, size, weights in itertools.product(calls, (1, 16, 32), sizes, ("int4", "fp8")):
        row = f"{call.format(rows)} {size} weights={weights} dtype=bfloat16"
        best, *_ = selection.rank(workload.parse_row(row).problems[-1], gpu, variants)
        assert isinstance(best.variant.kernel.mainloop, QuantizedMmaSync), row


def test_it_prefers_the_width_that_fills_the_wave():
    layer = problem(256, 7168, 4096)
    assert variant(128, 112, 6).cost(layer, H100).seconds < variant(128, 128, 6).cost(layer, H100).seconds


@pytest.mark.parametrize(
    "sizes", [(256, 7168, 4096), (2048, 2048, 8192), (1024, 1024, 1024), (128, 4096, 512)]
)
@pytest.mark.parametrize("cluster", [(2, 1), (1, 2)])
def test_it_avoids_multicast_for_one_wave(sizes, cluster):
    alone, paired = (variant(128, 256, cluster=one).cost(problem(*sizes), H100) for one in ((1, 1), cluster))
    assert alone.waves <= 1
    assert alone.seconds < paired.seconds


@pytest.mark.parametrize("gpu, arch", [(H100, SM90), (B200, SM100)], ids=["h100", "b200"])
def test_no_variant_beats_the_roofline(gpu, arch):
    rng = random.Random(0)
    groups = registry.spaces()["matmul"].valid_groups(arch)
    for _ in range(20):
        case = problem(*(8 * round(2 ** rng.uniform(0, 12)) for _ in range(3)))
        roofline = max(case.flops / gpu.tensor_flops, case.nbytes / gpu.dram_bandwidth)
        assert roofline < tuner.seconds_for(case, groups, gpu, {}).min() < math.inf


def held_out_ratios(folds=5):
    """For each row: the best variant chosen without that row's fold, over the best in the whole space."""
    space = registry.spaces()["matmul"]
    groups, baseline = space.valid_groups(SM90), dict.fromkeys(space.baseline(SM90), "baseline")
    problems = list(dict.fromkeys(e.problems[0] for e in workload.read([WORKLOADS / "matmul.csv"])))
    random.Random(0).shuffle(problems)
    for fold in range(folds):
        seen = [one for index, one in enumerate(problems) if index % folds != fold]
        kept = [step.group for step in tuner.select(seen, groups, baseline, H100, {}).steps]
        for one in problems[fold::folds]:
            best, shipped = (tuner.seconds_for(one, some, H100, {}).min() for some in (groups, kept))
            if best < math.inf:
                yield shipped / best


@pytest.mark.exhaustive
def test_the_kept_variants_serve_rows_that_the_tuner_never_saw():
    ratios = np.array(list(held_out_ratios()))
    mean = np.exp(np.log(ratios).mean())
    print(f"{len(ratios)} held-out rows: geometric mean {mean:.3f}, worst {ratios.max():.2f}")
    assert len(ratios) > 100
    assert mean <= 1.03
