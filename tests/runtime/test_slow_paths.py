"""tw.PerformanceWarning: no slow path is silent, and no fast one is loud."""

import warnings

import pytest

import tilewright as tw
from generator import WORKLOADS
from tilewright.__main__ import main
from tilewright.hardware import GPUS
from tilewright.measure import workload
from tilewright.runtime import launch_plan, slow_paths
from tilewright.runtime.op import OPS

pytestmark = pytest.mark.filterwarnings("error::tilewright.PerformanceWarning")
FP8 = "float8_e4m3fn"


@pytest.fixture(autouse=True)
def _nothing_reported(monkeypatch):
    monkeypatch.setattr(slow_paths, "_reported", set())


@pytest.fixture
def plan(device):
    """Chooses a call's kernels for the device, and compiles none."""

    def plan(op, *arrays, **options):
        layouts = {name: getattr(x, "_layout", x) for name, x in options.items()}
        return launch_plan.make_plan(OPS[op].describe(*(x._layout for x in arrays), **layouts), device.gpu)

    return plan


def half(*shape):
    return tw.empty(shape, "bfloat16")


def of(dtype, *shape):
    return tw.empty(shape, dtype)


def qkv(dim, dtype="bfloat16", queries=512, keys=512):
    return of(dtype, 1, 8, queries, dim), *[of(dtype, 1, 2, keys, dim)] * 2


def moe(inner):
    return half(512, 512), half(4, 2 * inner, 512), half(4, 512, inner), of("int32", 512, 2), half(512, 2)


def fp8(a, b):
    return a, b, of("float32", 1), of("float32", 1)


# An op, its slow arrays, what the warning says of them, and the arrays once they are cured.
SLOW = {
    "wide heads": (
        tw.attention,
        lambda: qkv(640),
        "q has heads of 640.*at most 576.*no fast kernel exists",
        None,
    ),
    "float32": (tw.attention, lambda: qkv(64, "float32"), "q is float32.*convert", lambda: qkv(64)),
    "odd heads": (tw.attention, lambda: qkv(100), "q has a stride of 100.*multiple of 8", lambda: qkv(104)),
    "keys transposed": (
        tw.attention,
        lambda: (half(8, 512, 64), half(8, 64, 512).mT, half(8, 512, 64)),
        "k has a stride of 512.*make k contiguous",
        lambda: [half(8, 512, 64)] * 3,
    ),
    "unaligned": (
        tw.linear,
        lambda: (half(16, 8191), half(8192, 8191)),
        "weight has a stride of 8191 elements of bfloat16.*pad the rows of weight to a multiple of 8",
        lambda: (half(16, 8192), half(8192, 8192)),
    ),
    "float32 rows": (
        tw.linear,
        lambda: (of("float32", 8192, 4001), of("float32", 8, 4001)),
        "x has .*a multiple of 4",
        None,
    ),
    "vocabulary": (
        tw.matmul,
        lambda: (half(16, 768), half(768, 50257)),
        "b has a stride of 50257.*pad",
        None,
    ),
    "strided": (
        tw.linear,
        lambda: (half(16, 8192), half(4096, 16384)[:, ::2]),
        "weight has a stride of 2 .*make weight contiguous",
        None,
    ),
    "offset": (
        tw.linear,
        lambda: (half(8192, 4104)[:, 2:4098], half(16, 4096)),
        "x has an address that is aligned to 4 bytes.*copy x",
        lambda: (half(8192, 4104)[:, 8:], half(16, 4096)),
    ),
    "fp8 layout": (
        tw.scaled_matmul,
        lambda: fp8(of(FP8, 8192, 8192).T, of(FP8, 16, 8192).T),
        "a has a stride of 8192 along K.*store a with K contiguous",
        lambda: fp8(of(FP8, 8192, 8192), of(FP8, 16, 8192).T),
    ),
    "experts": (
        tw.grouped_matmul,
        lambda: (half(1024, 1001), half(4, 512, 1001), of("int32", 1024)),
        "weights has a stride of 1001.*pad",
        None,
    ),
    "moe": (tw.moe, lambda: moe(1001), "tw.moe .*have a K or I of 1001.*pad", lambda: moe(1008)),
    "add": (
        tw.add,
        lambda: (half(4096, 4096), half(4096, 4096).T),
        "b has a stride of 4096.*contiguous",
        None,
    ),
}


