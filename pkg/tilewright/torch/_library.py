"""Derives an op of torch.library from one of ours, with its rules for each part of torch's dispatcher."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from tilewright.config import Config
from tilewright.core.call import OpSpec
from tilewright.core.layout import Layout, alignment_of
from tilewright.dtypes import as_dtype
from tilewright.errors import UnsupportedError
from tilewright.runtime import launch_plan
from tilewright.torch import _autograd, _batching, _flops, _jagged
from tilewright.torch._schema import LIBRARY, Schema

_AUTOCAST_KEYS = {"cpu": torch._C.DispatchKey.AutocastCPU, "cuda": torch._C.DispatchKey.AutocastCUDA}
ORDINARY_TYPES = {Tensor, torch.nn.Parameter}

Kernel = Callable[..., Any]


class TorchOp:
    """Registers `torch.ops.tilewright.<name>`. Call it with the operands and the options, as two tuples.

    Args:
        op: The op of ours that it runs.
        autocast: How many of the first operands autocast converts.
        derivative: An op without one refuses a backward pass, and a tangent.
        fold: How one call serves a whole torch.vmap. An op without one is called for each element.
        flops: What FlopCounterMode counts.
        jagged: The operands that may be jagged, with a row for each of the result's.
        appended: As for Schema.
        **fixed: Likewise.
    """

    def __init__(
        self,
        op: OpSpec,
        autocast: int = 0,
        derivative: _autograd.Derivative | None = None,
        fold: _batching.Fold | None = None,
        flops: _flops.Formula | None = None,
        jagged: tuple[str, ...] = (),
        appended: tuple[str, ...] = (),
        **fixed: bool,
    ) -> None:
        self._op, self._fixed, self._jagged = op, tuple(fixed.values()), jagged
        self._schema = schema = Schema(op, fixed, appended)

        torch.library.register_fake(schema.overload, self._fake, lib=LIBRARY)
        LIBRARY.impl(schema.name, _autograd.rule(schema, derivative), "Autograd")
        for device, key in _AUTOCAST_KEYS.items():
            LIBRARY.impl(schema.name, self._real, device.upper())
            LIBRARY.impl(schema.name, _autocast_rule(schema.overload, device, autocast), key.name)
        if not op.mutates:
            torch.library.register_vmap(schema.overload, _batching.rule(schema, fold), lib=LIBRARY)
        if flops:
            _flops.register(schema, flops)

    def __call__(
        self,
        tensors: tuple[Any, ...],
        options: tuple[Any, ...] = (),
        config: Config | None = None,
        packings: str | None = None,
    ) -> Any:
        if not needs_dispatcher(tensors):
            last = (config, packings) if packings else (config,)
            return self._op.run(tensors, (*options, *self._fixed, *last), None, None)
        if unpacked := self._op.unpacked(tensors, ()):
            return self(unpacked[0], options, config, *unpacked[1])
        if any(map(_jagged.is_jagged, tensors)):
            operands = dict(zip(self._op.operands, tensors, strict=True))
            return _jagged.on_values(
                self._op.name, operands, self._jagged, lambda x: self(x, options, config, packings)
            )
        if packings and not all(x is None or isinstance(x, Tensor) for x in tensors):
            return self._with_foreign_weights(tensors, (*options, *self._fixed, config, packings))
        return self._schema.overload(*self._schema.encode(tensors, options, config, packings))

    def _with_foreign_weights(self, operands: tuple[Any, ...], options: tuple[Any, ...]) -> Any:
        if needs_dispatcher(tuple(x for x in operands if isinstance(x, Tensor))):
            raise UnsupportedError(
                f"tilewright.torch.{self._op.name} is given a QuantizedWeight that was not made from torch's "
                "tensors, which autograd, autocast and tracers cannot see: make it from those"
            )
        return self._op.run(operands, options, None, None)

    def _real(self, *arguments: Any) -> Any:
        return self._op.run(*self._schema.decode(arguments), None, None)

    def _fake(self, *arguments: Any) -> Any:
        tensors, options = self._schema.decode(arguments)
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
    return tensor.dtype in (torch.float16, torch.bfloat16, torch.float32)
