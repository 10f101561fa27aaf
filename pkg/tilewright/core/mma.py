"""The shapes of the tensor-core instructions."""

from __future__ import annotations

from typing import NamedTuple

# A warp's share of an MMA's rows.
FRAGMENT_ROWS = 16
MMA_M = 64


class Instruction(NamedTuple):
    """An mma.sync, as PTX spells it."""

    inputs: str
    accumulator: str
    k: int
