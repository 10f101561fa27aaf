"""Layers that hold what AWQ's and GPTQ's do. tests/gptqmodel has the real ones."""

import pytest
import torch
from torch import nn

import tilewright as tw
import tilewright.torch as twt

pytestmark = pytest.mark.usefixtures("afresh", "inference")

N, K, GROUP = 24, 64, 32


class QuantLinear(nn.Module):
    def __init__(self, is_gptq=True, **attributes):
        super().__init__()
        self.bits, self.in_features, self.out_features = 4, K, N
        shapes = {"qweight": (K // 8, N) if is_gptq else (K, N // 8), "qzeros": (K // GROUP, N // 8)}
        for name, shape in shapes.items():
            self.register_buffer(name, torch.randint(-(2**31), 2**31, shape, dtype=torch.int32))
        self.register_buffer("scales", torch.rand(K // GROUP, N).half())
        self.register_buffer("bias", torch.randn(N).half())
        if is_gptq:
            self.register_buffer("g_idx", torch.arange(K, dtype=torch.int32) // GROUP)
        for name, value in attributes.items():
            setattr(self, name, value)


@pytest.mark.parametrize(
    ("version", "attributes"),
    [(None, {}), (1, {}), (2, {"_qzeros_format": 2}), (2, {"REQUIRES_FORMAT_V2": True})],
)
def test_a_layer_is_taken_over_and_gives_its_bits_back(version, attributes):
    layer = QuantLinear(bool(version), **attributes)
    before, x = layer.state_dict(), torch.randn(3, K).half()
    stored = {name: tensor for name, tensor in before.items() if name != "bias"}
    kind = tw.QuantizedWeight
    weight = kind.from_gptq(**stored, v2=version == 2) if version else kind.from_awq(**stored)
    assert twt.patch(layer).replaced == {"": "linear, of int4 weights"}
    assert torch.equal(layer(x), twt.linear(x, weight, layer.bias))
    torch.testing.assert_close(dict(layer.state_dict()), dict(before), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("attributes", "reason"),
    [
        ({"bits": 8}, "codes have 8 bits"),
        ({"g_idx": torch.arange(K, dtype=torch.int32) % 2}, "desc_act=True"),
        ({"q_handle": 1}, "rearranged its weights"),
        ({"qweight": torch.zeros(K // 16, 2 * N, dtype=torch.int32)}, "rearranged its weights"),
        ({"online_full_had": True}, "it has online_full_had"),
        ({"theta": nn.Parameter(torch.ones(K))}, "it has theta"),
        ({"forward": print}, "wrapped its forward"),
    ],
)
def test_a_layer_that_computes_anything_else_is_left(attributes, reason):
    layer = QuantLinear(**attributes)
    assert reason in twt.patch(layer).left[""] and type(layer) is QuantLinear and hasattr(layer, "qweight")
