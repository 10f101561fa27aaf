"""tilewright.torch on `cuda` tensors, against torch in float32. `make gpu-check` runs this.

Without a GPU, `make test-all` runs it with CUDA torch on the emulator, and on host tensors.
"""

import copy

import pytest
import torch
import torch.nn.functional as F

import tilewright.torch as twt
from emulator.api import hooks

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA torch")


@pytest.fixture(
    params=[pytest.param("cuda", marks=needs_cuda), pytest.param("cpu", marks=pytest.mark.exhaustive)]
)
def place(request):
    torch.manual_seed(0)
    return request.param


def normal(place, *shape):
    return torch.randn(shape).to(place, torch.bfloat16)


def exact(*tensors):
    """On the host, where no product is rounded to tf32."""
    return [tensor.detach().cpu().float() for tensor in tensors]


def assert_near(result, expected, place):
    assert result.device.type == place
    torch.testing.assert_close(*exact(result), expected, rtol=0, atol=0.03 * float(expected.abs().max()))


def test_linear_and_its_gradients(place):
    ours = [normal(place, *shape).requires_grad_() for shape in ((2, 24, 64), (40, 64), (40,))]
    theirs = [tensor.requires_grad_() for tensor in exact(*ours)]
    result, expected = twt.linear(*ours, activation="silu"), F.silu(F.linear(*theirs))
    assert_near(result, expected.detach(), place)
    result.sum().backward()
    expected.sum().backward()
    for mine, other in zip(ours, theirs, strict=True):
        assert_near(mine.grad, other.grad, place)


def test_a_gated_mlp_with_its_residual(place):
    x, gate_up, down = (normal(place, *shape) / 4 for shape in ((24, 64), (256, 64), (64, 128)))
    x32, gate_up32, down32 = exact(x, gate_up, down)
    gate, up = F.linear(x32, gate_up32).chunk(2, -1)
    result = twt.linear(twt.gated_linear(x, *gate_up.chunk(2)), down, residual=x)
    assert_near(result, F.linear(F.silu(gate) * up, down32) + x32, place)


def test_attention(place):
    q, k, v = (normal(place, 2, heads, 40, 64) for heads in (4, 2, 2))
    expected = F.scaled_dot_product_attention(*exact(q, k, v), is_causal=True, enable_gqa=True)
    assert_near(twt.attention(q, k, v, causal=True), expected, place)


def test_conv2d(place):
    x, weight = normal(place, 2, 16, 9, 9), normal(place, 32, 16, 3, 3)
    assert_near(twt.conv2d(x, weight, padding=1), F.conv2d(*exact(x, weight), padding=1), place)


def test_experts(place):
    x, gate_up, down, routing = (
        normal(place, *shape) for shape in ((8, 64), (4, 64, 64), (4, 64, 32), (8, 2))
    )
    ids = torch.randint(4, (8, 2))
    x32, gate_up32, down32, routing32 = exact(x, gate_up, down, routing)
    inner = torch.einsum("mk,mjnk->mjn", x32, gate_up32[ids])
    assert_near(twt.grouped_matmul(x, gate_up, ids.to(place)), inner, place)
    gate, up = inner.chunk(2, -1)
    expected = torch.einsum("mji,mjki,mj->mk", F.silu(gate) * up, down32[ids], routing32)
    assert_near(twt.moe(x, gate_up, down, ids.to(place), routing), expected, place)


def test_between_inductors_own_kernels(place):
    x, weight = normal(place, 24, 64), normal(place, 40, 64)
    compiled = torch.compile(lambda x, weight: twt.linear(2 * x, weight) + 1, fullgraph=True)
    assert_near(compiled(x, weight), 2 * F.linear(*exact(x, weight)) + 1, place)


@needs_cuda
def test_a_graph_is_replayed_on_new_values():
    if hooks():
        pytest.skip("the emulator cannot capture torch's own kernels")
    x, weight = normal("cuda", 24, 64), normal("cuda", 40, 64)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = twt.linear(2 * x, weight) + 1
    for _ in range(2):
        x.copy_(normal("cuda", 24, 64))
        graph.replay()
        assert_near(result, 2 * F.linear(*exact(x, weight)) + 1, "cuda")


def test_a_patched_llama(place):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 64, "hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(
        **sizes, num_attention_heads=2, num_key_value_heads=1, initializer_range=0.1
    )
    model = transformers.LlamaForCausalLM(config).eval().half()
    reference, tokens = copy.deepcopy(model).float(), torch.randint(64, (2, 12))
    twt.patch(model.to(place))
    with torch.no_grad():
        assert_near(model(tokens.to(place)).logits, reference(tokens).logits, place)
