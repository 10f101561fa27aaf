"""What a patched model runs in place of its own layers. None of it needs transformers."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor

from tilewright.config import Config
from tilewright.errors import PerformanceWarning
from tilewright.runtime.slow_paths import callers_level
from tilewright.torch._jagged import is_jagged
from tilewright.torch._library import ORDINARY_TYPES
from tilewright.torch._ops import conv2d, linear

HALVES = (torch.float16, torch.bfloat16)
FLOATS = (*HALVES, torch.float32)
_BATCH_INVARIANT = Config(batch_invariant=True)


def are_plain(*tensors: object) -> bool:
    """Whether our kernels can read them. A model may be quantised, sharded or widened after it was patched.

    Any subclass may have a meaning of its own for torch's ops, except those that stand in for a plain tensor.
    """
    for x in tensors:
        if isinstance(x, Tensor) and not (
            (type(x) in ORDINARY_TYPES or isinstance(x, (FakeTensor, FunctionalTensor)))
            and x.dtype in FLOATS
            and x.layout == torch.strided
            and not x.is_nested
        ):
            return False
    return True


def takes(x: Tensor, *parameters: Tensor | None) -> bool:
    """Whether linear and gated_linear do."""
    return are_plain(x, *parameters) or (is_jagged(x) and x.dtype in FLOATS and are_plain(*parameters))


def takes_halves(x: Tensor, *parameters: Tensor | None) -> bool:
    """Whether an op that takes only 16 bits does."""
    return isinstance(x, Tensor) and takes(x, *parameters) and (x.dtype in HALVES or is_autocast(x))


def is_autocast(x: Tensor) -> bool:
    return x.device.type in ("cpu", "cuda") and bool(torch.is_autocast_enabled(x.device.type))


def needs_gradient(*operands: object) -> bool:
    return torch.is_grad_enabled() and any(isinstance(x, Tensor) and x.requires_grad for x in operands)


def steps_aside_for_autograd(module: nn.Module, part: str, *operands: object) -> bool:
    """Outside training, the caller has probably forgotten to turn autograd off."""
    if not needs_gradient(*operands):
        return False
    if not module.training:
        warn_once(module, part, "autograd is recording, and ours has no gradient", "use torch.no_grad()")
    return True


def warn_once(module: nn.Module, part: str, cause: str, cure: str) -> None:
    """The modules of a patched model share one set of the causes that they have named."""
    if torch.compiler.is_compiling():
        return
    named = vars(module).setdefault("_tilewright_warned", set())
    if cause not in named:
        message = f"this call runs the model's own {part}, because {cause}. Cure: {cure}."
        warnings.warn(message, PerformanceWarning, stacklevel=callers_level())
        named.add(cause)


def config_of(module: nn.Module) -> Config | None:
    """The one that `patch` was given. A model that was pickled by release 0.1 has none."""
    config: Config | None = getattr(module, "_tilewright_config", None)
    return config


def invariance_of(module: nn.Module) -> Config | None:
    """For the ops whose kernels a product's tiles and stages would all rule out."""
    config = config_of(module)
    return _BATCH_INVARIANT if config is not None and config.batch_invariant else None


def _linear(config: Config | None, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if takes(input, weight, bias):
        return linear(input, weight, bias, config=config)
    return nn.functional.linear(input, weight, bias)


class TilewrightLinear(nn.Linear):  # type: ignore[misc]
    def forward(self, input: Tensor) -> Tensor:
        return _linear(config_of(self), input, self.weight, self.bias)


class TilewrightConv2d(nn.Conv2d):  # type: ignore[misc]
    def forward(self, input: Tensor) -> Tensor:
        operands = input, self.weight, self.bias
        is_ordinary = self.groups == 1 and self.padding_mode == "zeros" and are_plain(*operands)
        if not (is_ordinary and takes_halves(input)) or steps_aside_for_autograd(
            self, "convolution", *operands
        ):
            return super().forward(input)
        geometry = {"stride": self.stride, "padding": self.padding, "dilation": self.dilation}
        return conv2d(*operands, **geometry, config=config_of(self))


class _OurLinear(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    def __init__(self, config: Config | None) -> None:
        super().__init__()
        self._config = config

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        if function is nn.functional.linear:
            return _linear(self._config, *arguments, **(keywords or {}))
        return function(*arguments, **(keywords or {}))


def forward_with_our_linear(module: nn.Module, *arguments: Any, **keywords: Any) -> Any:
    """For a module that hands a weight of its own to F.linear, as the routers of experts do."""
    with _OurLinear(config_of(module)):
        return type(module).forward(module, *arguments, **keywords)
