"""An op that can be run."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tilewright.core.call import OpSpec
from tilewright.runtime.dispatch import Dispatcher

OPS: dict[object, Op] = {}  # by their public functions, for tw.plan


class Op(OpSpec):
    def __init__(self, function: Callable[..., Any], *rules: Any, public: bool = True, **traits: Any) -> None:
        """The other arguments are OpSpec's."""
        super().__init__(function, *rules, **traits)
        self.run = Dispatcher(self).run
        if public:
            OPS[function] = self
