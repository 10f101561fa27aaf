"""A hash beside each file of the cache. A full disk or a power cut can leave a file empty or cut short."""

from __future__ import annotations

import hashlib
from pathlib import Path


def seal(*paths: Path) -> None:
    for path in paths:
        _seal_of(path).write_bytes(_digest(path))


def intact(*paths: Path) -> bool:
    """Whether each exists, and is as it was when sealed."""
    try:
        return all(_seal_of(path).read_bytes() == _digest(path) for path in paths)
    except FileNotFoundError:
        return False


def _seal_of(path: Path) -> Path:
    return path.with_name(f"{path.name}.sha256")


def _digest(path: Path) -> bytes:
    return hashlib.sha256(path.read_bytes()).hexdigest().encode()
