"""What a patched model runs in place of its own layers. None of it needs transformers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from tilewright.torch._ops import linear


class TilewrightLinear(nn.Linear):  # type: ignore[misc]
    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


class _OurLinear(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    def __torch_function__(
        self, function: Callable[..., Any], types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        chosen = _functional_linear if function is nn.functional.linear else function
        return chosen(*arguments, **(keywords or {}))


def _functional_linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return linear(input, weight, bias)


def forward_with_our_linear(module: nn.Module, *arguments: Any, **keywords: Any) -> Any:
    """For a module that hands a weight of its own to F.linear, as the routers of experts do."""
    with _OurLinear():
        return type(module).forward(module, *arguments, **keywords)
