"""The gates of moe as a torch op, and which of them patch finds in transformers' experts."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional

import tilewright as tw
import tilewright.torch as twt

transformers = pytest.importorskip("transformers")

from transformers.integrations.moe import use_experts_implementation  # noqa: E402

from tests.torch.cases import Calls  # noqa: E402

GPT_OSS = {"activation": "swiglu_oai", "limit": 1.5, "interleaved": True}


@pytest.fixture(autouse=True)
def _inference():
    torch.compiler.reset()
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def routed(*tokens):
    weights, ids = torch.rand(*tokens, 4).topk(2)
    return torch.randn(*tokens, 16).half(), ids, weights


def stacks():
    return [torch.randn(shape).half() / 2 for shape in [(4, 16, 16), (4, 16, 8), (4, 16), (4, 16)]]


def test_the_op_checks_compiles_and_maps():
    gate_up, down, gate_up_bias, down_bias = stacks()
    options = {"gate_up_bias": gate_up_bias, "down_bias": down_bias, **GPT_OSS}

    def layer(x, ids, weights, function=twt.moe):
        return function(x, gate_up, down, ids, weights, **options)

    x, ids, weights = tokens = routed(2, 3)
    expected = torch.stack([layer(*one, tw.moe) for one in zip(*tokens, strict=True)])
    torch.library.opcheck(
        torch.ops.tilewright.moe.default, (x[0], gate_up, down, ids[0], weights[0]), options
    )
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    assert torch.equal(compiled(x[0], ids[0], weights[0]), expected[0])
    assert torch.equal(torch.vmap(layer)(*tokens), expected)


def test_a_call_of_the_schema_without_a_gate_is_swiglu():
    (x, ids, weights), (gate_up, down, *_) = routed(3), stacks()
    operands = x, gate_up, down, ids, weights
    assert torch.equal(torch.ops.tilewright.moe(*operands, None, None), tw.moe(*operands))


def halves(self, both):
    gate, up = both.chunk(2, dim=-1)
    return self.act_fn(gate) * up


def swapped(self, both):
    up, gate = both.chunk(2, dim=-1)
    return self.act_fn(gate) * up


def clamped(self, both):
    gate, up = both.chunk(2, dim=-1)
    return functional.silu(gate.clamp(max=self.limit)) * up.clamp(-self.limit, self.limit)


def clamped_after(self, both):
    gate, up = both.chunk(2, dim=-1)
    return self.act_fn(gate).clamp(max=self.limit) * up.clamp(-self.limit, self.limit)


def clamped_below_too(self, both):
    gate, up = both.chunk(2, dim=-1)
    return self.act_fn(gate.clamp(-self.limit, self.limit)) * up.clamp(-self.limit, self.limit)


def only_for_few(self, both):
    return halves(self, both) * (len(both) < 100)


oai = transformers.models.gpt_oss.modeling_gpt_oss.GptOssExperts._apply_gate


@use_experts_implementation(has_bias=True)
class Experts(transformers.GradientCheckpointingLayer):
    """patch looks for experts only in a model that has a class of transformers."""

    def __init__(self, config):
        super().__init__()
        parameters = map(nn.Parameter, stacks())
        self.gate_up_proj, self.down_proj, self.gate_up_proj_bias, self.down_proj_bias = parameters
        self.act_fn, self.limit, self.alpha = nn.SiLU(), 1.5, 1.702

    _apply_gate = oai

    def forward(self, x, ids, weights):
        both = torch.einsum("tk,tcnk->tcn", x, self.gate_up_proj[ids]) + self.gate_up_proj_bias[ids]
        out = torch.einsum("tci,tcki->tck", self._apply_gate(both), self.down_proj[ids])
        return ((out + self.down_proj_bias[ids]) * weights[..., None]).sum(1)


def ops_of(experts):
    """Those that it calls, once its result has agreed with its own forward's in float64."""
    x, ids, weights = routed(5)
    with Calls() as calls:
        result = experts(x, ids, weights)
    expected = Experts.forward.__wrapped__(copy.deepcopy(experts).double(), x.double(), ids, weights)
    torch.testing.assert_close(result.double(), expected, atol=0.03, rtol=0.005)
    return [name.removeprefix("tilewright::") for name in calls.names if name.startswith("tilewright::")]


@pytest.mark.parametrize(
    ("gate", "settings", "op"),
    [
        (halves, {}, "moe"),
        (halves, {"act_fn": transformers.activations.GELUTanh()}, "moe"),
        (halves, {"act_fn": nn.GELU("tanh")}, "moe"),
        (clamped, {}, "moe"),
        (oai, {}, "moe"),
        (oai, {"alpha": 1.0}, "grouped_matmul"),
        (halves, {"act_fn": nn.GELU()}, "grouped_matmul"),
        (halves, {"act_fn": nn.Tanh()}, "grouped_matmul"),
        *((gate, {}, "grouped_matmul") for gate in (swapped, clamped_after, clamped_below_too, only_for_few)),
    ],
)
def test_patch_gives_moe_only_the_gates_that_it_has(gate, settings, op):
    experts = type("Experts", (Experts,), {"_apply_gate": gate})(transformers.PreTrainedConfig())
    for name, value in settings.items():
        setattr(experts, name, value)
    assert twt.patch(experts).replaced == {"": op}
    assert ops_of(experts) == ([op] if op == "moe" else [op, op])


def test_a_gate_is_followed_through_pickling_compiling_and_a_change():
    experts = Experts(transformers.PreTrainedConfig())
    twt.patch(experts)
    experts, tokens = pickle.loads(pickle.dumps(experts)), routed(5)
    compiled = torch.compile(experts, fullgraph=True, backend="eager")
    assert ops_of(experts) == ["moe"] and torch.equal(compiled(*tokens), experts(*tokens))
    experts.limit = 0.5
    assert ops_of(experts) == ["grouped_matmul"] * 2 and torch.equal(compiled(*tokens), experts(*tokens))
