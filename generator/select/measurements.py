"""Timings taken on real GPUs: one sorted text file for each kind of GPU. docs/tuning.md gives the format."""

from __future__ import annotations

import hashlib
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from generator import ROOT, BuildError, files
from tilewright.hardware import Gpu

DEFAULT = ROOT / "generator/measurements"
FORMAT = 1
SOURCE_DIGITS = 12
_MAGIC = "# tilewright measurements, format "
_COLUMNS = "problem\tvariant\tsource\tmedian_us\tspread_us\toutcome"
_TIME = re.compile(r"\d{1,12}(\.\d+)?")
_SOURCE = re.compile(f"[0-9a-f]{{{SOURCE_DIGITS}}}")


def source_of(digests: Iterable[str]) -> str:
    """From the source digests of a variant and of its auxiliaries, whose time is part of its own."""
    return hashlib.sha256(" ".join(sorted(set(digests))).encode()).hexdigest()[:SOURCE_DIGITS]


class Key(NamedTuple):
    problem: str
    variant: str
    source: str  # a hash of the kernel's source, so an edited template's timings stop counting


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


def load_gpu(folders: Iterable[Path], gpu: Gpu) -> Measurements:
    return load(folders).get(gpu.identity) or Measurements(gpu.identity, gpu.capability)


def load_file(path: Path) -> Measurements:
    try:
        lines = path.read_text(encoding="utf-8-sig", errors="replace").splitlines()
    except OSError as error:
        raise BuildError(f"{path}: {error.strerror}") from None
    if not lines or not lines[0].startswith(_MAGIC):
        raise BuildError(f"{path}:1: this is not a file of measurements")
    if lines[0] != f"{_MAGIC}{FORMAT}":
        raise BuildError(f"{path}:1: format {lines[0][len(_MAGIC) :]} needs a newer Tilewright")
    header = re.fullmatch(r"# gpu: (.+)\n# compute capability: (\d+)\.(\d+)", "\n".join(lines[1:3]))
    if not header:
        raise BuildError(f"{path}:2: the GPU and its compute capability must follow the first line")

    measurements = Measurements(header[1], (int(header[2]), int(header[3])))
    for number, line in enumerate(lines[3:], start=4):
        if line.startswith(("# gpu:", _MAGIC)):
            raise BuildError(f"{path}:{number}: a second file begins here; keep each apart, and they merge")
        if line.strip() and line != _COLUMNS and not line.startswith("#"):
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
    if not _SOURCE.fullmatch(source):
        raise ValueError(f"source is {source!r}; it must be {SOURCE_DIGITS} hexadecimal digits")
    key = Key(problem, variant, source)
    if outcome != "ok":
        # A slip of the hand must not condemn a variant.
        if (median, spread) != ("-", "-") or not outcome:
            raise ValueError(f"outcome is {outcome!r}; it must be ok after times, or a reason after dashes")
        return key, Result(outcome=outcome)
    if not (_TIME.fullmatch(median) and _TIME.fullmatch(spread) and float(median)):
        raise ValueError(f"{median} us with a spread of {spread} is not a time")
    return key, Result(float(median), float(spread))
