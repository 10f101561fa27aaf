"""A JAX function from an op's signature, under the rules for jit, vmap and gradients."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, NoReturn

import jax
import numpy as np

from tilewright.core.call import OpSpec
from tilewright.errors import ShapeError, UnsupportedError
from tilewright.jax import _batching
from tilewright.jax._ffi import Array, Arrays, StaticCall, launch
from tilewright.jax._gradients import DIFFERENTIABLE, Backward
from tilewright.ops.quantized_weight import QuantizedWeight
from tilewright.runtime.arrays.tensor import Tensor
from tilewright.runtime.op import OPS

# The layouts that the fast kernels read. An array that is made by a transpose already has its own.
_INNERMOST = {"conv2d": (("x", -3), ("weight", -3)), "scaled_matmul": (("b", -2),)}

jax.tree_util.register_pytree_node(
    QuantizedWeight,
    lambda weight: ((weight._data,), weight._dtype),
    lambda dtype, leaves: QuantizedWeight._over(leaves[0], dtype),
)


def device_put(weight: QuantizedWeight, device: Any = None) -> QuantizedWeight:
    """Copies quantised weights into a JAX array, so that they may be an argument of a jitted function.

    Args:
        weight: Weights that one of the methods of `tw.QuantizedWeight` has made.
        device: As `jax.device_put` takes it.

    Returns:
        The same weights, as a pytree with one leaf.
    """
    if not isinstance(weight, QuantizedWeight):
        raise ShapeError(f"weight is {type(weight).__name__}; it must be a tw.QuantizedWeight")
    data = np.frombuffer(weight.tobytes(), np.uint8).reshape(weight._dtype.storage.shape)
    return QuantizedWeight._over(jax.device_put(data, device), weight._dtype)


def function_for(eager: Callable[..., Any]) -> Callable[..., Any]:
    op = OPS[eager]
    kept = [one for name, one in op.signature.parameters.items() if name not in ("out", "stream")]
    signature = op.signature.replace(parameters=kept, return_annotation=inspect.Signature.empty)

    def function(*positional: Any, **named: Any) -> Any:
        try:
            signature.bind(*positional, **named)
        except TypeError as error:
            raise TypeError(f"tilewright.jax.{op.name}(): {error}") from None
        given, options = op.bind(*positional, **named)
        names = (*op.options, "config", "packings")
        options = tuple(_as_option(*pair) for pair in zip(names, options, strict=False))
        arrays = {
            name: _as_array(name, x) for name, x in given.items() if x is not None or not op.is_optional(name)
        }
        results = _run(StaticCall(op, options, _INNERMOST.get(op.name, ())), arrays)
        return results[0] if len(results) == 1 else results

    written = f" It returns new values of {', '.join(op.mutates)}: those that are given." * bool(op.mutates)
    function.__doc__ = f"`tw.{op.name}` on JAX's arrays, without `out` and `stream`.{written}"
    function.__name__ = function.__qualname__ = op.name
    function.__module__, function.__signature__ = "tilewright.jax", signature  # type: ignore[attr-defined]
    return function


def _as_option(name: str, value: Any) -> Any:
    if isinstance(value, list | tuple):
        return tuple(_as_option(name, one) for one in value)
    if isinstance(value, jax.Array | np.ndarray | dict | set):
        raise ShapeError(
            f"{name} is {value!r}; it is compiled in, so it must be a Python value, and static under jax.jit"
        )
    return value


def _as_array(name: str, x: Any) -> Array:
    if isinstance(x, jax.Array | np.ndarray | np.generic):
        return x
    cure = "pass quantised weights through tilewright.jax.device_put, or an array through jax.numpy.asarray"
    kind = "a tw.Tensor's memory" if isinstance(x, Tensor) else type(x).__name__
    raise ShapeError(f"{name} is {kind}; it must be a JAX array: {cure}")


def _run(static: StaticCall, arrays: Arrays) -> tuple[Array, ...]:
    return tuple(_jitted(static)(arrays))


@functools.lru_cache(maxsize=1024)
def _jitted(static: StaticCall) -> Callable[[Arrays], tuple[Array, ...]]:
    """jit remembers each set of shapes, so a model's layers share a plan and one copy of its kernels."""
    op = static.op

    def call(arrays: Arrays) -> tuple[Array, ...]:
        return launch(static, arrays)

    call.__name__ = f"tilewright_{op.name}"
    mappable = jax.custom_batching.custom_vmap(call)

    @mappable.def_vmap  # type: ignore[untyped-decorator]
    def _(size: int, is_mapped: list[dict[str, bool]], arrays: Arrays) -> Any:
        mapped = {name for name in arrays if is_mapped[0][name]}
        results = _batching.batched(op.name, functools.partial(_run, static), size, arrays, mapped)
        return results, (True,) * len(results)

    def forward(arrays: Arrays) -> tuple[Array, ...]:
        return tuple(mappable(arrays))

    forward.__name__ = call.__name__
    if op.name in DIFFERENTIABLE:
        function = jax.custom_vjp(forward)
        function.defvjp(
            lambda arrays: (_run(static, arrays), arrays),
            lambda arrays, incoming: (Backward(_run, static, arrays, *incoming).gradients(),),
        )
    else:
        function = jax.custom_jvp(forward)
        function.defjvp(functools.partial(_refuse_gradient, op))
    jitted: Callable[[Arrays], tuple[Array, ...]] = jax.jit(function)
    return jitted


def _refuse_gradient(op: OpSpec, *_: object) -> NoReturn:
    raise UnsupportedError(
        f"tilewright.jax.{op.name} has no gradient; only {', '.join(DIFFERENTIABLE)} have. "
        "Use JAX's own op where you train, or jax.lax.stop_gradient on the operands"
    )
