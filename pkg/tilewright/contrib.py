"""Ops that whoever built this wheel added with KERNELS=. Their modules are installed beside the cubins."""

from __future__ import annotations

from pathlib import Path

from tilewright import aliases

_FOLDER = "contrib"

# With a search path, this module is a package.
__path__ = [str(Path(__file__).parent / "cubins" / _FOLDER)]

aliases.install()


def _search(folder: Path | None) -> None:
    """A build takes the modules from their source, or from beside other cubins than the installed ones."""
    __path__[:] = [str(folder.resolve())] if folder else []
