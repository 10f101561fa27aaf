"""The swapped persistent kernels: each width and each cut of the last wave, and the model's count of work."""

import heapq
import itertools
import random

import numpy as np
import pytest

import tilewright as tw
from emulator.api import SCHEDULES
from tests.kernels.test_variants import variants_on
from tests.ops.support import get, put, rounded, small_integers
from tilewright.core.kernel import Cost
from tilewright.dtypes import BFLOAT16
from tilewright.gemm.raster import RasterOrder
from tilewright.gemm.schedulers import ClusterSplitK, Raster
from tilewright.gemm.stream_k import Cut, Plan, StreamK
from tilewright.ops.matmul.kernel import Matmul
from tilewright.ops.matmul.samples import MatmulRow


def variants_with(scheduler, device):
    """Those of bfloat16 linear layers, smallest first."""
    if device.gpu.family == "sync":
        pytest.skip("needs wgmma or tcgen05")
    found = [
        variant
        for variant in variants_on(device)
        if type(kernel := variant.kernel) is Matmul and type(kernel.scheduler) is scheduler
        if (kernel.dtype, kernel.layout, kernel.mainloop.family) == (BFLOAT16, "nt", device.gpu.family)
        if not kernel.loader.decodes
    ]
    return sorted(
        found, key=lambda variant: (variant.kernel.tile_m * variant.kernel.tile_n, variant.kernel.name)
    )


def check_following(monkeypatch, variant, device, width, tiles, slots, cut=None, fused=False):
    """On a grid of `slots` clusters, whatever the GPU has. The last tile is ragged on all three sides."""
    kernel, rng = variant.kernel, np.random.default_rng(width)
    k_blocks = cut.splits * cut.k_blocks_per_split + cut.short_k_blocks if cut else 2
    batch, rows, cols = tiles
    m, n, k = rows * width - 3, cols * kernel.tile_n - 8, k_blocks * kernel.tile_k - 8
    order = RasterOrder.over(batch, m, n, width, kernel.tile_n, slots)
    monkeypatch.setattr(StreamK, "plan", lambda *_: Plan(Cost(1, 1, ""), order, cut or Cut()))

    x, weight, bias = (small_integers(rng, shape) for shape in ((batch, m, k), (batch, n, k), n))
    a, b = put(x, device, "bfloat16"), put(weight, device, "bfloat16").transpose(0, 2, 1)
    expected, arrays, options = x @ weight.transpose(0, 2, 1), {}, {}
    if fused:
        residual = small_integers(rng, expected.shape)
        expected = np.maximum(expected + bias, 0) + residual
        out = put(residual, device)
        arrays = {"bias": put(bias, device), "residual": out, "out": out}
        options = {"activation": "relu", "out_dtype": "float16"}
    plan = tw.plan(tw.matmul, a, b, config=variant, **arrays, **options)
    assert len(plan.kernels) == (2 if cut else 1)
    assert np.array_equal(get(plan(a, b, **arrays)), rounded(expected, "float16" if fused else "bfloat16"))


@pytest.mark.parametrize("every_variant", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
def test_each_width(device, monkeypatch, every_variant):
    variants = variants_with(StreamK, device)
    # A wgmma's tile may end in half a step of the epilogue.
    ragged = [variant for variant in variants if variant.kernel.tile_m % 32]
    for variant in variants if every_variant else [variants[-1], *ragged[:1]]:
        for width, fused in itertools.product(variant.kernel.mainloop.widths, (False, True)):
            check_following(monkeypatch, variant, device, width, (1, 2, 1), slots=1, fused=fused)


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize(
    ("tiles", "slots", "cut"),
    [
        pytest.param((1, 1, 1), 6, Cut(1, 5, 2), id="one tile"),
        pytest.param((2, 2, 2), 5, Cut(3, 1, 5, 2, 2), id="a whole wave, then helpers"),
        pytest.param((1, 2, 1), 5, Cut(2, 2, 3, 1, 1), id="splits and a helper"),
    ],
)
def test_each_cut(device, emulator, monkeypatch, schedule, tiles, slots, cut):
    variant = variants_with(StreamK, device)[-1]
    with emulator.options(schedule=schedule):
        width = variant.kernel.mainloop.widths[-3:][0]
        check_following(monkeypatch, variant, device, width, tiles, slots, cut, fused=cut.splits == 1)


def test_a_cut_covers_k_and_fits_the_grid():
    rng, helped = random.Random(0), 0
    for _ in range(2000):
        clusters, k_blocks = rng.randint(2, 148), rng.randint(1, 500)
        for cut in Cut.choices(rng.randint(1, clusters - 1), clusters, k_blocks):
            lengths = [
                min(cut.k_blocks_per_split, k_blocks - split * cut.k_blocks_per_split)
                for split in range(cut.pieces // cut.tiles)
            ]
            assert min(lengths) > 0 and sum(lengths) == k_blocks
            assert cut.tiles * cut.splits + cut.helpers <= clusters
            assert cut.last_wave.pieces * cut.short_k_blocks <= cut.k_blocks_per_split < k_blocks
            helped += cut.helpers > 0
    assert helped > 500


@pytest.mark.parametrize("scheduler", [StreamK, Raster, ClusterSplitK], ids=lambda kind: kind.__name__)
def test_the_model_counts_the_busiest_sms_work(device, emulator, scheduler):
    variant, gpu, grids = variants_with(scheduler, device)[-1], device.gpu, set()
    kernel = variant.kernel
    for m, n, k in ((16, 64, 4096), (129, 120, 4096), (257, 520, 256), (200, 760, 2048)):
        x, weight = (tw.zeros((rows, k), "bfloat16", device.ordinal) for rows in (m, n))
        emulator.take_launches()
        with emulator.options(checks="off"):
            tw.linear(x, weight, config=variant).numpy()
        launch, *others = emulator.take_launches()
        # Blocks start in order, each on the SM that has had least to do.
        sms = [0] * gpu.sms
        for flops in launch.tensor_flops_by_block:
            heapq.heapreplace(sms, sms[0] + flops)
        (problem,) = MatmulRow(m=m, n=n, k=k).call().lower().problems
        assert kernel.scheduler.busiest_flops(kernel, problem, gpu) == max(sms)
        grids.add((len(others), launch.cluster[0]))
    assert scheduler is Raster or len(grids) > 1, "K was split for all of them, or for none"
