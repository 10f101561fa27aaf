"""Autograd through tilewright.torch's ops, against torch's own in float64."""

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad

import tilewright as tw
import tilewright.torch as twt
from tests.torch.cases import (
    ACTIVATIONS,
    CASES,
    DIFFERENTIABLE,
    Calls,
    assert_same,
    call,
    integers,
    operands_of,
)

pytestmark = pytest.mark.usefixtures("afresh")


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
@pytest.mark.parametrize(
    ("rows", "dtype", "tolerance"),
    [((2, 5), torch.float16, 2**-8), ((), torch.float32, 1e-5), ((0,), torch.float16, 0)],
)
def test_gradients_of_gated_linear(activation, rows, dtype, tolerance):
    operands = [(integers(*shape, dtype=dtype) / 4).requires_grad_() for shape in ((*rows, 16), (16, 16))]
    assert_gradients(
        lambda x, w: twt.gated_linear(x, w[::2], w[1::2], activation=activation),
        lambda x, w: ACTIVATIONS[activation](F.linear(x, w[::2])) * F.linear(x, w[1::2]),
        operands,
        tolerance,
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_gradients_with_a_residual(dtype):
    """It hides where ReLU cut. The backward pass does not read it, so it may change meanwhile."""

    def ours(a, b, residual):
        stream = residual.expand(2, 5, 8).clone()
        result = twt.matmul(a, b, activation="relu", residual=stream)
        stream.zero_()
        return result

    operands = [
        integers(2, 5, 16, grad=True),
        integers(16, 8, grad=True),
        integers(5, 8, dtype=dtype, grad=True),
    ]
    assert_gradients(ours, lambda a, b, residual: F.relu(a @ b) + residual, operands)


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


@pytest.mark.parametrize("activation", [None, "relu", "silu"])
@pytest.mark.parametrize("out_dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("incoming", "value"), [(65536, 2**-6), (1e-8, 2**12)])
def test_a_gradient_need_not_fit_float16_where_its_products_do(incoming, value, out_dtype, activation):
    def results(linear, dtype):
        operands = [torch.full(shape, value, dtype=dtype, requires_grad=True) for shape in ((4, 16), (8, 16))]
        result = linear(*operands)
        with torch.autocast("cpu", torch.float16, enabled=dtype == torch.float16):
            found = torch.autograd.grad(result, operands, torch.full_like(result, incoming))
        return [gradient.half() for gradient in found]

    expected = results(lambda x, w: ACTIVATIONS[activation](F.linear(x, w)).to(out_dtype), torch.float32)
    assert all(gradient.isfinite().all() and gradient.all() for gradient in expected)
    assert_same(
        results(lambda x, w: twt.linear(x, w, activation=activation, out_dtype=out_dtype), torch.float16),
        expected,
    )


def test_relu_passes_a_gradient_where_only_rounding_gave_0():
    x = torch.full((4, 16), 2.0**-20, requires_grad=True)
    result = twt.linear(x, x.detach(), activation="relu", out_dtype=torch.float16)
    result.sum().backward()
    assert not result.any()
    assert_same(x.grad, 4 * x.detach())


def test_a_backward_pass_keeps_batch_invariance_and_no_other_limit():
    x, weight = integers(5, 16, grad=True), integers(8, 16, grad=True)
    result = twt.linear(x, weight, config=tw.Config(tma=True, batch_invariant=True))
    with Calls() as calls:
        result.sum().backward()
    assert calls.configs == ["batch_invariant=True"] * 2


def test_master_weights_get_gradients_under_autocast_and_compile():
    x, weight = integers(5, 16, dtype=torch.float32), integers(8, 16, dtype=torch.float32, grad=True)
    with torch.autocast("cpu", torch.bfloat16):
        result = torch.compile(twt.linear, fullgraph=True, backend="aot_eager")(x, weight)
    result.sum().backward()
    assert result.dtype == torch.bfloat16
    assert_same(weight.grad, x.sum(0).expand(8, 16))


@pytest.mark.parametrize("case", [case for case in CASES if case not in DIFFERENTIABLE])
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


def test_the_residual_of_moe_has_derivatives():
    def layer(residual):
        return call(twt, "moe", operands, residual=residual)

    operands, residual, change = operands_of("moe"), integers(2, 16, dtype=torch.float32), integers(2, 16)
    assert_same(torch.func.vjp(layer, residual)[1](change), (change.float(),))
    assert_same(torch.func.jvp(layer, (residual,), (change.float(),))[1], change)


@pytest.mark.parametrize("case", ["lse", "moe"])
def test_a_tangent_is_never_dropped(case):
    x, *others = operands_of(case)
    with forward_ad.dual_level(), pytest.raises(tw.UnsupportedError, match="forward-mode"):
        call(twt, case, [forward_ad.make_dual(x, x.clone()), *others])
