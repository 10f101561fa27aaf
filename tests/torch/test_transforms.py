"""torch.func and forward mode: of our ops, they give what they give of torch's."""

import inspect

import pytest
import torch
import torch.nn.functional as F
from torch import func, nn
from torch.autograd import forward_ad
from torch.utils._pytree import tree_map

import tilewright as tw
import tilewright.torch as twt
from tests.torch.cases import ACTIVATIONS, CASES, Calls, assert_same, every_case, integers, operands_of

pytestmark = pytest.mark.usefixtures("afresh")

# By name: ours, torch's, and the operands' shapes.
LAYERS = {
    "linear": (
        lambda x, w, bias: twt.linear(x, w, bias, activation="silu"),
        lambda x, w, bias: F.silu(F.linear(x, w, bias)),
        [(2, 4), (3, 4), (3,)],
    ),
    "residual": (
        lambda x, w, residual: twt.linear(x, w, activation="relu", residual=residual),
        lambda x, w, residual: F.relu(F.linear(x, w)) + residual,
        [(2, 4), (3, 4), (2, 3)],
    ),
    "gated": (
        lambda x, gate, up: twt.gated_linear(x, gate, up, activation="gelu_tanh"),
        lambda x, gate, up: F.gelu(F.linear(x, gate), approximate="tanh") * F.linear(x, up),
        [(2, 4), (3, 4), (3, 4)],
    ),
    "norm": (
        lambda x, weight, shift: twt.rms_norm(x + shift, weight, eps=0.5, weight_offset=1.0),
        lambda x, weight, shift: F.rms_norm(x + shift, [4], weight + 1, 0.5),
        [(2, 4), (4,), (4,)],
    ),
    "matmul": (
        lambda a, b, bias: twt.matmul(a, b, bias=bias, activation="gelu"),
        lambda a, b, bias: F.gelu(a @ b + bias),
        [(2, 1, 4), (4,), (1,)],
    ),
}


def loss(layer):
    return lambda *operands: layer(*operands).sin().sum()


def without_grad(function):
    return lambda *operands: function(*operands) * torch.no_grad()(function)(*operands)


def jvp(layer):
    return lambda *operands: func.jvp(layer, operands, tuple(x.cos() for x in operands))


def by_duals(layer):
    def tangent(x, *others):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(layer(forward_ad.make_dual(x, x.cos()), *others)).tangent

    return tangent


ALL = (0, 1, 2)
TRANSFORMS = {
    "grad": lambda layer: func.grad(loss(layer), ALL),
    "grad of grad": lambda layer: func.grad(loss(func.grad(loss(layer))), ALL),
    "no_grad inside": lambda layer: func.grad(loss(without_grad(layer)), ALL),
    "jvp": jvp,
    "jacrev": lambda layer: func.jacrev(layer, ALL),
    "jacfwd": lambda layer: func.jacfwd(layer, ALL),
    "jacfwd of the last": lambda layer: func.jacfwd(layer, 2),
    "hessian": lambda layer: func.hessian(loss(layer), (0, 1)),
    "jacfwd of jacfwd": lambda layer: func.jacfwd(func.jacfwd(layer), 1),
    "jacrev of jacfwd": lambda layer: func.jacrev(func.jacfwd(layer), 1),
    "batched backward": lambda layer: lambda *x: torch.autograd.functional.jacobian(layer, x, vectorize=True),
    "functionalize": func.functionalize,
    "linearize": lambda layer: lambda *x: func.linearize(layer, *x)[1](*x),
}


@pytest.mark.parametrize(
    ("layer", "transform"),
    [
        pytest.param(
            layer, name, marks=[] if layer == "linear" or name in ("grad", "jvp") else pytest.mark.exhaustive
        )
        for layer in LAYERS
        for name in TRANSFORMS
    ],
)
def test_a_transform(layer, transform):
    ours, theirs, shapes = LAYERS[layer]
    operands = [torch.randn(shape) for shape in shapes]
    torch.testing.assert_close(
        TRANSFORMS[transform](ours)(*operands), TRANSFORMS[transform](theirs)(*operands)
    )


