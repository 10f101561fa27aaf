"""Patched models on `cuda`, against PyTorch's in float32 on the host."""

import copy
from unittest import mock

import pytest
import torch

import tilewright as tw
import tilewright.torch as twt
from tests.torch.models import LEFT_PADDED, TOKENS, assert_near, build, generate, pair
from tests.torch.quantized.test_awq_and_gptq import K, QuantLinear

STEPS = 5


@pytest.mark.parametrize("kind", ["llama", "gpt_oss"])
def test_generating_with_a_dynamic_cache(kind):
    model, reference = pair(kind)
    (tokens, logits), expected = generate(model.cuda()), generate(reference)
    assert torch.equal(tokens, expected[0])
    assert_near(logits, expected[1])


@pytest.mark.parametrize("kind", ["gpt2", "llama", "qwen3_moe"])
def test_a_static_cache_turns_on_inductor_and_cuda_graphs(kind):
    """The prompt runs eagerly, and the first step warms up. Each later step is one graph."""
    model, reference = pair(kind, num_hidden_layers=1)
    torch.compiler.reset()
    graph = torch.cuda.CUDAGraph
    with mock.patch.object(graph, "replay", autospec=True, side_effect=graph.replay) as replay:
        options = {"max_new_tokens": STEPS, "cache_implementation": "static", "disable_compile": False}
        tokens, logits = generate(model.cuda(), **options)
    assert replay.call_count == STEPS - 2
    expected = generate(reference, max_new_tokens=STEPS)
    assert torch.equal(tokens, expected[0])
    assert_near(logits, expected[1])


@pytest.mark.parametrize("mask", [LEFT_PADDED.roll(1, 1), LEFT_PADDED.flip(1)], ids=["holed", "right"])
def test_generating_from_any_padding(mask):
    """An assertion on the device would end the context."""
    model, reference = pair("llama")
    with pytest.warns(tw.PerformanceWarning, match="own attention"):
        tokens, logits = generate(model.cuda(), mask)
    assert torch.equal(tokens, generate(reference, mask)[0])
    assert_near(logits, generate(reference, mask)[1])


@torch.no_grad()
def test_a_quantised_layer_is_repacked_on_its_gpu_and_moves():
    layer, x = QuantLinear(), torch.randn(3, K).half()
    on_host = copy.deepcopy(layer)
    for one in (layer.cuda(), on_host):
        assert not twt.patch(one).left
    expected = on_host(x)
    assert torch.equal(layer(x.cuda()).cpu(), expected) and torch.equal(
        on_host.cuda()(x.cuda()).cpu(), expected
    )
    other = QuantLinear()
    layer.load_state_dict(other.state_dict())
    twt.patch(other)
    assert torch.equal(layer(x.cuda()).cpu(), other(x))


def test_torchao_quantises_a_model_that_is_already_patched():
    """It is here since only this environment has torchao. Its int8 products run on the host."""
    quantization = pytest.importorskip("torchao.quantization")
    model, reference = build("llama", torch.bfloat16), build("llama", torch.bfloat16)
    twt.patch(model, attention=False, norms=False)
    for one in (model, reference):
        quantization.quantize_(one.model, quantization.Int8WeightOnlyConfig())
    with torch.no_grad():
        assert torch.equal(*(one.model(TOKENS).last_hidden_state for one in (model, reference)))
    assert "not a plain tensor" in twt.patch(model).left["model.layers.0.mlp.up_proj"]
