"""Races between threads: each right kernel passes, and each wrong twin of it is caught."""

import numpy as np
import pytest

from tests.emulator.engine.kernels import assert_caught, assert_right, changed, execute, fault_of, wait

THREADS = np.arange(64)


def exchange(distance, barrier):
    """Each thread reads the word of another, and then writes its own again."""
    return f"""
        st.shared.u32 [slot], thread;
        {barrier} // written
        xor.b32 r0, slot, {4 * distance};
        ld.shared.u32 r0, [r0];
        {barrier} // read
        st.shared.u32 [slot], 99;
        st.global.u32 [mine], r0;
    """


@pytest.mark.parametrize("step", ["written", "read"])
def test_warps_need_a_barrier(step):
    body = exchange(32, "bar.sync 0;")
    assert_right(body, THREADS ^ 32, block=64)
    wrong = changed(body, f"bar.sync 0; // {step}")
    message = (
        r"race at shared address 0x4\w0 of rank 0: .* `(ld|st).shared.u32` \(PTX line \d+, rank 0, warp \d\)"
    )
    assert_caught(wrong, message, block=64)
    assert fault_of(wrong, block=64, checks="lenient").error == "CUDA_ERROR_LAUNCH_FAILED"
    execute(wrong, block=64, checks="off")


@pytest.mark.parametrize("step", ["written", "read"])
def test_lanes_need_a_barrier_when_strict(step):
    body = exchange(1, "bar.warp.sync -1;")
    assert_right(body, THREADS ^ 1, block=64)
    wrong = changed(body, f"bar.warp.sync -1; // {step}")
    assert_caught(wrong, "missing bar.warp.sync", block=64)
    assert_right(wrong, THREADS ^ 1, block=64, checks="lenient")


def test_a_thread_needs_no_barrier_with_itself():
    assert_right(exchange(0, ""), THREADS, block=64)


def test_neighbouring_bytes_do_not_race():
    body = "mad.lo.u32 r0, lane, 2, warp; add.u32 r0, r0, tile; st.shared.u8 [r0], warp;"
    execute(body, block=64)
    assert_caught(body, "race at", block=96)


def test_only_lenient_lets_warps_store_the_same_value():
    body = "st.shared.u32 [tile], 7; ld.shared.u32 r0, [tile]; st.global.u32 [mine], r0;"
    assert_right(body, np.full(64, 7), block=64, checks="lenient")
    assert_caught(body, "race at|bar.warp.sync", block=64)
    assert_caught(changed(body, "[tile], 7", "[tile], warp"), "race at", block=96, checks="lenient")


def test_atomics_race_only_with_plain_accesses():
    body = """
        @leader st.shared.u32 [tile], 0;
        bar.sync 0;
        red.shared.add.u32 [tile], 1;
        bar.sync 1;
        ld.shared.u32 r0, [tile];
        st.global.u32 [mine], r0;
    """
    assert_right(body, np.full(64, 64), block=64)
    for barrier in ("bar.sync 0;", "bar.sync 1;"):
        assert_caught(changed(body, barrier, "bar.warp.sync -1;"), "race at", block=64)


def hand_over(signal, await_signal, count=32):
    """Warp 0 writes, and warp 1 reads."""
    return f"""
        .shared .b64 ready;
        .shared .b32 flag;
        @leader mbarrier.init.shared.b64 [ready], {count};
        @leader st.shared.u32 [flag], 0;
        bar.sync 0;
        setp.eq.u32 p0, warp, 1;
        @p0 bra consume;
        st.shared.u32 [slot], lane;
        {signal}
        ret;
    consume:
        {await_signal}
        ld.shared.u32 r0, [slot - 128];
        st.global.u32 [mine - 128], r0;
    """


HANDED = np.where(THREADS < 32, THREADS, 0)
ARRIVE = "mbarrier.arrive.shared.b64 _, [ready];"
RELAXED_ARRIVE = "mbarrier.arrive.relaxed.cta.shared.b64 _, [ready];"
AWAIT = wait("[ready]", 0)
RELAXED_AWAIT = AWAIT.replace(".parity", ".parity.relaxed.cta")
POLL = "poll: ld.acquire.cta.shared.u32 r0, [flag]; setp.eq.u32 p0, r0, 0; @p0 bra poll;"


