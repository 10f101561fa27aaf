"""Finds out whether a module is an RMSNorm, by running its forward on terms that note each step."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from dataclasses import dataclass, field, replace
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from tilewright.torch._layers import FLOATS

# All that a forward may mention beside its module's attributes. So it can depend on no other state.
_HARMLESS_NAMES = {"torch", "nn", "F", "functional", "float32", "float16", "bfloat16", "dtype"}
_STEPS = ("to", "float", "type_as", "pow", "square", "sqrt", "rsqrt", "mean", "rms_norm")

Dtypes = tuple[torch.dtype, torch.dtype | None]  # of x and of the weight


class Norm(NamedTuple):
    """The forward is `x * rsqrt(mean(x ** 2) + eps) * (weight + offset)`, along the last axis."""

    weight: str | None
    eps: float
    offset: float
    keeps_layout: bool  # as elementwise ops do. torch's own rms_norm gives a contiguous result
    dtypes: tuple[Dtypes, ...]  # for which it is that, with a result of x's dtype
    settings: dict[str, Any]  # the module's attributes that it read


@dataclass(frozen=True)
class _Term:
    """A product of powers. Two are equal if they are so without rounding. Any other step raises."""

    powers: frozenset[tuple[Any, float]]
    dtype: torch.dtype = field(compare=False)
    casts: set[torch.dtype] = field(compare=False)  # of the whole run

    def _of(self, *base: Any) -> _Term:
        return replace(self, powers=frozenset({(base, 1)}))

    def to(self, dtype: torch.dtype) -> _Term:
        self.casts.add(dtype)
        return replace(self, dtype=dtype)

    def type_as(self, other: _Term) -> _Term:
        return self.to(other.dtype)

    def pow(self, exponent: float) -> _Term:
        if exponent % 1:  # the root of a square is not the number
            return replace(self, powers=frozenset({(self, exponent)}))
        return replace(self, powers=frozenset((base, power * exponent) for base, power in self.powers))

    def square(self) -> _Term:
        return self.pow(2)

    def sqrt(self) -> _Term:
        return self.pow(0.5)

    def rsqrt(self) -> _Term:
        return self.pow(-0.5)

    def mean(self, dim: int, keepdim: bool = False) -> _Term:
        return self._of("mean", self, dim, keepdim)

    def rms_norm(self, normalized_shape: tuple[int], weight: _Term | None, eps: float | None) -> _Term:
        (_,) = normalized_shape
        unit = _normalised(self, torch.finfo(torch.float32).eps if eps is None else eps)
        return unit if weight is None else (unit * weight).type_as(self)

    def __add__(self, number: float) -> _Term:
        return self._of("sum", self, float(number))

    def __mul__(self, other: _Term) -> _Term:
        powers = Counter(dict(self.powers))
        powers.update(dict(other.powers))
        return _Term(frozenset(powers.items()), torch.promote_types(self.dtype, other.dtype), self.casts)

    def __truediv__(self, other: _Term) -> _Term:
        return self * other.pow(-1)

    def __bool__(self) -> bool:
        raise TypeError("a norm that branches on its input")

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, arguments: Any, keywords: Any = None) -> Any:
        is_torchs = function in (getattr(torch, function.__name__), functional.rms_norm)
        return getattr(cls, function.__name__ if is_torchs else "")(*arguments, **keywords or {})

    def float(self) -> _Term:
        return self.to(torch.float32)

    __radd__, __pow__ = __add__, pow


def _normalised(x: _Term, eps: float) -> _Term:
    return x * (x.square().mean(-1, True) + eps).rsqrt()


class _StandIn:
    """For the module. It shows only its settings, its methods and one vector, and notes which were read."""

    __slots__ = ("_module", "_weight", "mentioned", "settings", "vectors")

    def __init__(self, module: nn.Module, weight: _Term) -> None:
        self._module, self._weight = module, weight
        self.settings, self.vectors, self.mentioned = dict[str, Any](), set[str](), list[Any]()

    def __getattr__(self, name: str) -> Any:
        method = getattr(type(self._module), name, None)
        if isinstance(method, FunctionType) and (name == "forward" or name not in vars(self._module)):
            code = method.__code__
            known = (x in _HARMLESS_NAMES or x in _STEPS or hasattr(self._module, x) for x in code.co_names)
            if code.co_freevars or not all(known):
                raise AttributeError(name)
            self.mentioned += code.co_consts + code.co_names
            return method.__get__(self)
        value = getattr(self._module, name)
        if isinstance(value, Tensor) and value.dim() == 1:
            self.vectors.add(name)
            return self._weight
        if value is not None and type(value) not in (bool, int, float, str, tuple):
            raise AttributeError(name)
        self.settings[name] = value
        return value


def recognise(module: nn.Module) -> Norm | None:
    norms = [found for dtypes in itertools.product(FLOATS, FLOATS) if (found := _run(module, *dtypes))]
    if not norms or any(norm._replace(dtypes=()) != norms[0]._replace(dtypes=()) for norm in norms):
        return None
    return norms[0]._replace(dtypes=tuple(dict.fromkeys(norm.dtypes[0] for norm in norms)))


def _run(module: nn.Module, x_dtype: torch.dtype, weight_dtype: torch.dtype) -> Norm | None:
    casts = set[torch.dtype]()
    x, weight = (
        _Term(frozenset({one}), y, casts) for one, y in ((("x", 1), x_dtype), (("w", 1), weight_dtype))
    )
    stand_in = _StandIn(module, weight)
    try:
        result = stand_in.forward(x)
    except Exception:  # it does something else with its input
        return None
    if not isinstance(result, _Term) or result.dtype != x_dtype or casts - {x_dtype, torch.float32}:
        return None

    name, *others = stand_in.vectors or [None]
    given = (*stand_in.settings.values(), *stand_in.mentioned, torch.finfo(torch.float32).eps)
    numbers = [float(one) for one in given if type(one) in (int, float) and 0 <= one < math.inf]
    for eps, offset in itertools.product(() if others else numbers, (0.0, *numbers)):
        unit = _normalised(x, eps)
        if result == (unit * (weight + offset if offset else weight) if name else unit):
            dtypes = x_dtype, weight_dtype if name else None
            return Norm(name, eps, offset, "rms_norm" not in stand_in.mentioned, (dtypes,), stand_in.settings)
    return None
