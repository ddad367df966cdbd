"""Line charts and scatter plots as SVG, for the report to embed."""

import colorsys
import html
import io
import itertools
import math
import re
import statistics
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import matplotlib
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.figure import Figure, SubFigure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from raylm.terminal import cell, printable, short

PALETTE = ["#2563eb", "#ea580c", "#16a34a", "#9333ea", "#dc2626", "#0891b2", "#a16207", "#db2777", "#475569", "#65a30d"]
_GOLDEN_RATIO = (1 + 5**0.5) / 2
_PALE_LIGHTNESSES = (0.54, 0.61, 0.68)

# These limits were chosen for a figure of about 400 pixels in width.
# Long lines are thinned to keep the page small, and the more so the more of them share a chart.
POINTS_PER_CHART = 6000
MAX_POINTS_PER_LINE = 600
MIN_POINTS_PER_LINE = 100
MAX_POINTS_WITH_MARKERS = 24
MAX_LEGEND_ENTRIES = 10
MAX_LINES_FOR_ONE_LEGEND_COLUMN = 4
# A line stands apart if it is this many times as long, or as high, as the median line.
LONG_LINE_RATIO = 5
HIGH_LINE_RATIO = 2
LOG_SCALE_RATIO = 20  # An axis is logarithmic if its values span more than this factor.
MAX_SHORT_AXIS_RATIO = 100

