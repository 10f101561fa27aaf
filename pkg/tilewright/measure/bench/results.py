"""What a benchmark found, and the JSON file from which another run resumes."""

from __future__ import annotations

import dataclasses
import json
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tilewright import files
from tilewright.core.call import Call
from tilewright.dtypes import FLOAT32
from tilewright.errors import Error
from tilewright.hardware import Gpu

# Our times as a program gets them, and with each launch waiting for the one before, as a peer's does.
OURS, OURS_WITHOUT_PDL = "Tilewright", "Tilewright without PDL"
# A peer of each row that has quantised weights: our kernel on their values.
OURS_IN_16_BITS = "Tilewright 16-bit"
FILE_NAME = "bench.json"


def roofline_microseconds(call: Call, gpu: Gpu) -> float:
    """Modelled, from the vendor's peaks. Tensor cores do twice as much with elements of half the size."""
    dtype = next(layout.dtype for layout in call.operands if layout)
    rate = gpu.tensor_flops * 2 / dtype.size
    if call.options.get("precision") == "fp8" and gpu.capability >= (8, 9):
        rate *= 2
    if dtype is FLOAT32 and call.options.get("precision") != "tf32":
        rate = gpu.sms * gpu.fma_flops_per_clock * gpu.clock
    return 1e6 * sum(max(one.flops / rate, one.nbytes / gpu.dram_bandwidth) for one in call.lower().problems)


@dataclass(frozen=True)
class Comparison:
    """One row. Until it has run, it holds only what planning can tell."""

    name: str
    op: str
    row: str
    gpu: str = ""
    variant: str = ""  # if one was named, in place of the loader's choice
    kernels: Sequence[str] = ()
    code: str = ""  # a hash of their machine code and launches, and of the versions and the effort
    flops: float = 0
    nbytes: float = 0
    roofline_us: float | None = None
    checked: bool = False
    median_us: dict[str, float] = field(default_factory=dict)  # by library
    spread_us: dict[str, float] = field(default_factory=dict)
    declined: dict[str, str] = field(default_factory=dict)  # why a library has no time
    failure: str | None = None  # of ours

    @property
    def key(self) -> tuple[str, ...]:
        """A saved result stands for a row only if all of this agrees."""
        return self.gpu, self.op, self.row, self.variant, self.code

    @property
    def title(self) -> str:
        return f"{self.op} {self.row}" + (f" on {self.variant}" if self.variant else "")

    @property
    def group(self) -> str:
        """Of the rows that share a mean. Quantised ones would flatter the rest, since a peer has 16 bits."""
        return self.op + ", quantised" * (" weights=" in self.row)

    @property
    def fastest_peer(self) -> str | None:
        peers = self.median_us.keys() - {OURS, OURS_WITHOUT_PDL}
        return min(sorted(peers), key=self.median_us.__getitem__, default=None)

    @property
    def microseconds(self) -> float | None:
        """Ours without PDL, from which every ratio and rate is taken."""
        return self.median_us.get(OURS_WITHOUT_PDL)

    @property
    def speed(self) -> float | None:
        """Over the fastest peer's: above 1, we are faster."""
        peer, ours = self.fastest_peer, self.microseconds
        return self.median_us[peer] / ours if peer and ours else None

    @property
    def share_of_roofline(self) -> float | None:
        return self.roofline_us / self.microseconds if self.roofline_us and self.microseconds else None


@dataclass
class Results:
    gpu: str
    planned: int
    setup: dict[str, str] = field(default_factory=dict)  # versions and settings
    remark: str = ""  # why there are no times, if there are none
    rows: list[Comparison] = field(default_factory=list)
    earlier: list[Comparison] = field(default_factory=list)  # of other rows, code or GPUs

    def ratios(self) -> dict[str, dict[str, Any]]:
        found = {}
        for op in sorted({row.group for row in self.rows if row.speed}):
            speeds = [(row.speed, row.row) for row in self.rows if row.group == op and row.speed]
            worst, worst_row = min(speeds)
            mean = statistics.geometric_mean(speed for speed, _ in speeds)
            found[op] = {"rows": len(speeds), "geometric_mean": mean, "worst": worst, "worst_row": worst_row}
        return found

    def save(self, folder: Path) -> None:
        document = dataclasses.asdict(self) | {"ratios": self.ratios()}
        for saved, row in zip(document["rows"], self.rows, strict=True):
            saved["speed"] = row.speed
        files.write_file(folder / FILE_NAME, json.dumps(document, indent=1) + "\n")


def saved_in(folder: Path) -> list[Comparison]:
    """All that earlier runs left there, oldest first."""
    path = folder / FILE_NAME
    if not path.exists():
        return []
    try:
        document = json.loads(path.read_text(encoding="utf-8-sig"))
        return [
            Comparison(**{"gpu": document["gpu"]} | {name: row[name] for name in row.keys() - {"speed"}})
            for row in (*document.get("earlier", ()), *document["rows"])
        ]
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise Error(
            f"{path} cannot be read as a benchmark's results ({error!r}): move it, or name another folder"
        ) from None
