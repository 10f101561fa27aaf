"""Writing files and folders so that an interruption leaves the old one or the new one, never a part."""

from __future__ import annotations

import contextlib
import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from tilewright.errors import Error

# Abandoned folders of this name are removed, in users' folders too, so it must be nobody else's.
_SCRATCH_PREFIX = ".partial-tilewright-"


@contextlib.contextmanager
def scratch_beside(target: Path) -> Iterator[Path]:
    """A folder on the target's file system, since only a rename within one is atomic."""
    parent = target.parent
    parent.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as until_done:
        # Nobody may sweep between a folder's creation and its lock.
        with _locked(parent):
            _sweep(parent)
            scratch = Path(tempfile.mkdtemp(prefix=_SCRATCH_PREFIX, dir=parent))
            until_done.enter_context(_locked(scratch))
            until_done.callback(shutil.rmtree, scratch, ignore_errors=True)
        yield scratch


@contextlib.contextmanager
def taking_turns(target: Path) -> Iterator[None]:
    """Waits for another build that is making the same target. Missing it, in a race, only repeats work."""
    marker = target.with_name(f"{_SCRATCH_PREFIX}{target.name}")
    with contextlib.ExitStack() as until_done:
        with contextlib.suppress(FileNotFoundError, FileExistsError):
            marker.mkdir(parents=True, exist_ok=True)
            until_done.enter_context(_locked(marker))
            until_done.callback(shutil.rmtree, marker, ignore_errors=True)
        yield


@contextlib.contextmanager
def _locked(folder: Path, flags: int = 0) -> Iterator[bool]:
    """A lock ends with its process, however that ends."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        yield _try_locking(descriptor, flags)
    finally:
        os.close(descriptor)


def _try_locking(descriptor: int, flags: int) -> bool:
    """Some network file systems cannot lock a folder. Nothing is swept there."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | flags)
    except OSError:
        return False
    return True


def _sweep(parent: Path) -> None:
    """Removes the scratch folders of builds that were killed."""
    for scratch in parent.glob(f"{_SCRATCH_PREFIX}*"):
        with contextlib.suppress(OSError), _locked(scratch, fcntl.LOCK_NB) as abandoned:
            if abandoned:
                shutil.rmtree(scratch)


def write_file(target: Path, content: str) -> None:
    try:
        with scratch_beside(target) as scratch:
            (scratch / "new").write_text(content, encoding="utf-8")
            (scratch / "new").replace(target)
    except OSError as error:
        raise Error(f"{target} cannot be written: {error.strerror}") from None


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