@pytest.mark.parametrize(
    ("body", "old", "new"),
    [
        (hand_over("bar.arrive 1, 64;", "bar.sync 1, 64;"), "bar.sync 1, 64;", "bar.arrive 1, 64;"),
        (hand_over(ARRIVE, AWAIT), AWAIT, ""),
        (hand_over(ARRIVE, AWAIT), AWAIT, wait("[ready]", 1)),
        (hand_over("fence.acq_rel.cta;" + RELAXED_ARRIVE, AWAIT), "fence.acq_rel.cta;", ""),
        (hand_over(ARRIVE, RELAXED_AWAIT + "fence.acq_rel.cta;"), "fence.acq_rel.cta;", ""),
        (hand_over("bar.warp.sync -1; @leader " + ARRIVE, AWAIT, count=1), "bar.warp.sync -1;", ""),
        (hand_over("st.release.cta.shared.u32 [flag], 1;", POLL), "st.release", "st.relaxed"),
        (hand_over("st.release.cta.shared.u32 [flag], 1;", POLL), "ld.acquire", "ld.relaxed"),
    ],
    ids=["bar", "no wait", "parity", "relaxed arrive", "relaxed wait", "one lane", "release", "acquire"],
)
def test_handing_memory_over(body, old, new):
    assert_right(body, HANDED, block=64)
    # With the wrong parity, a wait that comes after the arrivals never ends.
    assert_caught(changed(body, old, new), "race at|waits on the mbarrier .*phase 1", block=64)


def test_a_wait_must_loop():
    body = changed(hand_over(ARRIVE, AWAIT), "@!done bra retry;")
    assert_caught(body, "race at", block=64, schedules=["late"])


def test_an_mbarrier_is_used_only_after_its_init_is_visible():
    body = changed(hand_over(ARRIVE, AWAIT), "bar.sync 0;")
    assert_caught(
        body,
        r"used before its init \(PTX line \d+\) is visible: missing barrier",
        block=64,
        schedules=["late"],
    )
    assert_caught(body, "is not initialised", block=64, schedules=["eager"])


def test_an_mbarrier_cannot_run_two_phases_ahead_of_its_waiters():
    assert_caught(hand_over(ARRIVE, AWAIT, count=16), "before any wait saw the last phase end", block=64)


def test_a_store_destroys_an_mbarrier():
    body = hand_over("@leader st.shared.u32 [flag], 1;" + ARRIVE, AWAIT)
    assert_right(body, HANDED, block=64)
    assert_caught(changed(body, "[flag], 1", "[ready + 4], 1"), "was destroyed by the write by `st", block=64)


def test_a_barrier_has_one_thread_count():
    assert_caught(
        hand_over("bar.arrive 1, 96;", "bar.sync 1, 64;"), "others have arrived at it for", block=64
    )


def test_two_blocks_cannot_write_the_same_global_bytes():
    body = "mov.u32 r0, %ctaid.x; mad.wide.u32 d0, r0, 2, mine; st.global.u16 [d0], 1;"
    assert_right(body, np.full(32, 0x10001), grid=2)
    same = changed(body, "r0, 2,", "r0, 0,")
    assert_caught(same, r"block \(1,0,0\).*two blocks write the same global bytes: block \(0,0,0\)", grid=2)
    execute(same, grid=2, checks="lenient")
    assert_caught(changed(same, "[d0], 1", "[d0], r0"), "two blocks write", grid=2, checks="lenient")


@pytest.mark.parametrize("access", ["ld.global.u32 r0, [data];", "st.global.u32 [mine], 0;"])
def test_a_programmatic_launch_waits_before_it_touches_global_memory(access):
    body = f"@leader griddepcontrol.wait; bar.sync 0; griddepcontrol.launch_dependents; {access}"
    execute(body, block=64, programmatic=True)
    for step in ("@leader griddepcontrol.wait;", "bar.sync 0;"):
        execute(changed(body, step), block=64)
        assert_caught(changed(body, step), "missing griddepcontrol.wait", block=64, programmatic=True)
