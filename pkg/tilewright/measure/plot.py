"""Small charts as SVG. They must draw on a bare GPU machine and sit in a page, so they need no library."""

from __future__ import annotations

import itertools
import math
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple
from xml.etree.ElementTree import Element, SubElement, tostring

WIDTH, HEIGHT = 860, 340
LEFT, RIGHT, TOP, BOTTOM = 70, 660, 16, 290
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555")
# A chart of bars has a line for each, with its name to the left and its note to the right.
LINE_HEIGHT, BARS_LEFT, BARS_RIGHT, LONGEST_NAME, LONGEST_CAPTION = 18, 370, 690, 54, 125
INK, GRID = "#333333", "#e4e4e4"


class Point(NamedTuple):
    x: float
    y: float
    label: str  # shown on hovering


class Bar(NamedTuple):
    name: str
    ratio: float
    note: str  # shown beside it
    series: str
    label: str  # shown on hovering


class Axis(NamedTuple):
    title: str
    logarithmic: bool = False
    whole: bool = False  # it counts things


class _Scale:
    """From values to pixels, between round ticks."""

    def __init__(self, axis: Axis, values: Sequence[float], first_pixel: int, last_pixel: int) -> None:
        self._warp = math.log10 if axis.logarithmic else float
        self._pixels = first_pixel, last_pixel
        low, high = self._warp(min(values)), self._warp(max(values))
        rough = (high - low) / 6 or abs(high) / 20 or 1
        if axis.logarithmic or axis.whole:
            rough = max(rough, 1)
        decade = 10.0 ** math.floor(math.log10(rough))
        step = next(decade * factor for factor in (1, 2, 5, 10) if decade * factor >= rough)
        first = math.floor(low / step + 1e-9)
        marks = [step * index for index in range(first, max(math.ceil(high / step), first + 1) + 1)]
        self._ends = marks[0], marks[-1]
        self.ticks = [10**mark if axis.logarithmic else mark for mark in marks]

    def __call__(self, value: float) -> float:
        (low, high), (first, last) = self._ends, self._pixels
        return round(first + (self._warp(value) - low) / (high - low) * (last - first), 1)


def _add(parent: Element, tag: str, text: str | None = None, **attributes: object) -> Element:
    child = SubElement(
        parent, tag, {name.replace("_", "-"): str(value) for name, value in attributes.items()}
    )
    child.text = text
    return child


def _sheet(height: int, title: str) -> tuple[Element, Element]:
    """The document, and the group to draw in."""
    svg = Element("svg", xmlns="http://www.w3.org/2000/svg", viewBox=f"0 0 {WIDTH} {height}", role="img")
    _add(svg, "title", title)
    _add(svg, "rect", width=WIDTH, height=height, fill="white")
    return svg, _add(svg, "g", font_family="sans-serif", font_size=13, fill=INK)


def chart(series: Mapping[str, Sequence[Point]], x_axis: Axis, y_axis: Axis, joined: bool = False) -> str:
    """Of ratios, so the line at 1 is always drawn. There must be a point."""
    points = [point for some in series.values() for point in some]
    x = _Scale(x_axis, [point.x for point in points], LEFT, RIGHT)
    y = _Scale(y_axis, [1, *(point.y for point in points)], BOTTOM, TOP)
    svg, canvas = _sheet(HEIGHT, f"{y_axis.title} against {x_axis.title}")
    _draw_axes(canvas, x, y, x_axis.title, y_axis.title)

    colours: Iterator[str] = itertools.cycle(COLOURS)
    for index, ((name, some), colour) in enumerate(zip(series.items(), colours, strict=False)):
        if joined:
            path = " ".join(f"{x(point.x)},{y(point.y)}" for point in some)
            _add(canvas, "polyline", points=path, fill="none", stroke=colour, stroke_width=2)
        for point in some:
            _add(
                _add(canvas, "circle", cx=x(point.x), cy=y(point.y), r=3.5, fill=colour), "title", point.label
            )
        _add(canvas, "circle", cx=RIGHT + 24, cy=TOP + 8 + 20 * index, r=5, fill=colour)
        _add(canvas, "text", name, x=RIGHT + 36, y=TOP + 12 + 20 * index)
    return tostring(svg, encoding="unicode")


