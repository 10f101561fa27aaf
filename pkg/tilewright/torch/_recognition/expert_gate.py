"""Finds out whether tw.moe has the gate of a layer of experts, by running it on terms that note each step."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn import functional

from tilewright.errors import ShapeError
from tilewright.ops.grouped_matmul.glu import COEFFICIENTS, OAI_SLOPE, Glu
from tilewright.torch._recognition.gated_mlp import activation_of
from tilewright.torch._takeover import foreign_forward, has_hub_kernel

# All that a gate may mention beside its module's attributes. So it can depend on no other state.
_HARMLESS_NAMES = {"torch", "nn", "F", "functional", "silu", "gelu", "sigmoid", "chunk", "clamp"}
_HARMLESS_NAMES |= {"tanh", "dtype"}  # on a branch that is not taken, or else the run raises


class ExpertGate(NamedTuple):
    glu: Glu
    settings: dict[str, Any]  # the module's attributes that it read

    def holds_for(self, module: nn.Module) -> bool:
        """Asked at each call, since a module may be edited or given a hook after `patch`."""
        for name, then in self.settings.items():
            now = getattr(module, name)
            if isinstance(then, nn.Module):
                if now is not then or then._forward_hooks or then._forward_pre_hooks:
                    return False
            elif now != then:
                return False
        return "_apply_gate" not in module.__dict__


@dataclass(frozen=True)
class _Term:
    """Two are equal if they are the same steps from the same input. Any other step raises."""

    step: str
    inputs: tuple[Any, ...] = ()

    def chunk(self, chunks: int, dim: int = 0) -> tuple[_Term, ...]:
        return tuple(_Term("chunk", (self, chunks, dim, index)) for index in range(chunks))

    def __getitem__(self, index: tuple[Any, slice]) -> _Term:
        leading, last = index
        return _Term("slice", (self, leading, last.start or 0, last.stop, last.step))

    def clamp(self, min: float | None = None, max: float | None = None) -> _Term:
        return _Term("clamp", (self, min, max))

    def __add__(self, other: object) -> _Term:
        return _Term("sum", (frozenset((self, other)),))

    def __mul__(self, other: object) -> _Term:
        return _Term("product", (frozenset((self, other)),))

    __radd__, __rmul__ = __add__, __mul__

    def __bool__(self) -> bool:
        raise TypeError("a gate that branches on its input")

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, arguments: Any, keywords: Any = None) -> _Term:
        if function is functional.gelu and keywords == {"approximate": "tanh"}:
            return _Term("gelu_tanh", arguments)
        return _Term({functional.silu: "silu", torch.sigmoid: "sigmoid"}[function], arguments)


class _StandIn:
    """For the module. It shows only numbers and activations, and notes which were read."""

    __slots__ = ("_activations", "_module", "settings")

    def __init__(self, module: nn.Module, activations: Mapping[type, str]) -> None:
        self._module, self._activations, self.settings = module, activations, dict[str, Any]()

    def __getattr__(self, name: str) -> Any:
        value = self.settings[name] = getattr(self._module, name)
        if value is None or type(value) in (bool, int, float) or value is functional.silu:
            return value
        is_bare = foreign_forward(value) is None or has_hub_kernel(value)
        if activation := is_bare and activation_of(value, self._activations):
            return lambda term: _Term(activation, (term,))
        raise AttributeError(name)


def recognise(module: Any, activations: Mapping[type, str]) -> ExpertGate | None:
    """`activations` names the classes of activation beyond torch's own."""
    function = type(module)._apply_gate
    code = getattr(function, "__code__", None)
    if not (module.has_gate and code) or code.co_freevars:
        return None
    if not all(name in _HARMLESS_NAMES or hasattr(module, name) for name in code.co_names):
        return None
    both, stand_in = _Term("input"), _StandIn(module, activations)
    try:
        result = function(stand_in, both)
    except Exception:  # it does something else with its input
        return None

    numbers = (x for x in (*stand_in.settings.values(), *code.co_consts) if type(x) in (int, float))
    for limit in (None, *numbers):
        for glu in (Glu(name, limit, order) for name in COEFFICIENTS for order in (False, True)):
            if result == _steps_of(glu, both):
                try:
                    gate = ExpertGate(Glu.checked(*glu), stand_in.settings)
                except ShapeError:
                    return None
                return gate if gate.holds_for(module) else None
    return None


def _steps_of(glu: Glu, both: _Term) -> _Term:
    gate, up = (both[..., ::2], both[..., 1::2]) if glu.interleaved else both.chunk(2, -1)
    if glu.limit is not None:
        gate, up = gate.clamp(max=glu.limit), up.clamp(-glu.limit, glu.limit)
    if glu.activation == "swiglu_oai":
        return gate * _Term("sigmoid", (gate * OAI_SLOPE,)) * (up + 1)
    return _Term(glu.activation, (gate,)) * up
