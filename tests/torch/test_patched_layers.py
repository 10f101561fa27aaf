"""patch on norms and convolutions, layers that would be slow, accelerate's hooks, and unpatch."""

import argparse
import copy
import pickle

import pytest
import torch
from torch import nn

import tilewright as tw
import tilewright.torch as twt
from tests.torch.models import TOKENS, assert_near, build, pair, transformers
from tilewright.cli import explain

from examples.generate import Products  # isort: skip

pytestmark = pytest.mark.usefixtures("afresh", "inference")


def ops_of(module, reference, *inputs):
    """Ours that it calls, once its result has agreed with the reference's."""
    with Products() as products:
        result = module(*inputs)
    expected = reference(*inputs)
    assert result.dtype == expected.dtype and result.stride() == expected.stride()
    assert_near(result, expected.float())
    return list(products.ours)


def with_reference(module):
    for weight in module.parameters():
        weight.normal_()
    reference = copy.deepcopy(module.half())
    return module, reference, twt.patch(module)


class Norm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.ones(16)), 0.25


def norm_of(model, name):
    return lambda: getattr(getattr(getattr(transformers.models, model), f"modeling_{model}"), name)(
        16, eps=0.25
    )


def written_as(forward):
    return type("MyRMSNorm", (Norm,), {"forward": forward})


def unit(x, eps=0.25):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps)


NORMS = {
    "torch": lambda: nn.RMSNorm(16, 0.25),
    "torch, bare": lambda: nn.RMSNorm(16, elementwise_affine=False),
    "llama": norm_of("llama", "LlamaRMSNorm"),
    "gemma": norm_of("gemma2", "Gemma2RMSNorm"),
    "gemma3n": norm_of("gemma3n", "Gemma3nRMSNorm"),
    "gpt_oss": norm_of("gpt_oss", "GptOssRMSNorm"),
    "t5": norm_of("t5", "T5LayerNorm"),
    "divided": written_as(lambda self, x: x / ((x * x).mean(-1, True) + self.eps).sqrt() * self.weight),
}
OTHERS = {
    "two axes": lambda: nn.RMSNorm((2, 16)),
    "eps outside": written_as(lambda self, x: x / ((x**2).mean(-1, True).sqrt() + self.eps) * self.weight),
    "another axis": written_as(
        lambda self, x: x * (x.pow(2).mean(-2, True) + self.eps).rsqrt() * self.weight
    ),
    "unsigned": written_as(lambda self, x: (x * x).sqrt() * ((x * x).mean(-1, True) + self.eps).rsqrt()),
    "weight twice": written_as(lambda self, x: x * ((x * x).mean(-1, True) + 1).rsqrt() * self.weight**2),
    "widened": written_as(lambda self, x: (x * ((x * x).mean(-1, True) + 1).rsqrt()).to(torch.float64)),
    "by a global": written_as(lambda self, x: unit(x) * self.weight),
}


@pytest.mark.parametrize("name", [*NORMS, *OTHERS])
def test_a_norm_is_replaced_only_if_it_takes_the_steps_of_rms_norm(name):
    norm, reference, report = with_reference((NORMS | OTHERS)[name]())
    assert list(report.replaced if name in NORMS else report.left) == [""]
    x = torch.randn(3, 2, 2, 16).half()
    for one in (x, x.transpose(1, 2)):
        assert ops_of(norm, reference, one) == ["rms_norm"] * (name in NORMS)


def test_a_norm_runs_its_own_code_wherever_that_would_differ():
    norm, reference, _ = with_reference(NORMS["llama"]())
    x = torch.randn(16, 16).half()
    assert ops_of(pickle.loads(pickle.dumps(norm)), reference, x) == ["rms_norm"]
    assert not any(ops_of(norm, reference, one) for one in (x.T, x[:, :1], x.double()))
    assert not ops_of(norm.float(), reference.float(), x)  # whose result is float32
    assert ops_of(norm, reference, x.float()) == ["rms_norm"]
    norm.variance_epsilon = reference.variance_epsilon = 4.0
    assert not ops_of(norm, reference, x.float())
    assert twt.patch(norm, norms=False).left == {"": "norms=False"}


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("settings", [{"stride": 2, "padding": (1, 0)}, {"padding": "same", "dilation": 2}])
def test_a_convolution(settings, layout):
    layer, reference, report = with_reference(nn.Conv2d(8, 16, 3, **settings))
    x = torch.randn(2, 8, 6, 6).half().to(memory_format=layout)
    assert report.replaced == {"": "conv2d"} and ops_of(layer, reference, x) == ["conv2d"]
    compiled = torch.compile(layer, fullgraph=True, backend="eager")
    assert torch.equal(compiled(x), layer(x))
    with torch.enable_grad():
        for one in (layer, reference):
            one(x).sum().backward()
    assert torch.equal(layer.weight.grad, reference.weight.grad)
    assert not ops_of(layer.float(), reference.float(), x.float())


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: nn.Conv2d(8, 8, 3, groups=2).half(), "2 groups"),
        (lambda: nn.Conv2d(8, 8, 3, padding=1, padding_mode="reflect").half(), "padding_mode is reflect"),
        (lambda: nn.Conv2d(8, 8, 3), "torch.float32"),
        (lambda: nn.Linear(1001, 1024).half(), "rows of 1001"),
        (lambda: transformers.Conv1D(1001, 1024).half(), "rows of 1001"),
        (lambda: nn.RMSNorm(12), "rows of 12"),
        (lambda: build("llama", torch.float32), "it is torch.float32"),
        (lambda: build("llama", head_dim=12), "heads of 12"),
        (lambda: build("llama", head_dim=520), "heads of 520"),
        (lambda: build("qwen3_moe", moe_intermediate_size=12), "a K or I of 12"),
    ],
)
def test_a_layer_that_has_no_fast_kernel_is_left(make, reason):
    left = twt.patch(make()).left
    assert left and all(reason in why for why in left.values())


