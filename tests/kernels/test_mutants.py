"""Without any one fence, wait or barrier, a kernel must fail on the emulator, or be a listed survivor."""

import functools
from collections import defaultdict

import pytest

from tests.kernels import attention_survivors, gemm_survivors, mutant_cases, mutator

SURVIVORS = (*gemm_survivors.SURVIVORS, *attention_survivors.SURVIVORS)
FAMILIES = mutant_cases.families()
SCOPES = [pytest.param(False, id="sites"), pytest.param(True, id="copies", marks=pytest.mark.exhaustive)]
# This tests the tests, and slowly. These show in every run that mutants are still caught.
QUICK_TEMPLATES = ("add/", "matmul/mma_sync ", "write_kv_cache/", "rms_norm/")


@functools.cache
def benches(family):
    return [mutant_cases.Bench(variant) for variant in mutant_cases.representatives(FAMILIES[family])]


@functools.cache
def outcomes(family, each_copy):
    """The survivors, each with its variant. What one variant has no need of, the next one may."""
    caught, survived = set(), {}
    for bench in benches(family):
        assert bench.passes_unchanged, "every mutant would fail"
        tried = defaultdict(list)
        for mutant in bench.source.mutants(each_copy):
            if (change := (mutant.site, mutant.mutation)) not in caught:
                tried[change].append(mutant)
        for change, mutants in tried.items():
            survived.pop(change, None)
            if lucky := next((mutant for mutant in mutants if bench.catch(mutant.ptx) is None), None):
                survived[change] = bench.variant, lucky
            else:
                caught.add(change)
    print(f"{family}: {len(caught)} caught and {len(survived)} survive, in {len(benches(family))} variant(s)")
    return list(survived.values())


@pytest.mark.parametrize("each_copy", SCOPES)
@pytest.mark.parametrize(
    "family",
    [
        pytest.param(one, marks=[] if one.startswith(QUICK_TEMPLATES) else [pytest.mark.exhaustive])
        for one in FAMILIES
    ],
)
def test_every_mutant_is_caught_or_explained(emulator, family, each_copy):
    listed = [entry for entry in SURVIVORS if each_copy or not entry.single_copy]
    unexplained = [
        f"in {variant}, {mutant.mutation}: {mutant.site}"
        for variant, mutant in outcomes(family, each_copy)
        if not any(entry.excuses(variant, mutant) for entry in listed)
    ]
    if unexplained:
        pytest.fail("\n".join(unexplained), pytrace=False)


@pytest.mark.exhaustive
@pytest.mark.parametrize("each_copy", SCOPES)
def test_no_explanation_is_stale(emulator, each_copy):
    survived = [survivor for family in FAMILIES for survivor in outcomes(family, each_copy)]
    listed = [entry for entry in SURVIVORS if entry.single_copy == each_copy]
    assert [entry for entry in listed if not any(entry.excuses(*one) for one in survived)] == []


@pytest.mark.parametrize(
    ("instruction", "expected"),
    [
        ("@%p1 bar.warp.sync -1;", [""]),
        ("bar.sync \t0;", [""]),
        ("bar.sync %r1, 256;", ["", "bar.arrive %r1, 256;"]),
        ("cp.async.wait_group 2;", ["", "cp.async.wait_group 3;"]),
        ("cp.async.bulk.wait_group.read 0;", ["", "cp.async.bulk.wait_group.read 1;"]),
        ("cp.async.mbarrier.arrive.noinc.shared.b64 [%r1];", [""]),
        ("tcgen05.wait::ld.sync.aligned;", [""]),
        ("fence.proxy.async.shared::cta;", ["", "fence.acq_rel.cta;"]),
        ("barrier.cluster.arrive.aligned;", ["", "barrier.cluster.arrive.relaxed.aligned;"]),
        ("barrier.cluster.arrive.relaxed;", [""]),
        ("mbarrier.arrive.expect_tx.shared.b64 _, [%r1], 64;", ["", "mbarrier.arrive.shared.b64 _, [%r1];"]),
        (
            "mbarrier.try_wait.acquire.cluster.b64 done, [%r1], %r2;",
            ["setp.eq.u32 done, 0, 0;", "mbarrier.try_wait.acquire.cta.b64 done, [%r1], %r2;"],
        ),
    ],
)
def test_the_mutants_of_an_instruction(instruction, expected):
    ptx = f"before; {instruction} after;"
    (found,) = mutator.SYNCHRONISATION.finditer(ptx)
    mutants = [mutator.mutate(ptx, [found], mutation) for mutation in mutator.MUTATIONS]
    assert [one for one in mutants if one != ptx] == [f"before; {one} after;" for one in expected]


def test_other_instructions_are_left_alone():
    ptx = "mbarrier.init.b64 [%r1], 1; cp.async.bulk.global.mbarrier::complete_tx [%r1]; bra barrier_wait;"
    assert mutator.opcodes(ptx) == []