@pytest.mark.parametrize("case", SLOW)
def test_it_gives_the_cause_and_a_cure_that_works(plan, case):
    op, slow, words, cured = SLOW[case]
    with pytest.raises(tw.PerformanceWarning, match=words):
        plan(op, *slow())
    assert not cured or plan(op, *cured()).launches


def test_a_convolution_past_the_reach_of_tma(plan, device):
    x, weight = half(8, 128, 256, 64).transpose(0, 3, 1, 2), half(256, 3, 3, 64).transpose(0, 3, 1, 2)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        plan(tw.conv2d, x, weight, stride=(1, 9))
    assert len(caught) == (device.gpu.family in ("wgmma", "tcgen05"))
    assert all("no fast kernel exists yet" in str(one.message) for one in caught)


def test_what_is_small_or_asked_for_or_at_its_best_is_quiet(plan):
    square, single = of("float16", 1024, 1024), of("float32", 1024, 1024)
    quiet = [
        plan(tw.attention, *qkv(640, queries=4, keys=16)),
        plan(tw.linear, square, square, config=tw.Config(async_copy=False)),
        plan(tw.linear, half(1024, 1001), half(1024, 1001), config=tw.Config(async_copy=False)),
        plan(tw.matmul, square.T, square, config=tw.Config.preset("balanced")),
        plan(tw.attention, *qkv(640), config=tw.Config(async_copy=False)),
    ]
    assert all("_any_" in one.kernels[0] for one in quiet)
    assert "_f32_nt_" in plan(tw.linear, single, single).kernels[0]
    assert plan(tw.linear, half(16, 101), half(64, 101)).launches


def test_a_copy_is_reported_only_if_it_is_dear(plan):
    assert plan(tw.linear, half(16384, 8191), half(16384, 8191)).kernels[0].endswith("_pack")
    with pytest.raises(tw.PerformanceWarning, match=r"must copy weight for its kernel \(matmul_"):
        plan(tw.linear, half(16, 8192), half(8192, 8200)[:, 1:8193], config=tw.Config(async_copy=True))


def test_a_grouped_matmul_whose_result_has_ragged_rows(plan, device):
    arrays = half(1024, 1024), half(4, 1001, 1024), of("int32", 1024)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        is_general = "_any_" in plan(tw.grouped_matmul, *arrays).kernels[-1]
    assert ["out has a stride of 1001" in str(one.message) for one in caught] == [True] * is_general


@pytest.mark.parametrize("gpu", GPUS)
def test_the_default_workload_is_quiet(gpu):
    for entry in workload.read([WORKLOADS]):
        assert launch_plan.make_plan(entry.row.call(), GPUS[gpu]).launches


def test_one_cause_is_one_warning_at_the_callers_line(plan):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for keys in range(2000, 2020):
            plan(tw.attention, *qkv(640, queries=keys % 7 + 1, keys=keys))
            plan(tw.linear, half(4 * keys, 2 * keys + 1), half(16, 2 * keys + 1))
    assert [(one.category, one.filename) for one in caught] == [(tw.PerformanceWarning, __file__)] * 2
    # An error filter that comes later is still obeyed.
    with pytest.raises(tw.PerformanceWarning):
        plan(tw.attention, *qkv(640))


def test_as_an_error_it_is_raised_every_time_and_nothing_is_launched(emulator):
    arrays = moe(1001)
    for call in (tw.moe, tw.moe, lambda *arrays: tw.plan(tw.moe, *arrays)):
        with pytest.raises(tw.PerformanceWarning):
            call(*arrays)
    assert not emulator.take_launches()


@pytest.mark.parametrize(("head_dim", "said"), [(640, True), (512, False)])
def test_explain_says_so(capsys, head_dim, said):
    row = f"attention dtype=bf16 heads_q=8 heads_kv=2 seq_q=4096 seq_k=4096 head_dim={head_dim} --gpu h100"
    main(["explain", *row.split()])
    assert ("PerformanceWarning: it runs on a slow general kernel" in capsys.readouterr().out) == said
