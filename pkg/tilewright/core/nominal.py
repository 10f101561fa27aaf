"""The problem on which choices by cost are made, so that all the sizes of a range get the same ones."""

from __future__ import annotations

import dataclasses
import operator
from typing import TypeVar

from tilewright.core.matrices import Matrices
from tilewright.core.sizes import nominal_size, range_of

P = TypeVar("P")


def nominal(problem: P, tile_m: int = 0) -> P:
    """With its rows at the end of their range. Given `tile_m`, it has as many such tiles as the problem.

    A problem whose sizes are not simply the rows of its first array has a method `nominal(tile_m)`.
    """
    if own := getattr(problem, "nominal", None):
        made: P = own(tile_m)
        return made
    return with_nominal_rows(problem, tile_m) if dataclasses.is_dataclass(problem) else problem


def with_nominal_rows(problem: P, tile_m: int, fixed: str = "") -> P:
    """In its first Matrices, and in any other but the field `fixed` whose rows are in the same range."""
    fields = {field.name: getattr(problem, field.name) for field in dataclasses.fields(problem)}  # type: ignore[arg-type]
    arrays = {name: array for name, array in fields.items() if type(array) is Matrices}
    if not arrays:
        return problem
    rows = nominal_size(next(iter(arrays.values())).rows, tile_m)
    least = range_of(rows).start
    for name, array in arrays.items():
        if name == fixed:
            arrays[name] = array._replace(rows=operator.index(array.rows))
        elif least <= array.rows <= rows:
            arrays[name] = array._replace(rows=rows)
    return dataclasses.replace(problem, **arrays)  # type: ignore[type-var]
