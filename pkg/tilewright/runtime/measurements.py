"""Timings taken on real GPUs: a sorted text file for each kind of GPU. See docs/guide/measuring.md."""

from __future__ import annotations

import csv
import hashlib
import itertools
import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from tilewright import files, spreadsheets
from tilewright.errors import Error
from tilewright.hardware import Gpu
from tilewright.runtime.library import Variant

FORMAT = 2
CODE_DIGITS = 12
# Format 1 knew a kernel by its source. Such a hash is kept behind this mark, and matches only that source.
BY_SOURCE = "source:"
_MAGIC = "# tilewright measurements, format "
_COLUMNS = {
    1: ("problem", "variant", "source", "median_us", "spread_us", "outcome"),
    2: ("problem", "variant", "code", "median_us", "spread_us", "mended_by", "outcome"),
}
_NOTHING = "-"
_TIME = re.compile(r"\d{1,12}(\.\d+)?")
_HASH = re.compile(f"[0-9a-f]{{{CODE_DIGITS}}}")


def code_of(machine_codes: Iterable[str]) -> str:
    """From the hashes of a variant and of its auxiliaries, whose time is part of its own."""
    return hashlib.sha256(" ".join(sorted(set(machine_codes))).encode()).hexdigest()[:CODE_DIGITS]


def source_of(source_digests: Iterable[str]) -> str:
    """What stands for the code in a line that was taken in format 1."""
    return BY_SOURCE + code_of(source_digests)


def codes_of(variant: Variant) -> tuple[str, str]:
    """What a compiled variant goes by: its code, and its source for the lines of format 1."""
    kernel = variant.kernel
    variants = variant.library.variants(kernel.arch)
    builds = [variants[one.name].build for one in (kernel, *kernel.auxiliaries)]
    return code_of(build.machine_code for build in builds), source_of(build.source for build in builds)


class Key(NamedTuple):
    problem: str
    variant: str
    code: str  # of the machine code that ran, so a timing outlives any edit that changes no instruction


class Result(NamedTuple):
    median_us: float = math.inf
    spread_us: float = math.inf  # the interquartile range
    outcome: str = "ok"  # or why the candidate was dropped
    mended_by: str = ""  # of a failure: the code that has since passed on the same problem

    @property
    def ok(self) -> bool:
        return self.outcome == "ok"


@dataclass
class Measurements:
    gpu: str  # its identity: product name and SM count
    capability: tuple[int, int]
    results: dict[Key, Result] = field(default_factory=dict)
    comments: list[str] = field(default_factory=list, compare=False)

    @property
    def file_name(self) -> str:
        return re.sub(r"[^a-z0-9]+", "-", self.gpu.lower()).strip("-") + ".tsv"

    def timing(self, problem: str, variant: str, codes: Iterable[str]) -> Result | None:
        """`codes` are what the variant goes by today: its code, and its source for the lines of format 1."""
        found = (self.results.get(Key(problem, variant, code)) for code in codes)
        return next((result for result in found if result and result.ok), None)

    def failures(self) -> dict[Key, Result]:
        return {key: result for key, result in sorted(self.results.items()) if not result.ok}

    def record(self, key: Key, result: Result) -> None:
        """The outcome of a new run. A pass mends what other code of the variant did on that problem."""
        self.results[key] = result
        for failed, failure in self.failures().items():
            if result.ok and (failed.problem, failed.variant) == (key.problem, key.variant):
                self.results[failed] = failure._replace(mended_by=failure.mended_by or key.code)

    def merge(self, key: Key, result: Result) -> None:
        """In whatever order files are read: a failure and its mending stay, or else the steadier timing."""
        rivals = [result, self.results[key]] if key in self.results else [result]
        self.results[key] = min(rivals, key=lambda one: (one.ok, not one.mended_by, one.spread_us, one))

    def save(self, folder: Path, file_name: str = "") -> None:
        lines = [
            f"{_MAGIC}{FORMAT}",
            f"# gpu: {self.gpu}",
            f"# compute capability: {self.capability[0]}.{self.capability[1]}",
            *self.comments,
            "\t".join(_COLUMNS[FORMAT]),
        ]
        for key, result in sorted(self.results.items()):
            times = [f"{us:.3f}" if result.ok else _NOTHING for us in (result.median_us, result.spread_us)]
            lines.append(
                "\t".join([*key, *times, result.mended_by or _NOTHING, " ".join(result.outcome.split())])
            )
        files.write_file(folder / (file_name or self.file_name), "\n".join(lines) + "\n")


