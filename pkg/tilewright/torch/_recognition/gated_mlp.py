"""Finds out whether a module is a gated MLP, by running its forward on terms that write down each step."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn import functional

_FUNCTIONS = {functional.silu: "silu", functional.relu: "relu", torch.relu: "relu", functional.gelu: "gelu"}
# All that a forward may mention beside its own modules. So it can depend on no state, and change none.
_HARMLESS_NAMES = {"torch", "nn", "F", "functional", "silu", "relu", "gelu", "chunk"}


class GatedMlp(NamedTuple):
    """The forward is `activation(gate(x)) * up(x)`, and then each module of the `tail` in turn."""

    gate: str
    up: str
    gate_half: int | None  # if gate and up name one module, which makes both halves
    activation: str
    activation_module: str | None
    tail: tuple[str, ...]


@dataclass(eq=False)
class _Term:
    """What a step gave. That is the "input", a "module", an "activation", a "half" or a "product"."""

    step: str
    detail: Any
    inputs: tuple[_Term, ...]
    taken: list[_Term]  # every step of the run, which all its terms share

    def then(self, step: str, detail: Any, *others: _Term) -> _Term:
        self.taken.append(_Term(step, detail, (self, *others), self.taken))
        return self.taken[-1]

    def __mul__(self, other: _Term) -> _Term:
        return self.then("product", None, other)

    def chunk(self, chunks: int, dim: int = 0) -> tuple[_Term, ...]:
        return tuple(self.then("half", half) for half in (0, 1)) if (chunks, dim) == (2, -1) else ()

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, arguments: Any, keywords: Any = None) -> _Term:
        name = "gelu_tanh" if (keywords or {}).get("approximate") == "tanh" else _FUNCTIONS[function]
        term: _Term = arguments[0]
        return term.then("activation", (name, None))


def recognise(module: nn.Module, activations: Mapping[type, str]) -> GatedMlp | None:
    """`activations` names the classes of activation beyond torch's own."""
    x = _Term("input", None, (), [])
    term, tail = _run(module, x, activations), list[str]()
    while isinstance(term, _Term) and term.step == "module":
        tail.insert(0, term.detail)
        (term,) = term.inputs
    match term:
        case _Term("product", _, (_Term("activation", (activation, by), (gate,)), up)) | _Term(
            "product", _, (up, _Term("activation", (activation, by), (gate,)))
        ):
            projections = _projections(x, gate, up)
        case _:
            return None
    # A step that the result does not depend on may still matter, as an observer's does.
    used = {term, *term.inputs, gate, *gate.inputs} - {x}
    if not projections or len(x.taken) != len(used) + len(tail):
        return None
    return GatedMlp(*projections, activation, by, tuple(tail))


def _projections(x: _Term, gate: _Term, up: object) -> tuple[str, str, int | None] | None:
    match gate, up:
        case _Term("module", first, _), _Term("module", second, inputs):
            if first != second and gate.inputs == inputs == (x,):
                return first, second, None
        case _Term("half", half, (_Term("module", both, whole),)), _Term("half", other, inputs):
            if half != other and gate.inputs == inputs and whole == (x,):
                return both, both, half
    return None


def _run(module: nn.Module, x: _Term, activations: Mapping[type, str]) -> object:
    forward: Any = getattr(type(module), "forward", None)  # TorchScript's classes have none
    children, code = dict(module.named_children()), getattr(forward, "__code__", None)
    if not code or code.co_freevars or not set(code.co_names) <= _HARMLESS_NAMES | set(children):
        return None

    def call(name: str, term: _Term) -> _Term:
        activation = activation_of(children[name], activations)
        return term.then("activation", (activation, name)) if activation else term.then("module", name)

    stand_in = SimpleNamespace(**{name: functools.partial(call, name) for name in children})
    try:
        return forward(stand_in, x)
    except Exception:  # it does something else with its input
        return None


def activation_of(module: nn.Module, others: Mapping[type, str]) -> str | None:
    if type(module) is nn.GELU:
        return "gelu_tanh" if module.approximate == "tanh" else "gelu"
    return {nn.SiLU: "silu", nn.ReLU: "relu", **others}.get(type(module))
