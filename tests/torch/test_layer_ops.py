"""Norms, RoPE and routing: against transformers' own modules, and as ops of torch's."""

import importlib

import pytest
import torch
import torch.nn.functional as F

import tilewright as tw
import tilewright.torch as twt
from tests.torch.cases import Calls, assert_same

pytestmark = pytest.mark.usefixtures("afresh")
OPS = torch.ops.tilewright


def modeling(name):
    pytest.importorskip("transformers")
    return importlib.import_module(f"transformers.models.{name}.modeling_{name}")


def randomised(module):
    for tensor in (*module.parameters(), *module.buffers()):
        tensor.detach().normal_(std=0.3)
    return module


@pytest.mark.parametrize(("model", "offset"), [("Llama", 0), ("Gemma", 1)])
def test_a_models_norm_and_its_gradients(model, offset):
    norm = randomised(getattr(modeling(model.lower()), f"{model}RMSNorm")(40, eps=1e-2))
    x, incoming = torch.randn(2, 3, 40, requires_grad=True), torch.randn(2, 3, 40)
    results = norm(x), twt.rms_norm(x, norm.weight, eps=1e-2, weight_offset=offset)
    torch.testing.assert_close(*([y, *torch.autograd.grad(y, (x, norm.weight), incoming)] for y in results))


@pytest.mark.parametrize("shape", [(16,), (3, 16), (0, 16)])
@pytest.mark.parametrize("has_weight", [False, True])
def test_16_bit_gradients_are_those_of_float32_rounded_once(shape, has_weight):
    x, weight = (300 * torch.randn(shape)).half().requires_grad_(), torch.randn(16, requires_grad=True)
    operands, incoming = (x, weight)[: 1 + has_weight], torch.randn(shape).half()
    results = twt.rms_norm(*operands), F.rms_norm(x.float(), [16], *operands[1:], eps=1e-6).half()
    torch.testing.assert_close(*(torch.autograd.grad(y, operands, incoming) for y in results))


@torch.no_grad()
def test_qwen3s_norms_and_rotation():
    qwen3 = modeling("qwen3")
    cos, sin = qwen3.Qwen3RotaryEmbedding(qwen3.Qwen3Config(head_dim=32))(
        torch.ones(1), torch.arange(50)[None]
    )
    norms, positions = [randomised(qwen3.Qwen3RMSNorm(32)) for _ in "qk"], torch.tensor([49, 0, 7])
    q, k = torch.randn(3, 4, 32), torch.randn(3, 2, 32)
    expected = qwen3.apply_rotary_pos_emb(norms[0](q), norms[1](k), cos[0, positions], sin[0, positions])
    cos_sin = torch.cat([cos[0, :, :16], sin[0, :, :16]], 1)
    twt.rope(q, k, cos_sin, positions, q_norm=norms[0].weight, k_norm=norms[1].weight)
    torch.testing.assert_close((q, k), expected)


GROUPED = {"score": "sigmoid", "groups": 8, "top_groups": 4, "scale": 2.5}


@torch.no_grad()
@pytest.mark.parametrize(
    ("name", "model", "settings", "options"),
    [
        ("qwen3_moe", "Qwen3Moe", {"norm_topk_prob": True}, {}),
        ("qwen3_moe", "Qwen3Moe", {"norm_topk_prob": False}, {"normalize": False}),
        ("gpt_oss", "GptOss", {}, {}),
        ("deepseek_v3", "DeepseekV3", {}, GROUPED),
    ],
)
def test_a_models_router(name, model, settings, options):
    module = modeling(name)
    kind = getattr(module, f"{model}TopKRouter", None) or getattr(module, f"{model}TopkRouter")
    router = randomised(kind(getattr(module, f"{model}Config")(hidden_size=16, **settings)))
    logits, weights, ids = router(torch.randn(9, 16))
    bias = getattr(router, "e_score_correction_bias", None)
    our_ids, our_weights = twt.topk_routing(logits, router.top_k, bias=bias, **options)
    by_expert = torch.zeros_like(logits).scatter
    torch.testing.assert_close(by_expert(1, our_ids.long(), our_weights), by_expert(1, ids, weights))


def layer(module, x, pool, cos_sin, places):
    """q, k and v are views of one tensor, and so are the two caches."""
    fused = module.rms_norm(x).unflatten(1, (4, 16))
    cache = {"v": fused[:, 3:], "k_cache": pool[0], "v_cache": pool[1], "slots": places}
    module.rope(fused[:, :2], fused[:, 2:3], cos_sin, places, k_norm=cos_sin[0], **cache)
    return fused, *module.topk_routing(fused.flatten(1), 3, groups=4, top_groups=2)


def test_opcheck():
    q, k, pool, places = (
        torch.randn(3, 2, 16),
        torch.randn(3, 1, 16),
        torch.zeros(2, 4, 1, 16),
        torch.arange(3),
    )
    for cache in ([None] * 4, [k + 1, pool, pool + 1, places]):
        operands = (q, k, torch.randn(3, 16), places, torch.randn(16), None, *cache, None, None)
        torch.library.opcheck(OPS.rope.default, (*operands, True, 1e-6))
    torch.library.opcheck(OPS.topk_routing.default, (q[:, 0], q[0, 1], 2, "sigmoid", True, 4, 2, 2.5))


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.exhaustive)])
def test_one_graph_serves_every_number_of_tokens(backend):
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=backend)
    for tokens, stance in ((3, "default"), (7, "fail_on_recompile")):
        x, pools, others = torch.randn(tokens, 64), torch.zeros(2, 2, 5, 6, 1, 16), torch.randn(9, 16)
        ours, theirs = (pool.clone() for pool in pools)
        # Inductor drops the offset of a view that an op mutates, if that offset is symbolic.
        for fixed in (ours, others):
            torch._dynamo.mark_static(fixed)
        with torch.compiler.set_stance(stance):
            results = compiled(twt, x, ours, others, torch.arange(tokens))
        assert_same((*results, ours), (*layer(tw, x, theirs, others, torch.arange(tokens)), theirs))


def test_routing_is_one_call_under_vmap_and_has_no_gradient():
    logits = torch.randn(2, 3, 8, requires_grad=True)
    with Calls() as calls:
        ids, weights = torch.vmap(lambda x: twt.topk_routing(x, 2))(logits)
    assert len(calls.configs) == 1 and torch.equal(ids.long(), logits.topk(2).indices)
    with pytest.raises(tw.UnsupportedError, match="topk_routing has no gradient"):
        weights.sum().backward()
