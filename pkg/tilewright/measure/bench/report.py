"""A benchmark's results as lines of text, and as a Markdown table and a plot to paste into an issue."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from tilewright import files
from tilewright.measure import plot
from tilewright.measure.bench.results import OURS, Comparison, Results

GOAL_MEAN, GOAL_WORST = 1.0, 0.9
FIGURES = ("PDL us", "ours us", "TFLOP/s", "GB/s", "of roof", "peer us", "speed")
HEADING = f"{''.join(f'{name:>9}' for name in FIGURES)}  {'fastest peer':<18}row"
METHOD = (
    "Times are medians for one call in a CUDA graph. A peer's launches do not overlap, so the rates and the "
    'speed use our time without PDL ("ours us"); "PDL us" is our time with it. A speed above 1 means that '
    "Tilewright is faster. The roofline is modelled from the vendor's peaks."
)


def _figures(row: Comparison) -> list[str]:
    """In the order of FIGURES, or none for a row that has no time."""
    if not (ours := row.microseconds):
        return []
    overlapped, peer = row.median_us.get(OURS), row.fastest_peer
    return [
        f"{overlapped:.1f}" if overlapped else "-",
        f"{ours:.1f}",
        f"{row.flops / ours / 1e6:.1f}",
        f"{row.nbytes / ours / 1e3:.0f}",
        f"{row.share_of_roofline:.0%}",
        *((f"{row.median_us[peer]:.1f}", f"{row.speed:.2f}x") if peer else "--"),
    ]


def _verdict(row: Comparison) -> str:
    """Of a row that has no time."""
    if row.failure:
        return f"FAILED: {row.failure}"
    return "right" if row.checked else f"skipped: {row.declined[OURS]}"


def line(row: Comparison) -> str:
    if figures := _figures(row):
        return f"{''.join(f'{one:>9}' for one in figures)}  {row.fastest_peer or 'none':<18}{row.title}"
    return f"{row.title}: {_verdict(row)}"


def _conclusions(results: Results) -> Iterator[str]:
    passed, failed = sum(row.checked for row in results.rows), sum(bool(row.failure) for row in results.rows)
    yield f"{len(results.rows)} of {results.planned} rows on {results.gpu}: {passed} right, {failed} failed"
    for op, ratio in results.ratios().items():
        met = ratio["geometric_mean"] >= GOAL_MEAN and ratio["worst"] >= GOAL_WORST
        yield (
            f"{op}: {ratio['geometric_mean']:.3f}x the fastest peer's speed (geometric mean of "
            f"{ratio['rows']} rows), {ratio['worst']:.2f}x at worst ({ratio['worst_row']}); "
            f"{'meets' if met else 'misses'} the goal of {GOAL_MEAN}x and {GOAL_WORST}x"
        )


def _absences(results: Results) -> Iterator[tuple[str, str]]:
    """Who left out how many rows, and why."""
    declined = Counter((name, why) for row in results.rows for name, why in row.declined.items())
    for (name, why), count in sorted(declined.items()):
        yield f"{name} left out {count} row(s)", why


def summary(results: Results) -> list[str]:
    absences = (f"{who}: {why}" for who, why in _absences(results))
    return [*_conclusions(results), *absences, results.remark or METHOD]


def _printable(text: str) -> str:
    return "".join(letter if letter.isprintable() else " " for letter in text)


def _code(text: str) -> str:
    """As a code span, in which GitHub makes no markup, mention or link of anything."""
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    padding = " " if len(fence) > 1 else ""
    return f"{fence}{padding}{_printable(text)}{padding}{fence}" if text else ""


def _table_row(cells: Iterable[str]) -> str:
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"


def markdown(results: Results) -> str:
    columns = FIGURES if any(row.microseconds for row in results.rows) else ()
    table = [
        _table_row(["name", "row", *columns, "fastest peer" if columns else "result"]),
        _table_row(["---", "---", *["---:"] * len(columns), "---"]),
    ]
    for row in results.rows:
        figures = _figures(row)
        last = (row.fastest_peer or "none") if figures else _code(_verdict(row))
        table.append(_table_row([_code(row.name), _code(row.title), *(figures or "-" * len(columns)), last]))
    paragraphs = [
        f"### Tilewright on {results.gpu}",
        ", ".join(f"{name} {_code(value)}" for name, value in results.setup.items()),
        "\n".join(f"- {conclusion}" for conclusion in _conclusions(results)),
        "\n".join(table),
        results.remark or METHOD,
        "\n".join(f"- {who}: {_code(why)}" for who, why in _absences(results)),
    ]
    return "\n\n".join(filter(None, paragraphs)) + "\n"


def chart(results: Results) -> str | None:
    """Of our speed over the fastest peer's; where no peer ran, of our share of the roofline."""

    def bar(row: Comparison, ratio: float, note: str) -> plot.Bar:
        return plot.Bar(_printable(row.name or row.title), ratio, note, row.op, row.title)

    title = "Tilewright's speed over the fastest peer's"
    bars = [bar(row, row.speed, f"{row.speed:.2f}x {row.fastest_peer}") for row in results.rows if row.speed]
    if not bars:
        title = "Tilewright's share of the modelled roofline"
        bars = [bar(row, share, f"{share:.0%}") for row in results.rows if (share := row.share_of_roofline)]
    setup = ", ".join(f"{name} {value}" for name, value in results.setup.items())
    return plot.bars(bars, f"{title}, without PDL, on {results.gpu}", _printable(setup)) if bars else None


def save(results: Results, folder: Path) -> None:
    files.write_file(folder / "bench.md", markdown(results))
    if picture := chart(results):
        files.write_file(folder / "bench.svg", picture)
    else:
        (folder / "bench.svg").unlink(missing_ok=True)
