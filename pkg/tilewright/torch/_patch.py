"""tilewright.torch.patch, and its rules for the modules of torch itself."""

from __future__ import annotations

import functools

from torch import nn

from tilewright.config import Config
from tilewright.errors import ShapeError, UnsupportedError
from tilewright.torch import _gated_mlp
from tilewright.torch._inspection import looks_linear, matrices, names_in_forward, why_not
from tilewright.torch._layers import FLOATS, TilewrightLinear, forward_with_our_linear
from tilewright.torch._quantized import patch as quantized
from tilewright.torch._report import Report
from tilewright.torch._schema import check_config
from tilewright.torch._takeover import forward_slot, set_class

_BYPASSED = "in inference, nn.TransformerEncoderLayer hands its weights to a kernel of PyTorch's"


def patch(
    model: nn.Module,
    *,
    attention: bool = True,
    experts: bool = True,
    fuse: bool = True,
    config: Config | None = None,
) -> Report:
    """Puts the model's linear layers, and a transformers model's attention and experts, on our kernels.

    The model changes in place, and keeps the very same parameters. Only linear layers have gradients, so to
    train it pass `attention=False, experts=False`, which also undoes those parts of an earlier `patch`.

    Args:
        model: The outermost model, since that is the one that makes the attention masks.
        attention: Whether to replace attention that goes through transformers' `AttentionInterface`.
        experts: Whether to replace experts that go through its `ExpertsInterface`.
        fuse: Whether to give the gate and up projections of a gated MLP to one `gated_linear`, in inference.
        config: For each call of a linear layer or of experts, such as `tw.Config(batch_invariant=True)`.
            Attention takes only its `batch_invariant`.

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
    if not isinstance(model, nn.Module):
        raise ShapeError(f"model is a {type(model).__name__}; it must be a torch.nn.Module")
    check_config(config)
    report = Report()
    quantized.patch(model, report, experts)
    classes: dict[type, tuple[type, str]] = {nn.Linear: (TilewrightLinear, "linear")}
    activations: dict[type, str] = {}
    if any(map(_is_of_transformers, model.modules())):
        try:
            from tilewright.torch import _patch_transformers
        except ImportError as error:
            raise UnsupportedError(f"patch needs a newer transformers, such as 5.27 ({error})") from error
        classes, activations = classes | _patch_transformers.CLASSES, _patch_transformers.ACTIVATIONS
        _patch_transformers.patch(model, report, attention, experts)

    _patch_linear_layers(model, classes, report)
    for name, module in model.named_modules():
        _gated_mlp.unfuse(module)
        if fuse and (mlp := _gated_mlp.fuse(module, activations)):
            report.replaced[name] = f"gated_linear, of {' and '.join(dict.fromkeys((mlp.gate, mlp.up)))}"
        if report.replaced.get(name) == "attention":
            module._tilewright_config = (
                Config(batch_invariant=True) if config and config.batch_invariant else None
            )
        elif name in report.replaced:
            module._tilewright_config = config
    return report


def _patch_linear_layers(model: nn.Module, classes: dict[type, tuple[type, str]], report: Report) -> None:
    """`classes` gives our class and our op for each of theirs."""
    for name, module in model.named_modules():
        if name in report.replaced or name in report.left:
            continue
        if isinstance(module, nn.TransformerEncoderLayer):
            report.left |= dict.fromkeys((f"{name}.linear{n}".lstrip(".") for n in (1, 2)), _BYPASSED)
        replacement = next((new for old, new in classes.items() if type(module) in (old, new[0])), None)
        if replacement or _calls_functional_linear(module):
            weights = (*module.parameters(recurse=False), module._buffers.get("weight"))
            if reason := why_not(module, [x for x in weights if x is not None], FLOATS):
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
