"""Takes over a model's quantised layers, and gives them back."""

from __future__ import annotations

from typing import Any

from torch import nn

from tilewright.core.quantized import MAYBE_HALVES
from tilewright.errors import ShapeError, UnsupportedError
from tilewright.ops.grouped_matmul.problem import MAX_EXPERTS
from tilewright.torch._inspection import why_not
from tilewright.torch._layers import HALVES
from tilewright.torch._quantized import makers
from tilewright.torch._quantized.layers import QuantizedLinear, QuantizedModule, pack
from tilewright.torch._report import Report
from tilewright.torch._takeover import (
    foreign_forward,
    forward_slot,
    own_class,
    reset_forward,
    set_class,
    take_over,
)

_HOOK = "ct_decompress_hook"


def patch(model: nn.Module, report: Report, experts: bool) -> None:
    """Reports the linear layers. The op of experts depends on their gate, so the caller names that."""
    modules = dict(model.named_modules())
    tables = {one.weight.dtype for one in modules.values() if type(one) is nn.Embedding}
    why_none = None
    if tables and tables.isdisjoint(HALVES):
        why_none = f"the model is {min(map(str, tables))}, and our quantised kernels take 16-bit activations"

    compressed = {name: one for name, one in modules.items() if _is_still_compressed(one)}
    _patch_compressed(compressed, [one for one in modules.values() if hasattr(one, _HOOK)], why_none, report)
    for name, module in modules.items():
        if not experts and makers.class_name(module) in (makers.FP8_EXPERTS, makers.MXFP4_EXPERTS):
            _give_back(module)
            report.left[name] = "experts=False"
        elif getattr(module, "quantization_status", None) == "decompressed" and hasattr(module, "weight"):
            report.left[name] = "compressed-tensors has decompressed it: patch before the first forward pass"
        elif name not in report.left and (reason := _adopt(module, why_none)):
            report.left[name] = reason
        if isinstance(module, QuantizedLinear):
            report.replaced[name] = f"linear, of {module.quantized('weight').format} weights"
    _follow_experts(model)


def unpatch(model: nn.Module) -> None:
    for module in model.modules():
        _give_back(module)
        if vars(module).pop("_tilewright_unhooked", False):
            from compressed_tensors.compressors import ModelCompressor

            quantizer = getattr(module, "hf_quantizer", None)
            (quantizer.compressor if quantizer else ModelCompressor()).add_decompress_hook(module)
    _follow_experts(model)


def _is_still_compressed(module: nn.Module) -> bool:
    return makers.has_compressed_weights(module) and not isinstance(module, QuantizedModule)


def _patch_compressed(
    layers: dict[str, nn.Module], owners: list[Any], why_none: str | None, report: Report
) -> None:
    """One hook decompresses all of a model's layers, and one status says how all are saved."""
    if not owners:
        why_none = "the model that would decompress it is not among those patched"
    for name, layer in layers.items():
        if reason := _adopt(layer, why_none):
            for other in layers.values():
                _give_back(other)
            together = f"compressed-tensors decompresses all layers or none, and {name} is left: {reason}"
            report.left |= dict.fromkeys(layers, why_none or together) | {name: reason}
            return
    for owner in owners if layers else ():
        vars(owner).pop(_HOOK).remove()
        owner._tilewright_unhooked = True


def _adopt(module: Any, objection: str | None) -> str | None:
    """Gives a reason if the module is a quantised layer, and stays as it was."""
    try:
        if isinstance(module, QuantizedModule) or not (formats := makers.formats_of(module)):
            return None
        own = dict(module.named_parameters(recurse=False)) | dict(module.named_buffers(recurse=False))
        is_compressed = makers.has_compressed_weights(module)
        if any(x.is_meta for x in own.values()):
            return "its weights are offloaded, or on the meta device, where they cannot be repacked"
        if reason := objection or why_not(module, own.values(), may_be_wrapped=_fakes_quantization(module)):
            return reason
        kind: type[QuantizedModule] = QuantizedLinear
        if "weight" not in formats:
            from tilewright.torch._quantized.experts import Mxfp4Experts, QuantizedExperts

            kind = Mxfp4Experts if makers.class_name(module) == makers.MXFP4_EXPERTS else QuantizedExperts
            own = Mxfp4Experts.unswizzled(module) if kind is Mxfp4Experts else own
        packed = pack(formats, own)
    except (ShapeError, UnsupportedError) as error:
        return str(error)

    packing = next(record.packing for record, _ in packed.values())
    if kind is QuantizedLinear and packing.shape != makers.shape_of(module):
        return f"it is {makers.shape_of(module)}, and its tensors hold weights of {packing.shape}"
    if packing.matrices > MAX_EXPERTS:
        return f"it has more than {MAX_EXPERTS} experts"
    if "gate_up_proj" in packed and MAYBE_HALVES in packing.flags:
        return "a block of 128 rows spans gate and up, and the scales do not show whether the two share it"
    if is_compressed:
        reset_forward(module)
    kind.adopt(module, packed)
    return None


def _fakes_quantization(module: nn.Module) -> bool:
    """compressed-tensors wraps a forward to round the activations, which our kernels keep at 16 bits."""
    code = getattr(foreign_forward(module), "__code__", None)
    return code is not None and code.co_name == "quantized_forward"


def _give_back(module: Any) -> None:
    if isinstance(module, QuantizedModule):
        module.give_back()
        if makers.has_compressed_weights(module):
            _fake_quantization(module)


def _fake_quantization(module: Any) -> None:
    from compressed_tensors.quantization.lifecycle.forward import set_forward_quantized

    slot, outermost = forward_slot(module), module.forward
    module.forward = getattr(module, slot)
    set_forward_quantized(module)
    vars(module).update({"forward": outermost} | {slot: module.forward})


def _follow_experts(model: nn.Module) -> None:
    for module in model.modules():
        if makers.class_name(module) == makers.MXFP4_MLP:
            from tilewright.torch._quantized.experts import Mxfp4Mlp

            if isinstance(module.experts, QuantizedModule):
                take_over(module, Mxfp4Mlp)
            else:
                set_class(module, own_class(module))
