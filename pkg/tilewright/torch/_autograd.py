"""How an op takes part in autograd and in torch.func's grad and jvp. _gradients.py has the mathematics.

torch.library.register_autograd would drop a forward-mode tangent without a word, and fail under torch.func.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad

from tilewright.errors import UnsupportedError
from tilewright.torch._schema import LIBRARY, Arguments, Schema

_has_compiled_tangents = False


class Derivative(Protocol):
    """Of an op without its residual, which is only ever added. All tensors go by their arguments' names."""

    def saved(self, call: Arguments, result: Any) -> dict[str, Tensor | None]:
        """The tensors that the other two methods will find in their `call`, beside the options."""

    def gradients(self, call: Arguments, needs: list[str], *incoming: Tensor) -> dict[str, Tensor]: ...

    def tangent(self, call: Arguments, tangents: dict[str, Tensor]) -> Tensor: ...


def rule(schema: Schema, derivative: Derivative | None) -> Callable[..., Any]:
    """The op's kernel for the Autograd key."""
    op, function = schema.op, _function(schema, derivative or _Refusal(schema.op.name))

    def kernel(*arguments: Any) -> Any:
        records = torch.is_grad_enabled() and torch._C._any_requires_grad(*arguments)
        if not records and not _has_tangents(arguments):
            return _below_autograd(schema, arguments)
        if op.mutates:
            raise UnsupportedError(
                f"tilewright.torch.{op.name} writes {', '.join(op.mutates)} in place, and autograd cannot "
                "follow that: call it under torch.no_grad()"
            )
        with enable_single_level_autograd_function():
            return function.apply(torch.is_grad_enabled(), *schema.padded(arguments))

    return kernel


def _has_tangents(arguments: tuple[Any, ...]) -> bool:
    """Looking takes microseconds, so it waits for a sign of forward mode.

    A graph of torch.compile's enters that mode without any sign. But there was one when the graph was made.
    """
    global _has_compiled_tangents
    if forward_ad._current_level < 0 and not _has_compiled_tangents:
        return False
    tensors = (x for x in arguments if isinstance(x, Tensor) and not x.is_inference())
    found = any(forward_ad.unpack_dual(x, level=0).tangent is not None for x in tensors)
    _has_compiled_tangents |= found and torch._guards.TracingContext.try_get() is not None
    return found


def _primal(x: Tensor | None) -> Tensor | None:
    return None if x is None else forward_ad.unpack_dual(x, level=0).primal


def _below_autograd(schema: Schema, arguments: tuple[Any, ...]) -> Any:
    with torch._C._AutoDispatchBelowAutograd():
        return schema.overload(*arguments)


def _outer_tangents() -> Any:
    """A Function turns forward mode off around its methods, and so for any enclosing torch.func.jvp too."""
    return forward_ad._set_fwd_grad_enabled(torch._C._are_functorch_transforms_active())


def _function(schema: Schema, derivative: Derivative) -> Any:
    """As with torch's own ops, the kernel runs once for each level of torch.func, and records that one."""

    def forward(ctx: Any, grad_enabled: bool, *arguments: Any) -> Any:
        with torch.set_grad_enabled(grad_enabled), _outer_tangents():
            result = _below_autograd(schema, arguments)
        call = schema.named(arguments)
        saved = derivative.saved(call, result)
        ctx.names = list(saved)
        ctx.options = {name: value for name, value in call.items() if not isinstance(value, Tensor)}
        ctx.kinds = {name: (x.shape, x.dtype) for name, x in call.items() if isinstance(x, Tensor)}
        ctx.result_kind = (result.shape, result.dtype) if isinstance(result, Tensor) else None
        ctx.save_for_backward(*saved.values())
        ctx.save_for_forward(*saved.values())
        ctx.set_materialize_grads(False)
        return result

    def recalled(ctx: Any, tensors: Any) -> Arguments:
        """With the values of quantised weights, so that adapters before a quantised layer can be trained."""
        call = {**ctx.options, **dict(zip(ctx.names, tensors, strict=True)), "kinds": ctx.kinds}
        for name, packing in schema.packings(call).items():
            if name in ctx.names:
                call[name] = torch.ops.tilewright.dequantize(
                    call[name], call["x"].dtype, packings=packing.name
                )
        return call

    def backward(ctx: Any, *incoming: Tensor | None) -> tuple[Tensor | None, ...]:
        needs = [name for name, needed in schema.named(ctx.needs_input_grad[1:]).items() if needed]
        found = {"residual": incoming[0]} if "residual" in needs else {}
        needs, given = [name for name in needs if name != "residual"], [x for x in incoming if x is not None]
        if needs and given:
            # Autocast would narrow again what a gradient has widened.
            with torch._C._DisableAutocast():
                found |= derivative.gradients(recalled(ctx, ctx.saved_tensors), needs, *given)
        return None, *map(found.get, schema.names)

    def jvp(ctx: Any, _: None, *of_arguments: Tensor | None) -> Tensor:
        tangents = {name: x for name, x in schema.named(of_arguments).items() if x is not None}
        with _outer_tangents():
            terms = [tangents.pop("residual")] if "residual" in tangents else []
            if tangents:
                primals = map(_primal, ctx.saved_tensors)
                terms.append(derivative.tangent(recalled(ctx, primals), tangents))
            shape, dtype = ctx.result_kind
            # A copy, since the caller may go on to change the result, and with it this tangent, in place.
            return sum(terms[1:], terms[0]).expand(shape).to(dtype, copy=True)

    methods = {method.__name__: staticmethod(method) for method in (forward, backward, jvp)}
    title = f"Tilewright{schema.name.title().replace('_', '')}"
    return type(title, (torch.autograd.function._SingleLevelFunction,), methods)


class _Refusal:
    """A gradient's refusal is an op, so that it comes when the backward pass runs. torch.compile traces that
    pass along with the forward one, for callers who will never run it too.
    """

    def __init__(self, name: str) -> None:
        self._name = name

    def saved(self, call: Arguments, result: Any) -> dict[str, Tensor | None]:
        return {}

    def gradients(self, call: Arguments, needs: list[str], *incoming: Tensor) -> dict[str, Tensor]:
        refuse = torch.ops.tilewright._refuse_gradient.default
        return {name: refuse(incoming, *call["kinds"][name], self._name) for name in needs}

    def tangent(self, call: Arguments, tangents: dict[str, Tensor]) -> Tensor:
        raise UnsupportedError(f"tilewright.torch.{self._name} has no forward-mode derivative; {_WHICH_DO}")


_WHICH_DO = "only matmul, linear, gated_linear and rms_norm do"


def _refuse_gradient(gradients: list[Tensor], shape: list[int], dtype: torch.dtype, name: str) -> Tensor:
    raise UnsupportedError(
        f"tilewright.torch.{name} has no gradient; {_WHICH_DO}. To train, use torch's own op here, or patch "
        "the model with attention=False, experts=False"
    )


LIBRARY.define("_refuse_gradient(Tensor[] gradients, SymInt[] shape, ScalarType dtype, str name) -> Tensor")
for _key in ("CompositeExplicitAutograd", "FuncTorchBatched"):
    LIBRARY.impl("_refuse_gradient", _refuse_gradient, _key)
torch.library.register_fake(
    "tilewright::_refuse_gradient",
    lambda gradients, shape, dtype, name: gradients[0].new_empty(shape, dtype=dtype),
    lib=LIBRARY,
)
