"""The schedule that parks a warp finds races that turn on which phase of a barrier a wait sees."""

import numpy as np
import pytest

from emulator.api import SCHEDULES
from tests.emulator.engine.kernels import assert_caught, changed, execute, wait

# Warps 0 and 1 put the numbers 0 to 11 through three stages. Warps 2 and 3 take turns to sum four of them,
# and each passes its turn before it releases its last stage, as ping-pong consumers do.
PING_PONG = f"""
    .reg .b32 number, stage, parity, place, held, sum, owner;
    mad.lo.u32 r0, lane, 8, tile;
    setp.eq.u32 p0, warp, 0;
    @p0 mbarrier.init.shared.b64 [r0 + 32], 1;
    bar.sync 0;
    setp.ne.u32 p0, lane, 0;
    @p0 ret;
    mov.u32 number, 0;
    mov.u32 sum, 0;
next:
    rem.u32 stage, number, 3;
    div.u32 parity, number, 3;
    mad.lo.u32 place, stage, 8, tile;
    setp.ge.u32 p0, warp, 2;
    @p0 bra consume;

    rem.u32 owner, stage, 2;
    setp.ne.u32 p0, owner, warp;
    @p0 bra advance;
    not.b32 parity, parity;
    {wait("[place + 64]", "parity")}
    st.shared.u32 [place], number;
    mbarrier.arrive.shared.b64 _, [place + 32];
    bra advance;

consume:
    bfe.u32 r1, number, 2, 1;
    add.u32 r1, r1, 2;
    setp.ne.u32 p0, r1, warp;
    @p0 bra advance;
    and.b32 r2, number, 3;
    setp.eq.u32 p1, r2, 0;
    setp.ne.and.u32 p2, number, 0, p1;
    @!p2 bra read;
    mad.lo.u32 r3, warp, 8, tile;
    {wait("[r3 + 80]", 0)}
read:
    {wait("[place + 32]", "parity")}
    ld.shared.u32 r4, [place];
    add.u32 sum, sum, r4;
    @!p1 mbarrier.arrive.shared.b64 _, [held + 64];
    mov.u32 held, place;
    setp.ne.u32 p0, r2, 3;
    @p0 bra advance;
    xor.b32 r3, warp, 1;
    mad.lo.u32 r3, r3, 8, tile;
    mbarrier.arrive.shared.b64 _, [r3 + 80];
    mbarrier.arrive.shared.b64 _, [held + 64];

advance:
    add.u32 number, number, 1;
    setp.lt.u32 p0, number, 12;
    @p0 bra next;
    mov.u32 r0, %ctaid.x;
    mad.lo.u32 r0, r0, 4, warp;
    mad.wide.u32 d0, r0, 4, out;
    st.global.u32 [d0], sum;
"""
SUMS = [0, 0, 44, 22]
# A loader that has not itself seen a stage's last phase may wait two phases ahead, where parity misleads it.
LOADERS_IN_TURN = changed(PING_PONG, "owner, stage, 2", "owner, number, 2")
FAULT = "race at|too many arrivals|before any wait saw|deadlock"


def sums_of(body, schedule, grid=1):
    out, _ = execute(body, out=np.zeros((grid, 4), np.uint32), block=128, grid=grid, schedule=schedule)
    return out.tolist()


@pytest.mark.parametrize("schedule", [*SCHEDULES, *(f"parked:{warp}" for warp in range(4))])
def test_a_sound_pipeline_passes_whichever_warp_is_parked(schedule):
    assert sums_of(PING_PONG, schedule) == [SUMS]


@pytest.mark.parametrize("schedule", ["late", "eager", "parked:0", "parked:1"])
def test_the_race_hides_while_the_consumers_keep_pace(schedule):
    assert sums_of(LOADERS_IN_TURN, schedule) == [SUMS]


def test_parking_a_consumer_finds_it():
    assert_caught(LOADERS_IN_TURN, FAULT, block=128, schedules=["parked:2"])


def test_the_blocks_of_one_launch_park_different_warps():
    assert sums_of(PING_PONG, "parked", grid=2) == [SUMS] * 2
    assert_caught(LOADERS_IN_TURN, r"block \(1,0,0\)", block=128, grid=2, schedules=["parked"])


@pytest.mark.parametrize("warp", range(3))
def test_the_parked_warp_comes_last_after_every_barrier(warp):
    body = """
        @leader st.shared.u32 [tile], 0;
        bar.sync 0;
        atom.shared.add.u32 r0, [tile], 1;
        bar.sync 0;
        atom.shared.add.u32 r1, [tile], 1;
        mad.wide.u32 d0, thread, 8, out;
        st.global.v2.u32 [d0], {r0, r1};
    """
    tickets, _ = execute(body, out=np.zeros((3, 32, 2), np.uint32), block=96, schedule=f"parked:{warp}")
    assert tickets[warp, 0].tolist() == [64, 160]


def test_a_deadlock_is_still_reported():
    body = "setp.eq.u32 p0, warp, 0; @p0 bar.sync 1, 64; @!p0 bar.sync 2, 64;"
    assert_caught(body, "deadlock.*\n.*warps 0-1", block=64, schedules=["parked:0", "parked:1"])
