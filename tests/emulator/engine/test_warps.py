"""Control flow, exchanges within a warp, and the shape of a grid."""

import numpy as np
import pytest

from emulator.api import compile_cuda, run
from tests.emulator.engine.kernels import assert_caught, assert_right, changed, execute

LANES = np.arange(32)


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("shfl.sync.idx.b32 r0, lane, 5, 31, -1", np.full(32, 5)),
        ("shfl.sync.idx.b32 r0, lane, 1, 0x181f, -1", LANES // 8 * 8 + 1),
        ("shfl.sync.bfly.b32 r0, lane, 4, 31, -1", LANES ^ 4),
        ("shfl.sync.up.b32 r0, lane, 3, 0, -1", np.where(LANES < 3, LANES, LANES - 3)),
        (
            "shfl.sync.down.b32 r1|p0, lane, 3, 31, -1; selp.b32 r0, r1, 99, p0",
            np.where(LANES > 28, 99, LANES + 3),
        ),
        ("setp.lt.u32 p0, lane, 5; vote.sync.ballot.b32 r0, !p0, -1", np.full(32, 2**32 - 32)),
        ("vote.sync.any.pred p0, leader, -1; selp.b32 r0, 1, 0, p0", np.ones(32)),
        ("vote.sync.all.pred p0, leader, -1; selp.b32 r0, 1, 0, p0", np.zeros(32)),
        ("vote.sync.uni.pred p0, 0, -1; selp.b32 r0, 1, 0, p0", np.ones(32)),
        ("redux.sync.add.u32 r0, lane, -1", np.full(32, 496)),
        ("sub.s32 r0, 9, lane; redux.sync.max.s32 r0, r0, -1", np.full(32, 9)),
        ("shr.u32 r0, lane, 2; match.any.sync.b32 r0, r0, -1", 15 << LANES // 4 * 4),
        ("elect.sync _|p0, -1; selp.b32 r0, 1, 0, p0", LANES == 0),
        ("setp.ge.u32 p0, lane, 4; mov.b32 r0, 0; @p0 elect.sync r0|p1, ~15", np.where(LANES < 4, 0, 4)),
        ("mov.u32 r0, %lanemask_le", (2 << LANES) - 1),
    ],
)
def test_exchanges(code, expected):
    assert_right(f"{code}; st.global.u32 [mine], r0;", expected)


def test_each_lane_takes_the_target_that_its_index_names():
    body = """
        rem.u32 r0, lane, 3;
        setp.lt.u32 p0, lane, 30;
        mov.u32 r1, 0;
    targets: .branchtargets two, zero, one;
        @p0 brx.idx r0, targets;
        add.u32 r1, r1, 1;
    two:
        add.u32 r1, r1, 1;
    one:
        add.u32 r1, r1, 1;
    zero:
        shfl.sync.bfly.b32 r1, r1, 1, 31, -1;
        st.global.u32 [mine], r1;
    """
    assert_right(body, np.array([2, 0, 1] * 10 + [3, 3])[LANES ^ 1])
    assert_caught(changed(body, "lane, 3;", "lane, 4;"), "the index is 3, and there are 3 targets")
    assert_caught(changed(body, "r0, targets", "r0, two"), "two is not a .branchtargets list")


def test_lanes_meet_again_after_loops_of_different_lengths():
    body = """
        mov.u32 r0, 0;
        mov.u32 r1, lane;
    again:
        setp.ne.u32 p0, r1, 0;
        @p0 bra far;
        shfl.sync.bfly.b32 r0, r0, 31, 31, -1;
        st.global.u32 [mine], r0;
        ret;
    far:
        add.u32 r0, r0, r1;
        sub.u32 r1, r1, 1;
        bra again;
    """
    assert_right(body, (LANES * (LANES + 1) // 2)[::-1])


def test_scopes_have_their_own_registers_and_labels():
    scope = "{ .reg .b32 r0; mov.u32 r0, 10; bra skip; mov.u32 r0, 1000; skip: add.u32 r1, r1, r0; }"
    body = f"mov.u32 r0, 1; mov.u32 r1, 0; {scope} {scope} add.u32 r1, r1, r0; st.global.u32 [mine], r1;"
    assert_right(body, np.full(32, 21))


def test_a_lane_can_wait_for_a_later_lane_of_its_own_warp():
    body = """
        @!leader bra publish;
    poll:
        ld.acquire.gpu.u32 r0, [out + 4];
        setp.eq.u32 p0, r0, 0;
        @p0 bra poll;
    publish:
        st.release.gpu.u32 [mine], 7;
    """
    assert_right(body, np.full(32, 7))


def test_a_barrier_counts_votes_and_ignores_threads_that_have_exited():
    body = """
        setp.ge.u32 p0, thread, 70;
        @p0 ret;
        setp.lt.u32 p0, lane, 3;
        bar.red.popc.u32 r0, 0, p0;
        st.global.u32 [mine], r0;
    """
    assert_right(body, np.where(np.arange(128) < 70, 9, 0), block=128)


def test_indices_of_a_clustered_grid():
    source = """
        extern "C" __global__ void indices(int* out) {
          int rank, block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
          asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
          int thread = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
          out[block * 45 + thread] = 100 * rank + thread;
        }
    """
    out = np.zeros((3, 2, 4, 45), np.int32)
    run(compile_cuda(source), out, grid=(4, 2, 3), block=(5, 3, 3), cluster=(2, 2, 1))
    _, y, x, thread = np.indices(out.shape)
    np.testing.assert_array_equal(out, 100 * (2 * y + x % 2) + thread)


def test_a_grid_far_larger_than_the_gpu():
    blocks = 20000  # whose shared memory would take 4 GB at once
    out, _ = execute("red.global.add.u32 [mine], 1;", grid=blocks, shared_bytes=200_000, checks="off")
    np.testing.assert_array_equal(out, blocks)


def test_compiled_code_with_local_and_constant_arrays():
    source = """
        __constant__ int kPrimes[4] = {2, 3, 5, 7};
        extern "C" __global__ void lookup(int* values) {
          int table[40];
          for (int i = 0; i < 40; ++i) table[i] = kPrimes[(i + threadIdx.x) % 4] * i;
          values[threadIdx.x] = table[values[threadIdx.x]];
        }
    """
    values = (39 - LANES).astype(np.int32)
    assert ".local" in compile_cuda(source)
    run(compile_cuda(source), values)
    np.testing.assert_array_equal(values, 7 * (39 - LANES))


def test_a_trap_names_its_place():
    body = "mov.u32 r0, %ctaid.x; setp.eq.u32 p0, r0, 2; @p0 trap;"
    assert_caught(
        body, r"kernel test, PTX line \d+ `trap`, block \(2,0,0\), warp 0: the kernel trapped", grid=3
    )


def test_a_lane_must_be_in_its_member_mask():
    assert_caught("shfl.sync.idx.b32 r0, lane, 0, 31, 0xffff;", "lane 16 is not in its member mask")
