"""tilewright.torch's ops, on host tensors: each call still runs our kernels, on the GPU or the emulator."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

import tilewright as tw
import tilewright.torch as twt
from tests.runtime.support import run_python
from tests.torch.cases import (
    CASES,
    DIFFERENTIABLE,
    Calls,
    assert_same,
    call,
    every_case,
    integers,
    operands_of,
)

OPS = torch.ops.tilewright
pytestmark = pytest.mark.usefixtures("afresh")


def test_it_is_imported_only_on_request():
    modules = "import sys; print({'torch', 'transformers'} & set(sys.modules))"
    printed = run_python("-c", f"import tilewright; {modules}; import tilewright.torch; {modules}").stdout
    assert printed.split() == ["set()", "{'torch'}"]


@every_case
def test_opcheck(case):
    class Checked(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
            dispatched.append((op, arguments))
            return op(*arguments)

    dispatched, operands = [], operands_of(case)
    with Checked():
        result = call(twt, case, operands)
    assert_same(result, call(tw, case, operands))
    assert_same(result, call(twt, case, operands))

    ((op, arguments),) = dispatched
    differentiable = case in DIFFERENTIABLE
    arguments[0].requires_grad_(differentiable)
    # test_schema compares operands with allclose, which has no kernel for fp8.
    checks = [
        check for check in torch.library._OPCHECK_DEFAULT_UTILS if (case, check) != ("fp8", "test_schema")
    ]
    torch.library.opcheck(op, arguments, test_utils=checks)
    arguments[0].requires_grad_()
    torch.library.opcheck(op, arguments, test_utils="test_autograd_registration")


def test_inductor_compiles_every_op_in_one_graph():
    """Its code asserts that each real result has the strides of the fake one."""

    def everything(operands):
        return [call(twt, case, operands[case]) for case in CASES]

    operands = {case: operands_of(case) for case in CASES}
    compiled = torch.compile(everything, fullgraph=True)(operands)
    torch.testing.assert_close(compiled, everything(operands), rtol=0, atol=0, check_stride=True)


@pytest.mark.parametrize(
    "arrange",
    [
        lambda x: x.contiguous(memory_format=torch.channels_last),
        lambda x: x.contiguous(memory_format=torch.channels_last)[0, :, :1],
        lambda x: x[:, :1].expand(x.shape),
    ],
)
def test_conv2d_has_the_strides_of_its_fake(arrange):
    x, weight = arrange(integers(2, 8, 6, 5)), integers(16, 8, 3, 3)
    with Calls():
        real = twt.conv2d(x, weight, padding="same")
    with torch._subclasses.FakeTensorMode() as mode:
        fake = twt.conv2d(mode.from_tensor(x), mode.from_tensor(weight), padding="same")
    assert (real.shape, real.stride()) == (fake.shape, fake.stride())
    assert_same(real, F.conv2d(x.float(), weight.float(), padding="same").half())


def test_one_graph_serves_every_image():
    def layer(x, weight):
        return twt.conv2d(x, weight, stride=2, padding=1).flatten(2)

    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    weight = integers(16, 8, 3, 3)
    for shape, stance in (((2, 8, 6, 5), "default"), ((4, 8, 9, 7), "fail_on_recompile")):
        x = integers(*shape).contiguous(memory_format=torch.channels_last)
        with torch.compiler.set_stance(stance):
            assert_same(compiled(x, weight), layer(x, weight))


def test_one_graph_serves_every_length():
    def layer(x, weight):
        q = twt.linear(x, weight).unflatten(-1, (2, 8)).transpose(1, 2)
        return twt.attention(q, q, q, causal=True).transpose(1, 2).view(x.shape)

    compiled, weight = (
        torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager"),
        integers(16, 16),
    )
    for length, stance in ((5, "default"), (9, "fail_on_recompile")):
        x = integers(3, length, 16)
        with torch.compiler.set_stance(stance):
            assert_same(compiled(x, weight), layer(x, weight))


@every_case
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_converts_the_operands_alone(case, dtype):
    operands = operands_of(case, dtype=torch.float32)
    with torch.autocast("cpu", dtype):
        result = call(twt, case, operands)
    assert_same(
        result, call(tw, case, operands if case in ("fp8", "norm") else [x.to(dtype) for x in operands])
    )


def test_autocast_on_cuda():
    with torch._subclasses.FakeTensorMode():
        x = torch.empty(4, 8, device="cuda")
        torch.set_autocast_enabled("cuda", True)
        try:
            assert twt.linear(x, x).dtype == torch.get_autocast_dtype("cuda") == torch.float16
        finally:
            torch.set_autocast_enabled("cuda", False)


@every_case
def test_a_config_reaches_the_op(case):
    impossible = tw.Config(tile_m=3, tma=False)
    for watcher in (contextlib.nullcontext(), Calls()):
        with watcher, pytest.raises(tw.UnsupportedError, match=r"tile_m ?= ?3"):
            call(twt, case, operands_of(case), config=impossible)
        with watcher, pytest.raises(tw.ShapeError, match=r"config must be a tw\.Config or None, not 'fast'"):
            call(twt, case, operands_of(case), config="fast")


@pytest.mark.parametrize("dynamic", [False, True])
def test_compiled_code_follows_its_config(dynamic):
    def backend(graph, _):
        seen.extend(node.args[-2] for node in graph.graph.nodes if node.target is OPS.linear.default)
        return graph

    def layer(x, config):
        return twt.linear(x, x, config=config) - twt.linear(x, x, config=tw.Config(batch_invariant=True))

    seen, compiled = [], torch.compile(layer, fullgraph=True, dynamic=dynamic, backend=backend)
    for config in (None, tw.Config(tma=False), tw.Config.preset("balanced")):
        assert not compiled(integers(5, 16), config).any()
    assert seen[::2] == [None, "tma=False", "tile_m=128, tile_n=128, tile_k=64, stages=3"]
    assert set(seen[1::2]) == {"batch_invariant=True"}


@pytest.mark.parametrize("text", ["fast", "speed=1", "tma=maybe", "stages=0"])
def test_a_config_that_is_written_out_wrongly_is_refused(text):
    with pytest.raises(tw.ShapeError, match=f"config is '{text}'"):
        OPS.linear(integers(5, 16), integers(8, 16), None, None, None, "strict", config=text)


@pytest.mark.parametrize(
    ("case", "multiply_adds"),
    [
        ("matmul", 6 * 5 * 8 * 16),
        ("vector", 3 * 8 * 16),
        ("linear", 10 * 8 * 16),
        ("gated", 2 * 10 * 8 * 16),
        ("fp8", 5 * 8 * 16),
        ("attention", 8 * 5 * 7 * (16 + 8)),
        ("lse", 5 * 5 * (16 + 16)),
        ("routed", 4 * 8 * 16),
        ("sorted", 5 * 8 * 16),
        ("moe", 4 * 3 * 8 * 16),
        ("conv2d", 2 * 16 * 3 * 6 * (8 * 3 * 2)),
    ],
)
def test_flops_are_counted(case, multiply_adds):
    with FlopCounterMode(display=False) as counter:
        call(twt, case, operands_of(case))
    assert counter.get_total_flops() == 2 * multiply_adds


def test_a_backward_pass_counts_as_torchs_does():
    def flops(linear):
        with FlopCounterMode(display=False) as counter:
            linear(integers(5, 16, grad=True), integers(8, 16, grad=True)).sum().backward()
        return counter.get_total_flops()

    assert flops(twt.linear) == flops(F.linear) == 3 * 2 * 5 * 8 * 16


def test_a_call_skips_the_dispatcher_only_if_nothing_would_notice():
    x, weight = integers(2, 5, 16), integers(8, 16)
    expected = tw.linear(x, weight)
    assert_same(twt.linear(x._neg_view(), weight), -expected)
    assert twt.linear(x.to("meta"), weight.to("meta")).shape == expected.shape
    assert_same(torch.vmap(twt.linear, (0, None))(x, weight), expected)
    assert_same(
        torch.jit.trace(lambda x, w: twt.linear(x, w), (x, weight), check_trace=False)(-x, weight), -expected
    )
    with torch.profiler.profile() as profile:
        twt.linear(x, weight)
    assert "tilewright::linear" in [event.name for event in profile.events()]

    class Marked(torch.Tensor):
        pass

    assert type(twt.linear(x.as_subclass(Marked), weight)) is Marked


@pytest.mark.parametrize("device_type", ["cpu", "meta"])
@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda x: twt.linear(x, x.T), r"must be \[..., K\] and \[N, K\]"),
        (lambda x: twt.matmul(x, x.T, activation="tanh"), "activation is 'tanh'"),
        (lambda x: twt.attention(x, x[:2], x[:2], causal=True), "could mean two things"),
        (lambda x: twt.attention(x[0], x[0], x[0]), r"q is \(8,\)"),
        (lambda x: twt.grouped_matmul(x, x[None]), "either expert_ids or offsets"),
    ],
)
def test_real_and_fake_calls_explain_a_mistake(device_type, mistake, words):
    with pytest.raises(tw.ShapeError, match=words):
        mistake(integers(4, 8).to(device_type))
