"""Reads cubins and the C modules."""

from __future__ import annotations

import hashlib
import io
import re
from typing import Any

# From the name's start: a kernel's own sections end in its name, which may hold these words too.
_DEBUG_SECTION = re.compile(r"(\.nv\.merc)?(\.rela?)?\.(nv_)?debug_")
# Instructions, constants, static memory, and what the driver is told of registers and parameters.
_CODE_SECTION = re.compile(r"\.text\.|\.nv\.(constant|global|shared|info)")


def _sections(image: bytes) -> list[Any]:
    # Late: `make gpu-check` imports the compiler on machines that have none of the build's packages.
    from elftools.elf.elffile import ELFFile

    return list(ELFFile(io.BytesIO(image)).iter_sections())


def without_debug_sections(cubin: bytes) -> dict[str, tuple[int, bytes]]:
    """The machine code, its constants, its shared memory and all else that the driver is told."""
    kept = (section for section in _sections(cubin) if not _DEBUG_SECTION.match(section.name))
    return {section.name: (section["sh_size"], section.data()) for section in kept}


def machine_code(cubin: bytes) -> str:
    """A hash of all that decides how a kernel runs. Comments, names and line numbers do not change it.

    NVRTC stores every constexpr variable in the cubin, so under CUDA=12 even an unused one does.
    """
    code = (section for section in _sections(cubin) if _CODE_SECTION.match(section.name))
    return hashlib.sha256(repr([(one["sh_size"], one.data()) for one in code]).encode()).hexdigest()


def needed_versions(module: bytes) -> set[str]:
    """Such as GLIBC_2.14."""
    tables = (section for section in _sections(module) if section.name == ".gnu.version_r")
    return {version.name for table in tables for _, versions in table.iter_versions() for version in versions}


def compilers(module: bytes) -> list[str]:
    notes = b"".join(section.data() for section in _sections(module) if section.name == ".comment")
    return [note.decode(errors="replace") for note in notes.split(b"\0") if note]
