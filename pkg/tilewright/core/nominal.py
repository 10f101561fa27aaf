"""The problem on which choices by cost are made, so that all the sizes of a range get the same ones."""

from __future__ import annotations

import dataclasses
from typing import Any, TypeVar

from tilewright.core.matrices import Matrices
from tilewright.core.sizes import EXACT_SIZES, nominal_size, pin, range_of

P = TypeVar("P")


def nominal(problem: P, tile_m: int = 0) -> P:
    """With its rows at the end of their range. Given `tile_m`, it has as many such tiles as the problem.

    A problem whose sizes are not simply the rows of its first Matrices has a method `nominal(tile_m)`.
    """
    if own := getattr(problem, "nominal", None):
        made: P = own(tile_m)
        return made
    return with_nominal_rows(problem, tile_m) if dataclasses.is_dataclass(problem) else problem


def with_nominal_rows(problem: P, tile_m: int, fixed: str = "") -> P:
    """In its first Matrices, and in any other but the field `fixed` whose rows are in the same range."""
    fields: dict[str, Any] = {one.name: getattr(problem, one.name) for one in dataclasses.fields(problem)}  # type: ignore[arg-type]
    arrays = {name: array for name, array in fields.items() if type(array) is Matrices}
    if fixed:
        # A product's cost model would pin these anyway, but only after much slow arithmetic.
        pin(arrays[fixed].rows, fields.get("batches"))
    if not arrays or (rows := next(iter(arrays.values())).rows) <= EXACT_SIZES:
        return problem
    rows = nominal_size(rows, tile_m)
    least = range_of(rows).start
    for name, array in arrays.items():
        if name != fixed and least <= array.rows <= rows:
            fields[name] = array._replace(rows=rows)
    # It is only ever priced, so it need not pass the checks of its class.
    made = object.__new__(type(problem))
    for name, value in fields.items():
        object.__setattr__(made, name, value)
    return made
