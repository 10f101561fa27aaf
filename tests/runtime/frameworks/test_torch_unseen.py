"""torch cannot see a launch. Whatever it would then get wrong is refused, reported to it, or run eagerly.

A test on the device first makes its call once, so that the second could be a repeat call.
"""

import inspect
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

import tilewright as tw
from tests.runtime import toy
from tests.runtime.frameworks.test_torch_device import STANDS_IN, kind, read, to_device  # noqa: F401
from tilewright.runtime.arrays import foreign
from tilewright.runtime.op import OPS, Op

K = 16
pytestmark = pytest.mark.filterwarnings("ignore:.*is deprecated")


@pytest.fixture(params=["host", "device"])
def full(request, kind):  # noqa: F811
    """Makes a float16 tensor of one value."""
    if request.param == "device":
        return lambda value, *shape: to_device(np.full(shape, value, np.float16), kind)
    if kind.__dlpack_c_exchange_api__ is None:
        pytest.skip("host tensors are read in one way")
    return lambda value, *shape: torch.full(shape, value, dtype=torch.float16)


def values(tensor):
    return set((tensor.detach().numpy() if tensor.device.type == "cpu" else read(tensor)).flat)


class Layer(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def under_fake_mode(function, x):
    with FakeTensorMode(allow_non_fake_inputs=True):
        function(x)


TRACERS = {
    "jit.trace": torch.jit.trace,
    "jit.trace for inference": torch.inference_mode()(lambda function, x: torch.jit.trace(function, x)),
    "make_fx": lambda function, x: make_fx(function)(x),
    "make_fx before autograd": lambda function, x: make_fx(function, pre_dispatch=True)(x),
    "make_fx on fakes": lambda function, x: make_fx(function, tracing_mode="symbolic")(x),
    "export": lambda function, x: torch.export.export(Layer(function), (x,), strict=False),
    "fx": lambda function, x: torch.fx.symbolic_trace(function),
    "FakeTensorMode": under_fake_mode,
    "vmap": lambda function, x: torch.vmap(function)(x[None]),
    "grad": lambda function, x: torch.func.grad(lambda x: function(x).sum())(x),
    "jvp": lambda function, x: torch.func.jvp(function, (x,), (x,)),
    "functionalize": lambda function, x: torch.func.functionalize(function)(x),
}
WRAPS_ITS_ARGUMENT = ("make_fx on fakes", "export", "vmap", "grad", "jvp", "functionalize")


@pytest.mark.parametrize("tracer", TRACERS)
def test_a_traced_call_is_refused(full, tracer):
    x, weight, out = full(1, 2, K), full(1, 2, K), full(0, 2, 2)
    if STANDS_IN and type(x) is not torch.Tensor and tracer in WRAPS_ITS_ARGUMENT:
        pytest.skip("needs CUDA torch")
    plan = tw.plan(tw.linear, x, weight)
    calls = (
        lambda x: tw.linear(x, weight),
        lambda x: tw.linear(x, weight, out=out),
        lambda x: plan(x, weight),
        lambda x: tw.asarray(x),
    )
    for call in calls:
        call(x)
        with pytest.raises(tw.UnsupportedError, match=r"^x .*tilewright\.torch"):
            TRACERS[tracer](call, x)
    assert values(tw.linear(x, weight)) == {K}


@pytest.mark.parametrize("transform", ["grad", "functionalize"])
def test_so_is_a_call_whose_result_a_transform_would_wrap(full, transform):
    x = full(1, 2, K)
    if STANDS_IN and type(x) is not torch.Tensor:
        pytest.skip("needs CUDA torch")
    tw.linear(x, x)
    with pytest.raises(tw.UnsupportedError, match=r"tilewright\.torch"):
        TRACERS[transform](lambda _: tw.linear(x, x), x)


def test_a_tangent_is_refused(full):
    x, weight = full(1, 2, K), full(1, 2, K)
    tw.linear(x, weight)
    with forward_ad.dual_level():
        assert values(tw.linear(x, weight)) == {K}
        with pytest.raises(tw.UnsupportedError, match="x has a forward-mode tangent"):
            tw.linear(forward_ad.make_dual(x, x).as_subclass(type(x)), weight)


@pytest.mark.parametrize(
    "mode", [lambda: FlopCounterMode(display=False), torch.inference_mode, torch.no_grad]
)
def test_a_mode_that_only_looks_on_changes_nothing(full, mode):
    x = full(1, 2, K)
    for _ in range(2):
        with mode():
            result = tw.linear(x, x, out=full(0, 2, 2))
        assert values(result) == {K}


def test_a_default_device_leaves_a_repeat_call_quick(kind, monkeypatch):  # noqa: F811
    x = to_device(np.ones((2, K), np.float16), kind)
    tw.linear(x, x)
    monkeypatch.delattr(foreign, "borrow")
    with torch.device("meta"):
        result = tw.linear(x, x)
    assert values(result) == {K}


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_a_call_inside_an_autograd_function_is_replayed_and_takes_tangents(full):
    x, twos, weight = full(1, 2, K), full(2, 2, K), full(1, 2, K)

    class Linear(torch.autograd.Function):
        forward = jvp = staticmethod(lambda ctx, x: tw.linear(x.as_subclass(type(weight)), weight))

    def as_kind(tensor):
        return tensor.as_subclass(type(x))

    traced = torch.jit.trace(lambda x: Linear.apply(x), x, check_trace=False)
    assert values(as_kind(traced(twos))) == {2 * K}
    with forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(Linear.apply(forward_ad.make_dual(x, twos))).tangent
    assert values(as_kind(tangent)) == {2 * K}


def test_a_call_inside_a_custom_op_is_traced():
    @torch.library.custom_op("tilewright_tests::linear", mutates_args=())
    def linear(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        return tw.linear(x, weight)

    x = torch.ones(2, K, dtype=torch.float16)
    for tracer in ("jit.trace", "make_fx", "make_fx before autograd"):
        assert values(TRACERS[tracer](lambda y: linear(y, x) + 1, x.clone())(2 * x)) == {33}


@pytest.mark.parametrize("rows", [slice(0, 2), slice(2, 4)])
def test_a_view_of_a_freed_storage_is_refused(full, rows):
    whole, weight = full(1, 4, K), full(1, 2, K)
    tw.linear(whole[rows].as_subclass(type(whole)), weight)
    if STANDS_IN:
        whole = whole.clone().as_subclass(type(whole))  # memory that torch may resize
    view = whole[rows].as_subclass(type(whole))
    whole.untyped_storage().resize_(0)
    with pytest.raises(tw.ShapeError, match=r"x has shape \(2, 16\), but its storage has no memory"):
        tw.linear(view, weight)


def test_a_backward_pass_refuses_a_value_that_out_has_overwritten(full):
    w, x = full(1, 8).requires_grad_(), full(2, 8)
    plan = tw.plan(tw.add, x, x)
    for write in (tw.add, tw.add, plan, plan):
        loss = (w * x).sum()
        write(x, x, out=x)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
    assert values(x) == {32}


def test_only_what_is_written_counts_as_modified(full):
    """An op that mutates its first operand, with the kernel of `add`."""
    add = OPS[tw.add]
    op = Op(tw.add, add.lower, add.result_rule, mutates=add.operands[:1], public=False)
    tensors = a, b, out = full(1, 8), full(1, 8), full(0, 8)
    for _ in range(2):
        before = [tensor._version for tensor in tensors]
        op.run((a, b), (None,), out, None)
        assert [tensor._version > old for tensor, old in zip(tensors, before, strict=True)] == [1, 0, 1]


def test_out_may_be_a_parameter(full):
    x, parameter = full(1, 8), full(0, 8).requires_grad_()
    assert values(tw.add(x, x, out=parameter)) == {2}
    assert values(tw.add(x, parameter, out=parameter[:].as_subclass(type(x)))) == {3}


@pytest.mark.parametrize("part", [slice(None), slice(8)], ids=["whole", "part"])
def test_no_gradient_passes_a_tensor_that_out_has_overwritten(full, part):
    parameter = full(0, 16).requires_grad_()
    step = full(1, 16).add_(parameter)
    earlier, out = step.sum(), step[part].as_subclass(type(full(0, 1)))
    x = full(1, len(out))
    for _ in range(2):
        assert values(tw.add(x, x, out=out)) == {2}
    for later in (out, step):
        with pytest.raises(tw.UnsupportedError, match="overwritten, as out of an op that ignores autograd"):
            later.sum().backward(retain_graph=True)
    earlier.backward()
    assert set(parameter.grad.tolist()) == {1}


def graphs_of(function, *arguments):
    graphs = []
    torch.compiler.reset()
    result = torch.compile(function, backend=lambda graph, _: graphs.append(graph) or graph)(*arguments)
    return result, [[node.target for node in graph.graph.nodes if "call" in node.op] for graph in graphs]


def test_a_compiled_function_breaks_its_graph_around_a_call():
    x = torch.ones(16, 128)
    one = torch.ones(1)

    def scaled(x):
        codes = x.to(torch.float8_e4m3fn)
        return tw.scaled_matmul(codes, codes.T, one, one).float()

    result, graphs = graphs_of(scaled, x)
    assert values(result) == {128} and len(graphs) == 2

    def through_a_plan(x):
        on_gpu = tw.asarray(x.half())
        return torch.from_numpy(tw.plan(tw.linear, on_gpu, on_gpu)(on_gpu, on_gpu).numpy()) + 1

    assert values(graphs_of(through_a_plan, x)[0]) == {129}
    assert graphs_of(tw.linear, x.half(), x.half())[1] == []
    with pytest.raises(torch._dynamo.exc.Unsupported, match=r"tilewright\.torch"):
        torch.compile(scaled, backend="eager", fullgraph=True)(x)


def test_every_public_function_is_such_a_break():
    public = [getattr(tw, name) for name in tw.__all__]
    methods = tw.Tensor.numpy, tw.TensorMap.tiled, tw.TensorMap.load
    for function in (*filter(inspect.isfunction, public), *methods, toy.blend):
        assert function._torchdynamo_disable, function


@pytest.mark.exhaustive
def test_dynamo_may_be_imported_before_we_are():
    program = """
import torch._dynamo, tilewright
x, graphs = torch.ones(2, 16, dtype=torch.float16), []
torch.compile(lambda x: tilewright.linear(x, x), backend=lambda graph, _: graphs.append(graph) or graph)(x)
assert graphs == [] and torch._dynamo.utils.counters["frames"]["total"] <= 2
"""
    subprocess.run([sys.executable, "-c", program], check=True)
