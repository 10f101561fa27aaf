"""Gives a module that is an RMSNorm to rms_norm."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from tilewright.torch._inspection import why_not, why_ragged
from tilewright.torch._layer_ops import rms_norm
from tilewright.torch._layers import FLOATS, HALVES, are_plain, invariance_of, is_autocast
from tilewright.torch._recognition.norm import recognise
from tilewright.torch._report import Report
from tilewright.torch._takeover import Mixin, has_hub_kernel, reset_forward, take_over


def patch(name: str, module: nn.Module, report: Report, wanted: bool) -> None:
    norm = None if any(module.children()) else recognise(module)
    if norm is None:
        if "RMSNorm" in (kind := type(module).__name__):
            report.left[name] = f"{kind} takes steps that patch does not know as those of rms_norm"
        return
    weights = [getattr(module, norm.weight)] if norm.weight else []
    reason = why_not(module, weights, FLOATS, may_be_wrapped=has_hub_kernel(module))
    reason = reason or next((why_ragged("rows", len(x)) for x in weights), None)
    if reason or not wanted:
        report.left[name] = reason or "norms=False"
    else:
        if has_hub_kernel(module):
            reset_forward(module)
            del module._kernel_repo
            module._tilewright_had_hub_kernel = True
        take_over(module, TilewrightNorm)
        module._tilewright_norm, report.replaced[name] = norm, "rms_norm"


class TilewrightNorm(Mixin):
    def forward(self, *arguments: Any, **keywords: Any) -> Any:
        norm = self._tilewright_norm
        weight = getattr(self, norm.weight) if norm.weight else None
        if len(arguments) != 1 or keywords or not self._is_as_recognised(arguments[0], weight):
            return super().forward(*arguments, **keywords)
        x, options = (
            arguments[0],
            {"eps": norm.eps, "weight_offset": norm.offset, "config": invariance_of(self)},
        )
        # A later view may count on the layout.
        if norm.keeps_layout and x.dim() > 2 and x.stride(-3) < x.stride(-2):
            return rms_norm(x.transpose(-3, -2), weight, **options).transpose(-3, -2)
        return rms_norm(x, weight, **options)

    def _is_as_recognised(self, x: object, weight: Tensor | None) -> bool:
        """Asked at each call, since a module may be edited or converted after `patch`."""
        norm = self._tilewright_norm
        return bool(
            isinstance(x, Tensor)
            and are_plain(x, weight)
            and x.dim() > 0
            and x.stride(-1) == 1
            and (weight is None or weight.shape == x.shape[-1:])
            and (x.dtype, None if weight is None else weight.dtype) in norm.dtypes
            and not (x.dtype in HALVES and is_autocast(x))  # which widens some of torch's steps
            and all(getattr(self, name) == then for name, then in norm.settings.items())
        )
