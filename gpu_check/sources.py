"""The project's files that a bundle holds, and which of them a checkout has changed since."""

from __future__ import annotations

from pathlib import Path

FOLDERS = ("benchmarks", "emulator", "generator", "gpu_check", "pkg", "templates", "tests")
SINGLE_FILES = ("pyproject.toml", "setup.py")
# What editors and tools leave beside the source has none of these.
SUFFIXES = (".py", ".j2", ".cu", ".cuh", ".c", ".h", ".csv", ".tsv", ".toml")
# The source of the C modules, which only the machine that builds the bundle compiles.
NATIVE = ("pkg/tilewright/runtime/native/", "setup.py")


def names_in(root: Path) -> list[str]:
    found = (path for folder in FOLDERS for path in (root / folder).rglob("[!.]*") if path.suffix in SUFFIXES)
    paths = (*found, *(root / name for name in SINGLE_FILES))
    return sorted(str(path.relative_to(root)) for path in paths if path.is_file())


def changed(bundled: Path, checkout: Path) -> list[str]:
    """Edited, added or removed. Contents are compared, since copying a checkout changes its dates."""
    old, new = set(names_in(bundled)), set(names_in(checkout))
    edited = {name for name in old & new if (bundled / name).read_bytes() != (checkout / name).read_bytes()}
    return sorted(edited | (old ^ new))


def some_of(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more files" if names[3:] else "")
