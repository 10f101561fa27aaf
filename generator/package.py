"""make wheel: packs the package and the generated kernels."""

from __future__ import annotations

import argparse
import shutil
import sys
from pathlib import Path

from generator import BUILD, ROOT, BuildError, commandline, files
from generator.generate import CUBINS
from generator.render import render
from generator.toolchain import run_tool
from tilewright.runtime.library import Library

DIST = BUILD / "dist"
PROJECT_FILES = ("pyproject.toml", "setup.py", "README.md", "LICENSE")


def build_wheel(cubins: Path, dist: Path) -> Path:
    """From a fresh copy of the project, so that nothing left by an earlier build can get in."""
    library = Library(cubins)
    for variant in (variant for arch in library.archs for variant in library.variants(arch).values()):
        variant.read()
        if variant.source_digest != render(variant.kernel).digest:
            raise BuildError(
                f"the source of {variant} has changed since it was compiled: run `make generate`"
            )

    with files.scratch_beside(dist) as project:
        shutil.copytree(
            ROOT / "pkg", project / "pkg", ignore=shutil.ignore_patterns("__pycache__", "*.egg-info")
        )
        shutil.copytree(cubins, project / "pkg/tilewright/cubins")
        for name in PROJECT_FILES:
            shutil.copy(ROOT / name, project)
        run_tool(
            sys.executable,
            "-m",
            "build",
            "--wheel",
            "--no-isolation",
            "--skip-dependency-check",
            folder=project,
        )
        (built,) = (project / "dist").glob("*.whl")
        dist.mkdir(exist_ok=True)
        wheel = built.replace(dist / built.name)
    for older in set(dist.glob("tilewright-*.whl")) - {wheel}:
        older.unlink()
    return wheel


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cubins", type=Path, default=CUBINS)
    parser.add_argument("--dist", type=Path, default=DIST)
    options = parser.parse_args()
    wheel = build_wheel(options.cubins, options.dist)
    print(f"{wheel} ({wheel.stat().st_size / 1e6:.2f} MB)")


if __name__ == "__main__":
    commandline.run(main)