@pytest.mark.parametrize("transform", [TRANSFORMS["grad"], jvp, by_duals], ids=["grad", "jvp", "duals"])
def test_a_compiled_transform(transform, monkeypatch):
    monkeypatch.setattr("tilewright.torch._autograd._has_compiled_tangents", False)
    ours, theirs, shapes = LAYERS["linear"]
    operands = [torch.randn(shape) for shape in shapes]
    compiled = torch.compile(transform(ours), fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(*operands), transform(theirs)(*operands))


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_a_tangent_goes_forward_and_then_through_the_backward_pass(activation):
    def tangents(layer):
        with forward_ad.dual_level():
            dual = forward_ad.make_dual(x, direction)
            result = layer(dual, weight)
            (gradient,) = torch.autograd.grad(result.square().sum(), weight)
            return [forward_ad.unpack_dual(one).tangent for one in (result, gradient)]

    x, direction, weight = torch.randn(2, 4), torch.randn(2, 4), torch.randn(3, 4, requires_grad=True)
    # torch's silu_backward has no tangent.
    theirs = (lambda sums: sums * sums.sigmoid()) if activation == "silu" else ACTIVATIONS[activation]
    torch.testing.assert_close(
        tangents(lambda x, w: twt.linear(x, w, activation=activation)),
        tangents(lambda x, w: theirs(F.linear(x, w))),
    )


def test_a_patched_model_gives_each_samples_gradients_in_one_call_for_each_product():
    def by_sample():
        of_one = func.grad(lambda weights, x: func.functional_call(model, weights, x).square().sum())
        return func.vmap(of_one, (None, 0))(dict(model.named_parameters()), samples)

    model, samples = nn.Sequential(nn.Linear(4, 3), nn.Tanh(), nn.Linear(3, 2)), torch.randn(5, 4)
    expected = by_sample()
    twt.patch(model)
    with Calls() as calls:
        torch.testing.assert_close(by_sample(), expected)
    assert len(calls.configs) == 2 + 3


def assert_maps(function, operands, mapped, launches=None):
    """Along the last axis, against a call for each element."""

    def on(*values):
        return function(**operands | dict(zip(mapped, values, strict=True)))

    versions = [
        (operands[name], operands[name].float().flip([-1][: operands[name].dim()])) for name in mapped
    ]
    stacks = [torch.stack([x.float(), other]).to(x.dtype).movedim(0, -1) for x, other in versions]
    with Calls() as calls:
        results = func.vmap(on, in_dims=-1)(*stacks)
    each = [on(*(x[..., i] for x in stacks)) for i in range(2)]
    # A larger batch may take another kernel, which rounds otherwise.
    torch.testing.assert_close(results, tree_map(lambda *x: torch.stack(x), *each), rtol=2**-10, atol=2**-9)
    assert launches in (None, len(calls.configs))


@every_case
def test_vmap_over_each_operand_and_over_all(case):
    name, _, options = CASES[case]
    function = getattr(twt, name)
    operands = dict(inspect.signature(function).bind(*operands_of(case), **options).arguments)
    tensors = [name for name, value in operands.items() if isinstance(value, torch.Tensor)]
    assert_maps(
        function, operands, tensors[:1], launches=1 + (case in ("sorted", "capped", "packed", "paged"))
    )
    tensors = [name for name in tensors if name != "offsets"]  # which must rise
    assert_maps(function, operands, tensors)
    for name in tensors[1:]:
        assert_maps(function, operands, [name])


@pytest.mark.parametrize("mapped", ["a", "b", ("a", "b", "residual")], ids=str)
@pytest.mark.parametrize(
    ("a", "b"), [((8,), (8,)), ((8,), (3, 8, 4)), ((3, 5, 8), (8,)), ((5, 8), (3, 8, 4))]
)
def test_vmap_of_matmul_is_one_call(a, b, mapped):
    operands = {"a": integers(*a), "b": integers(*b)}
    assert_maps(twt.matmul, operands | {"residual": operands["a"] @ operands["b"]}, mapped, launches=1)


@pytest.mark.parametrize("axes", [(0, None, None), (0, 0, 0)])
def test_vmap_over_nothing(axes):
    shapes = [(0,) * (axis == 0) + shape for axis, shape in zip(axes, [(16,), (8, 16), (8,)], strict=True)]
    assert func.vmap(twt.linear, axes)(*(integers(*shape) for shape in shapes)).shape == (0, 8)


def test_what_has_no_derivative_says_so():
    q = integers(5, 16)
    for transform, words in ((func.jacrev, "gradient"), (func.jacfwd, "forward-mode derivative")):
        with pytest.raises(tw.UnsupportedError, match=f"attention has no {words}"):
            transform(twt.attention)(q, q, q)
    # Beside what is differentiated, it is a constant.
    assert_same(func.grad(lambda x: (x * twt.attention(q, q, q)).sum())(q), twt.attention(q, q, q))
