"""Quantised checkpoints, written by their makers' code, and loaded as transformers would on a GPU."""

import contextlib
import json
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

transformers = pytest.importorskip("transformers")

from compressed_tensors import quantization  # noqa: E402
from compressed_tensors.compressors import ModelCompressor  # noqa: E402
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam  # noqa: E402
from safetensors.torch import load_file, save_file  # noqa: E402
from transformers.integrations import finegrained_fp8, hub_kernels  # noqa: E402
from transformers.quantizers import quantizer_finegrained_fp8, quantizer_mxfp4  # noqa: E402

from tests.torch.models import build  # noqa: E402

WIDE = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 32, "num_hidden_layers": 1}


def tiny(kind, **settings):
    model = build(kind, torch.bfloat16, **WIDE | settings)
    for weight in model.parameters():
        weight.data /= 2 if weight.dim() > 1 else 1
    return model


def scheme_of(preset, targets=("Linear",), **weights):
    scheme = quantization.preset_name_to_scheme(preset, list(targets))
    scheme.weights = scheme.weights.model_copy(update=weights)
    return scheme


def calibrated(weight, arguments):
    """The scales and zeros with which each weight is rounded to its nearest code."""
    n, k = weight.shape
    rows, columns = arguments.block_structure or (n if arguments.strategy == "tensor" else 1, k)
    rows, columns = min(rows, n), arguments.group_size or columns
    groups = weight.view(n // rows, rows, -1, columns)
    found = {}
    if arguments.strategy == "tensor_group":
        found["weight_global_scale"] = generate_gparam(weight.min(), weight.max())
    found["weight_scale"], found["weight_zero_point"] = calculate_qparams(
        groups.amin((1, 3)), groups.amax((1, 3)), arguments, global_scale=found.get("weight_global_scale")
    )
    return found


@torch.no_grad()
def save_compressed(model, folder, *schemes):
    groups = {f"group_{index}": scheme for index, scheme in enumerate(schemes)}
    config = quantization.QuantizationConfig(config_groups=groups, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    for module in model.modules():
        if scheme := getattr(module, "quantization_scheme", None):
            for name, x in calibrated(module.weight, scheme.weights).items():
                getattr(module, name).copy_(x.reshape(getattr(module, name).shape))
            for name, x in module.named_parameters():
                if name.startswith("input_"):
                    x.copy_(torch.tensor(float(name.endswith("scale"))))
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)


def fp8_quantizer(**settings):
    return SimpleNamespace(quantization_config=transformers.FineGrainedFP8Config(**settings))


def save_fp8(model, folder, **settings):
    quantizer, tensors = fp8_quantizer(**settings), {}
    model.save_pretrained(folder)
    for name, x in tensors_in(folder).items():
        is_projection = name.endswith("_proj.weight")
        tensors |= finegrained_fp8.Fp8Quantize(quantizer).convert({name: x}) if is_projection else {name: x}
    if quantizer.quantization_config.weight_block_size is None:
        tensors = {name: x if "experts" in name else x.squeeze() for name, x in tensors.items()}
    _rewrite(folder, tensors, quantizer.quantization_config.to_dict())


def save_mxfp4(model, folder):
    model.save_pretrained(folder)
    tensors = tensors_in(folder)
    for name in [name for name in tensors if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, k, n = tensors.pop(name).shape
        tensors[f"{name}_blocks"] = torch.randint(256, (experts, n, k // 32, 16), dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.randint(120, 123, (experts, n, k // 32), dtype=torch.uint8)
    _rewrite(folder, tensors, {"quant_method": "mxfp4"})


def tensors_in(folder):
    return load_file(folder / "model.safetensors")


def _rewrite(folder, tensors, quantization_config):
    save_file(
        {name: x.clone() for name, x in tensors.items()}, folder / "model.safetensors", {"format": "pt"}
    )
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": quantization_config}))


def _swizzled(x, layout):
    undo = SimpleNamespace(unswizzle_data=lambda data: data.flip(1, 2))
    return SimpleNamespace(storage=SimpleNamespace(data=x.flip(1, 2), layout=undo))


# What transformers uses of triton_kernels to load and save gpt-oss. It cannot multiply.
TRITON_KERNELS = SimpleNamespace(
    tensor=SimpleNamespace(FP4=None, convert_layout=_swizzled, wrap_torch_tensor=lambda x, dtype=None: x),
    tensor_details=SimpleNamespace(
        layout=SimpleNamespace(StridedLayout=None, make_default_matmul_mxfp4_w_layout=lambda **_: (None, {}))
    ),
    matmul_ogs=SimpleNamespace(PrecisionConfig=SimpleNamespace, FlexCtx=dict, InFlexData=dict),
)


def load(folder, **options):
    """On a CPU, transformers would dequantise its own formats as it loads them."""
    with contextlib.ExitStack() as stack:
        for quantizer in (
            quantizer_finegrained_fp8.FineGrainedFP8HfQuantizer,
            quantizer_mxfp4.Mxfp4HfQuantizer,
        ):
            stack.enter_context(mock.patch.object(quantizer, "validate_environment"))
        stack.enter_context(mock.patch.object(hub_kernels, "get_kernel", return_value=TRITON_KERNELS))
        return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


def twin(folder):
    """Dequantised by the maker, in float32."""
    method = json.loads((folder / "config.json").read_text())["quantization_config"]["quant_method"]
    kind = {"fp8": transformers.FineGrainedFP8Config, "mxfp4": transformers.Mxfp4Config}
    config = kind.get(method, transformers.CompressedTensorsConfig)(dequantize=True)
    return load(folder, quantization_config=config, attn_implementation="eager").float()


def assert_same_bits(given, expected):
    assert sorted(given) == sorted(expected)
    for name, x in expected.items():
        assert (given[name].dtype, given[name].shape) == (x.dtype, x.shape), name
        assert torch.equal(*(one.reshape(-1).view(torch.uint8) for one in (given[name], x))), name
