"""With Config(batch_invariant=True), a row has the same bits however many rows the call has."""

import numpy as np
import pytest

import tilewright as tw
from tests.ops.support import put
from tilewright.core.kernel import Workspace
from tilewright.dtypes import BFLOAT16, FLOAT32
from tilewright.hardware import ARCHS, tuning_target
from tilewright.ops.matmul.samples import MatmulRow
from tilewright.runtime import library, selection

INVARIANT = tw.Config(batch_invariant=True)
# So few columns and so long a K that few rows get it split. The scales have a block for every 128 of each.
N, K, ROWS = 64, 2048, (1, 17, 150, 700)


def bits_of_last_row(call, config):
    """For each number of rows. That row has the same values each time, but lies elsewhere in its tile."""
    results = [call(slice(max(ROWS) - m, None), config).numpy()[-1] for m in ROWS]
    assert np.isfinite(results[0].astype(np.float64)).all() and results[0].any()
    return {result.tobytes() for result in results}


def inexact(rng, shape, device, dtype):
    return put(rng.standard_normal(shape), device, dtype)


@pytest.mark.every_device
@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        ("bfloat16", {"out_dtype": "float32"}),
        pytest.param("float16", {"activation": "gelu"}, marks=pytest.mark.exhaustive),
        pytest.param("float32", {"precision": "tf32"}, marks=pytest.mark.exhaustive),
        pytest.param("float32", {}, marks=pytest.mark.exhaustive),
    ],
    ids=str,
)
def test_linear(device, dtype, options):
    rng = np.random.default_rng(0)
    x, weight, bias = (inexact(rng, shape, device, dtype) for shape in ((max(ROWS), K), (N, K), N))

    def call(rows, config):
        return tw.linear(x[rows], weight, bias, config=config, **options)

    assert len(bits_of_last_row(call, INVARIANT)) == 1
    if dtype == "bfloat16":
        assert len(bits_of_last_row(call, None)) > 1, "these sizes would pass without the promise"


@pytest.mark.filterwarnings("ignore::tilewright.PerformanceWarning")
def test_rows_that_tma_cannot_read_or_write(device):
    """One row of x has any stride, so it alone needs no copy. The result's rows are ragged too."""
    rng = np.random.default_rng(0)
    x, weight = (inexact(rng, shape, device, "bfloat16") for shape in ((max(ROWS), K + 1), (N - 1, K)))

    def call(rows, config):
        return tw.linear(x[rows, :K], weight, out_dtype="float32", config=config)

    assert len(bits_of_last_row(call, INVARIANT)) == 1


def test_swapped_kernels_and_a_residual(device):
    """The result has 16 bits, as stream-K needs, and there are columns enough for many tiles."""
    rng = np.random.default_rng(0)
    shapes = (max(ROWS), 256), (520, 256), (max(ROWS), 520)
    x, weight, residual = (inexact(rng, shape, device, "bfloat16") for shape in shapes)

    def call(rows, config):
        return tw.linear(x[rows], weight, activation="silu", residual=residual[rows], config=config)

    assert len(bits_of_last_row(call, INVARIANT)) == 1


@pytest.mark.parametrize("blockwise", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
def test_scaled_matmul(device, blockwise):
    rng = np.random.default_rng(0)
    x, weight = (inexact(rng, (rows, K), device, "float8_e4m3fn") for rows in (max(ROWS), N))
    shapes = ((max(ROWS), K // 128), (K // 128, 1)) if blockwise else ((max(ROWS), 1), (1, N))
    of_x, of_weight, bias = (inexact(rng, shape, device, "float32") for shape in (*shapes, N))

    def call(rows, config):
        scales = of_x[rows], of_weight
        return tw.scaled_matmul(x[rows], weight.T, *scales, bias=bias, out_dtype="float32", config=config)

    assert len(bits_of_last_row(call, INVARIANT)) == 1


@pytest.mark.parametrize("arch", ARCHS.values(), ids=str)
@pytest.mark.parametrize(
    "cells",
    [{}, {"layout": "nn"}, {"dtype": FLOAT32}, {"dtype": FLOAT32, "precision": "tf32"}],
    ids=lambda cells: ",".join(map(str, cells.values())) or str(BFLOAT16),
)
def test_every_kernel_that_may_be_picked_sums_alike(arch, cells):
    """The emulator's MMAs all round alike, and a GPU's may not. Measurements can pick any of these."""
    gpu, variants, found = tuning_target(arch), library.shipped().variants(arch).values(), set()
    for batch, m in ((1, 1), (1, 64), (3, 64), (1, 257), (1, 4000)):
        call = MatmulRow(batch=batch, m=m, n=1280, k=8192, **cells).call()._replace(config=INVARIANT)
        (problem,) = call.lower().problems
        for choice in selection.rank(problem, gpu, variants, INVARIANT):
            kernel = choice.variant.kernel
            # The splits of K are added up by a second launch, or in a cluster.
            (launch,) = kernel.launches(problem, gpu, Workspace(0))
            assert kernel.scheduler.persistent or launch.cluster_blocks == 1
            found.add((kernel.mainloop.family, type(kernel.product), kernel.tf32 and kernel.tma))
    assert len(found) == 1


def test_an_op_that_cannot_promise_it_refuses():
    q = tw.zeros((1, 2, 8, 64), "float16")
    with pytest.raises(tw.UnsupportedError, match="batch_invariant=True, which conv2d cannot promise"):
        tw.conv2d(q, q, config=INVARIANT)
    assert not tw.add(q, q, config=INVARIANT).numpy().any()