@pytest.mark.parametrize(
    "sizes",
    [
        (3, 16, 16, 1),
        (3, 14, 14, 1),
        (3, 3, 9, 1),
        (8, 16, 16, 1),
        (64, 3, 8, 1),
        (64, 3, 1, 64),
        (64, 3, 1, 65),
    ],
)
def test_a_convolution_is_left_just_if_the_planner_finds_it_slow(sizes, capsys):
    channels, taps, stride, dilation = sizes
    row = f"in_channels={channels} filter={taps} stride={stride} dilation={dilation}"
    explain.add_arguments(parser := argparse.ArgumentParser())
    explain.run(parser.parse_args(f"--gpu h100 conv2d height=320 width=320 out_channels=64 {row}".split()))
    report = twt.patch(nn.Conv2d(channels, 64, taps, stride, dilation=dilation).half())
    assert ("slow general kernel" in capsys.readouterr().out) == ("past the reach of TMA" in str(report))


@pytest.mark.parametrize("offloads", [False, True], ids=["spread out", "offloaded"])
@pytest.mark.parametrize("order", ["hooks first", "patch first"])
@pytest.mark.parametrize("kind", ["llama", "qwen3_moe"])
def test_accelerates_hooks(kind, order, offloads):
    import accelerate

    model = build(kind, num_hidden_layers=1, tie_word_embeddings=False)
    own, expected = model(TOKENS).logits, twt.patch(copy.deepcopy(model))
    if order == "patch first":
        twt.patch(model)
    if offloads:
        accelerate.cpu_offload(model, torch.device("cpu"))
    else:
        accelerate.dispatch_model(model, {"model": "cpu", "lm_head": "cpu"}, force_hooks=True)
    assert hasattr(model.model.layers[0].self_attn.q_proj, "_hf_hook")
    if order == "hooks first":
        report = twt.patch(model)
        assert not report.left and (offloads or report == expected)
    with Products() as products:
        assert_near(model(TOKENS).logits, own.float())
    assert not products.theirs and products.ours["rms_norm"]
    assert products.ours["gated_linear"] == (kind == "llama" and not offloads)

    twt.unpatch(model)
    with Products() as products:
        assert torch.equal(model(TOKENS).logits, own)
    assert not products.ours


class HubNorm(nn.Module):
    def forward(self, hidden_states):
        return nn.functional.rms_norm(hidden_states, self.weight.shape, self.weight, self.variance_epsilon)


class HubSilu(nn.Module):
    def forward(self, input):
        return input * input.sigmoid()


class Repository:
    def __init__(self, layer):
        self.load = lambda: layer


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe"])
def test_a_model_with_the_kernels_that_transformers_takes_from_the_hub(kind):
    """from_pretrained does that by default on a GPU, and again whenever the model's mode changes."""
    import kernels

    model = build(kind)
    expected, own = twt.patch(copy.deepcopy(model)), model(TOKENS).logits
    mapping = {"RMSNorm": {"cpu": Repository(HubNorm)}, "SiLU": {"cpu": Repository(HubSilu)}}
    with kernels.use_kernel_mapping(mapping, inherit_mapping=False):
        model._kernels_mode = kernels.Mode.INFERENCE
        transformers.integrations.hub_kernels.kernelize(model)
        assert model.model.norm.forward.__func__ is HubNorm.forward and twt.patch(model) == expected
        transformers.integrations.hub_kernels.kernelize(model)
        compiled = torch.compile(model.model.layers[0].mlp, fullgraph=True, backend="eager")
        with Products() as products:
            assert_near(model(TOKENS).logits, own.float())
        assert products.ours["rms_norm"] == 5 and products.ours["gated_linear" if kind == "llama" else "moe"]
        assert compiled(torch.ones(1, 2, 32).half()).isfinite().all()
        twt.unpatch(model)
    assert model.model.norm.forward.__func__ is HubNorm.forward


@pytest.mark.parametrize("kind", ["gpt2", "llama", "gpt_oss"])
def test_unpatch_leaves_no_trace(kind):
    model = build(kind)
    untouched = copy.deepcopy(model)
    for _ in range(2):
        twt.patch(model, config=tw.Config(batch_invariant=True))
    twt.unpatch(model)
    assert b"tilewright" not in pickle.dumps(model)
    assert torch.equal(model(TOKENS).logits, untouched(TOKENS).logits)
    with pytest.raises(tw.ShapeError, match="must be a torch"):
        twt.unpatch("gpt2")


class Launches(torch.utils._python_dispatch.TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
        self.names += [] if op.is_view or op is torch.ops.aten._unsafe_view.default else [op.name()]
        return op(*arguments, **keywords or {})


@pytest.mark.parametrize("use_cache", [False, True])
def test_the_ops_of_a_llama_layer(use_cache):
    """A view launches nothing. transformers' cache takes an op to append the keys, and one for the values."""

    def count(layers):
        model, _ = pair("llama", num_hidden_layers=layers)
        cache = model(TOKENS).past_key_values if use_cache else None
        with Launches() as launches:
            model(TOKENS[:, :1] if use_cache else TOKENS, cache=cache, use_cache=use_cache)
        return len(launches.names)

    assert count(2) - count(1) <= 22 + 2 * use_cache
