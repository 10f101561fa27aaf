"""Blocks that reach into each other: each right kernel passes, and each wrong twin of it is caught."""

import numpy as np
import pytest

from tests.emulator.engine.kernels import assert_caught, assert_right, changed, execute, wait

PAIR = {"grid": 2, "cluster": 2, "out": np.zeros(64, np.uint32)}
SYNC = "barrier.cluster.arrive; barrier.cluster.wait;"
RELAXED_SYNC = "barrier.cluster.arrive.relaxed; barrier.cluster.wait;"
INIT_FENCE = "fence.mbarrier_init.release.cluster;"
SWAPPED = np.repeat([1, 0], 32)

PRELUDE = """
    .shared .b64 signal;
    .reg .b32 rank, peer, peer_slot, peer_signal;
    mov.u32 rank, %cluster_ctarank;
    xor.b32 peer, rank, 1;
    mapa.shared::cluster.u32 peer_slot, slot, peer;
    mapa.shared::cluster.u32 peer_signal, signal, peer;
    mad.wide.u32 mine, rank, 128, mine;
"""
INIT = f"{PRELUDE} @leader mbarrier.init.shared.b64 [signal], 1; {INIT_FENCE} {RELAXED_SYNC}"
REPORT = "ld.shared.u32 r0, [slot]; st.global.u32 [mine], r0;"

PUSH = f"""
    {PRELUDE}
    {RELAXED_SYNC}
    st.shared::cluster.u32 [peer_slot], rank;
    {SYNC}
    {REPORT}
"""
PULL = f"""
    {PRELUDE}
    st.shared.u32 [slot], rank;
    {SYNC}
    ld.shared::cluster.u32 r0, [peer_slot];
    st.global.u32 [mine], r0;
    {RELAXED_SYNC}
"""
PUSH_ASYNC = f"""
    {INIT}
    @leader mbarrier.arrive.expect_tx.shared.b64 _, [signal], 128;
    st.async.shared::cluster.mbarrier::complete_tx::bytes.u32 [peer_slot], rank, [peer_signal];
    {wait("[signal]", 0)}
    {REPORT}
"""
COPY = f"""
    {INIT}
    st.shared.u32 [slot + 128], rank;
    fence.proxy.async;
    bar.warp.sync -1;
    @leader mbarrier.arrive.expect_tx.shared.b64 _, [signal], 128;
    @leader cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes
        [peer_slot], [tile + 128], 128, [peer_signal];
    {wait("[signal]", 0)}
    {REPORT}
    {SYNC}
"""
THROUGH_GLOBAL = f"""
    {PRELUDE}
    mad.wide.u32 d0, rank, 4, data;
    @leader st.global.u32 [d0], rank;
    {SYNC}
    mad.wide.u32 d0, peer, 4, data;
    ld.global.u32 r0, [d0];
    st.global.u32 [mine], r0;
"""
SIGNAL = f"""
    {INIT}
    st.shared::cluster.u32 [peer_slot], rank;
    bar.warp.sync -1;
    @leader mbarrier.arrive.release.cluster.shared::cluster.b64 _, [peer_signal];
    {wait("[signal]", 0)}
    {REPORT}
"""


@pytest.mark.parametrize(
    ("body", "old", "new", "message"),
    [
        (PUSH, RELAXED_SYNC, "", "may not have started"),
        (PUSH, SYNC, RELAXED_SYNC, "race at"),
        (PUSH, RELAXED_SYNC, RELAXED_SYNC + "barrier.cluster.arrive;", "the warp arrives twice"),
        (PULL, SYNC, RELAXED_SYNC, "race at"),
        (PULL, RELAXED_SYNC, "", "which has exited|may have exited"),
        (PUSH_ASYNC, wait("[signal]", 0), "", "race at|copy in flight|wrong expected bytes"),
        (COPY, "fence.proxy.async;", "", "missing fence.proxy.async"),
        (COPY, SYNC, "", "may have exited"),
        (THROUGH_GLOBAL, SYNC, RELAXED_SYNC, "race in global memory: block .* wrote what this reads"),
        (SIGNAL, INIT_FENCE, "", "missing fence.mbarrier_init"),
        (SIGNAL, RELAXED_SYNC, "", "may not have started"),
        (SIGNAL, wait("[signal]", 0) + "\n    " + REPORT, "", "which has exited|may have exited"),
    ],
    ids=range(12),
)
def test_distributed_shared_memory(body, old, new, message):
    assert_right(body, SWAPPED, **PAIR)
    assert_caught(changed(body, old, new), message, **PAIR)


def test_a_local_address_cannot_name_a_peer():
    assert_caught(changed(PUSH, "st.shared::cluster", "st.shared"), "is not in this block", **PAIR)


# Each block fetches half of the tile for both.
MULTICAST = f"""
    {INIT}
    mad.lo.u32 r0, rank, 64, tile;
    mad.wide.u32 d0, rank, 64, data;
    @leader mbarrier.arrive.expect_tx.shared.b64 _, [signal], 128;
    @leader cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster
        [r0], [d0], 64, [signal], 3;
    {wait("[signal]", 0)}
    {REPORT}
"""


def test_multicast():
    data = np.arange(32, dtype=np.uint32)
    assert_right(MULTICAST, np.tile(data, 2), data, **PAIR)
    assert execute(MULTICAST, data, **PAIR)[1].global_bytes_read_by_block == [64, 64]
    assert_caught(changed(MULTICAST, RELAXED_SYNC), "is not initialised|before its init", data, **PAIR)
    assert_caught(changed(MULTICAST, "[signal], 3", "[signal], 7"), "no block of rank 2", data, **PAIR)


def test_a_multicast_waits_for_every_receivers_reads():
    read_first = changed(
        MULTICAST, "mad.lo.u32 r0", "ld.shared.u32 r0, [slot]; fence.proxy.async; SYNC mad.lo.u32 r0"
    )
    data = np.arange(32, dtype=np.uint32)
    assert_right(changed(read_first, "SYNC", SYNC), np.tile(data, 2), data, **PAIR)
    assert_caught(changed(read_first, "SYNC", "bar.sync 0;"), "race at", data, **PAIR)


# Each block counts its own place, and then that of every block that it can cancel.
STEAL = f"""
    .reg .b128 response;
    .shared .b64 answered;
    mbarrier.init.shared.b64 [answered], 1;
    mov.u32 r0, %ctaid.x;
    mov.u32 r1, 0;
work:
    mad.wide.u32 d0, r0, 4, out;
    red.global.add.u32 [d0], 1;
    mbarrier.arrive.expect_tx.shared.b64 _, [answered], 16;
    clusterlaunchcontrol.try_cancel.async.shared::cta.mbarrier::complete_tx::bytes.b128 [tile], [answered];
    {wait("[answered]", "r1")}
    not.b32 r1, r1;
    ld.shared.b128 response, [tile];
    fence.proxy.async;
    clusterlaunchcontrol.query_cancel.is_canceled.pred.b128 p0, response;
    @!p0 ret;
    clusterlaunchcontrol.query_cancel.get_first_ctaid::x.b32.b128 r0, response;
    bra work;
"""


def test_cancelled_blocks_never_start():
    launch = {"out": np.zeros(7, np.uint32), "block": 1, "grid": 7, "target": "sm_100", "gpu": "b200:2"}
    assert_right(STEAL, np.ones(7), **launch)
    assert np.flatnonzero(execute(STEAL, **launch)[1].global_bytes_read_by_block).tolist() == [0, 1]
    assert_caught(changed(STEAL, "@!p0 ret;"), "names no cancelled cluster", **launch)
