"""What the mma.sync kernels promise beyond their cases."""

import numpy as np
import pytest

import tilewright as tw
from generator import WORKLOADS
from tests.ops.support import get, put, small_integers
from tilewright import registry
from tilewright.hardware import ARCHS, GPUS
from tilewright.measure import workload
from tilewright.runtime import library, selection


@pytest.mark.parametrize("arch", ARCHS.values(), ids=str)
def test_every_baseline_can_be_built(arch):
    kernels = [
        kernel for space in registry.spaces().values() for group in space.baseline(arch) for kernel in group
    ]
    assert {kernel.name: why for kernel in kernels for why in kernel.violations()} == {}


@pytest.mark.parametrize("name", ["rtx3090", "rtx4090"])
def test_a_gpu_that_its_architecture_was_not_tuned_for_still_gets_pipelined_kernels(name):
    """An RTX 3090 runs the A100's cubins, with 99 KiB of shared memory for their 163."""
    gpu, shipped = GPUS[name], library.shipped()
    variants = shipped.variants(shipped.arch_for(gpu)).values()
    entries = [entry for entry in workload.read([WORKLOADS]) if entry.op in ("matmul", "scaled_matmul")]
    chosen = {str(entry): selection.rank(entry.problems[0], gpu, variants)[0].variant for entry in entries}
    assert len(chosen) > 100
    assert [row for row, variant in chosen.items() if not variant.kernel.async_copy] == []


@pytest.mark.also_on_rtx
def test_a_split_sum_is_finished_once_after_its_parts_are_added(device):
    rng = np.random.default_rng(0)
    a, b, bias = small_integers(rng, (2, 3, 2050)), small_integers(rng, (2, 2050, 7)), np.arange(7.0)
    arrays = {"a": put(a, device), "b": put(b, device), "bias": put(bias, device)}
    out = tw.empty((7, 3, 2), "float32", device.ordinal).transpose(2, 1, 0)
    options = {"activation": "relu", "out_dtype": "float32", "config": tw.Config(async_copy=False)}
    plan = tw.plan(tw.matmul, **arrays, **options, out=out)
    assert len(plan.kernels) == 2
    assert plan.workspace_bytes > 0

    plan(**arrays, out=out)
    np.testing.assert_array_equal(get(out), np.maximum(a @ b + bias, 0))
