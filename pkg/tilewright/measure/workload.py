"""Reads workload files, as editors and spreadsheets save them."""

from __future__ import annotations

import csv
import difflib
import io
import itertools
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from tilewright import registry
from tilewright.core.kernel import Problem
from tilewright.core.lowering import require_storable
from tilewright.core.row import Row
from tilewright.errors import Error
from tilewright.spreadsheets import DELIMITERS, column_names, read_text, tidy

MAX_ROWS = 100_000
MOST_TITLE_LINES = 200
# What a spreadsheet puts in such a cell. Its row is no comment.
_FAILED_FORMULA = re.compile(r"#(N/A|[A-Z/0]+[!?])")
# Nobody expects these to say anything about a call.
_FREE_TEXT = ("", "name", "op", "note", "notes", "comment", "comments", "description", "options")


class Entry(NamedTuple):
    name: str
    place: str  # file:line
    op: str
    row: Row
    problems: tuple[Problem, ...]
    options: str = ""  # what changes no kernel's speed, such as eps. Only `export` reads it

    def __str__(self) -> str:
        return f"{self.name} ({self.row})" if self.name else f"{self.op} {self.row}"


def files_in(paths: Iterable[Path]) -> list[Path]:
    """Of CSV files, and folders of them."""
    files = []
    for path in paths:
        if not path.is_dir():
            files.append(path)
        elif found := sorted(file for file in path.iterdir() if file.suffix.lower() in (".csv", ".tsv")):
            files += found
        else:
            raise Error(f"{path}: there is no .csv file in this folder")
    return files


def read(paths: Iterable[Path], exact: bool = False) -> list[Entry]:
    """With `exact`, the rows say what is computed, so no column is ignored for a cell that cannot be read."""
    entries: list[Entry] = []
    for entry in (entry for file in files_in(paths) for entry in _read_file(file, exact)):
        if len(entries) == MAX_ROWS:
            raise Error(f"{entry.place}: a workload holds at most {MAX_ROWS:,} rows; drop repeated ones")
        entries.append(entry)
    return entries


def parse_row(text: str) -> Entry:
    """Of an op and its cells, as in "matmul m=16 n=4096 k=4096"."""
    op, *words = text.split() or [""]
    columns, cells = zip(("op", op), *(word.partition("=")[::2] for word in words), strict=True)
    names = column_names(columns)
    try:
        entry = _entry(repr(text), names, list(cells), " ")
    except Error as error:
        raise Error(f"{text!r}: {error}") from None
    known = entry.row.columns()
    if not all(cells) or len(set(names) & known.keys()) < len(words):
        raise Error(
            f"{text!r}: each word after the op must be column=value, once for any of {', '.join(known)}"
        )
    return entry


def _read_file(path: Path, exact: bool) -> Iterator[Entry]:
    text = read_text(path, "a workload file")
    delimiter, header_line, columns = _find_header(path, text)
    # A title is not CSV, and may hold stray quotes.
    lines = itertools.islice(enumerate(io.StringIO(text), start=1), header_line, None)
    rows = (one for one in _records(path, lines, delimiter) if column_names(one[1]) != columns)
    if not (records := list(itertools.islice(rows, MAX_ROWS + 1))):
        raise Error(f"{path}:{header_line}: there are no rows under the header; # begins a comment")
    ours = columns if exact else _without_foreign(path, columns, records)
    for line, cells in records:
        try:
            yield _entry(f"{path}:{line}", ours, cells, delimiter)
        except Error as error:
            raise Error(f"{path}:{line}: {error}") from None
    _name_the_ignored(path, ours, records)


def _without_foreign(path: Path, columns: list[str], records: list[tuple[int, list[str]]]) -> list[str]:
    """A column such as `bias` that holds text which no row can mean is the file's own, and is blanked."""
    foreign, ops = set(), registry.workload_samples()
    for line, cells in records:
        named = dict(zip(columns, cells, strict=False))
        samples = ops.get(named.get("op", "").lower())
        for column, why in samples.row.unreadable(named).items() if samples else ():
            if column not in foreign:
                foreign.add(column)
                print(f"warning: {path}:{line}: {why}, so the column {column} is ignored", file=sys.stderr)
    return ["" if column in foreign else column for column in columns]


