"""Line charts and scatter plots as SVG, for the report to embed."""

import io
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullFormatter

from raylm.terminal import cell, printable, short

COLOURS = ["#2563eb", "#ea580c", "#16a34a", "#9333ea", "#dc2626", "#0891b2", "#a16207", "#db2777", "#475569", "#65a30d"]

# These limits were chosen for a figure of about 400 pixels in width.
TARGET_POINTS = 600  # A much longer line is thinned to about this many points, which keeps the page small.
MAX_POINTS_WITH_MARKERS = 24
MAX_LEGEND_ENTRIES = 10
MAX_LINES_FOR_ONE_LEGEND_COLUMN = 4
LOG_SCALE_RATIO = 20  # A scatter plot's x axis is logarithmic if its values span more than this factor.

_STYLE: Any = {
    "svg.fonttype": "none",  # Text stays text, and the browser draws it.
    "text.parse_math": False,  # A user's names may contain dollar signs.
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#94a3b8",
    "axes.grid": True,
    "grid.color": "#e8edf3",
    "axes.axisbelow": True,
    "legend.frameon": False,
}
_NO_METADATA = dict.fromkeys(["Creator", "Date", "Format", "Type"])


@dataclass(frozen=True)
class Line:
    points: Sequence[tuple[float, float]]
    colour: str
    label: str = ""  # A line without a label is left out of the legend.
    is_faint: bool = False


class ScatterPoint(NamedTuple):
    x: Any
    y: float
    is_filled: bool


@dataclass(frozen=True)
class Chart:
    title: str
    svg: str


def line_chart(title: str, x_label: str, lines: Sequence[Line], marks: Sequence[float] = ()) -> Chart:
    """`marks` are x values at which to draw dashed vertical lines."""
    with _styled_axes(x_label) as axes:
        for mark in marks:
            axes.axvline(mark, color="#cbd5e1", linewidth=0.7, linestyle="--")
        for line in lines:
            _plot_line(axes, line)
        labelled_lines = [line for line in lines if line.label]
        if 0 < len(labelled_lines) <= MAX_LEGEND_ENTRIES:
            axes.legend(fontsize=8, ncols=1 if len(lines) <= MAX_LINES_FOR_ONE_LEGEND_COLUMN else 2)
        axes.xaxis.set_major_formatter(FuncFormatter(_format_tick))
        axes.yaxis.set_major_formatter(FuncFormatter(_format_tick))
        return Chart(title, _to_svg(axes))


def scatter_plot(title: str, x_label: str, points: Sequence[ScatterPoint]) -> Chart:
    """Unless every x is a number, the x values are treated as categories."""
    xs = [point.x for point in points]
    ys = [point.y for point in points]
    fills = [COLOURS[0] if point.is_filled else "white" for point in points]
    is_numeric = all(isinstance(x, int | float) and not isinstance(x, bool) for x in xs)
    if not is_numeric:
        xs = [printable(cell(x)) for x in xs]

    with _styled_axes(x_label) as axes:
        axes.scatter(xs, ys, s=28, c=fills, edgecolors=COLOURS[0])
        if is_numeric:
            if min(xs) > 0 and max(xs) > LOG_SCALE_RATIO * min(xs):
                axes.set_xscale("log")
                axes.xaxis.set_minor_formatter(NullFormatter())
            axes.xaxis.set_major_formatter(FuncFormatter(_format_tick))
        return Chart(title, _to_svg(axes))


def _plot_line(axes: Axes, line: Line) -> None:
    stride = max(1, len(line.points) // TARGET_POINTS)
    points = [*line.points[:-1:stride], line.points[-1]] if line.points else []  # The last point is always kept.
    style: dict[str, Any]
    if line.is_faint:
        style = {"alpha": 0.35, "linewidth": 1, "marker": ""}
    else:
        marker = "o" if len(points) <= MAX_POINTS_WITH_MARKERS else ""
        style = {"linewidth": 1.5, "markersize": 3, "marker": marker}
    axes.plot(*zip(*points, strict=True), color=line.colour, label=printable(line.label), **style)


@contextmanager
def _styled_axes(x_label: str) -> Iterator[Axes]:
    """The style applies only inside the block, so the figure must also be rendered there."""
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        # A glyph that matplotlib's font lacks does not matter, since the browser uses its own fonts.
        warnings.filterwarnings("ignore", "Glyph")
        figure = Figure(figsize=(4.4, 2.7))
        figure.subplots_adjust(left=0.13, right=0.97, bottom=0.16, top=0.96)
        yield figure.add_subplot(xlabel=printable(x_label))


def _to_svg(axes: Axes) -> str:
    """The `<svg>` element alone, without the XML header."""
    figure = axes.figure
    assert isinstance(figure, Figure)
    buffer = io.StringIO()
    figure.savefig(buffer, format="svg", metadata=_NO_METADATA)
    document = buffer.getvalue()
    return document[document.index("<svg") :]


def _format_tick(value: float, position: object) -> str:
    return short(value) if abs(value) >= 1000 else f"{value:.4g}"
