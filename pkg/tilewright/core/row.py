"""A row of a workload, and reading its cells as people write them."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import re
import typing
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NewType

from tilewright.core.call import Call
from tilewright.core.kernel import Problem
from tilewright.dtypes import FLOAT_DTYPES, DType, as_dtype
from tilewright.errors import Error, ShapeError, UnsupportedError

# A whole number that, unlike a size, may be 0.
Count = NewType("Count", int)
# One that a result can have.
FloatDType = NewType("FloatDType", DType)
# Whose rows lie further apart than their length, so that each starts on 16 bytes.
Padded = Literal["none", "operands", "out", "all"]
PADDINGS = typing.get_args(Padded)

# 4096, 4096.0, 4,096, 4 096, 4'096 and 4.096. A size is whole, so only 4.000 could mean two things.
_WHOLE = re.compile(
    r"\+?(?P<digits>\d+|[1-9]\d{0,2}(?P<mark>[,.'\u2019_\s])\d{3}((?P=mark)\d{3})*)([.,]00?)?"
)
_AMBIGUOUS = re.compile(r"\d{1,3}\.000")
_TRUTHS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_THOUSANDS_SPLIT_OFF = re.compile(r"0\d\d")


def detail(default: Any) -> Any:
    """Declares a column for a detail of the call, such as `bias`.

    A workload may have columns of its owner's, and one of them may have this name and hold notes. So a cell
    that cannot be read makes the reader ignore the column, where it would otherwise refuse the file.
    """
    return dataclasses.field(default=default, metadata={"detail": True})


def row_op_of(problem: Problem) -> str:
    """The op whose rows describe it. That is the op of its kernels, unless it says otherwise."""
    return getattr(problem, "row_op", problem.op)


@dataclass(frozen=True, kw_only=True)
class Row(ABC):
    """Subclasses list an op's columns. One with a default may be left out or empty."""

    @abstractmethod
    def call(self) -> Call: ...

    def spread(self) -> list[Row]:
        """If the row stands for a range of sizes, a few rows across it, the largest first, for the tuner."""
        return [self]

    @property
    def token_columns(self) -> tuple[str, ...]:
        """Those that an exported function takes as its token count. The row has their largest value."""
        return tuple(column for column in ("tokens", "m", "batch") if column in self.columns())[:1]

    def defaults_to_fix(self) -> dict[str, int]:
        """The empty columns whose default follows the token count, though a caller's array would not."""
        return {}

    @property
    def family(self) -> Hashable:
        """What it has in common with any row that `joined` could accept, or None if there is no such row."""
        return None

    def joined(self, other: Any) -> Row | None:
        """One row that stands for both of a family, if they are stages of one growing problem."""
        return None

    @classmethod
    def nearest(cls, problem: Any, call: Call) -> Row:
        """The row that tunes for one of a call's problems. If none does, UnsupportedError says why."""
        raise UnsupportedError(f"{problem.op} cannot be recorded")

    def lowers_to(self, problem: Problem) -> bool:
        """Whether its call has a problem with the same key, so that the row's timings count for that one."""
        return any(own.key == problem.key for own in self.call().lower().problems)

    def matched_to(self, problem: Problem, **choices: Iterable[Any]) -> Row:
        """With the first choice for these columns that lowers to the problem; if none does, as it is."""
        combinations = (dict(zip(choices, one, strict=True)) for one in itertools.product(*choices.values()))
        rows = (dataclasses.replace(self, **cells) for cells in combinations)
        return next((row for row in rows if row.lowers_to(problem)), self)

    @classmethod
    def columns(cls) -> dict[str, Any]:
        return _columns(cls)

    @classmethod
    def strict_columns(cls) -> list[str]:
        """All but the details. Only these can be misspelt: `has_bias` is a column of the file's owner."""
        return [column for column in cls.columns() if column not in _details(cls)]

    @classmethod
    def unreadable(cls, cells: Mapping[str, str]) -> dict[str, str]:
        """The details whose cells `parse` would refuse, each with the reason."""
        reasons = {}
        for column in _details(cls):
            try:
                if text := cells.get(column, "").strip():
                    _parse_cell(column, cls.columns()[column], text)
            except ShapeError as error:
                reasons[column] = str(error)
        return reasons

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
        """As `parse` takes them. A detail that has its default is left out."""
        values = {column: getattr(self, column) for column in self.columns()}
        unsaid = _details(type(self))
        return {column: str(value).lower() for column, value in values.items() if value != unsaid.get(column)}

    def __str__(self) -> str:
        """As `explain` takes it."""
        chosen = (field for field in dataclasses.fields(self) if getattr(self, field.name) != field.default)
        return " ".join(f"{field.name}={getattr(self, field.name)}" for field in chosen)


@functools.cache
def _columns(row: type[Row]) -> dict[str, Any]:
    return typing.get_type_hints(row)


@functools.cache
def _details(row: type[Row]) -> dict[str, Any]:
    """With their defaults."""
    return {field.name: field.default for field in dataclasses.fields(row) if field.metadata.get("detail")}


def _parse_cell(column: str, kind: Any, text: str) -> object:
    if type(None) in typing.get_args(kind):
        kind = next(one for one in typing.get_args(kind) if one is not type(None))
        if typing.get_origin(kind) is Literal and text.lower() == "none":
            return None
    if typing.get_origin(kind) is Literal:
        if text.lower() not in typing.get_args(kind):
            raise ShapeError(f"{column} is {text!r}; it must be one of {', '.join(typing.get_args(kind))}")
        return text.lower()
    if kind is bool:
        if text.lower() not in _TRUTHS:
            raise ShapeError(f"{column} is {text!r}; it must be true or false")
        return _TRUTHS[text.lower()]
    if kind in (DType, FloatDType):
        try:
            dtype = as_dtype(text)
        except Error:
            raise ShapeError(f"{column} is {text!r}, which is no dtype; try bfloat16 or float16") from None
        if kind is FloatDType and dtype not in FLOAT_DTYPES:
            raise ShapeError(f"{column} is {text!r}; it must be float16, bfloat16 or float32")
        return dtype
    if _AMBIGUOUS.fullmatch(text):
        raise ShapeError(
            f"{column} is {text!r}, which could be {text[:-4]} or {text[:-4]}000; write it plainly"
        )
    if _THOUSANDS_SPLIT_OFF.fullmatch(text):
        raise ShapeError(f'{column} is {text!r}; put quotes around a number with a comma, such as "4,096"')
    match = _WHOLE.fullmatch(text) if len(text) < 40 else None
    size = int(re.sub(r"\D", "", match["digits"])) if match else -1
    least = 0 if kind is Count else 1
    if size < least:
        raise ShapeError(
            f"{column} is {text!r}; it must be a whole number from {least} up, with all its digits"
        )
    return size