def _name_the_ignored(path: Path, columns: list[str], records: list[tuple[int, list[str]]]) -> None:
    """A column such as `bs` may be meant for one of ours, whose default is then tuned for instead."""
    filled: dict[str, set[str]] = {}
    for _, cells in records:
        named = dict(zip(columns, cells, strict=False))
        filled.setdefault(named["op"].lower(), set()).update(column for column in named if named[column])
    for op, used in filled.items():
        known = registry.workload_samples()[op].row.columns()
        if ignored := [column for column in columns if column in used.difference(known, _FREE_TEXT)]:
            print(
                f"warning: {path}: {op} ignores {', '.join(ignored)}; its columns are {', '.join(known)}",
                file=sys.stderr,
            )


def _records(path: Path, lines: Iterator[tuple[int, str]], delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """The rows that are neither blank nor comments, each with the line on which it starts."""
    for line, first in lines:
        # A comment is not CSV either.
        if first.isspace() or _is_comment(first, delimiter):
            continue
        # A quoted cell may go on over further lines.
        record = itertools.chain([first], (content for _, content in lines))
        try:
            cells = tidy(next(csv.reader(record, delimiter=delimiter, skipinitialspace=True, strict=True)))
        except csv.Error as error:
            raise Error(f"{path}:{line}: a quote is misplaced or never closed ({error})") from None
        # A spreadsheet quotes a comment that has a delimiter in it.
        if any(cells[1:]) or not (cells[0] == "" or cells[0].startswith("#")):
            yield line, cells


def _is_comment(content: str, delimiter: str) -> bool:
    (first,) = tidy([content.partition(delimiter)[0]])
    return first.startswith("#") and not _FAILED_FORMULA.fullmatch(first)


def _find_header(path: Path, text: str) -> tuple[str, int, list[str]]:
    """The first line with a cell `op`, under any delimiter. Titles may precede it.

    One that begins with # comes last: it is an old header, unless a column is called # or NumPy wrote it.
    """
    lines = enumerate(text.split("\n", MOST_TITLE_LINES)[:MOST_TITLE_LINES], start=1)
    for line, content in sorted(lines, key=lambda one: _is_comment(one[1], "\n")):
        for delimiter in DELIMITERS:
            records = csv.reader(
                [content[: csv.field_size_limit()]], delimiter=delimiter, skipinitialspace=True
            )
            columns = column_names(tidy(next(records, [])))
            if "op" in columns and len(columns) > 1:
                if repeated := [name for name in columns if name and columns.count(name) > 1]:
                    raise Error(f"{path}:{line}: the column {repeated[0]} appears twice")
                return delimiter, line, columns
    raise Error(f"{path}:1: there is no header with an `op` column, such as name,op,dtype,m,n,k")


def _entry(place: str, columns: list[str], cells: list[str], delimiter: str) -> Entry:
    if any(cells[len(columns) :]):
        hint = '; put quotes around a cell with a comma, such as "4,096"' if delimiter == "," else ""
        raise Error(f"the row has {len(cells)} cells and the header {len(columns)}{hint}")
    named = dict(zip(columns, cells, strict=False))
    op, name = named.get("op", "").lower(), named.get("name", "")
    if op not in registry.workload_samples():
        raise Error(
            f"op is {named.get('op', '')!r}; it must be one of {', '.join(registry.workload_samples())}"
        )

    kind = registry.workload_samples()[op].row
    # A misspelt optional column would otherwise tune for its default.
    for column, cell in named.items():
        if cell and column not in kind.columns() and (meant := _misspelling_of(column, kind, columns)):
            raise Error(f"{op} has no column {column!r}; did you mean {meant!r}?")
    row = kind.parse(named)
    return Entry(name, place, op, row, problems_of(row), named.get("options", ""))


def problems_of(row: Row) -> tuple[Problem, ...]:
    """A real call's operands exist. A row's may be of any size."""
    call = row.call()
    for operand in filter(None, call.named.values()):
        require_storable(operand.name, operand.layout)
    return tuple(call.lower().problems)


def _misspelling_of(column: str, kind: type[Row], present: list[str]) -> str | None:
    absent = [name for name in kind.strict_columns() if name not in present and len(name) > 1]
    close = difflib.get_close_matches(column, absent, n=1, cutoff=0.65) or [
        name for name in absent if name in column
    ]
    return close[0] if close else None
