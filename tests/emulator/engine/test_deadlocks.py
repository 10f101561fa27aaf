"""A kernel that can never end is reported, with where each warp waits."""

import numpy as np
import pytest

from tests.emulator.engine.kernels import assert_caught, assert_right, changed, execute, fault_of, wait


def test_the_report_says_where_each_warp_waits():
    body = f"""
        .shared .b64 never;
        @leader mbarrier.init.shared.b64 [never], 3;
        bar.sync 0;
        setp.lt.u32 p0, warp, 2;
        @p0 bar.sync 1, 96;
        {wait("[never]", 0)}
    """
    report = (
        r"deadlock.*\n"
        r"  block \(0,0,0\), warps 0-1 at PTX line \d+ `bar.sync`: waits at a barrier that 2 of 3 warps.*\n"
        r"  block \(0,0,0\), warp 2 at PTX line \d+ `mbarrier.try_wait.*3 of 3 arrivals pending"
    )
    assert_caught(body, report, block=96)
    assert fault_of(body, block=96, checks="off").error == "CUDA_ERROR_LAUNCH_TIMEOUT"


def test_lanes_that_never_meet():
    body = "@leader bra alone; bar.warp.sync -1; ret; alone: bar.sync 0;"
    assert_caught(body, "lanes 0xfffffffe at .*waits for lanes 0x1 of its own warp")


def test_a_loop_that_touches_nothing():
    assert_caught("again: bra again;", "`bra`: in an endless loop", schedules=["late"])


def test_a_long_quiet_loop_is_no_deadlock():
    body = """
        mov.u32 r0, 0;
    again:
        add.u32 r0, r0, 1;
        setp.lt.u32 p0, r0, 100000;
        @p0 bra again;
        st.global.u32 [mine], r0;
    """
    assert_right(body, np.full(32, 100000))


GRID_BARRIER = """
    @leader red.release.gpu.global.add.u32 [out], 1;
    mov.u32 r1, %nctaid.x;
poll:
    nanosleep.u32 100;
    ld.acquire.gpu.global.u32 r0, [out];
    setp.lt.u32 p0, r0, r1;
    @p0 bra poll;
"""


def test_a_block_may_spin_only_on_blocks_that_are_resident():
    out = np.zeros(1, np.uint32)
    assert_right(GRID_BARRIER, [4], out=out, grid=4, gpu="h100:4")
    assert_caught(
        GRID_BARRIER, "spins on a value in memory\n  and 3 more clusters", out=out, grid=5, gpu="h100:4"
    )


REGISTERS = """
    setp.lt.u32 p0, thread, 128;
    @p0 setmaxnreg.dec.sync.aligned.u32 24;
    @!p0 setmaxnreg.inc.sync.aligned.u32 240;
"""


@pytest.mark.parametrize(("old", "new"), [("24;", "32;"), ("240;", "248;"), ("@p0 set", "// ")])
def test_setmaxnreg_over_budget(old, new):
    execute(REGISTERS, block=384)
    assert_caught(changed(REGISTERS, old, new), "setmaxnreg is over budget", block=384)
