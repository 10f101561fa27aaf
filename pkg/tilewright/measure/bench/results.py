"""What a benchmark found, as a table, JSON and a plot."""

from __future__ import annotations

import dataclasses
import json
import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tilewright import files
from tilewright.core.call import Call
from tilewright.dtypes import FLOAT32
from tilewright.hardware import Gpu
from tilewright.measure import plot
from tilewright.measure.workload import Entry

OURS = "Tilewright"
GOAL_MEAN, GOAL_WORST = 1.0, 0.9
HEADING = f"{'row':<72}{'ours us':>10}{'peer us':>10}{'speed':>8}{'of roof':>9}  fastest peer"


def roofline_microseconds(call: Call, gpu: Gpu) -> float:
    """Modelled, from the vendor's peaks. Tensor cores do twice as much with elements of half the size."""
    dtype = next(layout.dtype for layout in call.operands if layout)
    rate = gpu.tensor_flops * 2 / dtype.size
    if dtype is FLOAT32 and call.options.get("precision") != "tf32":
        rate = gpu.sms * gpu.fma_flops_per_clock * gpu.clock
    return 1e6 * sum(max(one.flops / rate, one.nbytes / gpu.dram_bandwidth) for one in call.lower().problems)


@dataclass(frozen=True)
class Comparison:
    name: str
    op: str
    row: str
    kernels: Sequence[str] = ()
    roofline_us: float | None = None
    median_us: dict[str, float] = field(default_factory=dict)  # by library
    spread_us: dict[str, float] = field(default_factory=dict)
    declined: dict[str, str] = field(default_factory=dict)
    failure: str | None = None

    @classmethod
    def of(cls, entry: Entry, **findings: Any) -> Comparison:
        return cls(entry.name, entry.op, str(entry.row), **findings)

    @property
    def fastest_peer(self) -> str | None:
        return min(sorted(self.median_us.keys() - {OURS}), key=self.median_us.__getitem__, default=None)

    @property
    def speed(self) -> float | None:
        """Over the fastest peer's: above 1, we are faster."""
        return self.median_us[self.fastest_peer] / self.median_us[OURS] if self.fastest_peer else None

    def __str__(self) -> str:
        start = f"{f'{self.op} {self.row}':<72}"
        if self.roofline_us is None:
            return start + (f"FAILED: {self.failure}" if self.failure else f"skipped: {self.declined[OURS]}")
        ours, peer = self.median_us[OURS], self.fastest_peer
        versus = f"{self.median_us[peer]:10.1f}{self.speed:7.2f}x" if peer else f"{'-':>10}{'-':>8}"
        return f"{start}{ours:10.1f}{versus}{self.roofline_us / ours:9.0%}  {peer or 'none'}"


@dataclass
class Results:
    gpu: str
    planned: int
    rows: list[Comparison] = field(default_factory=list)

    def _compared(self) -> dict[str, list[tuple[float, Comparison]]]:
        by_op: dict[str, list[tuple[float, Comparison]]] = {}
        for row in self.rows:
            if row.speed:
                by_op.setdefault(row.op, []).append((row.speed, row))
        return dict(sorted(by_op.items()))

    def ratios(self) -> dict[str, dict[str, Any]]:
        found = {}
        for op, compared in self._compared().items():
            worst, row = min(compared, key=lambda pair: pair[0])
            mean = statistics.geometric_mean(speed for speed, _ in compared)
            found[op] = {"rows": len(compared), "geometric_mean": mean, "worst": worst, "worst_row": row.row}
        return found

    def conclusions(self) -> Iterator[str]:
        yield f"{len(self.rows)} of {self.planned} rows on {self.gpu}; the roofline is modelled"
        for op, ratio in self.ratios().items():
            met = ratio["geometric_mean"] >= GOAL_MEAN and ratio["worst"] >= GOAL_WORST
            yield (
                f"{op}: {ratio['geometric_mean']:.3f}x the fastest peer's speed (geometric mean of "
                f"{ratio['rows']} rows), {ratio['worst']:.2f}x at worst ({ratio['worst_row']}); "
                f"{'meets' if met else 'misses'} the goal of {GOAL_MEAN}x and {GOAL_WORST}x"
            )
        declined = Counter((name, why) for row in self.rows for name, why in row.declined.items())
        for (name, why), count in declined.most_common():
            yield f"{name} left out {count} row(s): {why}"

    def save(self, folder: Path) -> None:
        rows = [{**dataclasses.asdict(row), "speed": row.speed} for row in self.rows]
        document = {"gpu": self.gpu, "planned": self.planned, "ratios": self.ratios(), "rows": rows}
        files.write_file(folder / "bench.json", json.dumps(document, indent=1) + "\n")
        table = [HEADING, *map(str, self.rows), "", *self.conclusions()]
        files.write_file(folder / "bench.txt", "\n".join(table) + "\n")
        series = {
            op: [
                plot.Point(row.median_us[OURS], speed, f"{row.row}: {speed:.2f}x") for speed, row in compared
            ]
            for op, compared in self._compared().items()
        }
        if series:
            across = plot.Axis(f"our microseconds on {self.gpu}", logarithmic=True)
            files.write_file(
                folder / "bench.svg", plot.chart(series, across, plot.Axis("speed over the fastest peer"))
            )
        else:
            (folder / "bench.svg").unlink(missing_ok=True)