def _draw_axes(canvas: Element, x: _Scale, y: _Scale, x_title: str, y_title: str) -> None:
    for tick in x.ticks:
        _add(canvas, "line", x1=x(tick), x2=x(tick), y1=TOP, y2=BOTTOM, stroke=GRID)
        _add(canvas, "text", f"{tick:g}", x=x(tick), y=BOTTOM + 18, text_anchor="middle")
    for tick in y.ticks:
        _add(canvas, "line", x1=LEFT, x2=RIGHT, y1=y(tick), y2=y(tick), stroke=GRID)
        _add(canvas, "text", f"{tick:g}", x=LEFT - 8, y=y(tick) + 4, text_anchor="end")
    _add(canvas, "line", x1=LEFT, x2=RIGHT, y1=y(1), y2=y(1), stroke=INK)
    _add(canvas, "text", x_title, x=(LEFT + RIGHT) / 2, y=HEIGHT - 8, text_anchor="middle")
    upright = f"translate(16 {(TOP + BOTTOM) / 2}) rotate(-90)"
    _add(canvas, "text", y_title, transform=upright, text_anchor="middle")


def bars(some: Sequence[Bar], title: str, caption: str) -> str:
    """Of ratios, drawn from the line at 1 and grouped by series. Nothing that matters needs hovering."""
    series = dict(zip(dict.fromkeys(bar.series for bar in some), itertools.cycle(COLOURS), strict=False))
    captions = textwrap.wrap(caption, LONGEST_CAPTION)
    top = LINE_HEIGHT * (2 + len(captions))
    bottom = top + LINE_HEIGHT * (len(some) + len(series) + 1)
    x = _Scale(Axis(title), [1, *(bar.ratio for bar in some)], BARS_LEFT, BARS_RIGHT)
    svg, canvas = _sheet(bottom + 2 * LINE_HEIGHT, title)
    # An image that states no size is shown 300 pixels wide.
    svg.attrib |= {"width": str(WIDTH), "height": str(bottom + 2 * LINE_HEIGHT)}
    canvas.set("font-size", "12")
    _add(canvas, "text", title, x=10, y=LINE_HEIGHT, font_weight="bold")
    for index, text in enumerate(captions):
        _add(canvas, "text", text, x=10, y=LINE_HEIGHT * (2 + index))
    for tick in x.ticks:
        _add(canvas, "line", x1=x(tick), x2=x(tick), y1=top, y2=bottom, stroke=GRID)
        _add(canvas, "text", f"{tick:g}", x=x(tick), y=bottom + LINE_HEIGHT, text_anchor="middle")

    lines = itertools.count(top + LINE_HEIGHT, LINE_HEIGHT)
    for name, colour in series.items():
        _add(canvas, "text", name, x=10, y=next(lines), fill=colour, font_weight="bold")
        for bar, y in zip((bar for bar in some if bar.series == name), lines, strict=False):
            left, right = sorted((x(1), x(bar.ratio)))
            shown = bar.name if len(bar.name) <= LONGEST_NAME else bar.name[: LONGEST_NAME - 3] + "..."
            _add(canvas, "text", shown, x=20, y=y)
            box = _add(canvas, "rect", x=left, y=y - 10, width=round(right - left, 1), height=12, fill=colour)
            _add(box, "title", bar.label)
            _add(canvas, "text", bar.note, x=BARS_RIGHT + 12, y=y)
    _add(canvas, "line", x1=x(1), x2=x(1), y1=top, y2=bottom, stroke=INK)
    return tostring(svg, encoding="unicode")
