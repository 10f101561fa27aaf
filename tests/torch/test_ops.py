"""tilewright.torch's ops, on host tensors: each call still runs our kernels, on the GPU or the emulator."""

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode

import tilewright as tw
import tilewright.torch as twt
from tests.runtime.support import run_python

OPS = torch.ops.tilewright
ACTIVATIONS = {
    None: lambda x: x,
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "silu": F.silu,
}


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
    torch.compiler.reset()


def integers(*shape, dtype=torch.float16, grad=False):
    return torch.randint(-2, 3, shape).to(dtype).requires_grad_(grad)


def ids(*values):
    return torch.tensor(values, dtype=torch.int32)


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
        self.names.append(op.name())
        return op(*arguments, **(keywords or {}))


# By name: the op, the shapes of the operands that autocast converts, and its other arguments.
CASES = {
    "matmul": ("matmul", [(2, 1, 5, 16), (3, 16, 8)], {"bias": torch.ones(8), "activation": "relu"}),
    "vector": ("matmul", [(16,), (3, 16, 8)], {"out_dtype": "float32"}),
    "linear": ("linear", [(2, 5, 16), (8, 16)], {}),
    "attention": (
        "attention",
        [(2, 4, 5, 16), (1, 2, 7, 16), (1, 2, 7, 8)],
        {"causal": "bottom_right", "window": 3, "scale": 0.5, "sinks": torch.ones(4), "kv_end": ids(7, 6)},
    ),
    "lse": ("attention", [(5, 16), (5, 16), (5, 16)], {"causal": True, "return_lse": True}),
    "routed": ("grouped_matmul", [(2, 16), (3, 8, 16)], {"expert_ids": ids([0, 2], [1, 0])}),
    "sorted": ("grouped_matmul", [(5, 16), (2, 8, 16)], {"offsets": ids(2, 5), "bias": torch.ones(2, 8)}),
    "moe": (
        "moe",
        [(2, 16), (3, 16, 16), (3, 16, 8)],
        {"expert_ids": ids([0, 2], [1, 0]), "routing_weights": torch.full((2, 2), 1 / 3)},
    ),
    "conv2d": (
        "conv2d",
        [(2, 8, 6, 5), (16, 8, 3, 2)],
        {"stride": (2, 1), "padding": 1, "bias": torch.ones(16)},
    ),
}
every_case = pytest.mark.parametrize("case", CASES)


def call(module, case, operands):
    name, _, options = CASES[case]
    return getattr(module, name)(*operands, **options)


def operands_of(case, **kind):
    return [integers(*shape, **kind) for shape in CASES[case][1]]


def assert_same(result, expected):
    torch.testing.assert_close(result, expected, rtol=0, atol=0)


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
    differentiable = op in (OPS.matmul.default, OPS.linear.default)
    arguments[0].requires_grad_(differentiable)
    torch.library.opcheck(op, arguments)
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
    assert_same(result, call(tw, case, [x.to(dtype) for x in operands]))


def test_autocast_on_cuda():
    with torch._subclasses.FakeTensorMode():
        x = torch.empty(4, 8, device="cuda")
        torch.set_autocast_enabled("cuda", True)
        try:
            assert twt.linear(x, x).dtype == torch.get_autocast_dtype("cuda") == torch.float16
        finally:
            torch.set_autocast_enabled("cuda", False)


def gradients(function, operands, weights):
    return torch.autograd.grad((function(*operands) * weights).sum(), operands)


def assert_gradients(ours, theirs, operands, tolerance=0):
    exact = [x.detach().double().requires_grad_() for x in operands]
    weights = integers(*theirs(*exact).shape)
    with Calls() as calls:
        found = gradients(ours, operands, weights)
    assert not {"aten::mm", "aten::bmm", "aten::addmm", "aten::mv", "aten::dot"} & set(calls.names)
    expected = [g.to(x.dtype) for g, x in zip(gradients(theirs, exact, weights), operands, strict=True)]
    torch.testing.assert_close(list(found), expected, rtol=tolerance, atol=tolerance)
    return found


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((5, 16), (16, 8)),
        ((16,), (16,)),
        ((16,), (2, 16, 8)),
        ((2, 5, 16), (16,)),
        ((2, 3, 5, 16), (16, 8)),
        ((5, 16), (2, 3, 16, 8)),
        ((2, 1, 5, 16), (3, 16, 8)),
        ((2, 5, 16), (2, 16, 8)),
        ((2, 0, 16), (16, 8)),
        ((5, 0), (0, 8)),
    ],
)
@pytest.mark.parametrize("out_dtype", [None, torch.float32])
def test_gradients_of_matmul(a, b, out_dtype):
    bias = integers(*(b[-1:] if len(b) > 1 else (1,)), dtype=torch.float32, grad=True)
    assert_gradients(
        lambda a, b, bias: twt.matmul(a, b, bias=bias, out_dtype=out_dtype),
        lambda a, b, bias: a @ b + bias.squeeze(),
        [integers(*a, grad=True), integers(*b, grad=True), bias],
    )


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 2**-6)])
def test_gradients_of_linear(activation, dtype, tolerance):
    operands = [(integers(*shape, dtype=dtype) / 4).requires_grad_() for shape in ((2, 5, 16), (8, 16), (8,))]
    found = assert_gradients(
        lambda *operands: twt.linear(*operands, activation=activation),
        lambda *operands: ACTIVATIONS[activation](F.linear(*operands)),
        operands,
        tolerance,
    )
    assert found[1].stride() == operands[1].stride()


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_second_derivatives(activation):
    def slope(function):
        return lambda x, w: torch.autograd.grad(function(x, w).square().sum(), x, create_graph=True)[0]

    assert_gradients(
        slope(lambda x, w: twt.linear(x, w, activation=activation)),
        slope(lambda x, w: ACTIVATIONS[activation](F.linear(x, w))),
        [(torch.randn(shape) / 4).requires_grad_() for shape in ((3, 8), (4, 8))],
        1e-5,
    )


def test_master_weights_get_gradients_under_autocast_and_compile():
    x, weight = integers(5, 16, dtype=torch.float32), integers(8, 16, dtype=torch.float32, grad=True)
    with torch.autocast("cpu", torch.bfloat16):
        result = torch.compile(twt.linear, fullgraph=True, backend="aot_eager")(x, weight)
    result.sum().backward()
    assert result.dtype == torch.bfloat16
    assert_same(weight.grad, x.sum(0).expand(8, 16))


@pytest.mark.parametrize("case", [case for case in CASES if CASES[case][0] not in ("matmul", "linear")])
@pytest.mark.parametrize("compiled", [False, True])
def test_the_others_run_forward_and_refuse_backward(case, compiled):
    operands = operands_of(case)
    operands[1].requires_grad_()
    run = torch.compile(call, fullgraph=True, backend="aot_eager") if compiled else call
    results = run(twt, case, operands)
    for result in results if isinstance(results, tuple) else [results]:
        with pytest.raises(tw.UnsupportedError, match=f"{CASES[case][0]} has no gradient"):
            result.sum().backward(retain_graph=not compiled)
        if compiled:
            break


@pytest.mark.parametrize("case", ["linear", "moe"])
def test_a_tangent_is_never_dropped(case):
    x, *others = operands_of(case)
    with forward_ad.dual_level(), pytest.raises(tw.UnsupportedError, match="forward-mode"):
        call(twt, case, [forward_ad.make_dual(x, x.clone()), *others])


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
