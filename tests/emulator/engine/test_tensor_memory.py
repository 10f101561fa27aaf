"""The protocol around tcgen05: each right kernel passes, and each wrong twin of it is caught."""

import numpy as np
import pytest

from emulator.api import TensorMap
from tests.emulator.engine.kernels import assert_caught, assert_right, changed, execute, wait

BLACKWELL = {"target": "sm_100f", "gpu": "b200"}
BEFORE, AFTER = "tcgen05.fence::before_thread_sync;", "tcgen05.fence::after_thread_sync;"
AWAIT_LOADS, AWAIT_STORES = "tcgen05.wait::ld.sync.aligned;", "tcgen05.wait::st.sync.aligned;"
ALLOC = "tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [base], 32;"
DEALLOC = "tcgen05.dealloc.cta_group::1.sync.aligned.b32 r0, 32;"
STORE = "tcgen05.st.sync.aligned.32x32b.x8.b32 [r1 + 16], {r4, r4, r4, r4, r4, r4, r4, r4};"
LOAD = "tcgen05.ld.sync.aligned.32x32b.x1.b32 {r5}, [r1];"
COMMIT = "tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [summed];"
M128_N8, M256_N16 = "0x08020010", "0x10040010"  # float16 into float32
MMA = f"tcgen05.mma.cta_group::1.kind::f16 [r0], [r0 + 16], d1, {M128_N8}, p1;"
# The same 256 unswizzled bytes serve for every 8 rows.
DESCRIBE_TILE = "bfe.u32 r8, tile, 4, 14; cvt.u64.u32 d1, r8; or.b64 d1, d1, 0x400000080000;"

# Twice, warps 0-3 store an A of ones and read the sums, and one thread of warp 4 multiplies.
CHAIN = f"""
    .shared .b64 stored;
    .shared .b64 summed;
    .shared .b32 base;
    @leader mbarrier.init.shared.b64 [stored], 128;
    @leader mbarrier.init.shared.b64 [summed], 1;
    mov.b32 r4, 0x3c003c00;
    st.shared.b32 [slot], r4;
    fence.proxy.async;
    setp.eq.u32 p2, warp, 4;
    @p2 {ALLOC}
    bar.sync 0;
    ld.shared.b32 r0, [base];
    mov.u32 r2, 0;
    @p2 bra multiplier;
    mad.lo.u32 r1, warp, 0x200000, r0;
store:
    {STORE}
    {AWAIT_STORES}
    {BEFORE} mbarrier.arrive.shared.b64 _, [stored];
    {wait("[summed]", "r2")}
    {AFTER} {LOAD}
    {AWAIT_LOADS}
    add.u32 r2, r2, 1;
    setp.lt.u32 p0, r2, 2;
    @p0 bra store;
    st.global.b32 [mine], r5;
    {BEFORE} bra end;
multiplier:
    {DESCRIBE_TILE}
    elect.sync _|p0, -1;
    @!p0 bra end;
multiply:
    {wait("[stored]", "r2")}
    setp.ne.u32 p1, r2, 0;
    {AFTER} {MMA}
    {COMMIT}
    add.u32 r2, r2, 1;
    setp.lt.u32 p0, r2, 2;
    @p0 bra multiply;
end:
    bar.sync 1;
    @p2 {DEALLOC}
"""
CHAIN_LAUNCH = {"block": 160, "out": np.zeros(128, np.float32), **BLACKWELL}


@pytest.mark.parametrize(("target", "gpu"), [("sm_100f", "b200"), ("sm_100f", "b300"), ("sm_110f", "thor")])
def test_a_chain(target, gpu):
    assert_right(CHAIN, np.full(128, 32), **{**CHAIN_LAUNCH, "target": target, "gpu": gpu})


