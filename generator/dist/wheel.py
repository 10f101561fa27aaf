"""The wheel as a file: its version, its platform tag, and an archive that is the same each time."""

from __future__ import annotations

import hashlib
import os
import re
import subprocess
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path

from generator import BuildError
from generator.compile import elf

# No Python from 3.10 on runs with an older glibc.
_OLDEST_GLIBC_MINOR = 17
_FIRST_SECOND_OF_1980 = 315532800


def local_version(package: Mapping[str, bytes]) -> str:
    """Differs whenever a kernel does, or the code that describes and launches it.

    pip keeps an installed wheel of the same version. The letter stops it from reading a hash as a number.
    """
    digests = [(name, hashlib.sha256(data).hexdigest()) for name, data in sorted(package.items())]
    return f"k{hashlib.sha256(repr(digests).encode()).hexdigest()[:12]}"


def platform_tag(native: str, modules: Iterable[bytes]) -> str:
    """The oldest manylinux that loads these modules. With another C library, the native tag stays."""
    versions = {version for module in modules for version in elf.needed_versions(module)}
    numbered = [re.fullmatch(r"GLIBC_2\.(\d+)[.\d]*", version) for version in versions]
    if not numbered or not all(numbered):
        return native
    minor = max(_OLDEST_GLIBC_MINOR, *(int(found[1]) for found in numbered if found))
    return native.replace("linux", f"manylinux_2_{minor}", 1)


def pack(contents: Mapping[str, bytes], scratch: Path) -> Path:
    """`wheel pack` names it after its metadata, and writes its RECORD."""
    tree, output = scratch / "unpacked", scratch / "packed"
    for name, data in contents.items():
        (tree / name).parent.mkdir(parents=True, exist_ok=True)
        (tree / name).write_bytes(data)
        (tree / name).chmod(0o644)
    output.mkdir()
    done = subprocess.run(
        [sys.executable, "-m", "wheel", "pack", tree, "--dest-dir", output],
        env={"SOURCE_DATE_EPOCH": str(_FIRST_SECOND_OF_1980), **os.environ},
        capture_output=True,
        text=True,
    )
    if done.returncode:
        raise BuildError(f"`wheel pack` failed:\n{done.stderr.strip()}")
    (packed,) = output.iterdir()
    return packed
