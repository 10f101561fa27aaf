"""Text as editors and spreadsheets save it. Workloads and measurements both pass through them."""

from __future__ import annotations

import codecs
import re
from collections.abc import Iterable
from pathlib import Path

from tilewright.errors import Error

MAX_FILE_BYTES = 64 << 20
DELIMITERS = ",;\t|"
_INVISIBLE = re.compile("[\x01-\x08\x0e-\x1b\x7f\u200b\u200e\u200f\ufeff]")


def read_text(path: Path, kind: str) -> str:
    """With Unix line ends. `kind` says what the file should be, as in "a workload file"."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise Error(f"{path}: {error.strerror}") from None
    if len(data) > MAX_FILE_BYTES:
        raise Error(f"{path}: {kind} holds at most {MAX_FILE_BYTES >> 20} MiB")
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if is_wide else "utf-8-sig")
    except UnicodeDecodeError:
        # What Excel saves on Windows. Only names and notes can hold anything but ASCII.
        text = data.decode("cp1252", errors="replace")
    if "\0" in text:
        raise Error(f"{path}:1: this is not a text file; save it as CSV, in UTF-8")
    return text.rstrip("\x1a").replace("\r\n", "\n").replace("\r", "\n")


def tidy(cells: Iterable[str]) -> list[str]:
    """Without what cannot be seen: marks of encoding and direction, control codes and odd spaces."""
    return [" ".join(_INVISIBLE.sub("", cell).split()) for cell in cells]


def column_names(cells: Iterable[str]) -> list[str]:
    return ["_".join(cell.lower().replace("-", " ").split()) for cell in cells]