@pytest.mark.parametrize("checks", ["strict", "lenient"])
@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (AWAIT_STORES, "", "the write by `tcgen05.st.*wait::st"),
        (AWAIT_STORES, AWAIT_LOADS, "the write by `tcgen05.st.*wait::st"),
        (wait("[stored]", "r2"), "", "race in the tensor memory|before any wait saw"),
        (
            wait("[summed]", "r2"),
            "",
            "race in the tensor memory|before any wait saw|too many arrivals|deadlock",
        ),
        (COMMIT, "", "deadlock"),
        (COMMIT, BEFORE + "mbarrier.arrive.shared.b64 _, [summed];", "tcgen05.commit, and a wait"),
        (COMMIT, COMMIT + "st.shared.b32 [tile], 0;", "race at shared.*released early: tcgen05.commit"),
        ("fence.proxy.async;", "", "missing fence.proxy.async"),
        ("bar.sync 1;", "bar.warp.sync -1;", "race in the tensor memory|not all allocated"),
        (f"@p2 {DEALLOC}", "", "missing tcgen05.dealloc: the block exits with 32 columns"),
        (f"@p2 {DEALLOC}", f"@p2 {DEALLOC} bar.sync 0; @!p2 {LOAD}", "480 to 480 .* not all allocated"),
        ("ld.shared.b32 r0, [base];", "mov.b32 r0, 0;", "16 to 23 .* not all allocated"),
        ("[r1 + 16]", "[r1 + 28]", "508 to 515 .* not all allocated"),
        ("warp, 0x200000", "warp, 0", r"may reach lanes \d+ to \d+ of tensor memory, not 0 to 31"),
        ("r1, warp, 0x200000", "r1, thread, 0x10000", "disagree on the address"),
        ("elect.sync _|p0, -1;", "setp.lt.u32 p0, lane, 2;", "one thread of the warp must issue"),
        ("[r0 + 16], d1", "[r0 + 4], d1", "A and D overlap"),
        ("commit.cta_group::1", "commit.cta_group::2", "already used .cta_group::1"),
    ],
    ids=range(18),
)
def test_wrong_chains(old, new, message, checks):
    assert_caught(changed(CHAIN, old, new), message, checks=checks, **CHAIN_LAUNCH)


@pytest.mark.parametrize(
    ("fence", "rest"),
    [(BEFORE, " mbarrier.arrive"), (BEFORE, " bra end"), (AFTER, f" {LOAD}"), (AFTER, f" {MMA}")],
    ids=range(4),
)
def test_only_strict_wants_the_fences(fence, rest):
    body = changed(CHAIN, fence + rest, rest)
    assert_caught(body, f"missing {fence[:-1]}", **CHAIN_LAUNCH)
    assert_right(body, np.full(128, 32), checks="lenient", **CHAIN_LAUNCH)


def test_only_strict_wants_the_wait_for_a_load():
    body = changed(CHAIN, AWAIT_LOADS)
    assert_caught(body, "the read by `tcgen05.ld.*wait::ld", **CHAIN_LAUNCH)
    assert_right(body, np.full(128, 32), checks="lenient", **CHAIN_LAUNCH)
    after_its_barrier = changed(
        body, "mbarrier.arrive.shared.b64 _, [stored];", f"mbarrier.arrive.shared.b64 _, [stored]; {LOAD}"
    )
    assert_caught(after_its_barrier, "race in the tensor memory", checks="lenient", **CHAIN_LAUNCH)


def test_a_fence_on_the_wrong_side_of_its_wait_does_not_count():
    early = changed(changed(CHAIN, f"{BEFORE} mbarrier", "mbarrier"), AWAIT_STORES, BEFORE + AWAIT_STORES)
    assert_caught(early, "missing tcgen05.fence::before", **CHAIN_LAUNCH)
    done = wait("[summed]", "r2")
    early = changed(changed(CHAIN, f"{AFTER} {LOAD}", LOAD), done, AFTER + done)
    assert_caught(early, "missing tcgen05.fence::after", **CHAIN_LAUNCH)


def test_late_completion_shows_a_missing_commit_without_any_check():
    body = changed(CHAIN, COMMIT, "mbarrier.arrive.shared.b64 _, [summed];")
    assert np.isnan(execute(body, checks="off", **CHAIN_LAUNCH)[0]).all()


def test_the_pipeline_orders_mmas_of_one_accumulator_and_shape():
    again = changed(MMA, "p1;", "1;")
    assert_right(changed(CHAIN, MMA, MMA + again), np.full(128, 64), **CHAIN_LAUNCH)
    wider = changed(again, M128_N8, "0x08040010")
    assert_caught(changed(CHAIN, MMA, MMA + wider), "the write by `tcgen05.mma", **CHAIN_LAUNCH)


