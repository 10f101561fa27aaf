"""A launch is invisible to torch. This refuses the calls that would then be wrong, and reports our writes.

native/torch_guards.c sends a repeat call here whenever one of these rules might apply.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any, NoReturn

from tilewright.core.layout import Layout
from tilewright.errors import ShapeError, UnsupportedError
from tilewright.runtime import _repeat

_USE_TORCH_OPS = "call the ops of tilewright.torch instead, which torch can follow"
# No view lies this far into its storage. A GPU's addresses are mostly higher, but not always.
_LARGEST_OFFSET = 1 << 40


def _probes() -> tuple[tuple[Callable[[], object], object], ...]:
    """Quick tests, each with its result in plain eager. Any tracer and any tangent changes one of them."""
    torch = sys.modules["torch"]
    return (
        (torch._C._is_tracing, False),
        (torch._C._len_torch_dispatch_stack, 0),
        (torch._C._is_torch_function_mode_enabled, False),  # a tracer ahead of autograd changes only this
        (functools.partial(getattr, torch.autograd.forward_ad, "_current_level"), -1),
    )


@functools.cache
def guard_repeat_calls() -> None:
    """Must come before reader.c is given any type of torch's."""
    torch = sys.modules["torch"]
    methods = torch.Tensor.is_neg, torch.Tensor.storage_offset
    _repeat.guard_torch(_probes(), is_watched, _LARGEST_OFFSET, *methods, torch._C._increment_version)


def is_watched() -> bool:
    """As the probes, but false under a mere function mode, such as a default device."""
    torch = sys.modules["torch"]
    is_included = torch._C._dispatch_tls_is_dispatch_key_included
    return bool(
        torch._C._is_tracing()
        or torch._C._len_torch_dispatch_stack()
        or (torch._C._is_torch_function_mode_enabled() and is_included(torch._C.DispatchKey.PreDispatch))
        or torch.autograd.forward_ad._current_level >= 0
    )


def traced(name: str, tracer: str) -> UnsupportedError:
    return UnsupportedError(
        f"{name} is being traced by {tracer}, which would miss the launch: {_USE_TORCH_OPS}"
    )


def refuse_tracers(name: str) -> None:
    """Modes that only look on, such as FlopCounterMode or a default device, are no tracers."""
    if not is_watched():
        return
    torch = sys.modules["torch"]
    if torch._C._is_tracing() and not _is_replayed_in_python(torch):
        raise traced(name, "torch.jit.trace")
    keys = torch._C._TorchDispatchModeKey
    modes = map(torch._C._get_dispatch_mode, (keys.PROXY, keys.FUNCTIONAL, keys.FAKE))
    if torch._ops._len_torch_dispatch_stack_pre_dispatch() or any(mode is not None for mode in modes):
        raise traced(name, "torch.export, make_fx or FakeTensorMode")


def _is_replayed_in_python(torch: Any) -> bool:
    """A jit trace calls an autograd.Function's `forward` again, unless an export to ONNX inlines it."""
    in_forward = not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
    return in_forward and not torch.onnx.is_in_onnx_export()


def _is_below_autograd(torch: Any) -> bool:
    return bool(torch._C._dispatch_tls_is_dispatch_key_excluded(torch._C.DispatchKey.AutogradFunctionality))


def require_values(name: str, tensor: Any) -> None:
    """Raises unless the tensor is no more than the values in its memory."""
    refuse_tracers(name)
    torch = sys.modules["torch"]
    if isinstance(tensor, torch._subclasses.FakeTensor):
        raise UnsupportedError(f"{name} is a fake tensor, which has no values: {_USE_TORCH_OPS}")
    if torch._C._functorch.is_functorch_wrapped_tensor(tensor) or torch._is_functional_tensor(tensor):
        raise UnsupportedError(f"{name} is being transformed by torch.func: {_USE_TORCH_OPS}")
    # In the kernel of an op, autograd has seen to the tangent, and a dispatch mode forbids unpacking it.
    if not _is_below_autograd(torch) and torch.autograd.forward_ad.unpack_dual(tensor).tangent is not None:
        raise UnsupportedError(
            f"{name} has a forward-mode tangent, which the result would lose: detach() it if you mean that"
        )
    if tensor.is_neg():
        raise UnsupportedError(
            f"{name} is lazily negated, so its memory has the wrong sign: call resolve_neg()"
        )
    if tensor.is_nested:
        raise UnsupportedError(f"{name} must be a plain strided tensor, not a nested one")


def require_memory(name: str, tensor: Any, layout: Layout) -> None:
    """Sharding and offloading free a tensor by resizing its storage, which leaves its shape as it was."""
    offset = tensor.storage_offset() * layout.dtype.size
    nbytes = 0 if tensor.data_ptr() in (0, offset) else tensor.untyped_storage().nbytes()
    if layout.size and offset + layout.span[1] > nbytes:
        held = f"only {nbytes} bytes" if nbytes else "no memory"
        raise ShapeError(f"{name} has shape {layout.shape}, but its storage has {held}")


def is_only_an_offset(tensor: Any, address: int) -> bool:
    """A storage that was resized to 0 has the address 0, to which a view still adds its offset."""
    return bool(0 < address < _LARGEST_OFFSET and address == tensor.storage_offset() * tensor.element_size())


def address_of_new(tensor: Any) -> int:
    """Inside a transform of torch.func, even `torch.empty` gives a wrapper that has no memory."""
    try:
        if (address := tensor.data_ptr()) or not tensor.numel():
            return int(address)
    except RuntimeError:
        pass
    raise UnsupportedError(f"the result would be made inside a transform of torch.func: {_USE_TORCH_OPS}")


def announce_write(name: str, tensor: Any) -> None:
    """A backward pass then refuses the values that it saved of the tensor, as after an in-place op."""
    torch = sys.modules["torch"]
    if not tensor.is_leaf and torch.is_grad_enabled() and not _is_below_autograd(torch):
        whole = tensor if tensor._base is None else tensor._base
        if whole.grad_fn and not hasattr(whole.grad_fn, "overwritten_as"):
            _overwriting().apply(whole, name)
    if not tensor.is_inference():
        torch.autograd.graph.increment_version(tensor)


@functools.cache
def _overwriting() -> Any:
    """A step of a tensor's history that no gradient can pass. A program that never asks for one is free."""

    def forward(context: Any, tensor: Any, name: str) -> Any:
        context.mark_dirty(tensor)
        context.overwritten_as = name
        return tensor

    def backward(context: Any, gradient: Any) -> NoReturn:
        raise UnsupportedError(
            f"this gradient is of a tensor that was overwritten, as {context.overwritten_as} of an op that "
            f"ignores autograd: {_USE_TORCH_OPS}"
        )

    steps = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type("OverwrittenByTilewright", (sys.modules["torch"].autograd.Function,), steps)
