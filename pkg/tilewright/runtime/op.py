"""An op that can be run."""

from __future__ import annotations

from tilewright.core.call import OpSpec
from tilewright.runtime.dispatch import Dispatcher
from tilewright.runtime.eager import eager

OPS: dict[object, Op] = {}  # by their public functions, for tw.plan


class Op(OpSpec):
    def __post_init__(self) -> None:
        super().__post_init__()
        self.run = Dispatcher(self).run
        eager(self.function)
        if self.public:
            OPS[self.function] = self
