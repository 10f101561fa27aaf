"""quantize_fp8 and scaled_matmul as torch ops."""

import pytest
import torch

import tilewright.torch as twt
from tests.torch.cases import Calls
from tilewright.torch._ops import quantize_fp8

FP8 = torch.float8_e4m3fn


@pytest.fixture(autouse=True)
def _fresh():
    torch.compiler.reset()
    torch.manual_seed(0)


def weights(k, dtype=torch.bfloat16):
    codes, scale = torch.randint(-3, 4, (16, k)), 2.0 ** torch.randint(-2, 3, (k // 128, 1))
    return codes.to(FP8).T, scale.to(dtype)


def layer(x, weight, weight_scale):
    codes, scale = quantize_fp8(x)
    return twt.scaled_matmul(codes, weight, scale, weight_scale, out_dtype=torch.float32)


@pytest.mark.parametrize("scales", ["block", "row"])
def test_the_codes_are_torchs_own(scales):
    x = torch.randn(2, 3, 256).bfloat16()
    groups = x.float().unflatten(-1, (-1, 128 if scales == "block" else 256))
    expected = groups.abs().amax(-1, keepdim=True) / 448
    codes, scale = quantize_fp8(x, scales=scales)
    assert torch.equal(scale, expected[..., 0])
    assert torch.equal(codes.float(), (groups / expected).to(FP8).float().flatten(-2))
    torch.library.opcheck(torch.ops.tilewright.quantize_fp8.default, (x, scales))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e8m0fnu])
def test_a_layer_compiles_once_for_any_tokens(dtype):
    weight, weight_scale = weights(256, dtype)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for stance, tokens in (("default", 5), ("fail_on_recompile", 7)):
        x = torch.randn(3, tokens, 256).half()
        with torch.compiler.set_stance(stance):
            result = compiled(x, weight, weight_scale)
        codes, scale = quantize_fp8(x)
        expected = (codes.double() * scale.repeat_interleave(128, -1)) @ (
            weight.double() * weight_scale.double().repeat_interleave(128, 0)
        )
        torch.testing.assert_close(result.double(), expected, atol=0.1, rtol=0)


@pytest.mark.parametrize("shape", [(3, 256), (3, 2, 256), (3, 1, 128)])
def test_a_mapped_layer_is_two_calls(shape):
    x, operands = torch.randn(shape).half(), weights(shape[-1])
    with Calls() as calls:
        result = torch.vmap(layer, (0, None, None))(x, *operands)
    assert len(calls.configs) == 2 and torch.equal(result, layer(x, *operands))


@pytest.mark.parametrize("axes", [(0, 0), (0, None), (None, 0)])
def test_one_scale_for_each_mapped_element(axes):
    def product(a, scale):
        return twt.scaled_matmul(a, weight, scale, weight_scale)

    (weight, weight_scale), stacks = weights(128), (torch.ones(3, 2, 128).to(FP8), torch.tensor([1.0, 2, 4]))
    operands = [x[0] if axis is None else x for x, axis in zip(stacks, axes, strict=True)]
    expected = [product(stacks[0][0], stacks[1][0 if axes[1] is None else i]) for i in range(3)]
    assert torch.equal(torch.vmap(product, axes)(*operands), torch.stack(expected))
