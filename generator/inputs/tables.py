"""Reads the TOML files that users write: each is a list of tables of one kind."""

from __future__ import annotations

import sys
from collections.abc import Collection
from pathlib import Path
from typing import Any

from generator import BuildError

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

NEWEST_FORMAT = 1


def read(path: Path, kind: str, keys: Collection[str]) -> dict[str, dict[str, Any]]:
    """Each [[kind]] table, by its place as an error should name it."""
    try:
        document = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise BuildError(f"{path}: {getattr(error, 'strerror', error)}") from None
    if (version := document.pop("format", NEWEST_FORMAT)) != NEWEST_FORMAT:
        raise BuildError(f"{path}: format is {version!r}; this version reads format {NEWEST_FORMAT}")
    if set(document) != {kind} or not isinstance(document[kind], list):
        raise BuildError(f"{path}: it must hold [[{kind}]] tables and nothing else")
    tables = {f"{path}, {kind} {number}": table for number, table in enumerate(document[kind], start=1)}
    for place, table in tables.items():
        if not isinstance(table, dict):
            raise BuildError(f"{place}: it must be a [[{kind}]] table")
        if unknown := [key for key in table if key not in keys]:
            raise BuildError(f"{place}: {unknown[0]} is none of {', '.join(keys)}")
    return tables
