"""Ops that whoever built this wheel added with KERNELS=. Their modules are installed beside the cubins."""

from __future__ import annotations

import functools
import importlib
import pkgutil
from pathlib import Path
from types import ModuleType

_FOLDER = "contrib"

# With a search path, this module is a package.
__path__ = [str(Path(__file__).parent / "cubins" / _FOLDER)]


@functools.cache
def _modules() -> dict[str, ModuleType]:
    """Each is named after its op."""
    names = sorted(module.name for module in pkgutil.iter_modules(__path__) if module.name[0] != "_")
    return {name: importlib.import_module(f"{__name__}.{name}") for name in names}


def _search(folder: Path | None) -> None:
    """A build takes the modules from their source, or from beside other cubins than the installed ones."""
    __path__[:] = [str(folder.resolve())] if folder else []
    _modules.cache_clear()
