"""What `make generate` prints, and the report opens with: a screenful, and all that needs attention."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from generator.select.shipping import Shipment
from tilewright.measure.workload import Entry

MOST_SHOWN = 5
LEGEND = (
    "Kernels that ship. In brackets: the workload's time over that of the best variants in the whole space,\n"
    "as a geometric mean. It is modelled, except on measured rows."
)


class Concern(NamedTuple):
    """A warning, and the things that it is about."""

    text: str
    items: Sequence[str] = ()


def table(shipments: Sequence[Shipment]) -> list[list[str]]:
    """A column for each architecture. The first row and the first column are headings."""
    ops = dict.fromkeys(op for shipment in shipments for op in shipment.selections)
    return [
        ["", *(shipment.arch.name for shipment in shipments)],
        ["tuned for", *(shipment.gpu.name for shipment in shipments)],
        *([op, *(_cell(shipment, op) for shipment in shipments)] for op in ops),
        ["all kernels", *(str(len(shipment.kernels)) for shipment in shipments)],
        ["workload rows", *(str(len(shipment.picks)) for shipment in shipments)],
        ["measured rows", *(str(sum(pick.measured for pick in shipment.picks)) for shipment in shipments)],
    ]


def _cell(shipment: Shipment, op: str) -> str:
    count = Counter(kernel.op for kernel in shipment.kernels)[op]
    steps = shipment.selections[op].steps if op in shipment.selections else []
    distance = steps[-1].distance if steps else None
    return f"{count} ({distance.mean:.3f}x)" if distance else str(count)


def concerns(shipments: Sequence[Shipment]) -> Iterator[Concern]:
    if failures := [f"{name}: {why}" for one in shipments for name, why in sorted(one.failures.items())]:
        yield Concern(f"dropped {len(failures)} variant(s) that failed on a GPU", failures)
    yield from map(Concern, dict.fromkeys(warning for one in shipments for warning in one.warnings))
    yield from _skipped(shipments)


def _skipped(shipments: Sequence[Shipment]) -> Iterable[Concern]:
    archs: dict[tuple[str, Entry], list[str]] = defaultdict(list)
    for shipment in shipments:
        for entry, reason in shipment.skipped:
            archs[reason, entry].append(shipment.arch.name)
    by_reason: dict[str, list[str]] = defaultdict(list)
    for (reason, entry), names in archs.items():
        where = "" if len(names) == len(shipments) else f"on {', '.join(names)}, "
        by_reason[where + reason].append(f"{entry.place}: {entry}")
    return (Concern(f"skipped {len(rows)} row(s): {reason}", rows) for reason, rows in by_reason.items())


def summarise(shipments: Sequence[Shipment]) -> Iterator[str]:
    rows = table(shipments)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    yield from ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
    yield LEGEND
    for text, items in concerns(shipments):
        yield f"warning: {text}"
        yield from (f"  {item}" for item in items[:MOST_SHOWN])
        if len(items) > MOST_SHOWN:
            yield f"  and {len(items) - MOST_SHOWN} more, which the report lists"
