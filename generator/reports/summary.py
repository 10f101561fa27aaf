"""What `make generate` prints: what was kept and why, and what was skipped."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator

from generator.inputs.workload import Entry
from generator.select.shipping import Shipment

MOST_SKIPPED_SHOWN = 12


def summarise(shipment: Shipment) -> Iterator[str]:
    rows_won = Counter(pick.kernel for pick in shipment.picks)
    example = {pick.kernel: pick.entry for pick in reversed(shipment.picks)}
    for op, selection in shipment.selections.items():
        yield ""
        yield f"{op} on {shipment.arch}: kept {len(selection.steps)} of {selection.candidates} candidates"
        yield f"  {'variant':<56}{'why':<26}{'mean':>7}{'worst':>8}{'rows':>6}  such as"
        for step in selection.steps:
            name = step.group[0].name + (f" +{len(step.group) - 1}" if len(step.group) > 1 else "")
            rows = sum(rows_won[kernel] for kernel in step.group)
            entry = next((example[kernel] for kernel in step.group if kernel in example), "")
            yield f"  {name:<56}{step.reason:<26}{step.mean:7.3f}{step.worst:8.2f}{rows:6}  {entry}"
    yield from (f"  {note}" for note in (*shipment.notes, *shipment.warnings))


def legend() -> str:
    return (
        "mean, worst: the workload's time over the best in the whole space, with the variants so far; "
        "modelled, where there are no measurements.\n+1: its twin in the other 16-bit type ships too."
    )


def list_skipped(shipments: list[Shipment]) -> Iterator[str]:
    archs: dict[tuple[str, Entry], list[str]] = defaultdict(list)
    for shipment in shipments:
        for entry, reason in shipment.skipped:
            archs[reason, entry].append(shipment.arch.name)
    by_reason: dict[str, list[Entry]] = defaultdict(list)
    for (reason, entry), names in archs.items():
        by_reason[reason if len(names) == len(shipments) else f"on {', '.join(names)}, {reason}"].append(
            entry
        )

    for reason, entries in by_reason.items():
        yield f"skipped {len(entries)} row(s): {reason}"
        yield from (f"  {entry.place}: {entry}" for entry in entries[:MOST_SKIPPED_SHOWN])
        if len(entries) > MOST_SKIPPED_SHOWN:
            yield f"  and {len(entries) - MOST_SKIPPED_SHOWN} more, which the report lists"
