"""Runs a user's program in this process, as `python` would run it.

runpy takes `__main__` away again when the body ends. Files that the program left open would then lose their
buffers, and its exit handlers and threads could not pickle its classes.
"""

from __future__ import annotations

import importlib.util
import pkgutil
import sys
from importlib.machinery import ModuleSpec, SourceFileLoader, SourcelessFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from tilewright.errors import ShapeError

MAIN = "__main__"


def require_runnable(program: list[str], is_module: bool) -> None:
    if not program:
        raise ShapeError("name the program to run: record -o my.csv script.py, or -m module")
    if not is_module:
        if not Path(program[0]).exists():
            raise ShapeError(f"there is no script {program[0]}")
    # Only the top package: finding a submodule would import its parents, before the recording begins.
    elif not (package := program[0].partition(".")[0]) or not importlib.util.find_spec(package):
        raise ShapeError(f"there is no module {program[0]}")


def run_as_main(program: list[str], is_module: bool) -> None:
    sys.argv = list(program)
    spec = _spec_of_module(program[0]) if is_module else _spec_of_script(str(Path(program[0]).absolute()))
    if spec is None or spec.origin is None:
        raise ShapeError(f"{program[0]} is no module that Python can run, and holds no {MAIN}")
    if is_module:
        sys.argv[0] = spec.origin
    main = sys.modules[MAIN] = ModuleType(MAIN)
    # multiprocessing starts a child from the spec, or from the file if there is none.
    main.__spec__ = spec if is_module or spec.has_location else None
    main.__file__, main.__loader__, main.__package__ = spec.origin, spec.loader, spec.parent or None
    loader: Any = spec.loader
    exec(loader.get_code(spec.name), vars(main))


def _spec_of_module(name: str) -> ModuleSpec | None:
    spec = importlib.util.find_spec(name)
    return importlib.util.find_spec(f"{name}.{MAIN}") if spec and spec.submodule_search_locations else spec


def _spec_of_script(path: str) -> ModuleSpec | None:
    is_isolated = sys.flags.isolated or getattr(sys.flags, "safe_path", False)
    if folder_or_zip := pkgutil.get_importer(path):
        sys.path[: 0 if is_isolated else 1] = [path]
        return folder_or_zip.find_spec(MAIN)
    if not is_isolated:
        sys.path[0] = str(Path(path).resolve().parent)
    loader = SourcelessFileLoader if path.endswith(".pyc") else _UncachedLoader
    return ModuleSpec(MAIN, loader(MAIN, path), origin=path)


class _UncachedLoader(SourceFileLoader):
    """Python keeps no bytecode of a script."""

    def get_code(self, fullname: str) -> Any:
        return self.source_to_code(self.get_data(self.path), self.path)
