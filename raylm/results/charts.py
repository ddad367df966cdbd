"""The report's charts, as SVG."""

import io
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullFormatter

from raylm.terminal import cell, printable, short

COLOURS = ["#2563eb", "#ea580c", "#16a34a", "#9333ea", "#dc2626", "#0891b2", "#a16207", "#db2777", "#475569", "#65a30d"]
MOST_POINTS = 600
_STYLE: Any = {
    "svg.fonttype": "none",
    "text.parse_math": False,  # Names are text, dollar signs and all.
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#94a3b8",
    "axes.grid": True,
    "grid.color": "#e8edf3",
    "axes.axisbelow": True,
    "legend.frameon": False,
}


@dataclass(frozen=True)
class Line:
    points: Sequence[tuple[float, float]]
    colour: str
    label: str = ""
    is_faint: bool = False


@dataclass
class Chart:
    title: str
    svg: str = ""


@contextmanager
def _axes(chart: Chart, x_label: str) -> Iterator[Axes]:
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # The browser sets the text, in its own fonts.
        figure = Figure(figsize=(4.4, 2.7))
        figure.subplots_adjust(left=0.13, right=0.97, bottom=0.16, top=0.96)
        axes = figure.add_subplot(xlabel=printable(x_label))
        yield axes
        drawing = io.StringIO()
        figure.savefig(drawing, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))
    chart.svg = drawing.getvalue()[drawing.getvalue().index("<svg") :]


def _tick(value: float, _: object) -> str:
    return short(value) if abs(value) >= 1000 else f"{value:.4g}"


def curves(title: str, x_label: str, lines: Sequence[Line], marks: Sequence[float] = ()) -> Chart:
    chart = Chart(title)
    with _axes(chart, x_label) as axes:
        for mark in marks:
            axes.axvline(mark, color="#cbd5e1", linewidth=0.7, linestyle="--")
        for line in lines:
            points = [*line.points[: -1 : max(1, len(line.points) // MOST_POINTS)], *line.points[-1:]]
            style: Any = {"alpha": 0.35, "linewidth": 1} if line.is_faint else {"linewidth": 1.5, "markersize": 3}
            marker = "o" if len(points) < 25 and not line.is_faint else ""
            axes.plot(
                *zip(*points, strict=True), color=line.colour, label=printable(line.label), marker=marker, **style
            )
        if 0 < sum(bool(line.label) for line in lines) <= 10:
            axes.legend(fontsize=8, ncols=1 + (len(lines) > 4))
        axes.xaxis.set_major_formatter(FuncFormatter(_tick))
        axes.yaxis.set_major_formatter(FuncFormatter(_tick))
    return chart


def scatter(title: str, x_label: str, points: Sequence[tuple[Any, float, bool]]) -> Chart:
    """Points are (x, y, whether filled). An x that is no number is a category."""
    chart, xs = Chart(title), [x for x, _, _ in points]
    is_numeric = all(isinstance(x, int | float) and not isinstance(x, bool) for x in xs)
    with _axes(chart, x_label) as axes:
        fills = [COLOURS[0] if filled else "white" for _, _, filled in points]
        axes.scatter(
            xs if is_numeric else [printable(cell(x)) for x in xs],
            [y for _, y, _ in points],
            28,
            fills,
            edgecolors=COLOURS[0],
        )
        if is_numeric and 0 < 20 * min(xs) < max(xs):
            axes.set_xscale("log")
            axes.xaxis.set_minor_formatter(NullFormatter())
        if is_numeric:
            axes.xaxis.set_major_formatter(FuncFormatter(_tick))
    return chart