def test_an_mma_may_overwrite_the_a_of_an_earlier_one():
    over_a = f"tcgen05.mma.cta_group::1.kind::f16 [r0 + 16], d1, d1, {M128_N8}, 0;"
    assert_right(changed(CHAIN, MMA, MMA + over_a), np.full(128, 32), **CHAIN_LAUNCH)


def test_fences_put_two_warps_mmas_into_one_pipeline():
    again = changed(MMA, "p1;", "1;")
    body = changed(CHAIN, "[r0 + 16], d1", "d1, d1")
    body = changed(body, COMMIT, f"{BEFORE} mbarrier.arrive.shared.b64 _, [issued];")
    body = changed(body, "bar.sync 0;", "@leader mbarrier.init.shared.b64 [issued], 1; bar.sync 0;")
    second = f"{DESCRIBE_TILE} {wait('[issued]', 'r2')} {AFTER} @leader {again} @leader {COMMIT}"
    body = ".shared .b64 issued;" + changed(body, wait("[summed]", "r2"), second + wait("[summed]", "r2"))
    assert_right(body, np.full(128, 64), **CHAIN_LAUNCH)
    unfenced = changed(
        body, f"{BEFORE} mbarrier.arrive.shared.b64 _, [issued]", "mbarrier.arrive.shared.b64 _, [issued]"
    )
    assert_caught(unfenced, "the write by `tcgen05.mma", **CHAIN_LAUNCH)


def test_a_block_outlives_its_commits():
    body = changed(CHAIN, f"@p2 {DEALLOC}", f"@leader {COMMIT} @p2 {DEALLOC}")
    assert_caught(
        body, "in flight has yet to signal|exited before the write by `tcgen05.commit", **CHAIN_LAUNCH
    )


def test_an_allocation_waits_for_another_warp_to_free_its_columns():
    body = f"""
        .shared .b32 base;
        .shared .b32 second;
        setp.eq.u32 p2, warp, 0;
        @p2 tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [base], 512;
        bar.sync 0;
        @p2 {changed(ALLOC, "base", "second")}
        @p2 ld.shared.b32 r0, [second];
        @p2 {DEALLOC}
        @!p2 ld.shared.b32 r0, [base];
        @!p2 {changed(DEALLOC, "32;", "512;")}
        st.global.b32 [mine], r0;
    """
    assert_right(body, np.repeat([480, 0], 32), block=64, **BLACKWELL)


def test_options_of_the_mma():
    negated = changed(CHAIN, M128_N8, "0x08022010")
    assert_right(negated, np.full(128, -32), **CHAIN_LAUNCH)
    assert_right(changed(CHAIN, "p1;\n", "p1, 2;\n"), np.full(128, 16 / 4 + 16), **CHAIN_LAUNCH)
    masked = changed(CHAIN, f"{M128_N8}, p1", f"{M128_N8}, {{1, 0, 0x10000, 0}}, p1")
    assert_right(masked, np.where(np.isin(np.arange(128), (0, 80)), np.nan, 32), **CHAIN_LAUNCH)


