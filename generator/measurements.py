"""Timings taken on real GPUs: one sorted text file for each kind of GPU. docs/tuning.md gives the format."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from generator import ROOT, BuildError, files

DEFAULT = ROOT / "generator/measurements"
FORMAT = 1
SOURCE_DIGITS = 12
_MAGIC = "# tilewright measurements, format "
_COLUMNS = "problem\tvariant\tsource\tmedian_us\tspread_us\toutcome"


class Key(NamedTuple):
    problem: str
    variant: str
    source: str  # the start of the kernel's source hash, so an edited template's timings stop counting


class Result(NamedTuple):
    median_us: float = math.inf
    spread_us: float = math.inf  # the interquartile range
    outcome: str = "ok"  # or why the candidate was dropped

    @property
    def ok(self) -> bool:
        return self.outcome == "ok"


@dataclass
class Measurements:
    gpu: str  # its identity: product name and SM count
    capability: tuple[int, int]
    results: dict[Key, Result] = field(default_factory=dict)

    @property
    def file_name(self) -> str:
        return re.sub(r"[^a-z0-9]+", "-", self.gpu.lower()).strip("-") + ".tsv"

    def add(self, key: Key, result: Result) -> None:
        """In whatever order files are merged: a failure stands, and otherwise the steadier timing does."""
        rivals = [result, self.results[key]] if key in self.results else [result]
        self.results[key] = min(rivals, key=lambda one: (one.ok, one.spread_us, one.median_us, one.outcome))

    def save(self, folder: Path) -> None:
        lines = [
            f"{_MAGIC}{FORMAT}",
            f"# gpu: {self.gpu}",
            f"# compute capability: {self.capability[0]}.{self.capability[1]}",
            _COLUMNS,
        ]
        for key, result in sorted(self.results.items()):
            times = [f"{value:.3f}" if result.ok else "-" for value in (result.median_us, result.spread_us)]
            lines.append("\t".join([*key, *times, " ".join(result.outcome.split())]))
        files.write_file(folder / self.file_name, "\n".join(lines) + "\n")


def load(folders: Iterable[Path]) -> dict[str, Measurements]:
    """Every file in these folders, merged by GPU whatever it is called."""
    merged: dict[str, Measurements] = {}
    for path in sorted(path for folder in folders for path in folder.glob("*.tsv")):
        found = load_file(path)
        known = merged.setdefault(found.gpu, Measurements(found.gpu, found.capability))
        for key, result in found.results.items():
            known.add(key, result)
    return merged


def load_file(path: Path) -> Measurements:
    lines = path.read_text(encoding="utf-8-sig", errors="replace").splitlines()
    if not lines or not lines[0].startswith(_MAGIC):
        raise BuildError(f"{path}:1: this is not a file of measurements")
    if lines[0] != f"{_MAGIC}{FORMAT}":
        raise BuildError(f"{path}:1: format {lines[0][len(_MAGIC) :]} needs a newer Tilewright")
    header = re.fullmatch(r"# gpu: (.+)\n# compute capability: (\d+)\.(\d+)", "\n".join(lines[1:3]))
    if not header:
        raise BuildError(f"{path}:2: the GPU and its compute capability must follow the first line")

    measurements = Measurements(header[1], (int(header[2]), int(header[3])))
    for number, line in enumerate(lines[3:], start=4):
        if line.strip() and line != _COLUMNS:
            try:
                measurements.add(*_parse(line))
            except ValueError as error:
                raise BuildError(f"{path}:{number}: {error}") from None
    return measurements


def _parse(line: str) -> tuple[Key, Result]:
    cells = line.split("\t")
    if len(cells) != _COLUMNS.count("\t") + 1:
        raise ValueError(f"a line needs the tab-separated columns {', '.join(_COLUMNS.split())}")
    problem, variant, source, median, spread, outcome = cells
    result = Result(float(median), float(spread)) if outcome == "ok" else Result(outcome=outcome)
    if result.ok and not (0 < result.median_us < math.inf and 0 <= result.spread_us < math.inf):
        raise ValueError(f"{median} us with a spread of {spread} is not a time")
    return Key(problem, variant, source), result
