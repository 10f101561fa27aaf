"""tw.Config: limits on which variant may take a call."""

from __future__ import annotations

import dataclasses
import functools
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from tilewright.dtypes import DType
from tilewright.errors import ShapeError

SIZES = ("tile_m", "tile_n", "tile_k", "stages")


class Settings(NamedTuple):
    """What a Config, a CONFIGS= table or a workload row can ask of a variant. None: it has no such thing."""

    tile_m: int | None = None
    tile_n: int | None = None
    tile_k: int | None = None
    stages: int | None = None
    async_copy: bool = False
    tma: bool = False
    fp16_accumulate: bool = False
    dtype: DType | None = None
    layout: str | None = None
    tf32: bool = False


class HasSettings(Protocol):
    @property
    def settings(self) -> Settings: ...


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
        for name, value in self._constraints.items():
            if name in SIZES and (type(value) is not int or value < 1):
                raise ShapeError(f"{name} must be a positive integer or None, not {value!r}")
            if name not in SIZES and type(value) is not bool:
                raise ShapeError(f"{name} must be True or False, not {value!r}")

    @classmethod
    def preset(cls, name: str) -> Config:
        """A geometry that every wheel has for float16."""
        if not isinstance(name, str) or name not in PRESETS:
            raise ShapeError(f"preset {name!r} is none of {', '.join(map(repr, PRESETS))}")
        return PRESETS[name]

    def _chosen(self) -> dict[str, object]:
        return {name: value for name, value in self._constraints.items() if value != getattr(Config, name)}

    def __repr__(self) -> str:
        return f"Config({', '.join(f'{name}={value}' for name, value in self._chosen().items())})"

    def _as_toml(self) -> str:
        return "\n".join(
            ["[[config]]", *(f"{name} = {value}".lower() for name, value in self._chosen().items())]
        )

    @functools.cached_property
    def _constraints(self) -> dict[str, object]:
        values = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        return {
            name: value for name, value in values.items() if value is not None or name == "fp16_accumulate"
        }

    def _unmet_by(self, kernel: HasSettings) -> list[str]:
        settings = kernel.settings
        return [name for name, value in self._constraints.items() if getattr(settings, name) != value]


UNCONSTRAINED = Config()
PRESETS = {
    "balanced": Config(tile_m=128, tile_n=128, tile_k=64, stages=3),
    "blackwell_fp16": Config(tile_m=128, tile_n=128, tile_k=64, stages=4, fp16_accumulate=True),
    "compact_fp16": Config(tile_m=64, tile_n=64, tile_k=32, stages=2, fp16_accumulate=True),
}
