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
    """Limits which shipped kernel may take a call. Pass it to an op as `config=`.

    None leaves a choice to the tuner. Only `fp16_accumulate` lowers precision. If no kernel in the wheel
    fits, the op raises `UnsupportedError`, which names the nearest and says how to build one that does.

    Args:
        tile_m: The rows of a block's tile; for attention, of queries.
        tile_n: The columns of a block's tile; for attention, its keys.
        tile_k: How much of K one stage of the pipeline holds.
        stages: How many stages the pipeline has in shared memory.
        async_copy: False rules out every asynchronous load, and True asks for them.
        tma: False rules out the Tensor Memory Accelerator (TMA), and True asks for it.
        fp16_accumulate: Whether to sum float16 operands in float16. That doubles the rated peak of GeForce
            cards' tensor cores, and loses precision.
        batch_invariant: Whether a row of the result must have the same bits however many rows the call has,
            or in attention whatever the other sequences are. That can cost speed in decode. An op that
            cannot promise it, such as conv2d, raises `UnsupportedError`.

    Raises:
        ShapeError: A size is not a positive integer, or a switch is not a bool.

    Example:
        >>> x = tw.zeros((128, 64), "float16")
        >>> tw.linear(x, x, config=tw.Config(tma=False)).shape
        (128, 128)
    """

    tile_m: int | None = None
    tile_n: int | None = None
    tile_k: int | None = None
    stages: int | None = None
    async_copy: bool | None = None
    tma: bool | None = None
    fp16_accumulate: bool = False
    batch_invariant: bool = False

    def __post_init__(self) -> None:
        for name, value in self._given.items():
            if name in SIZES and (type(value) is not int or value < 1):
                raise ShapeError(f"{name} must be a positive integer or None, not {value!r}")
            if name not in SIZES and type(value) is not bool:
                raise ShapeError(f"{name} must be True or False, not {value!r}")

    @classmethod
    def preset(cls, name: str) -> Config:
        """Gives a named geometry, which ships for float16 wherever the GPU's shared memory holds it.

        Args:
            name: "balanced" (a 128x128x64 tile, 3 stages), "blackwell_fp16" (the same tile, 4 stages) or
                "compact_fp16" (64x64x32, 2 stages). The last two sum in float16.

        Returns:
            The config.

        Raises:
            ShapeError: There is no preset of that name.
        """
        if not isinstance(name, str) or name not in PRESETS:
            raise ShapeError(f"preset {name!r} is none of {', '.join(map(repr, PRESETS))}")
        return PRESETS[name]

    def _chosen(self) -> dict[str, object]:
        return {name: value for name, value in self._given.items() if value != getattr(Config, name)}

    def __repr__(self) -> str:
        return f"Config({', '.join(f'{name}={value}' for name, value in self._chosen().items())})"

    def _as_toml(self) -> str:
        return "\n".join(
            ["[[config]]", *(f"{name} = {value}".lower() for name, value in self._chosen().items())]
        )

    @property
    def _given(self) -> dict[str, object]:
        """All but the choices that are left to the tuner. torch.compile could not trace a cached_property."""
        values = [(field, getattr(self, field.name)) for field in dataclasses.fields(self)]
        return {field.name: value for field, value in values if not (value is field.default is None)}

    @functools.cached_property
    def _constraints(self) -> dict[str, object]:
        """On a variant's settings. Batch invariance is part of the problem instead."""
        return {name: value for name, value in self._given.items() if name in Settings._fields}

    def _unmet_by(self, kernel: HasSettings) -> list[str]:
        settings = kernel.settings
        return [name for name, value in self._constraints.items() if getattr(settings, name) != value]


UNCONSTRAINED = Config()
PRESETS = {
    "balanced": Config(tile_m=128, tile_n=128, tile_k=64, stages=3),
    "blackwell_fp16": Config(tile_m=128, tile_n=128, tile_k=64, stages=4, fp16_accumulate=True),
    "compact_fp16": Config(tile_m=64, tile_n=64, tile_k=32, stages=2, fp16_accumulate=True),
}
