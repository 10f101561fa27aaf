"""tilewright.torch.patch, and its rules for the modules of torch itself."""

from __future__ import annotations

import functools

from torch import nn

from tilewright.errors import ShapeError, UnsupportedError
from tilewright.torch._inspection import FLOATS, names_in_forward, why_not
from tilewright.torch._layers import TilewrightLinear, forward_with_our_linear
from tilewright.torch._report import Report

_BYPASSED = "in inference, nn.TransformerEncoderLayer hands its weights to a kernel of PyTorch's"


def patch(model: nn.Module, *, attention: bool = True, experts: bool = True) -> Report:
    """Puts the model's linear layers, and a transformers model's attention and experts, on our kernels.

    The model changes in place, and keeps the very same parameters. Only linear layers have gradients, so to
    train it pass `attention=False, experts=False`, which also undoes those parts of an earlier `patch`.

    Args:
        model: The outermost model, since that is the one that makes the attention masks.
        attention: Whether to replace attention that goes through transformers' `AttentionInterface`.
        experts: Whether to replace experts that go through its `ExpertsInterface`.

    Returns:
        A report. `.replaced` maps the names of modules to the ops that now run them, and `.left` maps the
        names of those that stay on PyTorch to the reasons. Printing it shows both.

    Raises:
        ShapeError: `model` is not a `torch.nn.Module`.
        UnsupportedError: The model is from a version of transformers that is too old.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.Linear(64, 32), torch.nn.ReLU())
        >>> tilewright.torch.patch(model).replaced
        {'0': 'linear'}
    """
    if not isinstance(model, nn.Module):
        raise ShapeError(f"model is a {type(model).__name__}; it must be a torch.nn.Module")
    report = Report()
    classes = {nn.Linear: (TilewrightLinear, "linear")}
    if any(map(_is_of_transformers, model.modules())):
        try:
            from tilewright.torch import _patch_transformers
        except ImportError as error:
            raise UnsupportedError(f"patch needs a newer transformers, such as 5.27 ({error})") from error
        classes |= _patch_transformers.CLASSES
        _patch_transformers.patch(model, report, attention, experts)

    for name, module in model.named_modules():
        if name in report.replaced or name in report.left:
            continue
        if isinstance(module, nn.TransformerEncoderLayer):
            report.left |= dict.fromkeys((f"{name}.linear{n}".lstrip(".") for n in (1, 2)), _BYPASSED)
        replacement = next((new for old, new in classes.items() if type(module) in (old, new[0])), None)
        if replacement or _calls_functional_linear(module):
            if reason := why_not(module, module.parameters(recurse=False), FLOATS):
                report.left[name] = reason
            elif replacement:
                module.__class__, report.replaced[name] = replacement
            else:
                module.forward = functools.partial(forward_with_our_linear, module)
                report.replaced[name] = "linear, in place of F.linear"
        elif _may_multiply(module, tuple(classes)):
            report.left[name] = f"{type(module).__name__} uses its weights in a way that patch does not know"
    return report


def _is_of_transformers(module: nn.Module) -> bool:
    return any(kind.__module__.startswith("transformers.") for kind in type(module).__mro__)


def _calls_functional_linear(module: nn.Module) -> bool:
    """Not a subclass of Linear: nn.MultiheadAttention, for one, never calls its own."""
    weight = module._parameters.get("weight")
    is_leaf = not isinstance(module, nn.Linear) and not any(module.children())
    return is_leaf and weight is not None and weight.dim() == 2 and "linear" in names_in_forward(module)


def _may_multiply(module: nn.Module, linear_classes: tuple[type, ...]) -> bool:
    """A table of one row, such as a class token, is only ever added."""
    weights = module.parameters(recurse=False)
    has_matrix = any(
        sum(size > 1 for size in weight.shape) > 1 for weight in weights if not nn.parameter.is_lazy(weight)
    )
    return isinstance(module, linear_classes) or (has_matrix and not isinstance(module, nn.Embedding))
