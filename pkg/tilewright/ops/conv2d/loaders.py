"""The host's half of the two loaders of windows: templates/conv2d/im2col_loader.cuh and gather_loader.cuh."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

from tilewright.core import map_rules
from tilewright.core.arguments import Arguments, FastDivmod, Im2col, MapSpec, Pair
from tilewright.core.matrices import Matrices
from tilewright.core.tile import Tile, ceil_div, round_up
from tilewright.ops.conv2d.images import CHUNK, Images
from tilewright.ops.conv2d.problem import ConvProblem


@dataclass(frozen=True)
class WindowArguments(Arguments):
    """See window.cuh. Each pair is across, then down."""

    out_width: FastDivmod
    out_height: FastDivmod
    stride: Pair
    padding: Pair
    dilation: Pair
    filter_width: FastDivmod
    tap_pieces: FastDivmod


@dataclass(frozen=True)
class GatherArguments(WindowArguments):
    image_size: Pair
    image_chunks: int
    row_chunks: int
    pixel_chunks: int
    channel_bytes: int  # of a pixel's channels together


@dataclass(frozen=True)
class WindowLoader(ABC):
    """K runs over a filter's rows, its columns, and each tap's channels, which are cut into whole pieces."""

    name: ClassVar[str]
    arguments: ClassVar[Any]

    windows: Tile
    filters: Tile

    @property
    @abstractmethod
    def piece_channels(self) -> int: ...

    def depth(self, problem: ConvProblem) -> int:
        return problem.taps * round_up(problem.x.shape.channel, self.piece_channels)

    def refusals(self, problem: ConvProblem) -> Iterator[str]:
        yield from ()

    def values(self, problem: ConvProblem) -> dict[str, Any]:
        across, down = problem.across, problem.down
        return {
            "out_width": FastDivmod.of(across.outputs),
            "out_height": FastDivmod.of(down.outputs),
            "stride": Pair(across.stride, down.stride),
            "padding": Pair(across.before, down.before),
            "dilation": Pair(across.dilation, down.dilation),
            "filter_width": FastDivmod.of(across.taps),
            "tap_pieces": FastDivmod.of(ceil_div(problem.x.shape.channel, self.piece_channels)),
        }


class Gather(WindowLoader):
    """It takes any geometry, and a step may span several taps, so few channels waste nothing."""

    name = "gather"
    arguments = GatherArguments
    piece_channels = CHUNK

    def values(self, problem: ConvProblem) -> dict[str, Any]:
        shape, strides = problem.x.shape, problem.x.strides
        return super().values(problem) | {
            "image_size": Pair(shape.pixel, shape.row),
            "image_chunks": strides.image // CHUNK,
            "row_chunks": strides.row // CHUNK,
            "pixel_chunks": strides.pixel // CHUNK,
            "channel_bytes": shape.channel * problem.x.dtype.size,
        }


class Im2colTma(WindowLoader):
    """A step is one box of one tap."""

    name = "im2col"
    arguments = WindowArguments

    @property
    def piece_channels(self) -> int:
        return self.windows.cols

    def refusals(self, problem: ConvProblem) -> Iterator[str]:
        yield from _im2col_refusals(problem)

    def values(self, problem: ConvProblem) -> dict[str, Any]:
        filters = problem.filters
        shape, strides = filters.shape, filters.strides
        taps = Matrices(
            *filters[:4], shape.image, shape.channel, strides.image, 1, (strides.pixel, strides.row)
        )
        return super().values(problem) | {
            "a": _im2col_map(problem, self.windows),
            "b": self.filters.tensor_map(taps, (shape.pixel, shape.row)),
        }


def _byte_strides(x: Images) -> tuple[int, ...]:
    """Innermost first. An axis of one element still needs a stride that the driver accepts."""
    spare = round_up(x.layout.span[1], CHUNK * x.dtype.size)
    return tuple(stride * x.dtype.size or spare for stride in x.strides[2::-1])


def _im2col_map(problem: ConvProblem, tile: Tile) -> MapSpec:
    """The bounding box holds the places of a filter's first tap."""
    x, across, down = problem.x, problem.across, problem.down
    corners = Im2col((-across.before, -down.before), (across.after - across.reach, down.after - down.reach))
    return MapSpec(
        x.address,
        x.dtype.size,
        x.shape[::-1],
        _byte_strides(x),
        (tile.cols, tile.rows),
        tile.swizzle_bytes,
        element_strides=(1, across.stride, down.stride, 1),
        im2col=corners,
    )


@functools.lru_cache(maxsize=4)
def _im2col_refusals(problem: ConvProblem) -> tuple[str, ...]:
    """They are the same for every tile that can be built."""
    reasons = list(map_rules.violations(_im2col_map(problem, Tile(problem.x.dtype, 64, 64))))
    reach, most = max(problem.across.reach, problem.down.reach), map_rules.most_offset(4)
    if reach > most:
        reasons.append(f"the filter's last tap is {reach} pixels from its first, and TMA reaches {most}")
    if problem.x.layout.may_overlap_itself():
        reasons.append("its merged taps overlap in memory, which a tensor map's strides must not")
    return tuple(reasons)
