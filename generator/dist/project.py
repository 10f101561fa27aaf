"""A fresh copy of the package for setuptools, so that nothing left by an earlier build can get in.

This needs neither the package nor its C modules: pip's build begins here, with neither.
"""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
from pathlib import Path

from generator import ROOT, BuildError
from generator.dist import platforms

PACKAGE_SOURCES = ("LICENSE", "README.md", "pkg", "pyproject.toml", "setup.py")
LEFTOVERS = shutil.ignore_patterns("__pycache__", "*.egg-info", "*.so", "cubins")


def copy_to(folder: Path, names: tuple[str, ...] = PACKAGE_SOURCES) -> Path:
    """As new files: the originals may be read-only, or older than a zip can record."""
    folder.mkdir(parents=True, exist_ok=True)
    for name in names:
        if (ROOT / name).is_dir():
            shutil.copytree(ROOT / name, folder / name, ignore=LEFTOVERS, copy_function=shutil.copyfile)
        else:
            shutil.copyfile(ROOT / name, folder / name)
    for inner in (path for path in folder.rglob("*") if path.is_dir()):
        inner.chmod(0o755)
    return folder


def call_setuptools(hook: str, project: Path, machine: str = "") -> Path:
    """What that hook of its backend makes of a copy, by default for this machine's processor."""
    output = project / hook
    output.mkdir()
    call = f"from setuptools import build_meta; build_meta.{hook}({hook!r})"
    env = os.environ | platforms.variables_for(machine, project / "include")
    done = subprocess.run([sys.executable, "-c", call], cwd=project, env=env, capture_output=True, text=True)
    if done.returncode:
        raise BuildError(f"setuptools failed:\n{done.stderr.strip()}")
    (made,) = (path for path in output.iterdir() if path.suffix != ".egg-info")
    return made
