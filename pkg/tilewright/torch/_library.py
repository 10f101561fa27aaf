"""Derives an op of torch.library from one of ours, with rules for fake tensors, autocast and autograd."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from tilewright.core.call import OpSpec
from tilewright.core.layout import Layout, alignment_of
from tilewright.dtypes import as_dtype
from tilewright.errors import UnsupportedError
from tilewright.runtime import launch_plan
from tilewright.torch import _schema

LIBRARY = torch.library.Library("tilewright", "DEF")
_AUTOCAST_KEYS = {"cpu": torch._C.DispatchKey.AutocastCPU, "cuda": torch._C.DispatchKey.AutocastCUDA}
ORDINARY_TYPES = {Tensor, torch.nn.Parameter}

Kernel = Callable[..., Any]


class TorchOp:
    """Registers `torch.ops.tilewright.<name>`. Call it with the operands and the options, as two tuples.

    Args:
        op: The op of ours that it runs.
        autocast: How many of the first operands autocast converts.
        gradient: Has an autograd.Function's `backward`, and `save(ctx, arguments, result)`. An op without one
            refuses a backward pass.
        **fixed: The op's last options, if they ask for results. A schema has a fixed number of those, so
            `return_lse=True` makes another op, `<name>_with_lse`.
    """

    def __init__(self, op: OpSpec, autocast: int = 0, gradient: Any = None, **fixed: bool) -> None:
        self._op, self._count, self._last_options = op, len(op.operands), (*fixed.values(), None)
        self._run = self._run_mutating if op.mutates else op.run
        schema, self._types = _schema.derive(op, fixed)
        self._decodes = any(one.decode is not next for one in self._types)

        name = op.name + "".join(option.replace("return", "_with") for option in fixed if fixed[option])
        LIBRARY.define(name + schema, tags=(torch.Tag.pt2_compliant_tag,))
        self._overload = overload = getattr(torch.ops.tilewright, name).default
        torch.library.register_fake(overload, self._fake, lib=LIBRARY)
        LIBRARY.impl(name, _autograd_rule(op, overload, name, gradient or _NoGradient(op.name)), "Autograd")
        for device, key in _AUTOCAST_KEYS.items():
            LIBRARY.impl(name, self._real, device.upper())
            LIBRARY.impl(name, _autocast_rule(overload, device, autocast), key.name)

    def __call__(self, tensors: tuple[Tensor | None, ...], options: tuple[Any, ...] = ()) -> Any:
        if needs_dispatcher(tensors):
            pairs = zip(self._types, options, strict=True)
            return self._overload(*tensors, *[part for kind, option in pairs for part in kind.encode(option)])
        return self._run(tensors, options + self._last_options, None, None)

    def _real(self, *arguments: Any) -> Any:
        options = self._decode(arguments) if self._decodes else arguments[self._count :] + self._last_options
        return self._run(arguments[: self._count], options, None, None)

    def _decode(self, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        rest = iter(arguments[self._count :])
        return (*(kind.decode(rest) for kind in self._types), *self._last_options)

    def _run_mutating(self, tensors: tuple[Any, ...], *others: Any) -> Any:
        """Autograd must learn of a write to a tensor that it has saved."""
        results, named = self._op.run(tensors, *others), self._op.arrays(tensors, None)
        torch.autograd.graph.increment_version([named[x] for x in self._op.mutates if named[x] is not None])
        return results

    def _fake(self, *arguments: Any) -> Any:
        tensors, options = arguments[: self._count], self._decode(arguments)
        layouts = [None if x is None else Layout(as_dtype(x.dtype), (*x.shape,), x.stride()) for x in tensors]
        call = self._op.call(self._op.arrays(layouts, None), options)
        # Raises what the real call would. Symbolic sizes wait for that call: comparing would fix them.
        sizes = [size for layout in layouts if layout for size in (*layout.shape, *layout.strides)]
        if not any(isinstance(value, torch.SymInt | torch.SymFloat) for value in (*sizes, *options)):
            call.lower()
        # A model on the meta device makes no plans, so `record` is shown its calls here. A tracer's fake
        # tensors are left out: their calls may never be run.
        if launch_plan.OBSERVERS and type(tensors[0]) in ORDINARY_TYPES and tensors[0].is_meta:
            launch_plan.observe(call._replace(operands=tuple(map(_as_allocated, layouts, tensors))))
        results = []
        for dtype, shape, order in self._op.results(call.named, call.options):
            kind = {"dtype": getattr(torch, dtype.name), "device": tensors[0].device}
            results.append(torch.empty_permuted(shape, order or [*range(len(shape))], **kind))
        return results[0] if len(results) == 1 else tuple(results) or None


def _as_allocated(layout: Layout | None, tensor: Any) -> Layout | None:
    """A storage on a GPU starts on more than 16 bytes, so only a view's offset could misalign it."""
    return layout and layout._replace(alignment=alignment_of(tensor.storage_offset() * layout.dtype.size))


def needs_dispatcher(tensors: tuple[Tensor | None, ...]) -> bool:
    """Whether anything in torch could act on the call.

    If not, our op is called directly: the dispatcher's two trips back into Python outlast a small matmul.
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


def _autograd_rule(op: OpSpec, overload: Any, name: str, gradient: Any) -> Kernel:
    """torch.library.register_autograd would drop a forward-mode tangent without a word."""

    def below_autograd(*arguments: Any) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return overload(*arguments)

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
        if not records and forward_ad._current_level < 0:
            return below_autograd(*arguments)
        if op.mutates:
            raise UnsupportedError(
                f"tilewright.torch.{name} writes {', '.join(op.mutates)} in place, and autograd cannot "
                "follow that: call it under torch.no_grad()"
            )
        return function.apply(*arguments)

    return rule


class _NoGradient:
    """The refusal is an op, so that it comes when the backward pass runs. torch.compile traces that pass
    along with the forward one, for callers who will never run it too.
    """

    def __init__(self, name: str) -> None:
        self._name = name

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
