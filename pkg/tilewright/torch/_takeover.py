"""How patch changes what a module runs: it changes the module's class, and can change it back.

A forward that was bound to the instance would be shared by DataParallel's replicas.
"""

from __future__ import annotations

import functools
from types import MethodType
from typing import TYPE_CHECKING, Any, NoReturn

from torch import nn

if TYPE_CHECKING:

    class Mixin:
        def __getattr__(self, name: str) -> Any: ...
        def forward(self, *arguments: Any, **keywords: Any) -> Any: ...

else:
    Mixin = nn.Module


def take_over(module: nn.Module, mixin: type) -> None:
    """The mixin's methods come before the module's own, which `super()` reaches."""
    set_class(module, _subclass(mixin, own_class(module)))


def own_class(module: nn.Module) -> type:
    kind: type = vars(type(module)).get("_own_class", type(module))
    return kind


def set_class(module: nn.Module, kind: type) -> None:
    follows = forward_slot(module) in vars(module) and foreign_forward(module) is None
    module.__class__ = kind
    if follows:
        reset_forward(module)


def forward_slot(module: nn.Module) -> str:
    """accelerate puts its hook in place of the forward, which it then calls by another name."""
    wrapper = getattr(vars(module).get("forward"), "func", None)
    return "_old_forward" if getattr(wrapper, "__module__", None) == "accelerate.hooks" else "forward"


def foreign_forward(module: nn.Module) -> Any:
    """What this instance runs in place of its class's forward, under any hook of accelerate's."""
    forward = vars(module).get(forward_slot(module))
    if forward is None or getattr(forward, "__self__", None) is not module:
        return forward
    kind: Any = type(module)
    return None if forward.__func__ is kind.forward else forward


def has_hub_kernel(module: nn.Module) -> bool:
    """On a GPU, transformers by default gives norms and activations a kernel that computes their forward."""
    return "_kernel_repo" in module.__dict__ and isinstance(foreign_forward(module), MethodType)


def reset_forward(module: nn.Module) -> None:
    if forward_slot(module) == "forward":
        vars(module).pop("forward", None)
    else:
        module._old_forward = type(module).forward.__get__(module)


@functools.cache
def _subclass(mixin: type, kind: type) -> type:
    """It keeps the name, by which transformers and accelerate know layers."""

    def reduce(module: nn.Module, protocol: int) -> tuple[Any, ...]:
        """pickle could not find the subclass by that name."""
        return _blank, (mixin, kind), *kind.__reduce_ex__(module, protocol)[2:]  # type: ignore[call-arg]

    # Each train() and eval() would put a kernel of the Hub over the forward of a class that has that name.
    members = {"_own_class": kind, "__reduce_ex__": reduce, "kernel_layer_name": _Absent()}
    return type(kind.__name__, (mixin, kind), members)


class _Absent:
    def __get__(self, instance: object, owner: type) -> NoReturn:
        raise AttributeError


def _blank(mixin: type, kind: type) -> Any:
    return object.__new__(_subclass(mixin, kind))
