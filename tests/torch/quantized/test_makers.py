"""QuantizedWeight.dequantize gives the bits that each format's maker gives."""

import pytest
import torch

import tilewright as tw
from tests.torch.quantized.checkpoints import calibrated, finegrained_fp8, fp8_quantizer, scheme_of

pytestmark = pytest.mark.usefixtures("afresh")


def assert_decodes_to(weight, expected):
    ours = weight.dequantize(expected.dtype)
    assert expected.any() and torch.equal(ours.view(torch.uint8), expected.contiguous().view(torch.uint8))


def from_compressed(preset, stored):
    codes, scales = stored.get("weight_packed"), stored["weight_scale"]
    if "W4A16" in preset:
        return tw.QuantizedWeight.from_compressed_tensors(codes, scales, stored.get("weight_zero_point"))
    if "NVFP4" in preset:
        return tw.QuantizedWeight.from_nvfp4(codes, scales, 1 / stored["weight_global_scale"])
    if "MXFP4" in preset:
        return tw.QuantizedWeight.from_mxfp4(codes.unflatten(1, (-1, 16)), scales)
    return tw.QuantizedWeight.from_fp8(stored["weight"], scales)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    ("preset", "format", "settings"),
    [
        ("W4A16", "pack-quantized", {}),
        ("W4A16", "pack-quantized", {"group_size": None, "strategy": "channel"}),
        ("W4A16_ASYM", "pack-quantized", {"group_size": 32}),
        ("NVFP4A16", "nvfp4-pack-quantized", {}),
        ("MXFP4A16", "mxfp4-pack-quantized", {}),
        ("FP8", "float-quantized", {}),
        ("FP8_DYNAMIC", "float-quantized", {}),
        ("FP8_BLOCK", "float-quantized", {}),
    ],
)
def test_compressed_tensors(preset, format, settings, dtype):
    from compressed_tensors.compressors import BaseCompressor

    scheme, maker = scheme_of(preset, **settings), BaseCompressor.get_value_from_registry(format)
    weight = (torch.randn(256 if "BLOCK" in preset else 44, 256) / 16).to(dtype)
    stored = maker.compress({"weight": weight, **calibrated(weight, scheme.weights)}, scheme)
    assert_decodes_to(from_compressed(preset, stored), maker.decompress(stored, scheme)["weight"])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("scales", ["float", "ue8m0"])
def test_fine_grained_fp8(scales, dtype):
    quantizer = fp8_quantizer(scale_fmt=scales)
    stored = finegrained_fp8.Fp8Quantize(quantizer).convert({"weight": torch.randn(2, 128, 256)}).values()
    expected = finegrained_fp8.Fp8Dequantize(quantizer)._dequantize_one(*stored, dtype)
    assert_decodes_to(tw.QuantizedWeight.from_fp8(*stored), expected)


def test_gpt_oss():
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    blocks = torch.randint(256, (2, 24, 5, 16), dtype=torch.uint8)
    scales = torch.randint(10, 245, (2, 24, 5), dtype=torch.uint8)
    expected = convert_moe_packed_tensors(blocks, scales).mT
    assert_decodes_to(tw.QuantizedWeight.from_mxfp4(blocks, scales), expected)
