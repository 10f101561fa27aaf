"""What a plan gives when it is bound to another size, and how many sizes it serves. No kernel runs."""

import dataclasses
import random
from collections import Counter

import pytest

import tilewright as tw
from generator import WORKLOADS
from tests.runtime.sizes.ranges import RangePlan, axes_of, planned_alone, where_planning_parts
from tilewright import registry
from tilewright.core.kernel import AuxiliaryKernel
from tilewright.core.layout import Layout
from tilewright.core.sizes import EXACT_SIZES, Size, range_of
from tilewright.dtypes import BFLOAT16, FLOAT32, INT32
from tilewright.hardware import tuning_target
from tilewright.measure import workload
from tilewright.ops.attention import ATTENTION
from tilewright.ops.grouped_matmul.samples import GroupedMatmulRow
from tilewright.ops.matmul import LINEAR
from tilewright.ops.matmul.samples import MatmulRow
from tilewright.runtime import library
from tilewright.runtime.launch_plan import make_plan
from tilewright.runtime.library import Library
from tilewright.runtime.op import OPS

pytestmark = pytest.mark.filterwarnings("ignore::tilewright.PerformanceWarning")
on_each_arch = pytest.mark.parametrize("arch", library.shipped().archs, ids=str)
ENTRIES = workload.read([WORKLOADS])
VARYING_OPS = {entry.op for entry in ENTRIES if entry.row.call().op.varying != {}}
TOKEN_COLUMNS = ("m", "tokens", "seq_k")


def stretched(layout, old, new):
    """With its axes of one size at another. The strides that step over them follow, if they fit evenly."""
    shape, strides = list(layout.shape), list(layout.strides)
    for axis in (axis for axis, size in enumerate(shape) if size == old):
        shape[axis], reach = new, abs(strides[axis]) * old
        strides = [
            step // old * new if 0 < reach <= abs(step) and step % old == 0 else step for step in strides
        ]
    return layout._replace(shape=tuple(shape), strides=tuple(strides))


