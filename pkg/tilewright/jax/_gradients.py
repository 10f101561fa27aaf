"""The gradients of the dense products. Each product in them is our op again, so they have gradients too."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from tilewright.config import Config
from tilewright.jax._ffi import Array, Arrays, StaticCall
from tilewright.ops.matmul import MATMUL
from tilewright.ops.quantized_weight import DEQUANTIZE

Run = Callable[[StaticCall, Arrays], tuple[Array, ...]]

_ACTIVATIONS: dict[str | None, Callable[[Array], Array]] = {
    None: lambda sums: sums,
    "relu": jax.nn.relu,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": jax.nn.gelu,
    "silu": jax.nn.silu,
}


class Backward:
    """Of one call. XLA drops the products whose results are not used."""

    def __init__(self, run: Run, static: StaticCall, arrays: Arrays, gradient: Array) -> None:
        self._run, self._static, self._gradient = run, static, gradient
        self._activation = _ACTIVATIONS[static.option("activation")]
        own = arrays[static.op.operands[0]].dtype
        # A gradient in another dtype may lie outside float16's range, though its products do not.
        self._dtype = jnp.float32 if own == jnp.float16 and gradient.dtype != own else own
        self._given, self._packed = arrays, static.op.packings(static.options)
        self._arrays = arrays | {
            name: run(StaticCall(DEQUANTIZE, (own, None, packing.name)), {"weight": arrays[name]})[0]
            for name, packing in self._packed.items()
        }

    def gradients(self) -> dict[str, Array | None]:
        found = getattr(self, f"_of_{self._static.op.name}")()
        return {
            name: None if name in self._packed else found[name].reshape(x.shape).astype(x.dtype)
            for name, x in self._given.items()
        }

    def _of_matmul(self) -> Arrays:
        a, b = self._arrays["a"], self._arrays["b"]
        turned = dict(self._static.innermost)
        # A vector is one row of a, or one column of b.
        gradient = self._gradient[..., None] if b.ndim == 1 else self._gradient
        gradient = gradient[..., None, :] if a.ndim == 1 else gradient
        a, b = jnp.atleast_2d(a), b[:, None] if b.ndim == 1 else b
        if b.ndim == 2:  # the batch joins the rows, and so no product is stored for each matrix
            a, gradient = _rows(a), _rows(gradient)
        a_t, b_t = ("a" in turned), ("b" in turned)
        gradient, found = self._through_epilogue(gradient, a, b, a_t, b_t)
        found["a"] = self._like(a, gradient, b.mT, False, not b_t)
        found["b"] = self._like(b, a.mT, gradient, not a_t, False)
        return found

    def _of_linear(self) -> Arrays:
        x, weight = _rows(self._arrays["x"]), jnp.atleast_2d(self._arrays["weight"])
        gradient, found = self._through_epilogue(self._gradient.reshape(len(x), len(weight)), x, weight.mT)
        found["x"] = self._like(x, gradient, weight, False, False)
        found["weight"] = self._like(weight, gradient.mT, x, True, False)
        return found

    def _of_gated_linear(self) -> Arrays:
        x, weights = _rows(self._arrays["x"]), {name: self._arrays[name] for name in ("gate", "up")}
        sums = {name: self._product(x, weight.mT, False, True) for name, weight in weights.items()}
        _, back = jax.vjp(lambda sums: self._activation(sums["gate"]) * sums["up"], sums)
        (changes,) = back(_rows(self._gradient).astype(jnp.float32))
        found = {name: self._like(weights[name], changes[name].mT, x, True, False) for name in weights}
        return found | {
            "x": sum(self._product(changes[name], weights[name], False, False) for name in weights)
        }

    def _through_epilogue(
        self, gradient: Array, a: Array, b: Array, a_turned: bool = False, b_turned: bool = True
    ) -> tuple[Array, Arrays]:
        """The gradient of the product; and those of the residual and the bias."""
        if self._static.option("activation"):
            # The fused kernel never stored what went into its activation.
            sums = self._product(a, b, a_turned, b_turned) + self._arrays.get("bias", 0)
            (gradient,) = jax.vjp(self._activation, sums)[1](gradient.astype(jnp.float32))
        return gradient, {"residual": self._gradient, "bias": _rows(gradient).sum(0, dtype=jnp.float32)}

    def _like(self, operand: Array, a: Array, b: Array, a_turned: bool, b_turned: bool) -> Array:
        """a @ b, summed in float32 over the batch axes along which `operand` was broadcast."""
        batch = jnp.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        own = (1,) * (len(batch) + 2 - operand.ndim) + operand.shape[:-2]
        if axes := tuple(axis for axis, size in enumerate(batch) if size != own[axis]):
            return self._product(a, b, a_turned, b_turned).sum(axes)
        return self._product(a, b, a_turned, b_turned, operand.dtype)

    def _product(self, a: Array, b: Array, a_turned: bool, b_turned: bool, dtype: Any = jnp.float32) -> Array:
        """An operand that is `turned` is the transpose of what memory holds, and so XLA need not copy it.

        Of the config it keeps only batch invariance: a tile that suits a call may not suit its transposes.
        """
        config = self._static.option("config")
        invariant = Config(batch_invariant=True) if getattr(config, "batch_invariant", False) else None
        options = None, jnp.dtype(dtype), self._static.option("precision", "strict"), invariant
        innermost = (("a", -2),) * a_turned + (("b", -2),) * b_turned
        arrays = {"a": a.astype(self._dtype), "b": b.astype(self._dtype)}
        return self._run(StaticCall(MATMUL, options, innermost), arrays)[0]


DIFFERENTIABLE = ("matmul", "linear", "gated_linear")


def _rows(x: Array) -> Array:
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
