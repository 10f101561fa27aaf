"""patch gives a gated MLP to gated_linear, but only where nothing else could tell."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tilewright.torch as twt
from tests.torch.cases import Calls
from tests.torch.models import TOKENS, assert_near, build

pytestmark = pytest.mark.usefixtures("afresh")


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.w1, self.w2, self.w3 = (nn.Linear(16, 16, bias=False) for _ in range(3))
        self.both, self.biased = nn.Linear(16, 32, bias=False), nn.Linear(16, 16)
        self.single = nn.Linear(16, 1, bias=False)
        self.act, self.tanh, self.norm, self.scale = nn.GELU("tanh"), nn.Tanh(), nn.LayerNorm(16), 2


class SwiGlu(Layers):
    def forward(self, x):
        return self.w2(F.silu(self.w1(x)) * self.w3(x))


def up_first(self, x):
    up, gate = self.both(x).chunk(2, dim=-1)
    return self.w2(self.norm(up * self.act(gate)))


def one_half_twice(self, x):
    gate, _ = self.both(x).chunk(2, dim=-1)
    return F.silu(gate) * gate


def changed_in_place(self, x):
    up = self.w3(x)
    F.relu(up, inplace=True)
    return F.silu(self.w1(x)) * up


FUSED = {
    "silu": SwiGlu.forward,
    "gelu": lambda self, x: self.w3(x) * F.gelu(self.w1(x)),
    "up first": up_first,
}
NOT_FUSED = {
    "a bias": lambda self, x: F.silu(self.biased(x)) * self.w3(x),
    "another activation": lambda self, x: self.tanh(self.w1(x)) * self.w3(x),
    "two activations": lambda self, x: F.silu(self.w1(x)) * F.silu(self.w3(x)),
    "two inputs": lambda self, x: F.silu(self.w1(x)) * self.w3(self.w2(x)),
    "a constant": lambda self, x: F.silu(self.w1(x)) * 2,
    "a factor": lambda self, x: F.silu(self.w1(x)) * self.w3(x) * 2,
    "a residual": lambda self, x: F.silu(self.w1(x)) * self.w3(x) + x,
    "state": lambda self, x: F.silu(self.w1(x)) * self.w3(x) if self.scale else x,
    "a broadcast": lambda self, x: F.silu(self.single(x)) * self.w3(x),
    "one half twice": one_half_twice,
    "changed in place": changed_in_place,
}


def pair(kind=SwiGlu):
    module = kind().half()
    reference = copy.deepcopy(module).float()
    return module, reference, twt.patch(module)


@torch.no_grad()
def is_fused(module, reference):
    x = torch.randn(5, 16).half()
    with Calls() as calls:
        result = module(x)
    assert_near(result, reference(x.float()))
    return "tilewright::gated_linear" in calls.names


@pytest.mark.parametrize("name", FUSED | NOT_FUSED)
def test_only_a_gated_mlp_is_fused(name):
    module, reference, report = pair(type("Mlp", (Layers,), {"forward": (FUSED | NOT_FUSED)[name]}))
    assert is_fused(module, reference) == ("" in report.replaced) == (name in FUSED)


def wrap_forward(layer):
    layer.forward = lambda x, forward=layer.forward: -forward(x)


@pytest.mark.parametrize(
    "change",
    [
        lambda mlp: mlp.w1.register_forward_hook(lambda layer, inputs, result: -result),
        lambda mlp: mlp.w3.register_forward_pre_hook(lambda layer, inputs: -inputs[0]),
        lambda mlp: setattr(mlp, "w1", nn.Sequential(mlp.w1, nn.Tanh())),
        lambda mlp: setattr(mlp.w3, "bias", mlp.biased.bias),
        lambda mlp: wrap_forward(mlp.w3),
    ],
)
def test_a_later_change_is_not_bypassed(change):
    module, reference, _ = pair()
    for one in (module, reference):
        change(one)
    assert not is_fused(module, reference)
    assert "" not in twt.patch(module).replaced


def test_training_saves_the_projections():
    module, reference, _ = pair()
    x = torch.randn(5, 16).half()
    with Calls() as calls:
        module(x).sum().backward()
    reference(x.float()).sum().backward()
    assert calls.names.count("tilewright::linear") == 3
    assert_near(module.w1.weight.grad, reference.w1.weight.grad)


def test_copies_stay_fused_and_fuse_false_undoes_it():
    module, reference, report = pair()
    assert report.replaced[""] == "gated_linear, of w1 and w3" and twt.patch(module) == report
    for twin in (copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        assert isinstance(twin, SwiGlu) and type(twin).__name__ == "SwiGlu" and is_fused(twin, reference)
    assert "" not in twt.patch(module, fuse=False).replaced
    assert type(module) is SwiGlu and not is_fused(module, reference)


@torch.no_grad()
@pytest.mark.parametrize(
    ("kind", "remark"),
    [("llama", "gate_proj and up_proj"), ("gemma2", "gate_proj and up_proj"), ("phi3", "gate_up_proj")],
)
def test_models_of_transformers(kind, remark):
    model = build(kind, num_hidden_layers=1)
    reference = copy.deepcopy(model).float()
    assert twt.patch(model).replaced["model.layers.0.mlp"] == f"gated_linear, of {remark}"
    with Calls() as calls:
        assert_near(model(TOKENS).logits, reference(TOKENS).logits)
    assert calls.names.count("tilewright::gated_linear") == 1


@torch.no_grad()
def test_it_is_fused_when_compiled():
    def backend(graph, _):
        targets.extend(node.target for node in graph.graph.nodes)
        return graph

    (module, *_), x, targets = pair(), torch.randn(5, 16).half(), []
    assert torch.equal(torch.compile(module, fullgraph=True, backend=backend)(x), module(x))
    assert torch.ops.tilewright.gated_linear.default in targets
