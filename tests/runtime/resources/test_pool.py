"""Results and workspaces come from a pool that keeps its memory when the host waits."""

import pytest

import tilewright as tw
from emulator import cuda
from tests.runtime.support import isolated, linear_case

MIB, GIB = 1 << 20, 1 << 30
on_an_h100 = isolated(gpus="h100:4", execute=0)


def make_and_drop_result(nbytes):
    x = tw.empty(nbytes // 2, "float16")
    tw.add(x, x)


@on_an_h100
def test_a_dropped_result_is_kept_for_the_next_even_beside_large_weights():
    weights = tw.empty(40 * GIB, "uint8")
    before = cuda.free_bytes()
    for _ in range(3):
        make_and_drop_result(4 * MIB)
        assert before - cuda.free_bytes() == 4 * MIB
    del weights
    assert cuda.free_bytes() - before == 40 * GIB - 4 * MIB


@on_an_h100
def test_so_are_a_workspace_and_the_copies_of_a_host_call():
    q, k = tw.zeros((1, 1, 64), "float16"), tw.zeros((1, 2048, 64), "float16")
    out, before = tw.empty(q.shape, "float16"), cuda.free_bytes()
    tw.attention(q, k, k, out=out)
    assert before - cuda.free_bytes() >= tw.plan(tw.attention, q, k, k).workspace_bytes > 0
    x, weight, _ = linear_case(m=4096)
    tw.linear(x, weight)
    assert before - cuda.free_bytes() >= x.nbytes


@on_an_h100
def test_the_pool_keeps_at_most_a_sixteenth_of_the_gpu_and_gives_that_up_when_memory_runs_out():
    tw.empty(1, "uint8")
    whole = cuda.free_bytes()
    make_and_drop_result(20 * GIB)
    assert whole / 17 < whole - cuda.free_bytes() <= whole / 16
    assert len(tw.empty(whole - MIB, "uint8")) == whole - MIB
    with pytest.raises(tw.DriverError, match=f"allocating {whole + MIB} bytes on device 0 .*OUT_OF_MEMORY"):
        tw.empty(whole + MIB, "uint8")
