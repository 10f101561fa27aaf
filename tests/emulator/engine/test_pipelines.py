"""The protocol around asynchronous work: each right kernel passes, and each wrong twin of it is caught."""

import numpy as np
import pytest

from tests.emulator.engine.kernels import assert_caught, assert_right, changed, execute, wait

ONES = np.ones(512, np.float16)
MMA = "wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {r4, r5, r6, r7}, d1, d1, p1, 1, 1, 0, 0;"
DESCRIBE_TILE = "shr.u32 r0, tile, 4; cvt.u64.u32 d1, r0; or.b64 d1, d1, 0x80000;"  # 256 bytes, for every row
INIT_FENCE = "fence.mbarrier_init.release.cluster;"

# Warp 4 loads a stage of ones three times, and warpgroup 0 multiplies it by itself.
RING = f"""
    .shared .b64 full;
    .shared .b64 empty;
    @leader mbarrier.init.shared.b64 [full], 1;
    @leader mbarrier.init.shared.b64 [empty], 4;
    {INIT_FENCE}
    bar.sync 0;
    mov.u32 r1, 0;
    setp.lt.u32 p0, thread, 128;
    @p0 bra consumer;
    elect.sync _|p0, -1;
    @!p0 ret;
produce:
    not.b32 r2, r1;
    {wait("[empty]", "r2")}
    mbarrier.arrive.expect_tx.shared.b64 _, [full], 256;
    cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes [tile], [data], 128, [full];
    cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes [tile + 128], [data], 128, [full];
    add.u32 r1, r1, 1;
    setp.lt.u32 p0, r1, 3;
    @p0 bra produce;
    ret;
consumer:
    {DESCRIBE_TILE}
    setp.eq.u32 p2, lane, 0;
consume:
    {wait("[full]", "r1")}
    setp.ne.u32 p1, r1, 0;
    wgmma.fence.sync.aligned;
    {MMA}
    wgmma.commit_group.sync.aligned;
    wgmma.wait_group.sync.aligned 0;
    @p2 mbarrier.arrive.shared.b64 _, [empty];
    add.u32 r1, r1, 1;
    setp.lt.u32 p0, r1, 3;
    @p0 bra consume;
    st.global.b32 [mine], r4;
"""
RING_LAUNCH = {"block": 160, "out": np.zeros(128, np.float32)}


def test_a_ring():
    assert_right(RING, np.full(128, 48), ONES, **RING_LAUNCH)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (INIT_FENCE, "", "missing fence.mbarrier_init"),
        (wait("[full]", "r1"), "", "race at"),
        (wait("[empty]", "r2"), "", "race at|too many arrivals|before any wait saw"),
        ("[full], 256", "[full], 128", "expected too few bytes|128 more bytes came|released early"),
        ("[full], 256", "[full], 384", "deadlock(.|\n)*128 expected bytes have not come"),
        ("[empty], 4", "[empty], 3", "released early|before any wait saw"),
        ("wgmma.fence.sync.aligned;", "", "missing wgmma.fence"),
        ("wgmma.commit_group.sync.aligned;", "", "released early"),
        ("wgmma.wait_group.sync.aligned 0;", "", "released early"),
        ("wait_group.sync.aligned 0;", "wait_group.sync.aligned 1;", "released early"),
        (MMA, "add.f32 r4, r4, 0.0;" + MMA, r"missing wgmma.fence: `add.f32` \(PTX line \d+\) touched r4"),
        (MMA, MMA + "add.f32 r8, r5, 0.0;", "missing wgmma.wait_group: r5 is touched"),
    ],
    ids=range(12),
)
def test_wrong_rings(old, new, message):
    assert_caught(changed(RING, old, new), message, ONES, **RING_LAUNCH)


def test_late_completion_shows_a_missing_wait_without_any_check():
    body = changed(RING, wait("[full]", "r1"))
    body = changed(body, "@p0 bra produce;")
    out, _ = execute(body, ONES, checks="off", **RING_LAUNCH)
    assert np.isnan(out).all()


def test_only_lenient_lets_one_warp_release_for_its_warpgroup():
    body = changed(changed(RING, "[empty], 4", "[empty], 1"), "@p2 mbarrier", "@leader mbarrier")
    assert_right(body, np.full(128, 48), ONES, checks="lenient", **RING_LAUNCH)
    assert_caught(body, "released early", ONES, **RING_LAUNCH)


