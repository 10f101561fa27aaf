"""Quantised weights in tilewright.torch's ops."""

import copy
import pickle

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import tilewright as tw
import tilewright.torch as twt

pytestmark = pytest.mark.usefixtures("afresh")


def quantized(*shape, format="int4"):
    return tw.QuantizedWeight.quantize(torch.randn(shape, dtype=torch.bfloat16) / 8, format)


def every_op(x, weight, other, gate_up, down, ids):
    shares = torch.ones(ids.shape)
    return (
        twt.linear(x, weight, activation="relu"),
        twt.gated_linear(x, weight, other),
        twt.grouped_matmul(x, gate_up, ids),
        twt.moe(x, gate_up, down, ids, shares, residual=x),
    )


@pytest.fixture
def operands():
    weights = (
        quantized(48, 128),
        quantized(48, 128),
        quantized(3, 64, 128, format="mxfp4"),
        quantized(3, 128, 32),
    )
    return torch.randn(5, 128, dtype=torch.bfloat16), *weights, torch.randint(3, (5, 2))


def test_they_agree_with_the_dequantised_weights(operands):
    plain = [x.dequantize("bfloat16") if isinstance(x, tw.QuantizedWeight) else x for x in operands]
    torch.testing.assert_close(every_op(*operands), every_op(*plain), rtol=0.02, atol=0.06)


def test_they_compile_into_one_graph_for_any_number_of_tokens(operands):
    compiled = torch.compile(every_op, fullgraph=True, dynamic=True, backend="aot_eager")
    x, *weights, ids = operands
    for tokens in (5, 3):
        arguments = x[:tokens], *weights, ids[:tokens]
        torch.testing.assert_close(compiled(*arguments), every_op(*arguments), rtol=0, atol=0)


def test_opcheck_passes_and_bytes_of_another_size_are_refused(operands):
    x, weight, *_ = operands
    options = None, None, None, "strict"
    torch.library.opcheck(
        torch.ops.tilewright.linear, (x, weight._data, *options), {"packings": weight._name}
    )
    with pytest.raises(tw.ShapeError, match="is packed as uint8"):
        torch.ops.tilewright.linear(x, weight._data[:, :-32], *options, packings=weight._name)
    with pytest.raises(tw.ShapeError, match="names no packing"):
        torch.ops.tilewright.linear(x, weight._data, *options, packings="int3")


def test_x_has_a_gradient(operands):
    x, gate, up, *_ = operands

    def gradient(gate, up):
        leaf = x.clone().requires_grad_()
        (twt.linear(leaf, gate) + twt.gated_linear(leaf, gate, up)).sum().backward()
        return leaf.grad

    assert torch.equal(gradient(gate, up), gradient(gate.dequantize(x.dtype), up.dequantize(x.dtype)))


def test_fp8_activations_compile_and_pass_the_strict_gradient():
    x, ids = torch.randn(5, 128, dtype=torch.bfloat16), torch.randint(3, (5, 2))
    gate, up, gate_up, down = (
        quantized(*shape, format="fp8") for shape in ((48, 128), (48, 128), (3, 256, 128), (3, 128, 128))
    )

    def layers(ops, x, precision):
        return (
            ops.linear(x, gate, precision=precision),
            ops.gated_linear(x, gate, up, precision=precision),
            ops.grouped_matmul(x, gate_up, ids, precision=precision),
            ops.moe(x, gate_up, down, ids, torch.ones(5, 2), precision=precision),
        )

    compiled = torch.compile(lambda x: layers(twt, x, "fp8"), fullgraph=True, backend="aot_eager")
    for ours, fp8, strict in zip(compiled(x), layers(tw, x, "fp8"), layers(tw, x, "strict"), strict=True):
        assert torch.equal(ours, fp8) and not torch.equal(ours, strict)

    def gradient(precision):
        leaf = x.clone().requires_grad_()
        sum(layers(twt, leaf, precision)[:2]).sum().backward()
        return leaf.grad

    assert torch.equal(gradient("fp8"), gradient("strict"))


def test_autocast_vmap_and_flops(operands):
    x, weight, _, gate_up, down, ids = operands
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(twt.linear(x.float(), weight), tw.linear(x, weight))
    assert torch.equal(torch.vmap(lambda row: twt.linear(row, weight))(x), tw.linear(x, weight))
    with FlopCounterMode(display=False) as counter:
        twt.moe(x, gate_up, down, ids, torch.ones(5, 2))
    assert counter.get_total_flops() == 2 * 10 * 3 * 32 * 128


def test_weights_in_a_tensor_can_be_copied_and_pickled(operands):
    x, weight, *_ = operands
    for twin in (copy.deepcopy(weight), pickle.loads(pickle.dumps(weight))):
        assert torch.equal(twt.linear(x, twin), twt.linear(x, weight))


def test_weights_from_numpy_work_until_torch_must_see_them(operands):
    x, weight = operands[0], tw.QuantizedWeight.quantize(torch.ones(8, 128).numpy(), "mxfp4")
    assert torch.equal(twt.linear(x, weight), twt.linear(x, torch.ones(8, 128, dtype=x.dtype)))
    with pytest.raises(tw.UnsupportedError, match="not made from torch's tensors"):
        twt.linear(x.requires_grad_(), weight)
