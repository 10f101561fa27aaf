"""Writing files and folders so that an interruption leaves the old one or the new one, never a part."""

from __future__ import annotations

import contextlib
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def scratch_beside(target: Path) -> Iterator[Path]:
    """A folder on the target's file system, since only a rename within one is atomic."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=target.parent) as scratch:
        yield Path(scratch)


def write_file(target: Path, content: str) -> None:
    with scratch_beside(target) as scratch:
        (scratch / "new").write_text(content, encoding="utf-8")
        (scratch / "new").replace(target)


@contextlib.contextmanager
def replacing_folder(target: Path) -> Iterator[Path]:
    """Yields an empty folder, which takes the target's place if the block completes."""
    with scratch_beside(target) as scratch:
        new, old = scratch / "new", scratch / "old"
        new.mkdir()
        yield new
        try:
            if target.exists():
                target.rename(old)
            new.rename(target)
        finally:
            if old.exists() and not target.exists():
                shutil.move(old, target)
