"""KERNELS=: a folder of a user's own ops, which join the built-in ones and ship as tilewright.contrib."""

from __future__ import annotations

import shutil
from collections.abc import Iterator
from pathlib import Path

from generator import BuildError
from tilewright import contrib, ops, registry

SUFFIXES = (".py", ".j2", ".cuh", ".h", ".hpp")


def adopt(source: str) -> None:
    if not source:
        contrib._search(None)
        return
    folder, built_in = Path(source).expanduser(), registry.modules_in(ops)
    if not folder.is_dir():
        raise BuildError(f"KERNELS={source} must be a folder, with a Python module for each op")
    contrib._search(folder)
    if not registry.modules_in(contrib):
        raise BuildError(f"KERNELS={source} holds no Python module; it needs one for each op")
    for name, module in registry.modules_in(contrib).items():
        if name in built_in:
            raise BuildError(f"{module.__file__}: {name} is the name of a built-in op; choose another")
    # Each raises if a module lacks its part.
    registry.spaces()
    registry.workload_samples()


def copy_beside(cubins: Path) -> None:
    """A cubin is of no use without the very class that it was rendered from."""
    for source in map(Path, contrib.__path__):
        for file in _sources_in(source):
            copy = cubins / contrib._FOLDER / file.relative_to(source)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy)


def _sources_in(folder: Path) -> Iterator[Path]:
    for path in sorted(folder.glob("[!.]*")):
        if not path.is_dir():
            if path.suffix in SUFFIXES:
                yield path
        elif not (path.is_symlink() or (path / "pyvenv.cfg").exists()):
            yield from _sources_in(path)


def adopt_those_beside(cubins: Path) -> None:
    contrib._search(cubins / contrib._FOLDER)
