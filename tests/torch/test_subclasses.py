"""Jagged tensors run on our kernels, and a patched layer leaves other subclasses to torch."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tilewright as tw
import tilewright.torch as twt
from tests.torch.cases import Calls, assert_same, integers

pytestmark = pytest.mark.usefixtures("afresh")


def jagged(*inner, **options):
    offsets = torch.tensor([0, 3, 3, 8])
    return torch.nested.nested_tensor_from_jagged(integers(8, *inner), offsets, **options)


def pair():
    layer = nn.Linear(16, 8, dtype=torch.float16)
    layer.load_state_dict({"weight": integers(8, 16), "bias": integers(8)})
    reference = copy.deepcopy(layer)
    twt.patch(layer)
    return layer, reference


@pytest.mark.parametrize(
    "make",
    [
        lambda: jagged(16, max_seqlen=5),
        lambda: jagged(16, lengths=torch.tensor([2, 0, 4])),
        lambda: jagged(2, 16).transpose(1, 2),
    ],
    ids=["packed", "with holes", "heads first"],
)
def test_a_jagged_input_runs_on_our_kernels(make):
    (layer, reference), x = pair(), make()
    with Calls() as calls:
        result = layer(x)
    assert calls.configs == [None] and result.shape == (*x.shape[:-1], 8)
    assert result._maybe_max_seqlen == x._maybe_max_seqlen
    assert_same(result.unbind(), tuple(map(reference, x.unbind())))


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
def test_a_jagged_input_has_gradients(compiled):
    def gradients(layer, run):
        x = source.detach().requires_grad_()
        run(x).values().square().sum().backward()
        return x.grad.values(), layer.weight.grad, layer.bias.grad

    (layer, reference), source = pair(), jagged(16)
    run = torch.compile(layer, fullgraph=True, backend="aot_eager") if compiled else layer
    assert_same(gradients(layer, run), gradients(reference, reference))


def test_a_jagged_residual_has_the_offsets_of_x():
    x, weight = jagged(16), integers(16, 16)
    assert_same(twt.linear(x, weight, residual=x).values(), (F.linear(x, weight) + x).values())
    for residual in (jagged(16), x.values()):
        with pytest.raises(tw.ShapeError, match="must be jagged alike"):
            twt.linear(x, weight, residual=residual)


def test_a_jagged_operand_that_no_kernel_takes_is_named():
    x = jagged(16)
    with pytest.raises(
        tw.UnsupportedError, match=r"q is jagged; tilewright\.torch\.attention needs a strided"
    ):
        twt.attention(x, x, x)
    with pytest.raises(tw.ShapeError, match="last axis must not be the jagged one"):
        twt.linear(x.transpose(1, 2), integers(4, 8))


class Int8(torch.Tensor):
    """Like torchao's, which cuda/test_models.py tries: a shell around its codes that knows F.linear."""

    def __new__(cls, codes):
        return torch.Tensor._make_wrapper_subclass(cls, codes.shape, dtype=torch.float16)

    def __init__(self, codes):
        self.codes = codes

    @classmethod
    def __torch_function__(cls, function, types, arguments=(), keywords=None):
        if function is F.linear:
            return F.linear(arguments[0], arguments[1].codes.half(), *arguments[2:])
        with torch._C.DisableTorchFunctionSubclass():
            return function(*arguments, **(keywords or {}))

    @classmethod
    def __torch_dispatch__(cls, op, types, arguments=(), keywords=None):
        if op is not torch.ops.aten.detach.default:
            raise NotImplementedError(op)
        return cls(arguments[0].codes)


def quantise(layer, x):
    layer.weight = nn.Parameter(Int8(layer.weight.detach().to(torch.int8)), requires_grad=False)
    return layer(x)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize(
    "use",
    [
        quantise,
        lambda layer, x: layer.double()(x.double()),
        lambda layer, x: layer.float()(x.float().to_sparse()),
        lambda layer, x: layer(torch.nested.nested_tensor([x, x[:2]])).unbind(),
    ],
    ids=["quantised", "float64", "sparse", "nested"],
)
def test_a_patched_layer_leaves_to_torch_what_our_kernels_cannot_read(use):
    (layer, reference), x = pair(), integers(5, 16)
    assert_same(use(layer, x), use(reference, x))


def test_patching_again_reports_a_layer_that_was_quantised_since():
    layer, _ = pair()
    quantise(layer, integers(5, 16))
    assert "a weight is a Int8" in twt.patch(layer).left[""]


@pytest.mark.parametrize(
    "trace",
    [
        lambda layer, x: torch.export.export(layer, (x,), strict=False),
        lambda layer, x: torch.export.export(layer, (x,), strict=True),
        lambda layer, x: torch.fx.symbolic_trace(layer),
    ],
    ids=["export", "strict export", "fx"],
)
def test_a_tracers_tensors_count_as_plain(trace):
    graph = trace(pair()[0], integers(5, 16)).graph
    assert [node.target for node in graph.nodes if node.op == "call_function"] == [
        torch.ops.tilewright.linear.default
    ]
