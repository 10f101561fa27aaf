"""tilewright.torch.patch and unpatch, and the rules for the modules of torch itself."""

from __future__ import annotations

import functools
from types import ModuleType

from torch import nn

from tilewright.config import Config
from tilewright.errors import ShapeError, UnsupportedError
from tilewright.torch import _gated_mlp, _norms
from tilewright.torch._inspection import (
    looks_linear,
    matrices,
    names_in_forward,
    why_not,
    why_not_convolution,
    why_slow_product,
)
from tilewright.torch._layers import FLOATS, TilewrightConv2d, TilewrightLinear, forward_with_our_linear
from tilewright.torch._quantized import patch as quantized
from tilewright.torch._report import Report
from tilewright.torch._schema import check_config
from tilewright.torch._takeover import foreign_forward, forward_slot, own_class, reset_forward, set_class

_BYPASSED = "in inference, nn.TransformerEncoderLayer hands its weights to a kernel of PyTorch's"

Classes = dict[type, tuple[type, str]]  # our class and our op for each of theirs


def patch(
    model: nn.Module,
    *,
    attention: bool = True,
    experts: bool = True,
    fuse: bool = True,
    norms: bool = True,
    convolutions: bool = True,
    config: Config | None = None,
) -> Report:
    """Puts a model's linear layers, norms, convolutions, attention and experts on our kernels.

    The model changes in place. It keeps the very same parameters, except that quantised weights are repacked.
    It still trains: where an op of ours has no gradient, a call that needs one runs the model's own code.
    Each `patch` replaces the choices of any earlier one.

    Args:
        model: The outermost model, since that is the one that makes the attention masks.
        attention: Whether to replace attention that goes through transformers' `AttentionInterface`.
        experts: Whether to replace experts that go through its `ExpertsInterface`, and its quantised ones.
        fuse: Whether to give the gate and up projections of a gated MLP to one `gated_linear`, in inference.
        norms: Whether to replace RMSNorms.
        convolutions: Whether to replace `nn.Conv2d`.
        config: For each call of a linear layer, a convolution or experts, such as
            `tw.Config(batch_invariant=True)`. Attention and norms take only its `batch_invariant`.

    Returns:
        A report. `.replaced` maps the names of modules to the ops that now run them, and `.left` maps the
        names of those that stay on PyTorch to the reasons. Printing it shows both.

    Raises:
        ShapeError: `model` is not a `torch.nn.Module`, or `config` is not a `tw.Config`.
        UnsupportedError: The model is from a version of transformers that is too old.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.Linear(64, 32), torch.nn.ReLU())
        >>> tilewright.torch.patch(model).replaced
        {'0': 'linear'}
    """
    rules = _rules_for_transformers(model)
    check_config(config)
    report, classes = Report(), _classes(rules)
    _restore_classes(model, classes)
    quantized.patch(model, report, experts)
    if rules:
        rules.patch(model, report, attention, experts)
    _patch_products(model, classes, report, convolutions)

    warned = set[str]()
    for name, module in model.named_modules():
        if name not in report.replaced and name not in report.left:
            _norms.patch(name, module, report, norms)
        if fuse and (mlp := _gated_mlp.fuse(module, rules.ACTIVATIONS if rules else {})):
            report.replaced[name] = f"gated_linear, of {' and '.join(dict.fromkeys((mlp.gate, mlp.up)))}"
        if name in report.replaced:
            module._tilewright_config, module._tilewright_warned = config, warned
    return report


def unpatch(model: nn.Module) -> None:
    """Undoes `patch`, in place. Quantised layers get their own tensors back, bit for bit.

    Args:
        model: The model that was patched. One that was not stays as it is.

    Raises:
        ShapeError: `model` is not a `torch.nn.Module`.
        UnsupportedError: The model is from a version of transformers that is too old.

    Example:
        >>> layer = torch.nn.Linear(64, 32)
        >>> report = tilewright.torch.patch(layer)
        >>> tilewright.torch.unpatch(layer)
        >>> type(layer) is torch.nn.Linear
        True
    """
    rules = _rules_for_transformers(model)
    _restore_classes(model, _classes(rules))
    quantized.unpatch(model)
    if rules:
        rules.unpatch(model)
    for module in model.modules():
        for name in [name for name in vars(module) if name.startswith("_tilewright_")]:
            delattr(module, name)


def _rules_for_transformers(model: nn.Module) -> ModuleType | None:
    if not isinstance(model, nn.Module):
        raise ShapeError(f"model is a {type(model).__name__}; it must be a torch.nn.Module")
    if not any(map(_is_of_transformers, model.modules())):
        return None
    try:
        from tilewright.torch import _patch_transformers
    except ImportError as error:
        raise UnsupportedError(f"patch needs a newer transformers, such as 5.27 ({error})") from error
    return _patch_transformers


def _classes(rules: ModuleType | None) -> Classes:
    classes: Classes = {nn.Linear: (TilewrightLinear, "linear"), nn.Conv2d: (TilewrightConv2d, "conv2d")}
    return classes | (rules.CLASSES if rules else {})


def _restore_classes(model: nn.Module, classes: Classes) -> None:
    """All but those of quantised layers, whose weights would have to be repacked."""
    theirs = {ours: kind for kind, (ours, _) in classes.items()}
    for module in model.modules():
        if type(module) in theirs or isinstance(module, (_gated_mlp.FusedMlp, _norms.TilewrightNorm)):
            set_class(module, theirs.get(type(module), own_class(module)))
        if getattr(foreign_forward(module), "func", None) is forward_with_our_linear:
            reset_forward(module)


def _patch_products(model: nn.Module, classes: Classes, report: Report, convolutions: bool) -> None:
    for name, module in model.named_modules():
        if name in report.replaced or name in report.left:
            continue
        if isinstance(module, nn.TransformerEncoderLayer):
            report.left |= dict.fromkeys((f"{name}.linear{n}".lstrip(".") for n in (1, 2)), _BYPASSED)
        replacement = classes.get(type(module))
        if replacement or _calls_functional_linear(module):
            if type(module) is nn.Conv2d:
                reason = why_not_convolution(module) if convolutions else "convolutions=False"
            else:
                weights = (*module.parameters(recurse=False), module._buffers.get("weight"))
                reason = why_not(module, [x for x in weights if x is not None], FLOATS)
                reason = reason or why_slow_product(module)
            if reason:
                report.left[name] = reason
            elif replacement:
                set_class(module, replacement[0])
                report.replaced[name] = replacement[1]
            else:
                setattr(module, forward_slot(module), functools.partial(forward_with_our_linear, module))
                report.replaced[name] = "linear, in place of F.linear"
        elif isinstance(module, tuple(classes)) or matrices(module) or looks_linear(module):
            held = " and ".join(matrices(module)) or "weights"
            report.left[name] = f"{type(module).__name__} uses its {held} in a way that patch does not know"


def _is_of_transformers(module: nn.Module) -> bool:
    return any(kind.__module__.startswith("transformers.") for kind in type(module).__mro__)


def _calls_functional_linear(module: nn.Module) -> bool:
    """Not a subclass of Linear: nn.MultiheadAttention, for one, never calls its own."""
    weight = dict(module.named_parameters(recurse=False)).get("weight")
    is_leaf = not isinstance(module, nn.Linear) and not any(module.children())
    return is_leaf and weight is not None and weight.dim() == 2 and "linear" in names_in_forward(module)
