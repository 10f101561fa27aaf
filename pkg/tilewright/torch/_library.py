"""Makes a function an op of torch.library, with rules for fake tensors, autocast and autograd."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from tilewright.core.layout import Layout
from tilewright.dtypes import as_dtype
from tilewright.errors import UnsupportedError

LIBRARY = torch.library.Library("tilewright", "DEF")
_AUTOCAST_KEYS = {"cpu": torch._C.DispatchKey.AutocastCPU, "cuda": torch._C.DispatchKey.AutocastCUDA}
ORDINARY_TYPES = {Tensor, torch.nn.Parameter}

Kernel = Callable[..., Any]


def define(schema: str, real: Kernel, fake: Kernel, *, autocast: int, gradient: Any = None) -> Any:
    """Autocast converts the first `autocast` arguments. `gradient` has an autograd.Function's `backward`,
    and `save(ctx, arguments, result)`; an op without one refuses a backward pass.
    """
    name = LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    op = getattr(torch.ops.tilewright, name).default
    for key in ("CPU", "CUDA"):
        LIBRARY.impl(name, real, key)
    torch.library.register_fake(op, fake, lib=LIBRARY)
    LIBRARY.impl(name, _autograd_rule(op, name, gradient or _NoGradient(name)), "Autograd")
    for device, key in _AUTOCAST_KEYS.items():
        LIBRARY.impl(name, _autocast_rule(op, device, autocast), key.name)
    return op


def needs_dispatcher(*tensors: Tensor | None) -> bool:
    """Whether anything in torch could act on the call. If not, the kernel is called directly: the two trips
    from the dispatcher back into Python take longer than a small matmul runs.
    """
    if torch.compiler.is_compiling() or torch.overrides.has_torch_function(tensors):
        return True
    records = torch.is_grad_enabled()
    for tensor in tensors:
        if tensor is not None and (
            type(tensor) not in ORDINARY_TYPES
            or (records and tensor.requires_grad)
            or tensor.is_meta
            or tensor.is_neg()
        ):
            return True
    return bool(
        torch._C._is_any_autocast_enabled()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
        or torch._C._autograd._profiler_enabled()
        or forward_ad._current_level >= 0
    )


def check(op: Any, *arguments: Any, **options: Any) -> None:
    """Raises what the real call would. Symbolic sizes wait for that call: comparing them would fix them."""
    values = (*arguments, *options.values())
    sizes = (size for value in values if isinstance(value, Tensor) for size in value.shape)
    if not any(isinstance(one, torch.SymInt | torch.SymFloat) for one in (*sizes, *values)):
        op.describe(
            *map(_stand_in, arguments), **{key: _stand_in(one) for key, one in options.items()}
        ).lower()


def _stand_in(value: Any) -> Any:
    return Layout.dense(as_dtype(value.dtype), value.shape) if isinstance(value, Tensor) else value


def _autocast_rule(op: Any, device: str, count: int) -> Kernel:
    """torch.library.register_autocast would fix one dtype, whichever the region asks for."""
    own_key = torch._C.DispatchKeySet(_AUTOCAST_KEYS[device])

    def rule(*arguments: Any) -> Any:
        dtype = torch.get_autocast_dtype(device)
        with torch._C._ExcludeDispatchKeyGuard(own_key):
            cast = (x.to(dtype) if _follows_autocast(x) else x for x in arguments[:count])
            return op(*cast, *arguments[count:])

    return rule


def _follows_autocast(tensor: Tensor) -> bool:
    return bool(tensor.is_floating_point() and tensor.dtype != torch.float64)


def _autograd_rule(op: Any, name: str, gradient: Any) -> Kernel:
    """torch.library.register_autograd would drop a forward-mode tangent without a word."""

    def below_autograd(*arguments: Any) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return op(*arguments)

    def forward(ctx: Any, *arguments: Any) -> Any:
        result = below_autograd(*arguments)
        gradient.save(ctx, arguments, result)
        return result

    def jvp(ctx: Any, *tangents: Any) -> None:
        raise UnsupportedError(f"tilewright.torch.{name} has no forward-mode derivative")

    methods = {"forward": forward, "backward": gradient.backward, "jvp": jvp}
    title = f"Tilewright{name.title().replace('_', '')}"
    function: Any = type(title, (torch.autograd.Function,), {k: staticmethod(v) for k, v in methods.items()})

    def rule(*arguments: Any) -> Any:
        records = torch.is_grad_enabled() and torch._C._any_requires_grad(*arguments)
        return (function.apply if records or forward_ad._current_level >= 0 else below_autograd)(*arguments)

    return rule


class _NoGradient:
    """The refusal is an op, so that it comes when the backward pass runs. torch.compile traces that pass
    along with the forward one, for callers who will never run it too.
    """

    def __init__(self, name: str) -> None:
        self._name = name.removesuffix("_with_lse")

    def save(self, ctx: Any, arguments: tuple[Any, ...], result: Any) -> None:
        ctx.kinds = [(x.shape, x.dtype) if isinstance(x, Tensor) else None for x in arguments]

    def backward(self, ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        refuse = torch.ops.tilewright._refuse_gradient.default
        needs = zip(ctx.needs_input_grad, ctx.kinds, strict=True)
        return tuple(refuse(gradients, *kind, self._name) if needed else None for needed, kind in needs)


def _refuse_gradient(gradients: list[Tensor], shape: list[int], dtype: torch.dtype, name: str) -> Tensor:
    raise UnsupportedError(
        f"tilewright.torch.{name} has no gradient; only matmul and linear do. To train, use torch's own op "
        "here, or patch the model with attention=False, experts=False"
    )


LIBRARY.define("_refuse_gradient(Tensor[] gradients, SymInt[] shape, ScalarType dtype, str name) -> Tensor")
LIBRARY.impl("_refuse_gradient", _refuse_gradient, "CompositeExplicitAutograd")
torch.library.register_fake(
    "tilewright::_refuse_gradient",
    lambda gradients, shape, dtype, name: gradients[0].new_empty(shape, dtype=dtype),
    lib=LIBRARY,
)