def load(folders: Iterable[Path]) -> dict[str, Measurements]:
    """Every file in these folders, merged by GPU whatever it is called."""
    merged: dict[str, Measurements] = {}
    for path in sorted(path for folder in folders for path in folder.glob("*.tsv")):
        found = load_file(path)
        known = merged.setdefault(found.gpu, Measurements(found.gpu, found.capability))
        for key, result in found.results.items():
            known.merge(key, result)
    return merged


def load_gpu(folders: Iterable[Path], gpu: Gpu) -> Measurements:
    return load(folders).get(gpu.identity) or Measurements(gpu.identity, gpu.capability)


def load_file(path: Path) -> Measurements:
    lines = _lines(path)
    number, cells = next(lines, (1, [""]))
    if not (first := re.fullmatch(rf"{_MAGIC}(\d{{1,6}})", ", ".join(cells))):
        raise Error(f"{path}:{number}: this is not a file of measurements, which begins `{_MAGIC}{FORMAT}`")
    if not (columns := _COLUMNS.get(int(first[1]))):
        raise Error(f"{path}:{number}: format {first[1]} needs a newer Tilewright")
    following = "\n".join(", ".join(cells) for _, cells in itertools.islice(lines, 2))
    if not (header := re.fullmatch(r"# gpu: (.+)\n# compute capability: (\d\d?)\.(\d)", following)):
        raise Error(f"{path}:{number + 1}: the GPU and its compute capability must follow the first line")

    measurements, order = Measurements(header[1], (int(header[2]), int(header[3]))), list(columns)
    needs = f"a line needs the tab-separated columns {', '.join(columns)}"
    for number, cells in lines:
        try:
            if (text := ", ".join(cells)).startswith(("# gpu:", _MAGIC)):
                raise ValueError("a second file begins here; keep each apart, and they merge")
            if text.startswith("#"):
                measurements.comments.append(text)
            elif "variant" in (names := spreadsheets.column_names(cells)):
                if sorted(order := names) != sorted(columns):
                    # Saving would lose a column of the user's own.
                    odd = ", ".join(sorted(set(names) ^ set(columns))) or "a repeated one"
                    raise ValueError(
                        f"{needs}, and this heading differs in {odd}; a note is a line that begins #"
                    )
            elif len(cells) != len(order):
                raise ValueError(f"{needs}, and this one has {len(cells)}")
            else:
                measurements.merge(*_parse(dict(zip(order, cells, strict=True))))
        except ValueError as error:
            raise Error(f"{path}:{number}: {error}") from None
    return measurements


def _lines(path: Path) -> Iterator[tuple[int, list[str]]]:
    """The number and the cells of each that is not blank. A spreadsheet may have changed the delimiter."""
    text = spreadsheets.read_text(path, "a file of measurements")
    heading = re.search(rf'(?i)\bmedian_us"? *([{spreadsheets.DELIMITERS}])', text)
    delimiter = heading[1] if heading else "\t"
    for number, line in enumerate(text.split("\n"), start=1):
        try:
            cells = spreadsheets.tidy(next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)))
        except csv.Error as error:
            raise Error(f"{path}:{number}: {error}") from None
        # Spreadsheets pad short lines. No cell of ours is ever empty, so a line that lacks one is too short.
        if any(cells) and not line.startswith("sep="):
            yield number, list(filter(None, cells))


def _parse(row: dict[str, str]) -> tuple[Key, Result]:
    hash_column = "source" if "source" in row else "code"
    if "source" in row:
        row |= {"code": BY_SOURCE + row["source"], "mended_by": _NOTHING}
    problem, variant, code, median, spread, mended_by, outcome = (row[name] for name in _COLUMNS[FORMAT])
    # A mangled name would match no variant, and its failure would go unnoticed.
    if not (variant.isascii() and variant.isidentifier()):
        raise ValueError(f"variant is {variant!r}; it must be a kernel's name")
    if not _HASH.fullmatch(digits := code.removeprefix(BY_SOURCE)):
        raise ValueError(
            f"{hash_column} is {digits!r}; it must be {CODE_DIGITS} hexadecimal digits, kept as text"
        )
    if mended_by != _NOTHING and (outcome == "ok" or not _HASH.fullmatch(mended_by)):
        raise ValueError(f"mended_by is {mended_by!r}; it must be a dash, or after a failure a code")
    key = Key(problem, variant, code)
    if outcome != "ok":
        # A slip of the hand must not condemn a variant.
        if (median, spread) != (_NOTHING, _NOTHING):
            raise ValueError(f"outcome is {outcome!r}; it must be ok after times, or a reason after dashes")
        return key, Result(outcome=outcome, mended_by=mended_by.strip(_NOTHING))
    if not (_TIME.fullmatch(median) and _TIME.fullmatch(spread) and float(median)):
        raise ValueError(f"{median} us with a spread of {spread} is not a time, such as 12.500")
    return key, Result(float(median), float(spread))
