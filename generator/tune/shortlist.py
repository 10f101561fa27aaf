"""The shortlist on disk: a library of cubins, with a list of rows beside it."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from generator import BUILD
from generator.inputs import own_kernels
from tilewright import files
from tilewright.errors import UnsupportedError
from tilewright.hardware import Gpu
from tilewright.measure.tuning.shortlist import Contest, Shortlist
from tilewright.runtime.library import Library

DEFAULT = BUILD / "shortlist"
ROWS = "rows.json"


def save_contests(folder: Path, by_arch: Mapping[str, Sequence[Contest]]) -> None:
    files.write_file(folder / ROWS, json.dumps(by_arch, indent=1) + "\n")


@dataclass(frozen=True)
class Saved:
    """Opens the folder that `make shortlist` wrote, in whichever process calls it."""

    folder: Path

    def __call__(self, gpu: Gpu) -> Shortlist:
        if not (self.folder / ROWS).exists():
            raise UnsupportedError(f"there is no shortlist in {self.folder}: run `make shortlist`")
        own_kernels.adopt_those_beside(self.folder)
        library = Library(self.folder)
        if not any(arch.runs_on(gpu.capability) for arch in library.archs):
            raise UnsupportedError(
                f"the shortlist is for {', '.join(map(str, library.archs))}, which {gpu.product} does not "
                "run: run `make shortlist` here, or with this GPU's ARCHS"
            )
        rows = json.loads((self.folder / ROWS).read_text(encoding="utf-8"))[library.arch_for(gpu).name]
        return Shortlist(library, gpu, [Contest(*row) for row in rows])