def neighbour(call, rng):
    """Mostly the same call with other rows. Sometimes an array is left behind, or gets another stride."""
    _, trace = call.traced(axes := axes_of(call))
    old = rng.choice([size.value for size in trace.inputs[: len(axes) // 2] if type(size) is Size])
    new = rng.choice(range_of(old)) if rng.random() < 0.8 else max(0, old + rng.randint(-40, 40))
    layouts = [layout and stretched(layout, old, new) for layout in (*call.operands, call.out)]
    odd, chance = rng.choice([at for at, one in enumerate(layouts) if one and one.shape]), rng.random()
    if chance < 0.1:
        layouts[odd] = (*call.operands, call.out)[odd]
    elif chance < 0.2:
        first, *others = layouts[odd].strides
        layouts[odd] = layouts[odd]._replace(
            strides=(rng.choice((0, -first, first + 1, first + 64)), *others)
        )
    return call._replace(operands=tuple(layouts[:-1]), out=layouts[-1])


def with_tokens(row, tokens):
    (column,) = (name for name in TOKEN_COLUMNS if hasattr(row, name))
    is_prefill = column == "seq_k" and row.seq_q == row.seq_k
    return dataclasses.replace(row, **dict.fromkeys(("seq_q", column) if is_prefill else [column], tokens))


def random_tokens(rng):
    return int(2 ** rng.uniform(4.1, 13))


def varied_calls(arch, rng):
    """Each variant's own cases, pinned to it; then the workload and the models' calls, at any size."""
    gpu = tuning_target(arch)
    for variant in library.shipped().variants(arch).values():
        if not isinstance(kernel := variant.kernel, AuxiliaryKernel):
            cases = list(registry.samples_of(kernel.op).cases(kernel, gpu))
            for call in rng.sample(cases, min(len(cases), 3)):
                if not any(kernel.refusal(problem, gpu) for problem in call.lower().problems):
                    yield kernel.op, call._replace(config=variant)
    for op in sorted(VARYING_OPS):
        for entry in rng.choices([entry for entry in ENTRIES if entry.op == op], k=12):
            call = with_tokens(entry.row, random_tokens(rng)).call()
            yield op, call._replace(out=rng.choice((None, *call.lower().results[: "out" in call.op.returns])))
    yield from ((name, make(random_tokens(rng))) for name, make in MODELS_CALLS.items())


@on_each_arch
def test_a_bound_plan_is_byte_for_byte_the_plan_of_that_size(arch):
    gpu, rng, served = tuning_target(arch), random.Random(arch.name), Counter()
    for op, call in varied_calls(arch, rng):
        plan = RangePlan.of(call, gpu)
        assert plan.image == planned_alone(call, gpu), call
        for other in (neighbour(call, rng) for _ in range(3 if plan.program else 0)):
            if image := plan.bound_to(other):
                # This raises if the call is wrong.
                assert image == planned_alone(other, gpu), (call, other)
                served[op] += other != call
    assert (+served).keys() >= VARYING_OPS
    assert served.total() > 200


def assert_one_plan(call_with, tokens, gpu):
    """For the sixteen sizes around that one."""
    first, start = call_with(tokens), (tokens - 1) // 16 * 16 + 1
    plan = RangePlan.of(first, gpu)
    for size in range(start, start + 16):
        if not plan.bound_to(other := call_with(size)):
            line = where_planning_parts(first, other, gpu)
            pytest.fail(f"{line} keeps a plan for {tokens} from serving {size}, on {gpu.name}: {first}")


@on_each_arch
def test_ranges_are_16_wide_for_every_weight_of_the_workload(arch):
    rng = random.Random(arch.name)
    rows = {with_tokens(entry.row, EXACT_SIZES): None for entry in ENTRIES if entry.op in VARYING_OPS}
    for row in rows:
        # A transposed A has its rows side by side, so their number decides its alignment.
        if not getattr(row, "layout", "n").startswith("t"):
            for tokens in (rng.randint(17, 1024), random_tokens(rng)):
                assert_one_plan(
                    lambda size, row=row: with_tokens(row, size).call(), tokens, tuning_target(arch)
                )


def dense(*shape):
    return Layout.dense(BFLOAT16, shape)


def in_cache(keys):
    return dense(2, 8, 16384, 128)._replace(shape=(2, 8, keys, 128))


def by_position(heads, tokens):
    return dense(1, tokens, heads, 128).permuted((0, 2, 1, 3))


def experts(tokens, **columns):
    return GroupedMatmulRow(tokens=tokens, experts=128, n=1536, k=2048, **columns).call()


def indices(*shape):
    return Layout.dense(INT32, shape)


WEIGHT, POOL = dense(4096, 4096), dense(20000, 16, 8, 128)
MODELS_CALLS = {
    "a leading 1": lambda m: LINEAR.describe(dense(1, m, 4096), WEIGHT, dense(4096), activation="gelu"),
    "one token each": lambda m: LINEAR.describe(dense(m, 1, 4096), WEIGHT, out=dense(m, 1, 4096)),
    "columns of x": lambda m: LINEAR.describe(dense(m, 8192)._replace(shape=(m, 4096)), WEIGHT),
    "a Config": lambda m: LINEAR.describe(dense(m, 4096), WEIGHT, config=tw.Config(batch_invariant=True)),
    "a narrow weight": lambda m: LINEAR.describe(dense(m, 4096), dense(56, 4096)),
    "unaligned": lambda m: LINEAR.describe(dense(m, 1001), dense(999, 1001)),
    "a residual": lambda m: LINEAR.describe(dense(m, 4096), WEIGHT, residual=dense(m, 4096)),
    "an unaligned gate": lambda m: OPS[tw.gated_linear].describe(dense(m, 1001), *[dense(999, 1001)] * 2),
    "fp8 codes": lambda m: OPS[tw.quantize_fp8].describe(dense(m, 7168)),
    "a layer of experts": lambda m: experts(m, top_k=8, form="moe"),
    "sorted rows": lambda m: experts(m, top_k=1, form="offsets"),
    "a sum of odd width": lambda m: OPS[tw.add].describe(dense(1, m, 2880), dense(1, m, 2880)),
    "a static cache": lambda keys: ATTENTION.describe(dense(2, 32, 1, 128), in_cache(keys), in_cache(keys)),
    "a window": lambda tokens: ATTENTION.describe(
        *(by_position(heads, tokens) for heads in (32, 8, 8)), causal=True, window=100, return_lse=True
    ),
    "a step over pages": lambda tokens: OPS[tw.varlen_attention].describe(
        dense(tokens, 32, 128), POOL, POOL, indices(9), seqlens_k=indices(8), page_table=indices(8, 512)
    ),
    "more sequences": lambda n: OPS[tw.varlen_attention].describe(
        dense(n, 32, 128), POOL, POOL, indices(n + 1), seqlens_k=indices(n), page_table=indices(n, 12)
    ),
    "packed prompts": lambda tokens: OPS[tw.varlen_attention].describe(
        *(dense(tokens, heads, 128) for heads in (32, 8, 8)), indices(5), indices(5), causal=True
    ),
    "a write to pages": lambda tokens: OPS[tw.write_kv_cache].describe(
        *[dense(tokens, 8, 128)] * 2, POOL, POOL, indices(tokens)
    ),
    "a norm of each head": lambda tokens: OPS[tw.rms_norm].describe(by_position(32, tokens), dense(128)),
    "a norm as wide as it is tall": lambda m: OPS[tw.rms_norm].describe(
        dense(m, 128), dense(128), out=dense(m, 128)
    ),
    "a rotation of fused projections": lambda tokens: OPS[tw.rope].describe(
        *(dense(tokens, 48, 128)._replace(shape=(tokens, heads, 128)) for heads in (32, 8)),
        dense(4096, 128),
        indices(tokens),
        k_norm=dense(128),
        k_cache=POOL,
        slots=indices(tokens),
    ),
    "routing into given arrays": lambda tokens: OPS[tw.topk_routing].into.call(
        {"logits": dense(tokens, 128), "bias": dense(128), "ids": indices(tokens, 8)}
        | {"weights": Layout.dense(FLOAT32, (tokens, 8))},
        (8, "softmax", True, 1, 1, 1.0, None),
    ),
    "chunked prefill": lambda tokens: ATTENTION.describe(
        dense(2, 32, tokens, 128), *[in_cache(tokens + 512)] * 2, causal="bottom_right"
    ),
}


@on_each_arch
@pytest.mark.parametrize("name", MODELS_CALLS)
def test_ranges_are_16_wide_for_the_layouts_of_real_models(name, arch):
    # Some are also the size of another axis.
    for tokens in (17, 32, 50, 128, 129, 256, 700, 4096):
        assert_one_plan(MODELS_CALLS[name], tokens, tuning_target(arch))


def test_every_op_is_held_to_that_or_says_that_nothing_varies():
    calls = [*(entry.row.call() for entry in ENTRIES), *(make(17) for make in MODELS_CALLS.values())]
    ours = {op for op in OPS.values() if getattr(tw, op.name, None) is op.function and op.varying != {}}
    assert ours == {call.op for call in calls if call.op.public and call.op.varying != {}}


def test_a_measured_size_keeps_its_winner_and_the_rest_of_its_range_one_plan(monkeypatch):
    measured = Library(library.shipped().folder)
    monkeypatch.setattr(library, "shipped", lambda: measured)
    arch = measured.archs[0]
    gpu, calls = tuning_target(arch), {m: MatmulRow(m=m, n=512, k=512).call() for m in range(97, 113)}
    (problem,), modelled = calls[100].lower().problems, make_plan(calls[100], gpu).kernels
    able = (name for name, one in measured.variants(arch).items() if not one.kernel.refusal(problem, gpu))
    winner = next(name for name in able if name not in modelled)
    measured._timings = {gpu.identity: {problem.key: (winner, 1.0)}}

    assert make_plan(calls[100], gpu).kernels[0] == winner
    for first, expected in ((100, {100}), (101, calls.keys() - {100})):
        plan = RangePlan.of(calls[first], gpu)
        assert plan.image == planned_alone(calls[first], gpu)
        assert {first} | {m for m, call in calls.items() if plan.bound_to(call)} == expected
