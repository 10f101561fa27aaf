"""tw.Config: limits on which variant may take a call."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

from tilewright.errors import ShapeError

_SIZES = ("tile_m", "tile_n", "tile_k", "stages")


@dataclass(frozen=True, kw_only=True)
class Config:
    """None leaves a choice to the tuner. Precision is never its choice."""

    tile_m: int | None = None
    tile_n: int | None = None
    tile_k: int | None = None
    stages: int | None = None
    async_copy: bool | None = None
    tma: bool | None = None
    fp16_accumulate: bool = False

    def __post_init__(self) -> None:
        for name, value in self._constraints().items():
            if name in _SIZES and (type(value) is not int or value < 1):
                raise ShapeError(f"{name} must be a positive integer or None, not {value!r}")
            if name not in _SIZES and type(value) is not bool:
                raise ShapeError(f"{name} must be True or False, not {value!r}")

    def _constraints(self) -> dict[str, object]:
        values = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        return {
            name: value for name, value in values.items() if value is not None or name == "fp16_accumulate"
        }

    def _unmet_by(self, kernel: object) -> list[str]:
        return [name for name, value in self._constraints().items() if getattr(kernel, name, False) != value]


UNCONSTRAINED = Config()