def test_only_lenient_lets_an_accumulator_be_copied_in_flight():
    body = changed(changed(RING, MMA, MMA + "mov.b32 r8, r4;"), "[mine], r4", "[mine], r8")
    assert_right(body, np.full(128, 48), ONES, checks="lenient", **RING_LAUNCH)
    assert_caught(body, "missing wgmma.wait_group", ONES, **RING_LAUNCH)


def test_ordinary_reads_are_fenced_before_a_refill_when_strict():
    body = changed(RING, MMA, MMA + "ld.shared.u32 r9, [tile]; fence.proxy.async; bar.warp.sync -1;")
    assert_right(body, np.full(128, 48), ONES, **RING_LAUNCH)
    unfenced = changed(body, "fence.proxy.async;")
    assert_caught(unfenced, "missing fence.proxy.async.*the read by `ld", ONES, **RING_LAUNCH)
    execute(unfenced, ONES, checks="lenient", **RING_LAUNCH)


FILL_THEN_MULTIPLY = f"""
    st.shared.b32 [slot], 0x3c003c00;
    fence.proxy.async;
    bar.sync 0;
    {DESCRIBE_TILE}
    mov.pred p1, 0;
    wgmma.fence.sync.aligned;
    {MMA}
    wgmma.commit_group.sync.aligned;
    wgmma.wait_group.sync.aligned 0;
    st.global.b32 [mine], r4;
"""


def test_stores_are_fenced_before_wgmma_reads_them():
    launch = {"block": 128, "out": np.zeros(128, np.float32)}
    assert_right(FILL_THEN_MULTIPLY, np.full(128, 16), **launch)
    for fence in ("", "fence.proxy.async.global;", "fence.acq_rel.cta;"):
        wrong = changed(FILL_THEN_MULTIPLY, "fence.proxy.async;", fence)
        assert_caught(wrong, "missing fence.proxy.async", checks="lenient", **launch)

    one_lane = changed(FILL_THEN_MULTIPLY, "fence.proxy", "elect.sync _|p0, -1; @p0 fence.proxy")
    after_barrier = changed(
        changed(FILL_THEN_MULTIPLY, "fence.proxy.async;"), "mov.pred", "fence.proxy.async; mov.pred"
    )
    for body in (one_lane, after_barrier):
        assert_caught(body, "missing fence.proxy.async", **launch)
        assert_right(body, np.full(128, 16), checks="lenient", **launch)


STORE_TWICE = """
    st.shared.u32 [slot], 1;
    fence.proxy.async; // first
    bar.warp.sync -1; // written
    @leader cp.async.bulk.global.shared::cta.bulk_group [out], [tile], 128;
    @leader cp.async.bulk.commit_group; // first
    @leader cp.async.bulk.wait_group.read 0;
    bar.warp.sync -1; // read
    st.shared.u32 [slot], 2;
    fence.proxy.async;
    bar.warp.sync -1;
    @leader cp.async.bulk.global.shared::cta.bulk_group [out + 128], [tile], 128;
    @leader cp.async.bulk.commit_group;
    @leader cp.async.bulk.wait_group 0;
"""
STORED = np.repeat(np.uint32([1, 2]), 32)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("fence.proxy.async; // first", "", "missing fence.proxy.async"),
        ("bar.warp.sync -1; // written", "", "missing bar.warp.sync"),
        ("bar.warp.sync -1; // read", "", "missing bar.warp.sync"),
        ("@leader cp.async.bulk.commit_group; // first", "", "buffer is reused early"),
        ("wait_group.read 0", "wait_group.read 1", "buffer is reused early"),
        (
            "@leader cp.async.bulk.wait_group.read",
            "@!leader cp.async.bulk.wait_group.read",
            "buffer is reused early",
        ),
        ("@leader cp.async.bulk.wait_group 0;", "", "missing cp.async.bulk.wait_group: the block exits"),
    ],
    ids=range(7),
)
def test_a_store_buffer(old, new, message):
    assert_right(STORE_TWICE, STORED, out=0 * STORED)
    assert_caught(changed(STORE_TWICE, old, new), message, out=0 * STORED)


def test_lenient_completes_the_last_store():
    body = changed(STORE_TWICE, "@leader cp.async.bulk.wait_group 0;")
    assert_right(body, STORED, out=0 * STORED, checks="lenient")


