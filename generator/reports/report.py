"""build/report.html: what ships, what each workload row gets, and what each further variant bought."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jinja2

from generator.compile import sass
from generator.compile.compiled import Compiled
from generator.compile.compiler import main_loops
from generator.reports import summary
from generator.select.shipping import Shipment
from generator.select.tuner import Selection, Step
from tilewright import files
from tilewright.core.kernel import Kernel
from tilewright.measure import plot
from tilewright.measure.workload import Entry

# The first few variants leave some rows so slow that they would dwarf the rest of the curve.
WORST_PLOTTED = 4.0


class Line(NamedTuple):
    """Of the table of variants."""

    compiled: Compiled
    main_loop: sass.MainLoop | None
    rows: int
    reason: str


class Choice(NamedTuple):
    """Of the table of the tuner's steps for one op."""

    step: Step
    rows: int
    example: Entry | None


def write_report(
    target: Path, shipments: Sequence[Shipment], compiled: Sequence[Compiled], toolchain: str
) -> None:
    # Escaping keeps the names in a user's workload as text.
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    loops = main_loops(compiled)
    sections = [(one, _chart(one), _choices(one), _lines(one, compiled, loops)) for one in shipments]
    page = environment.get_template("report.html.j2").render(
        table=summary.table(shipments),
        legend=summary.LEGEND,
        concerns=list(summary.concerns(shipments)),
        sections=sections,
        toolchain=toolchain,
    )
    files.write_file(target, page)


def _choices(shipment: Shipment) -> dict[str, list[Choice]]:
    def choice(step: Step) -> Choice:
        won = [pick.entry for pick in shipment.picks if pick.kernel in step.group]
        return Choice(step, len(won), next(iter(won), None))

    return {op: list(map(choice, selection.steps)) for op, selection in shipment.selections.items()}


def _lines(
    shipment: Shipment, compiled: Sequence[Compiled], loops: Mapping[Kernel[Any], sass.MainLoop | None]
) -> list[Line]:
    rows = Counter(pick.kernel for pick in shipment.picks)
    steps = (step for selection in shipment.selections.values() for step in selection.steps)
    reasons = {kernel: step.reason for step in steps for kernel in step.group}
    return [
        Line(one, loops[one.kernel], rows[one.kernel], reasons.get(one.kernel, "another launches it"))
        for one in compiled
        if one.kernel.arch == shipment.arch
    ]


def _curve(selection: Selection) -> list[plot.Point]:
    counts = itertools.accumulate(len(step.group) for step in selection.steps)
    points = [
        plot.Point(count, step.distance.mean, f"{step.distance.mean:.3f}x with {step.group[0].name}")
        for count, step in zip(counts, selection.steps, strict=True)
        if step.distance
    ]
    return [point for point in points[:-1] if point.y <= WORST_PLOTTED] + points[-1:]


def _chart(shipment: Shipment) -> str:
    curves = {op: curve for op, selection in shipment.selections.items() if (curve := _curve(selection))}
    if not curves:
        return ""
    axes = plot.Axis("variants shipped", whole=True), plot.Axis("predicted time over the space's best")
    return plot.chart(curves, *axes, joined=True)
