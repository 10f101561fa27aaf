"""patch on many architectures: each is right, and what its report says is what then happens."""

import copy
import re

import pytest
import torch

import tilewright.torch as twt
from tests.torch.models import DECODER, SIZES, TOKENS, transformers

from examples.generate import Products  # isort: skip

pytestmark = pytest.mark.usefixtures("afresh", "inference")

EXPERTS = DECODER | {"num_local_experts": 4, "num_experts_per_tok": 2}
TEXT = {"input_ids": TOKENS, "attention_mask": torch.tensor([[1] * 6, [1, 1, 1, 1, 0, 0]])}
IMAGE = {"pixel_values": torch.randn(1, 3, 16, 16, generator=torch.Generator().manual_seed(0))}
T5 = {"vocab_size": 64, "d_model": 32, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 4}
STAGES = {"hidden_sizes": [16, 32], "depths": [1, 1]}

# The settings, the inputs, and each reason for which a module is left.
ARCHITECTURES = {
    "qwen2": (DECODER, TEXT, []),
    "qwen3": (DECODER, TEXT, []),
    "gemma3_text": (DECODER | {"sliding_window": 4}, TEXT, []),
    "olmo2": (DECODER, TEXT, []),
    "cohere": (DECODER, TEXT, []),
    "mixtral": (EXPERTS, TEXT, []),
    "gpt_neox": (SIZES | {"intermediate_size": 32}, TEXT, []),
    "roberta": (SIZES | {"intermediate_size": 32}, TEXT, []),
    "doge": (DECODER, TEXT, ["a bias from its mask"]),
    "bloom": (SIZES, TEXT, ["computes its attention itself"]),
    "t5": (T5, TEXT | {"decoder_input_ids": TOKENS}, ["only the attention that transformers ships"]),
    "mamba": (SIZES | {"time_step_rank": 8}, TEXT, ["uses its"]),
    "vit": (
        SIZES | {"intermediate_size": 32, "image_size": 16, "patch_size": 8},
        IMAGE,
        ["position_embeddings"],
    ),
    "resnet": (STAGES | {"embedding_size": 16}, IMAGE, []),
    "convnext": (STAGES | {"num_stages": 2}, IMAGE, ["groups"]),
}


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_an_architecture_is_right_and_its_report_true(kind):
    settings, inputs, reasons = ARCHITECTURES[kind]
    tokens = {"pad_token_id": 0, "bos_token_id": None, "eos_token_id": None}
    config = transformers.AutoConfig.for_model(kind, **settings | tokens)
    model = transformers.AutoModel.from_config(config).eval()
    for weight in model.parameters():
        weight += torch.randn_like(weight) * (weight[0].numel() ** -0.5 if weight.dim() > 1 else 0.2)
    expected = copy.deepcopy(model.half()).float()(**inputs)[0]

    report, products, ran = twt.patch(model), Products(), {}
    assert {next((x for x in reasons if x in why), why) for why in report.left.values()} == set(reasons)
    for name in report.replaced:
        module = model.get_submodule(name)
        module.register_forward_pre_hook(lambda *_, name=name: ran.update({name: products.ours.copy()}))
        module.register_forward_hook(lambda *_, name=name: ran.update({name: products.ours - ran[name]}))
    with products:
        result = model(**{name: x.half() if x.is_floating_point() else x for name, x in inputs.items()})[0]

    if "attention_mask" in inputs:
        result, expected = (x[inputs["attention_mask"].bool()] for x in (result, expected))
    torch.testing.assert_close(result.float(), expected, rtol=0, atol=0.02 * float(expected.abs().max()))
    assert bool(products.theirs) <= bool(report.left)
    # Hooks keep an MLP from being fused, and a model may read a layer's weight instead of calling it.
    for name, remark in report.replaced.items():
        op = re.match(r"(?:gated_)?(\w+)", remark)[1]
        assert name not in ran or ran[name][op], name