def test_a_block_cannot_exit_with_a_load_in_flight():
    body = f"""
        .shared .b64 full;
        mbarrier.init.shared.b64 [full], 1;
        {INIT_FENCE}
        mbarrier.arrive.expect_tx.shared.b64 _, [full], 16;
        cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes [tile], [data], 16, [full];
    """
    execute(body + wait("[full]", 0), block=1)
    assert_caught(body, "exits while a copy in flight", block=1, schedules=["late"])
    assert_caught(
        changed(body, "[full], 16", "[full], 32"), "wrong expected bytes", block=1, schedules=["eager"]
    )


def test_only_lenient_lets_a_block_exit_with_bytes_still_expected():
    """A producer that acquires every stage once more before it exits arms barriers that no copy signals."""
    body = changed(
        RING,
        "    ret;\nconsumer:",
        wait("[empty]", 0) + "mbarrier.arrive.expect_tx.shared.b64 _, [full], 256; ret; consumer:",
    )
    assert_right(body, np.full(128, 48), ONES, checks="lenient", **RING_LAUNCH)
    assert_caught(body, "exits with wrong expected bytes.*256 expected bytes", ONES, **RING_LAUNCH)
    surplus = changed(
        body, "arrive.expect_tx.shared.b64 _, [full], 256; ret", "complete_tx.shared.b64 [full], 256; ret"
    )
    assert_caught(surplus, "exits with wrong expected bytes.*256 more", ONES, checks="lenient", **RING_LAUNCH)


def copy_then_exchange(completion):
    return f"""
        .shared .b64 full;
        @leader mbarrier.init.shared.b64 [full], 64;
        bar.sync 0;
        mad.wide.u32 d0, thread, 4, data;
        cp.async.ca.shared.global [slot], [d0], 4;
        {completion}
        xor.b32 r0, slot, 128;
        ld.shared.u32 r0, [r0];
        st.global.u32 [mine], r0;
    """


BY_GROUPS = "cp.async.commit_group; cp.async.commit_group; cp.async.wait_group 1; bar.sync 1;"
BY_MBARRIER = "cp.async.mbarrier.arrive.noinc.shared.b64 [full];" + wait("[full]", 0)
BY_BOTH = "cp.async.mbarrier.arrive.shared.b64 [full]; mbarrier.arrive.shared.b64 _, [full];" + wait(
    "[full]", 0
)


@pytest.mark.parametrize(
    ("completion", "old", "new"),
    [
        (BY_GROUPS, "wait_group 1", "wait_group 2"),
        (BY_GROUPS, "bar.sync 1;", ""),
        (BY_MBARRIER, "cp.async.mbarrier.arrive.noinc.shared.b64", "mbarrier.arrive.shared.b64 _,"),
        (BY_BOTH, "cp.async.mbarrier.arrive.shared.b64 [full];", ""),
    ],
    ids=range(4),
)
def test_cp_async(completion, old, new):
    data, body = np.arange(64, dtype=np.uint32), copy_then_exchange(completion)
    assert_right(body, data ^ 32, data, block=64)
    assert_caught(changed(body, old, new), "`cp.async.ca.*race at|race at .*`cp.async.ca", data, block=64)


@pytest.mark.parametrize("before", ["cp.async.mbarrier.arrive", "{ .reg .pred done"])
def test_a_copy_that_its_own_warp_has_awaited_still_signals_an_mbarrier(before):
    data, completion = (
        np.arange(64, dtype=np.uint32),
        changed(BY_MBARRIER, before, f"cp.async.wait_all; {before}"),
    )
    assert_right(copy_then_exchange(completion), data ^ 32, data, block=64)


def test_each_of_several_arrivals_in_flight_tells_of_the_copies_before_it():
    later = "cp.async.mbarrier.arrive.noinc.shared.b64 [later];"
    body = copy_then_exchange(changed(BY_MBARRIER, "[full];{", f"[full]; {later} {{"))
    body = changed(body, "bar.sync 0;", "@leader mbarrier.init.shared.b64 [later], 64; bar.sync 0;")
    data = np.arange(64, dtype=np.uint32)
    for seed in range(20):
        out, _ = execute(f".shared .b64 later; {body} {wait('[later]', 0)}", data, block=64, schedule=seed)
        np.testing.assert_array_equal(out, data ^ 32)
