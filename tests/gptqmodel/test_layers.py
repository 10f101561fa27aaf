"""GPTQ and AWQ against their maker: the values, and models as transformers loads them with its layers."""

import json
from types import SimpleNamespace

import pytest
import torch
import transformers
from gptqmodel.nn_modules.qlinear.torch import TorchLinear
from gptqmodel.quantization.awq.utils.packing_utils import dequantize_gemm
from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module
from safetensors.torch import load_file, save_file

import tilewright as tw
import tilewright.torch as twt
from examples.generate import Products
from tests.torch.models import TOKENS, build

pytestmark = [pytest.mark.exhaustive, pytest.mark.usefixtures("seeded")]

GROUP = 32


@pytest.fixture
def seeded():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def words(*shape):
    return torch.randint(-(2**31), 2**31, shape, dtype=torch.int32)


def gptq_layer(n, k, version):
    """And its values, `[N, K]`."""
    sizes = {"bits": 4, "group_size": GROUP, "in_features": k, "out_features": n, "pack_dtype": torch.int32}
    layer = TorchLinear(**sizes, sym=False, desc_act=False, bias=False, register_buffers=True)
    layer.qweight, layer.qzeros = words(k // 8, n), words(k // GROUP, n // 8)
    layer.scales.uniform_(0.005, 0.02)
    layer.post_init()
    values = layer.dequantize_weight().T
    if version == 1:
        convert_gptq_v2_to_v1_format_module(layer, SimpleNamespace(bits=4, pack_dtype=torch.int32))
    return layer.state_dict(), values


def awq_layer(n, k):
    stored = {"qweight": words(k, n // 8), "qzeros": words(k // GROUP, n // 8)}
    stored["scales"] = torch.empty(k // GROUP, n).uniform_(0.005, 0.02).half()
    return stored, dequantize_gemm(*stored.values(), 4, GROUP).T


@pytest.mark.parametrize("version", [1, 2])
def test_gptq(version):
    stored, values = gptq_layer(64, 160, version)
    ours = tw.QuantizedWeight.from_gptq(**stored, v2=version == 2).dequantize(values.dtype)
    assert torch.equal(ours.view(torch.int16), values.view(torch.int16))


def test_awq():
    stored, values = awq_layer(64, 160)
    ours = tw.QuantizedWeight.from_awq(**stored).dequantize(values.dtype)
    assert torch.equal(ours.view(torch.int16), values.view(torch.int16))


def save(folder, format):
    """Gives the dequantised twin."""
    model = build("llama", hidden_size=128, intermediate_size=128, head_dim=32, num_hidden_layers=1)
    model.save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors")
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        shape = tensors.pop(name).shape
        stored, values = awq_layer(*shape) if format == "gemm" else gptq_layer(*shape, 1 + ("v2" in format))
        tensors |= {name.replace("weight", key): x for key, x in stored.items()}
        model.get_parameter(name).copy_(values)
    save_file(
        {name: x.clone() for name, x in tensors.items()}, folder / "model.safetensors", {"format": "pt"}
    )
    settings = {"quant_method": "gptq", "checkpoint_format": format, "sym": False}
    settings = {"quant_method": "awq", "version": format} if format == "gemm" else settings
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = settings | {"bits": 4, "group_size": GROUP}
    (folder / "config.json").write_text(json.dumps(config))
    return model.float()


def load(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, device_map="cpu", **options)


@pytest.mark.parametrize(
    ("format", "config"),
    [
        ("gptq", None),
        ("gptq_v2", None),
        ("gemm", None),
        ("gptq", transformers.GPTQConfig(4, backend="gptq_torch")),
        ("gemm", transformers.AwqConfig(backend="torch_awq")),
    ],
)
def test_a_model_is_taken_over(format, config, tmp_path):
    expected = save(tmp_path, format)(TOKENS).logits
    model = load(tmp_path, **{"quantization_config": config} if config else {})
    before = model.state_dict()
    assert list(twt.patch(model).replaced.values()).count("linear, of int4 weights") == 7
    with Products() as products:
        logits = model.train().eval()(TOKENS).logits
    assert not products.theirs and products.ours["gated_linear"] == 1
    torch.testing.assert_close(logits.float(), expected, rtol=0, atol=0.01 * float(expected.abs().max()))
    torch.testing.assert_close(dict(model.state_dict()), dict(before), rtol=0, atol=0)


@pytest.mark.parametrize("format", ["gptq", "gemm"])
def test_layers_that_have_repacked_themselves_are_left(format, tmp_path):
    """On a CPU, its default layers do that in their first forward pass."""
    save(tmp_path, format)
    model = load(tmp_path)
    model(TOKENS)
    reasons = twt.patch(model).left.values()
    assert len(reasons) == 7 and all("has rearranged its weights" in reason for reason in reasons)