@pytest.mark.parametrize("first_lane", [0, 16])
def test_64_rows_take_half_of_each_quarter(first_lane):
    body = changed(CHAIN, M128_N8, "0x04020010")
    body = changed(body, "[r0], [r0 + 16]", f"[r0 + {first_lane << 16}], [r0 + {(first_lane << 16) + 16}]")
    assert_right(body, np.where(np.arange(128) & 16 == first_lane, 32, np.nan), **CHAIN_LAUNCH)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (M128_N8, "0x10020010", "M must be 64 or 128, not 256"),
        (M128_N8, "0x08000010", "N must be a multiple of 8 up to 256, not 0"),
        (M128_N8, "0x08420010", "N must be a multiple of 8 up to 256, not 264"),
        (M128_N8, "0x08020014", "bits 0x4 must be 0"),
        (M128_N8, "0x08020090", "A and B must have the same type"),
        (M128_N8, "0x08020480", "D cannot have that type with inputs of .bf16"),
        (M128_N8, "0x08028010", "an A in tensor memory must be K-major"),
        ("kind::f16", "kind::tf32", "not of this .kind"),
        (f"f16 [r0], [r0 + 16], d1, {M128_N8}", "f8f6f4 [r0], [r0 + 16], d1, 0x08030010", "multiple of 16"),
        (
            f"f16 [r0], [r0 + 16], d1, {M128_N8}",
            "tf32 [r0], [r0 + 16], d1, 0x08030910",
            "needs swizzle mode 1",
        ),
        ("0x400000080000", "0x80000", "bits 46-48 must be 0b001"),
        ("0x400000080000", "0x6000400000080000", "no swizzle mode 3"),
        ("0x400000080000", "0x2400000080000", "base offset"),
        ("0x400000080000", "0x40003fff0000", "outside the block's shared memory"),
        ("f16 [r0]", "f16 [r0 + 0x100000]", "with M = 128 a matrix cannot start at lane 16"),
        ("[base], 32", "[base], 48", "a power of two from 32 to 512 columns, not 48"),
        ("r0, 32", "r0, 16", "no allocation of 16 columns"),
        (ALLOC, f"{ALLOC} @p2 {ALLOC.replace('32;', '64;')}", "64 columns may not follow one of 32"),
        (ALLOC, f"tcgen05.relinquish_alloc_permit.cta_group::1.sync.aligned; @p2 {ALLOC}", "relinquished"),
        (ALLOC, f"{ALLOC.replace('32;', '512;')} @p2 {ALLOC}", "deadlock(.|\n)*32 columns of tensor memory"),
        ("mma.cta_group::1", "mma.ws.cta_group::1", r"\.ws is not emulated"),
        ("kind::f16", "kind::mxf8f6f4.block_scale", r"\.block_scale is not emulated"),
    ],
    ids=range(22),
)
def test_what_the_manual_forbids(old, new, message):
    assert_caught(changed(CHAIN, old, new), message, schedules=["late"], **CHAIN_LAUNCH)


@pytest.mark.parametrize(("target", "gpu"), [("sm_100", "b200"), ("sm_90a", "h100"), ("sm_120a", "rtx5090")])
def test_other_targets_lack_it(target, gpu):
    assert_caught(CHAIN, f"such as sm_100f or sm_110a, not {target}", target=target, gpu=gpu)


def test_counters_tell_whether_work_overlaps_an_mma():
    serial = changed(CHAIN, AWAIT_LOADS, AWAIT_LOADS + "ex2.approx.f32 r6, r5;")
    other = f"tcgen05.mma.cta_group::1.kind::f16 [r0 + 8], d1, d1, {M128_N8}, 0;"
    # The next commit covers the other MMA, so only the first round has one.
    overlapped = changed(serial, COMMIT, f"{COMMIT} @!p1 {other}")
    for body, mmas, during in ((serial, 2, 0), (overlapped, 3, 4)):
        _, launch = execute(body, **CHAIN_LAUNCH)
        assert launch.tensor_flops == mmas * 2 * 128 * 8 * 16
        assert (launch.exponentials, launch.exponentials_during_mma) == (8, during)
        assert (launch.tensor_memory_loads, launch.tensor_memory_loads_during_mma) == (8, during)


