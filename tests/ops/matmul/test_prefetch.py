"""Decode asks L2 for its first weights while the previous kernel ends, and has it evict them first."""

import pytest

import tilewright as tw
from tilewright.core.kernel import Workspace
from tilewright.hardware import GPUS, KIB
from tilewright.ops.matmul.samples import MatmulRow
from tilewright.runtime import library, selection

# A block's part of them is over 64 KiB, however K is split.
N, K = 256, 8192


def prefetched(emulator, device, dtype, m, k=K, transposed=False, **limits):
    """By each block of the product."""
    x = tw.zeros((m, k), dtype, device.ordinal)
    weight = tw.zeros((k, N) if transposed else (N, k), dtype, device.ordinal)
    arrays, config = (x, weight if transposed else weight.T), tw.Config(**limits)
    if dtype == "float8_e4m3fn":
        tw.scaled_matmul(*arrays, *[tw.zeros((1,), "float32", device.ordinal)] * 2, config=config)
    else:
        tw.matmul(*arrays, config=config)
    product = next(launch for launch in emulator.take_launches() if "matmul" in launch.kernel)
    return product.bytes_prefetched_before_wait_by_block


@pytest.mark.parametrize(
    ("dtype", "transposed"),
    [("bfloat16", False), ("float8_e4m3fn", False), ("float32", False), ("float32", True)],
)
def test_each_block_asks_for_64_kib_before_the_wait(emulator, device, dtype, transposed):
    if device.gpu.capability < (9, 0):
        pytest.skip("no kernel starts early here")
    assert set(prefetched(emulator, device, dtype, 4, transposed=transposed)) == {64 * KIB}


def test_each_block_of_a_pair_asks_for_its_own_half(emulator, device):
    if device.gpu.family != "tcgen05":
        pytest.skip("needs 2-CTA MMAs")
    by_block = prefetched(emulator, device, "bfloat16", 130, k=512, tile_m=256, tile_n=256)
    assert by_block[::2] == by_block[1::2] and set(by_block) == {64 * KIB}


def test_prefill_asks_for_nothing(emulator, device):
    x = tw.zeros((272, 64), "bfloat16", device.ordinal)
    tw.linear(x, x)
    assert not any(sum(launch.bytes_prefetched_before_wait_by_block) for launch in emulator.take_launches())


@pytest.mark.parametrize("gpu", ["h100", "b200", "a100", "rtx5090"])
@pytest.mark.parametrize(("m", "is_evicted"), [(1, True), (16, True), (4096, False)])
def test_only_weights_that_are_read_once_are_evicted_first(gpu, m, is_evicted):
    (problem,), shipped = MatmulRow(m=m, n=8192, k=4096).call().lower().problems, library.shipped()
    variants = shipped.variants(shipped.arch_for(GPUS[gpu])).values()
    kernel = selection.rank(problem, GPUS[gpu], variants)[0].variant.kernel
    loader = kernel.launches(problem, GPUS[gpu], Workspace(0))[0].arguments.loader
    evicted = [
        name for name in ("a_access", "b_access") if hasattr(loader, name) and getattr(loader, name).read_once
    ]
    assert evicted == ["a_access" if kernel.mainloop.swapped else "b_access"] * is_evicted