_STYLE: Any = {
    "svg.fonttype": "none",  # Text stays text, and the browser draws it.
    "text.parse_math": False,  # A user's names may contain dollar signs.
    "path.simplify": False,  # `thin` has done that already.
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
    name: str
    css_class: str = ""  # A run's line has one, through which the page's list of runs finds it. It needs no legend.
    is_faint: bool = False
    is_thin: bool = False
    is_dashed: bool = False


class ScatterPoint(NamedTuple):
    x: Any
    y: float
    is_filled: bool


@dataclass(frozen=True)
class Chart:
    title: str
    svg: str


def line_chart(
    title: str,
    x_label: str,
    lines: Sequence[Line],
    marks: Sequence[float] = (),
    *,
    crops: bool = False,
    log_x: bool = False,
) -> Chart:
    """`marks` are x values at which to draw dashed vertical lines.

    With `crops`, a few lines that lie far above the others run off the top, and the title says how high they go.
    """
    with _styled_axes(x_label) as axes:
        for mark in marks:
            axes.axvline(mark, color="#cbd5e1", linewidth=0.7, linestyle="--")
        for number, line in enumerate(lines):
            _plot_line(axes, line, number, len(lines))
        if len(lines) <= MAX_LEGEND_ENTRIES and not any(line.css_class for line in lines):
            axes.legend(fontsize=8, ncols=1 if len(lines) <= MAX_LINES_FOR_ONE_LEGEND_COLUMN else 2)
        _fit_x_axis(axes, lines, log_x)
        values = [y for line in lines for _, y in line.points]
        ceiling = _ceiling(lines) if crops else None
        if ceiling is None:
            _fit_y_axis(axes, values)
        else:
            _crop(axes, lines, ceiling)
            title += f"; ▲ off the chart, up to {short(max(values))}"
        return Chart(title, _with_names(to_svg(axes.figure), lines))


def scatter_plot(title: str, x_label: str, points: Sequence[ScatterPoint]) -> Chart:
    """Unless every x is a number, the x values are treated as categories."""
    xs = [point.x for point in points]
    ys = [point.y for point in points]
    fills = [PALETTE[0] if point.is_filled else "white" for point in points]
    is_numeric = all(isinstance(x, int | float) and not isinstance(x, bool) for x in xs)
    if not is_numeric:
        xs = [printable(cell(x)) for x in xs]

    with _styled_axes(x_label) as axes:
        axes.scatter(xs, ys, s=28, c=fills, edgecolors=PALETTE[0])
        if is_numeric:
            if min(xs) > 0 and max(xs) > LOG_SCALE_RATIO * min(xs):
                axes.set_xscale("log")
                axes.xaxis.set_minor_formatter(NullFormatter())
            axes.xaxis.set_major_formatter(FuncFormatter(_format_tick))
        _fit_y_axis(axes, ys)
        return Chart(title, to_svg(axes.figure))


def colours() -> Iterator[str]:
    """Yield colours that never repeat: those of the palette, and then paler ones whose hues lie far apart."""
    yield from PALETTE
    for number in itertools.count():
        hue = number * _GOLDEN_RATIO % 1
        lightness = _PALE_LIGHTNESSES[number % len(_PALE_LIGHTNESSES)]
        yield to_hex(colorsys.hls_to_rgb(hue, lightness, 0.45))


def thin(points: Sequence[tuple[float, float]], count: int) -> list[tuple[float, float]]:
    """Reduce a line to about `count` points. Its ends stay, and the lowest and the highest point of each stretch."""
    if len(points) <= count:
        return list(points)
    stretch = math.ceil(2 * len(points) / count)
    kept = {0, len(points) - 1}
    for start in range(0, len(points), stretch):
        values = [y for _, y in points[start : start + stretch]]
        kept |= {start + values.index(min(values)), start + values.index(max(values))}
    return [points[index] for index in sorted(kept)]


def _plot_line(axes: Axes, line: Line, number: int, line_count: int) -> None:
    points = thin(line.points, max(MIN_POINTS_PER_LINE, min(MAX_POINTS_PER_LINE, POINTS_PER_CHART // line_count)))
    style: dict[str, Any] = {"linewidth": 1.5, "linestyle": "--" if line.is_dashed else "-"}
    if line.is_faint:
        style |= {"alpha": 0.35, "linewidth": 1}
    elif line.is_thin:
        style |= {"linewidth": 0.8}
    elif len(points) <= MAX_POINTS_WITH_MARKERS and line_count <= len(PALETTE):
        style |= {"marker": "o", "markersize": 3}
    if len(points) == 1:
        style |= {"marker": "o", "markersize": 3}  # It could not be seen otherwise.
    is_behind = line.is_faint or line.is_thin
    axes.plot(
        *zip(*points, strict=True),
        color=line.colour,
        label=printable(line.name),
        gid=f"line-{number}",
        zorder=(2 if is_behind else 3) - number / line_count / 2,  # An earlier line is drawn above a later one.
        **style,
    )


def _fit_x_axis(axes: Axes, lines: Sequence[Line], log_x: bool) -> None:
    """Use a logarithmic axis on request, or where one long run would squeeze the others into a corner."""
    ends = [line.points[-1][0] for line in lines]
    if log_x or max(ends) > LONG_LINE_RATIO * statistics.median_high(ends) > 0:
        axes.set_xscale("log", nonpositive="mask")
        axes.xaxis.set_minor_formatter(NullFormatter())
    if log_x:
        axes.xaxis.set_major_locator(log_ticks(*axes.get_xlim()))
    axes.xaxis.set_major_formatter(FuncFormatter(_format_tick))


def _ceiling(lines: Sequence[Line]) -> float | None:
    """The top of the ordinary lines, or None if no line lies far above them."""
    tops = [max(y for _, y in line.points) for line in lines]
    limit = HIGH_LINE_RATIO * statistics.median_high(tops)
    return max(top for top in tops if top <= limit) if 0 < limit < max(tops) else None


def _crop(axes: Axes, lines: Sequence[Line], ceiling: float) -> None:
    floor = min(y for line in lines for _, y in line.points)
    margin = (ceiling - floor or ceiling) / 20
    axes.set_ylim(floor - margin, ceiling + margin)
    axes.yaxis.set_major_formatter(FuncFormatter(_format_tick))
    for number, line in enumerate(lines):
        x, y = max(line.points, key=lambda point: point[1])
        if y > ceiling:
            axes.plot(x, ceiling + margin, "^", color=line.colour, clip_on=False, gid=f"line-{number}")


def _fit_y_axis(axes: Axes, values: Sequence[float]) -> None:
    """Use a logarithmic axis where one spike would flatten everything else."""
    if min(values) > 0 and max(values) > LOG_SCALE_RATIO * statistics.median(values):
        axes.set_yscale("log")
        axes.yaxis.set_minor_formatter(NullFormatter())
    axes.yaxis.set_major_formatter(FuncFormatter(_format_tick))


def _with_names(svg: str, lines: Sequence[Line]) -> str:
    """Give each line its CSS classes, and its name as a tooltip."""

    def opening_tag(match: re.Match[str]) -> str:
        line = lines[int(match[1])]
        classes = f"run {line.css_class}" if line.css_class else "line"
        return f'<g class="{classes}"><title>{html.escape(printable(line.name))}</title>'

    return re.sub(r'<g id="line-(\d+)">', opening_tag, svg)


def log_ticks(low: float, high: float) -> LogLocator:
    """Ticks for a logarithmic axis. A short one may hold no power of ten, so it gets ticks at 2 and 5 too."""
    return LogLocator(subs=(1, 2, 5) if high < MAX_SHORT_AXIS_RATIO * low else (1,))


@contextmanager
def chart_style(changes: Mapping[str, Any]) -> Iterator[None]:
    """The style applies only inside the block, so the figure must also be rendered there."""
    with matplotlib.rc_context(_STYLE | dict(changes)), warnings.catch_warnings():
        # A glyph that matplotlib's font lacks does not matter, since the browser uses its own fonts.
        warnings.filterwarnings("ignore", "Glyph")
        yield


@contextmanager
def _styled_axes(x_label: str) -> Iterator[Axes]:
    with chart_style({}):
        figure = Figure(figsize=(4.4, 2.7))
        figure.subplots_adjust(left=0.13, right=0.97, bottom=0.16, top=0.96)
        yield figure.add_subplot(xlabel=printable(x_label))


def to_svg(figure: Figure | SubFigure) -> str:
    """The `<svg>` element alone, without the XML header."""
    assert isinstance(figure, Figure)
    buffer = io.StringIO()
    figure.savefig(buffer, format="svg", metadata=_NO_METADATA)
    document = buffer.getvalue()
    return document[document.index("<svg") :]


def _format_tick(value: float, position: object) -> str:
    return short(value) if abs(value) >= 1000 else f"{value:.4g}"
