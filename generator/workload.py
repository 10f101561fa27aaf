"""Reads workload files, as editors and spreadsheets save them."""

from __future__ import annotations

import codecs
import csv
import difflib
import io
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from generator import ROOT, BuildError
from tilewright import samples
from tilewright.errors import Error
from tilewright.runtime.kernel import Problem
from tilewright.samples._row import Row

DEFAULT = ROOT / "generator/workloads"
MAX_ROWS = 100_000
MAX_FILE_BYTES = 64 << 20
DELIMITERS = ",;\t|"

# The default workload holds rows for these too. They are skipped, where any other name is a mistake.
OPS_WITHOUT_KERNELS = ("add", "attention", "conv2d", "grouped_matmul")


class Entry(NamedTuple):
    name: str
    place: str  # file:line
    op: str
    row: Row | None  # None if the op has no kernels
    problems: tuple[Problem, ...]

    def __str__(self) -> str:
        return (
            f"{self.name} ({self.row})"
            if self.name and self.row
            else self.name or f"{self.op} {self.row or ''}"
        )


def read(paths: Iterable[Path]) -> list[Entry]:
    """From CSV files, and folders of them."""
    entries: list[Entry] = []
    for path in paths:
        found = (
            sorted(file for file in path.iterdir() if file.suffix.lower() in (".csv", ".tsv"))
            if path.is_dir()
            else [path]
        )
        if not found:
            raise BuildError(f"{path}: there is no .csv file in this folder")
        for file in found:
            for entry in _read_file(file):
                if len(entries) == MAX_ROWS:
                    raise BuildError(
                        f"{entry.place}: a workload holds at most {MAX_ROWS:,} rows; drop repeated ones"
                    )
                entries.append(entry)
    return entries


def _read_file(path: Path) -> Iterator[Entry]:
    text = _decode(path)
    delimiter, header_line, columns = _find_header(path, text)
    count = 0
    for line, cells in _records(path, text, delimiter):
        is_comment = cells[0].startswith("#") and not any(cells[1:])
        if line <= header_line or is_comment or _column_names(cells) == columns:
            continue
        try:
            yield _entry(f"{path}:{line}", columns, cells, delimiter)
        except Error as error:
            raise BuildError(f"{path}:{line}: {error}") from None
        count += 1
    if not count:
        raise BuildError(f"{path}:{header_line}: there are no rows under the header")


def _decode(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise BuildError(f"{path}: a workload file holds at most {MAX_FILE_BYTES >> 20} MiB")
        data = path.read_bytes()
    except OSError as error:
        raise BuildError(f"{path}: {error.strerror}") from None
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if is_wide else "utf-8-sig")
    except UnicodeDecodeError:
        # What Excel saves on Windows. Only names can hold anything but ASCII.
        text = data.decode("cp1252", errors="replace")
    if "\0" in text:
        raise BuildError(f"{path}:1: this is not a text file; save it as CSV")
    return text.rstrip("\x1a")


def _records(path: Path, text: str, delimiter: str, strict: bool = True) -> Iterator[tuple[int, list[str]]]:
    """The rows that are not blank, each with the line on which it starts."""
    reader = csv.reader(
        io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True, strict=strict
    )
    line = 1
    try:
        for record in reader:
            cells = [cell.strip().strip("\ufeff\u200b") for cell in record]
            if any(cells):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        if strict:
            raise BuildError(f"{path}:{line}: a quote is misplaced or never closed ({error})") from None


def _column_names(cells: list[str]) -> list[str]:
    return ["_".join(cell.lower().replace("-", " ").split()) for cell in cells]


def _find_header(path: Path, text: str) -> tuple[str, int, list[str]]:
    """The first row with a cell `op`, under whichever delimiter gives one soonest. Titles may precede it."""
    headers = []
    for delimiter in DELIMITERS:
        for line, cells in _records(path, text[: 1 << 16], delimiter, strict=False):
            if "op" in (columns := _column_names(cells)) and len(columns) > 1:
                headers.append((line, delimiter, columns))
                break
    if not headers:
        raise BuildError(f"{path}:1: there is no header with an `op` column, such as name,op,dtype,m,n,k")
    line, delimiter, columns = min(headers)
    if repeated := [name for name in columns if name and columns.count(name) > 1]:
        raise BuildError(f"{path}:{line}: the column {repeated[0]} appears twice")
    return delimiter, line, columns


def _entry(place: str, columns: list[str], cells: list[str], delimiter: str) -> Entry:
    if any(cells[len(columns) :]):
        hint = '; put quotes around a cell with a comma, such as "4,096"' if delimiter == "," else ""
        raise Error(f"the row has {len(cells)} cells and the header {len(columns)}{hint}")
    named = dict(zip(columns, cells, strict=False))
    op, name = named.get("op", "").lower(), named.get("name", "")
    if op in OPS_WITHOUT_KERNELS:
        return Entry(name, place, op, None, ())
    if op not in samples.by_op():
        raise Error(f"op is {named.get('op', '')!r}; it must be one of {', '.join(samples.by_op())}")

    kind = samples.by_op()[op].row
    # A misspelt optional column would otherwise tune for its default.
    for column, cell in named.items():
        if cell and column not in kind.columns() and (meant := _misspelling_of(column, kind, columns)):
            raise Error(f"{op} has no column {column!r}; did you mean {meant!r}?")
    row = kind.parse(named)
    return Entry(name, place, op, row, tuple(row.call().state().problems))


def _misspelling_of(column: str, kind: type[Row], present: list[str]) -> str | None:
    absent = [name for name in kind.columns() if name not in present and len(name) > 1]
    close = difflib.get_close_matches(column, absent, n=1, cutoff=0.65) or [
        name for name in absent if name in column
    ]
    return close[0] if close else None
