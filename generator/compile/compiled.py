"""A kernel's folder in the cache."""

from __future__ import annotations

import functools
import hashlib
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from generator.compile import compaction, elf, sass, seals
from generator.compile.toolchain import CUBIN, PTX
from tilewright import files
from tilewright.core.kernel import Kernel

LOG, SASS = "ptxas.log", "kernel.sass"


@dataclass(frozen=True)
class Compiled:
    """A folder with the source, its headers, the PTX, ptxas's log and the cubin."""

    kernel: Kernel[Any]
    folder: Path
    source_digest: str

    @property
    def cubin(self) -> Path:
        """The one that ships. It differs from kernel.cubin only in the PTX that it carries."""
        return self.folder / f"compact-{version_of(compaction)}.cubin"

    @property
    def machine_code(self) -> str:
        return elf.machine_code(self.cubin.read_bytes())

    @property
    def ptx(self) -> str:
        return (self.folder / PTX).read_text()

    @property
    def log(self) -> str:
        return (self.folder / LOG).read_text()

    @property
    def disassembly(self) -> str:
        """Made when first read, since nvdisasm takes a quarter of a kernel's build."""
        if not seals.intact(self.folder / SASS):
            files.write_file(self.folder / SASS, sass.disassemble(self.folder / CUBIN))
            seals.seal(self.folder / SASS)
        return (self.folder / SASS).read_text()

    @property
    def code(self) -> list[sass.Instruction]:
        return sass.parse(self.disassembly)

    @property
    def registers(self) -> int:
        return int(re.findall(r"Used (\d+) registers", self.log)[0])


@functools.cache
def version_of(*modules: Any) -> str:
    """For the name of a file that these modules make, so that an edit of theirs has it made again."""
    return hashlib.sha256(b"".join(Path(module.__file__).read_bytes() for module in modules)).hexdigest()[:12]