CLUSTER_BARRIER = "barrier.cluster.arrive; barrier.cluster.wait;"
PAIR_DEALLOC = "@p2 tcgen05.dealloc.cta_group::2.sync.aligned.b32 r0, 32;"
# Each block loads a tile of its rank + 1, which is its A and its half of B, and tells the even block.
PAIR = f"""
    .shared .b64 full;
    .shared .b64 summed;
    .shared .b32 base;
    mov.u32 r3, %cluster_ctarank;
    setp.eq.and.u32 p3, r3, 0, leader;
    setp.eq.u32 p2, warp, 0;
    @leader mbarrier.init.shared.b64 [full], 1;
    @leader mbarrier.init.shared.b64 [summed], 1;
    fence.mbarrier_init.release.cluster;
    {CLUSTER_BARRIER} @p2 tcgen05.alloc.cta_group::2.sync.aligned.shared::cta.b32 [base], 32;
    bar.sync 0;
    ld.shared.b32 r0, [base];
    mov.u32 r6, full;
    and.b32 r6, r6, 0xfeffffff;
    mul.lo.u32 r7, r3, 128;
    @leader cp.async.bulk.tensor.1d.cta_group::2.shared::cluster.global.mbarrier::complete_tx::bytes
        [tile], [map, {{r7}}], [r6];
    @!p3 bra read;
    mbarrier.arrive.expect_tx.shared.b64 _, [full], 512;
    {wait("[full]", 0)}
    {DESCRIBE_TILE}
    tcgen05.mma.cta_group::2.kind::f16 [r0], d1, d1, {M256_N16}, 0;
    tcgen05.commit.cta_group::2.mbarrier::arrive::one.shared::cluster.multicast::cluster.b64 [summed], 3;
read:
    {wait("[summed]", 0)}
    {AFTER}
    mad.lo.u32 r1, warp, 0x200000, r0;
    tcgen05.ld.sync.aligned.32x32b.x2.b32 {{r4, r5}}, [r1 + 7];
    {AWAIT_LOADS}
    mad.lo.u32 r7, r3, 128, thread;
    mad.wide.u32 d0, r7, 8, out;
    st.global.v2.b32 [d0], {{r4, r5}};
    {BEFORE}
    {CLUSTER_BARRIER} {PAIR_DEALLOC}
"""
PAIR_LAUNCH = {
    "block": 128,
    "grid": 2,
    "cluster": 2,
    "out": np.zeros((2, 128, 2), np.float32),
    "tensor_map": TensorMap(np.repeat(np.float16([1, 2]), 128), (128,)),
    **BLACKWELL,
}


def test_a_pair_has_its_own_rows_and_both_halves_of_b():
    assert_right(PAIR, np.broadcast_to([[[16, 32]], [[32, 64]]], (2, 128, 2)), **PAIR_LAUNCH)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (f"{CLUSTER_BARRIER} @p2 tcgen05.alloc", "@p2 tcgen05.alloc", "may not have started"),
        (f"{CLUSTER_BARRIER} {PAIR_DEALLOC}", f"bar.sync 0; {PAIR_DEALLOC}", "race in the tensor memory"),
        (PAIR_DEALLOC, PAIR_DEALLOC.replace("p2", "leader"), "must take part"),
        (
            PAIR_DEALLOC,
            f"setp.eq.and.u32 p2, r3, 0, p2; {PAIR_DEALLOC}",
            "for a warp of rank 1|missing tcgen05.dealloc",
        ),
        ("1d.cta_group::2", "1d", "in the same block as the destination"),
        ("[full], 512", "[full], 256", "expected too few bytes|more bytes came"),
        ("[summed], 3", "[summed], 1", "deadlock"),
        (M256_N16, "0x10020010", "N must be a multiple of 16"),
    ],
    ids=range(8),
)
def test_wrong_pairs(old, new, message):
    assert_caught(changed(PAIR, old, new), message, **PAIR_LAUNCH)


def test_only_lenient_lets_tma_overwrite_the_address_without_a_fence():
    body = changed(PAIR, "[base], 32;", "[tile], 32;")
    body = changed(body, "r0, [base];", "r0, [tile]; bar.sync 0;")
    execute(body, checks="lenient", **PAIR_LAUNCH)
    assert_caught(body, "missing fence.proxy.async.*tcgen05.alloc", **PAIR_LAUNCH)


def test_only_lenient_lets_a_relaxed_barrier_publish_an_init():
    unfenced = f"fence.mbarrier_init.release.cluster;\n    {CLUSTER_BARRIER}"
    body = changed(PAIR, unfenced, "barrier.cluster.arrive.relaxed; barrier.cluster.wait;")
    execute(body, checks="lenient", **PAIR_LAUNCH)
    assert_caught(body, "missing fence.mbarrier_init", **PAIR_LAUNCH)


def test_a_pair_needs_a_cluster():
    assert_caught(PAIR, "needs a cluster of pairs of blocks, not of 1", **{**PAIR_LAUNCH, "cluster": 1})


def test_a_pair_that_never_uses_its_columns_still_meets_before_it_frees_them():
    allocation = PAIR[: PAIR.index("[base], 32;")] + "[base], 32; bar.sync 0; ld.shared.b32 r0, [base];"
    execute(f"{allocation} {CLUSTER_BARRIER} {PAIR_DEALLOC}", **PAIR_LAUNCH)
    assert_caught(f"{allocation} {PAIR_DEALLOC}", "must hear from the other", **PAIR_LAUNCH)
