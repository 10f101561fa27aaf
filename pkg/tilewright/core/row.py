"""A row of a workload, and reading its cells as people write them."""

from __future__ import annotations

import dataclasses
import functools
import re
import typing
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, NewType

from tilewright.core.call import Call
from tilewright.dtypes import DType, as_dtype
from tilewright.errors import Error, ShapeError, UnsupportedError

# A whole number that, unlike a size, may be 0.
Count = NewType("Count", int)

# 4096, 4096.0, 4,096, 4 096, 4'096 and 4.096. A size is whole, so only 4.000 could mean two things.
_WHOLE = re.compile(
    r"\+?(?P<digits>\d+|[1-9]\d{0,2}(?P<mark>[,.'\u2019_\s])\d{3}((?P=mark)\d{3})*)([.,]00?)?"
)
_AMBIGUOUS = re.compile(r"\d{1,3}\.000")
_TRUTHS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_THOUSANDS_SPLIT_OFF = re.compile(r"0\d\d")


@dataclass(frozen=True, kw_only=True)
class Row(ABC):
    """Subclasses list an op's columns. One with a default may be left out or empty."""

    @abstractmethod
    def call(self) -> Call: ...

    @classmethod
    def nearest(cls, problem: Any, call: Call) -> Row:
        """The row that tunes for one of a call's problems. If none does, UnsupportedError says why."""
        raise UnsupportedError(f"{problem.op} cannot be recorded")

    @classmethod
    def columns(cls) -> dict[str, Any]:
        return _columns(cls)

    @classmethod
    def parse(cls, cells: Mapping[str, str]) -> Row:
        values, missing = {}, []
        for field in dataclasses.fields(cls):
            if text := cells.get(field.name, "").strip():
                values[field.name] = _parse_cell(field.name, cls.columns()[field.name], text)
            elif field.default is dataclasses.MISSING:
                missing.append(field.name)
        if missing:
            raise ShapeError(f"{', '.join(missing)} {'are' if missing[1:] else 'is'} missing")
        return cls(**values)

    def cells(self) -> dict[str, str]:
        """As `parse` takes them."""
        values = {column: getattr(self, column) for column in self.columns()}
        return {column: str(value).lower() for column, value in values.items() if value is not None}

    def __str__(self) -> str:
        """As `explain` takes it."""
        chosen = (field for field in dataclasses.fields(self) if getattr(self, field.name) != field.default)
        return " ".join(f"{field.name}={getattr(self, field.name)}" for field in chosen)


@functools.cache
def _columns(row: type[Row]) -> dict[str, Any]:
    return typing.get_type_hints(row)


def _parse_cell(column: str, kind: Any, text: str) -> object:
    if typing.get_origin(kind) is Literal:
        if text.lower() not in typing.get_args(kind):
            raise ShapeError(f"{column} is {text!r}; it must be one of {', '.join(typing.get_args(kind))}")
        return text.lower()
    if kind is bool:
        if text.lower() not in _TRUTHS:
            raise ShapeError(f"{column} is {text!r}; it must be true or false")
        return _TRUTHS[text.lower()]
    if kind is DType:
        try:
            return as_dtype(text)
        except Error:
            raise ShapeError(f"{column} is {text!r}, which is no dtype; try bfloat16 or float16") from None
    if _AMBIGUOUS.fullmatch(text):
        raise ShapeError(
            f"{column} is {text!r}, which could be {text[:-4]} or {text[:-4]}000; write it plainly"
        )
    if _THOUSANDS_SPLIT_OFF.fullmatch(text):
        raise ShapeError(f'{column} is {text!r}; put quotes around a number with a comma, such as "4,096"')
    match = _WHOLE.fullmatch(text) if len(text) < 40 else None
    size = int(re.sub(r"\D", "", match["digits"])) if match else -1
    least = 0 if Count in (kind, *typing.get_args(kind)) else 1
    if size < least:
        raise ShapeError(
            f"{column} is {text!r}; it must be a whole number from {least} up, with all its digits"
        )
    return size
