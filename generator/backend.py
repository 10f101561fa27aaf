"""What pip calls (PEP 517). A wheel is `make generate && make wheel`, in a scratch folder.

There is no prepare_metadata_for_build_wheel: the version holds a hash of the kernels, so it is known only
once they are built. A frontend then takes the metadata from the wheel itself, which it builds once.
"""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NoReturn

from generator import BUILD, ROOT, BuildError
from generator.dist import project

Settings = Mapping[str, str | list[str]] | None

# Each choice, and the values for which the environment makes it too. Other software sets these names
# (CUDA=/usr/local/cuda, GPUS=8), and a folder's name alone does not show that it is meant for this build.
CHOICES = {
    "ARCHS": r".+",
    "WORKLOAD": r".+(\.csv|/)",
    "CONFIGS": r".+\.toml",
    "GPUS": r".+\.toml",
    "CUDA": r"12|13",
    "KERNELS": None,
    "CACHE": None,
}
# With these too, make works in an unpacked sdist.
SDIST_SOURCES = (
    *project.PACKAGE_SOURCES,
    *(path.name for path in sorted(ROOT.glob("*.md"))),
    *(".clang-format", ".gitignore", ".importlinter", "Makefile", "benchmarks", "docs", "emulator"),
    *("examples", "generator", "gpu_check", "requirements", "templates", "tests"),
)


def choices_in(settings: Settings) -> dict[str, str]:
    """`--config-settings` overrides the environment."""
    chosen = {
        name: os.environ[name]
        for name, pattern in CHOICES.items()
        if pattern and re.fullmatch(pattern, os.environ.get(name, ""))
    }
    for name, value in (settings or {}).items():
        if name.upper() not in CHOICES:
            _stop(f"--config-settings {name} is unknown: the choices are {', '.join(CHOICES)}")
        chosen[name.upper()] = value if isinstance(value, str) else " ".join(value)
    return chosen


def get_requires_for_build_wheel(config_settings: Settings = None) -> list[str]:
    lists = ["build.txt", "cuda12.txt"] if choices_in(config_settings).get("CUDA") == "12" else ["build.txt"]
    text = "".join((ROOT / "requirements" / name).read_text(encoding="utf-8") for name in lists)
    return [line for line in text.splitlines() if line and not line.startswith("#")]


# setup.py reads cuda.h even to state the metadata.
get_requires_for_build_sdist = get_requires_for_build_wheel


def build_wheel(
    wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None
) -> str:
    chosen = choices_in(config_settings)
    for name in (name for name in CHOICES if name in os.environ and name not in chosen):
        print(f"ignoring {name} in the environment: `--config-settings {name}=...` chooses it", flush=True)
    with _scratch() as scratch:
        site, cubins, dist = scratch / "site", scratch / "cubins", scratch / "dist"
        # The generator imports the package, which imports its C modules.
        bare = project.call_setuptools("build_wheel", project.copy_to(scratch / "project"))
        with zipfile.ZipFile(bare) as archive:
            archive.extractall(site)
        if not os.access(BUILD if BUILD.exists() else ROOT, os.W_OK):
            chosen.setdefault("CACHE", str(scratch / "cache"))
        options = [f"--{name.lower()}={value}" for name, value in chosen.items()]
        _run("generate", site, *options, f"--output={cubins}", "--no-report")
        # An sdist states its version, and pip discards one whose wheel has another (PEP 643).
        version = ["--public-version"] if (ROOT / "PKG-INFO").exists() else []
        _run("package", site, f"--cubins={cubins}", f"--dist={dist}", f"--without-kernels={bare}", *version)
        (wheel,) = dist.iterdir()
        shutil.copy(wheel, wheel_directory)
    return wheel.name


def build_sdist(sdist_directory: str, config_settings: Settings = None) -> str:
    with _scratch() as scratch:
        dist_info = _metadata(scratch)
        sources = project.copy_to(scratch / dist_info.stem, SDIST_SOURCES)
        shutil.copy(dist_info / "METADATA", sources / "PKG-INFO")
        name = f"{sources.name}.tar.gz"
        with tarfile.open(Path(sdist_directory, name), "w:gz") as archive:
            archive.add(sources, sources.name, filter=_without_owner)
    return name


def build_editable(*arguments: object, **options: object) -> NoReturn:
    _stop(
        "Tilewright has no editable install: its kernels would go stale behind their source. Run "
        f"`make generate` in {ROOT} and put {BUILD / 'site'} on PYTHONPATH, or install without -e."
    )


get_requires_for_build_editable = build_editable


def _stop(reason: object) -> NoReturn:
    """Frontends show an exception as a traceback, and an exit's message as it is."""
    sys.exit(f"error: {reason}")


@contextlib.contextmanager
def _scratch() -> Iterator[Path]:
    try:
        with tempfile.TemporaryDirectory(prefix="tilewright-") as scratch:
            yield Path(scratch)
    except BuildError as error:
        _stop(error)


def _metadata(scratch: Path) -> Path:
    return project.call_setuptools("prepare_metadata_for_build_wheel", project.copy_to(scratch / "project"))


def _without_owner(member: tarfile.TarInfo) -> tarfile.TarInfo:
    member.uid = member.gid = 0
    member.uname = member.gname = ""
    return member


def _run(command: str, site: Path, *options: str) -> None:
    """Where the user ran pip, which is what a relative path means to them. pip itself has moved to ROOT."""
    folder = os.environ.get("PWD", "")
    # pip isolates a build through PYTHONPATH, so that stays. The empty entry is the user's folder.
    start = (
        f"import runpy, sys; sys.path = [{str(site)!r}, {str(ROOT)!r}, *filter(None, sys.path)]; "
        f"runpy.run_module('generator.{command}', run_name='__main__')"
    )
    status = subprocess.call(
        [sys.executable, "-c", start, *options], cwd=folder if folder and Path(folder).is_dir() else None
    )
    if status:
        sys.exit(status)
