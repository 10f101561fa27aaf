"""A call of an op, with a layout in place of each array."""

from __future__ import annotations

from typing import Any, NamedTuple

from tilewright.config import UNCONSTRAINED, Config
from tilewright.core.layout import Layout
from tilewright.core.lowering import Lowering, Operand, Output


class Call(NamedTuple):
    op: Any
    operands: tuple[Layout | None, ...]
    options: dict[str, Any]
    out: Layout | None
    config: Any

    @property
    def constraints(self) -> Config:
        """Whoever tests or times one variant passes it in place of a Config."""
        if not isinstance(self.config, Config | None):
            return Config(fp16_accumulate=getattr(self.config.kernel, "fp16_accumulate", False))
        return self.config or UNCONSTRAINED

    def lower(self) -> Lowering:
        named = enumerate(zip(self.op.operands, self.operands, strict=True))
        operands = [layout and Operand(name, slot, layout) for slot, (name, layout) in named]
        config = {"config": self.constraints} if self.op.reads_config else {}
        lowering: Lowering = self.op.lower(
            *operands, Output(len(operands), self.out), **self.options, **config
        )
        return lowering
