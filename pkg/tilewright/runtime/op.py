"""An op ties a public function to the function that lowers it to problems."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from tilewright.config import Config
from tilewright.core.call import Call
from tilewright.core.layout import Layout
from tilewright.core.lowering import Lowering
from tilewright.errors import ShapeError
from tilewright.runtime.dispatch import Dispatcher
from tilewright.runtime.library import Variant
from tilewright.runtime.recipe import Recipe

OPS: dict[object, Op] = {}


class Op:
    """`lower` takes an Operand (or None) for each array, then an Output, then the options by keyword,
    and `config` too if it asks for that.

    The public function hands `run` its arrays, and then its options and its config, in those same orders.
    """

    def __init__(
        self, function: Callable[..., Any], lower: Callable[..., Lowering], public: bool = True
    ) -> None:
        self.function, self.lower = function, lower
        self.name = function.__name__
        self.signature = inspect.signature(function)
        parameters = inspect.signature(lower).parameters.values()
        self.operands = tuple(p.name for p in parameters if p.kind is not p.KEYWORD_ONLY)[:-1]
        keywords = [p.name for p in parameters if p.kind is p.KEYWORD_ONLY]
        self.options = tuple(name for name in keywords if name != "config")
        self.reads_config = "config" in keywords
        self.run = Dispatcher(self, Recipe).run
        if public:
            OPS[function] = self

    def __repr__(self) -> str:
        return f"tw.{self.name}"

    def is_optional(self, operand: str) -> bool:
        return self.signature.parameters[operand].default is None

    def bind(self, *positional: Any, **named: Any) -> tuple[tuple[Any, ...], tuple[Any, ...], Any]:
        """The public function's arguments, as `run` takes them: arrays, options and `out`."""
        bound = self.signature.bind(*positional, **named)
        bound.apply_defaults()
        given = bound.arguments
        options = tuple(given[name] for name in (*self.options, "config"))
        return tuple(given[name] for name in self.operands), options, given["out"]

    def call(self, operands: tuple[Layout | None, ...], options: tuple[Any, ...], out: Layout | None) -> Call:
        *values, config = options
        if not isinstance(config, Config | Variant | None):
            raise ShapeError(f"config must be a tw.Config or None, not {config!r}")
        return Call(self, operands, dict(zip(self.options, values, strict=True)), out, config)

    def describe(self, *positional: Any, **named: Any) -> Call:
        """A call as the public function would take it, with a Layout in place of each array."""
        return self.call(*self.bind(*positional, **named))
