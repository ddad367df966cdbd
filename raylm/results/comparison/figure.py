"""The figure of a comparison: each candidate's score with its error bar, and with a ladder its loss by size."""

import io
import itertools
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, NullFormatter, NullLocator

from raylm.results import charts
from raylm.results.comparison import tables
from raylm.results.comparison.cells import Cell
from raylm.results.comparison.fonts import Lettering, lettering_for
from raylm.results.comparison.result import Comparison
from raylm.results.comparison.wording import BOUND_MARK, budget_text, scientific
from raylm.terminal import short

WIDTH_INCHES = 5.5  # The text width of NeurIPS and ICLR.
PNG_DPI = 200
MARKERS = "osD^PXph<>"  # They tell the candidates apart in a print without colour.
BOUND_MARKER = "v"
MAX_NAME_WIDTH = 32  # A longer name is wrapped.
LEGEND_WIDTH = 100  # In letters, as is the room that each entry needs besides its label.
LEGEND_HANDLE_WIDTH = 9
DODGE = 0.012  # The gap between the error bars of one budget, as a fraction of the axis.
SCORE_LABEL = "Held-out bits per byte (lower is better)"

_PAPER_STYLE: Any = {
    "pdf.fonttype": 42,  # TrueType. Publishers refuse the default, Type 3.
    "svg.hashsalt": "raylm",  # The same result then gives the same file.
    "font.size": 8,
    "axes.edgecolor": "#475569",
}
_METADATA: dict[str, Any] = {"pdf": {"CreationDate": None}, "png": {}}


@dataclass(frozen=True)
class _Look:
    label: str
    colour: str
    marker: str
    is_bound: bool

    def marker_style(self) -> dict[str, Any]:
        fill = "white" if self.is_bound else self.colour
        return {"color": self.colour, "marker": self.marker, "markersize": 3.5, "markerfacecolor": fill}

    @property
    def linestyle(self) -> Any:
        return "--" if self.is_bound else "-"


def colours_of(comparison: Comparison) -> dict[str, str]:
    return dict(zip(comparison.evidence.candidates, charts.colours(), strict=False))


def render(comparison: Comparison, file_format: str) -> bytes:
    """Draw the figure as "pdf", "png" or, for a web page, "svg"."""
    lettering = lettering_for(comparison.evidence.candidates, is_for_browser=file_format == "svg")
    # The user's own matplotlib settings, such as text.usetex, must not reach the names.
    with matplotlib.style.context("default"), charts.chart_style(_PAPER_STYLE | {"font.family": lettering.families}):
        figure = _draw(comparison, _looks(comparison, lettering))
        if file_format == "svg":
            return charts.to_svg(figure).encode()
        buffer = io.BytesIO()
        figure.savefig(buffer, format=file_format, dpi=PNG_DPI, metadata=_METADATA[file_format])
        return buffer.getvalue()


def _looks(comparison: Comparison, lettering: Lettering) -> dict[str, _Look]:
    looks = {}
    for (candidate, colour), marker in zip(colours_of(comparison).items(), itertools.cycle(MARKERS)):
        cells = [cell for cell in comparison.cells if cell.candidate == candidate]
        if not cells:
            continue
        is_bound = any(cell.is_bound for cell in cells)
        name = textwrap.fill(lettering.spell(candidate), MAX_NAME_WIDTH)
        label = f"{name} ({BOUND_MARK} bound)" if is_bound else name
        looks[candidate] = _Look(label, colour, BOUND_MARKER if is_bound else marker, is_bound)
    return looks


def _draw(comparison: Comparison, looks: dict[str, _Look]) -> Figure:
    figure = Figure(layout="constrained")
    if not comparison.cells:
        figure.set_size_inches(WIDTH_INCHES, 1)
        figure.text(0.5, 0.5, "No run has finished.", horizontalalignment="center")
        return figure

    if comparison.scaling:
        by_budget, by_size = figure.subplots(1, 2, sharey=True)
        _draw_by_budget(by_budget, comparison, looks)
        _draw_by_size(by_size, comparison, looks)
    elif len({cell.budget for cell in comparison.cells}) > 1:
        _draw_by_budget(figure.add_subplot(), comparison, looks)
    else:
        _draw_one_budget(figure.add_subplot(), comparison, looks)
        figure.set_size_inches(WIDTH_INCHES, 0.9 + 0.3 * len(_label_lines(looks)))
        return figure

    lines = _label_lines(looks)
    columns = max(1, LEGEND_WIDTH // (max(map(len, lines)) + LEGEND_HANDLE_WIDTH))
    _add_legend(figure, looks, columns)
    figure.set_size_inches(WIDTH_INCHES, 3 + 0.18 * len(lines) / columns)
    return figure


def _label_lines(looks: dict[str, _Look]) -> list[str]:
    return [line for look in looks.values() for line in look.label.split("\n")]


def _draw_one_budget(axes: Axes, comparison: Comparison, looks: dict[str, _Look]) -> None:
    """A row for each candidate, the best at the top, with its seeds as faint dots."""
    cells = tables.ranked(comparison.cells)
    for row, cell in enumerate(cells):
        look = looks[cell.candidate]
        scores = list(cell.scores.values())
        axes.plot(scores, [row + 0.22] * len(scores), ".", color=look.colour, alpha=0.45, markersize=3.5)
        axes.errorbar(cell.mean, row, xerr=_margin(cell), capsize=2.5, linewidth=1.1, **look.marker_style())
    axes.set_yticks(range(len(cells)), [looks[cell.candidate].label for cell in cells])
    axes.set_ylim(len(cells) - 0.4, -0.6)
    axes.grid(False, axis="y")
    axes.ticklabel_format(axis="x", useOffset=False)
    axes.set_xlabel(f"{SCORE_LABEL}\nat {budget_text(cells[0].budget, comparison.evidence.unit)}")


def _draw_by_budget(axes: Axes, comparison: Comparison, looks: dict[str, _Look]) -> None:
    budgets = sorted({cell.budget for cell in comparison.cells})
    span = max(budgets[-1] / budgets[0], 2)
    for number, (candidate, look) in enumerate(looks.items()):
        cells = [cell for cell in comparison.cells if cell.candidate == candidate]
        shift = span ** (DODGE * (number - (len(looks) - 1) / 2))  # The error bars would hide each other otherwise.
        _draw_cells(axes, [cell.budget * shift for cell in cells], cells, look, look.linestyle)

    is_flops = comparison.evidence.unit == "flops"
    axes.set_xscale("log")
    axes.set_xticks(budgets, [scientific(budget) if is_flops else f"{budget:g}" for budget in budgets])
    axes.xaxis.set_minor_locator(NullLocator())
    overhang = span ** (0.06 + DODGE * len(looks) / 2)
    axes.set_xlim(budgets[0] / overhang, budgets[-1] * overhang)
    axes.ticklabel_format(axis="y", useOffset=False)
    axes.set_xlabel("Training FLOPs" if is_flops else "Seconds of training")
    axes.set_ylabel(SCORE_LABEL)


def _draw_by_size(axes: Axes, comparison: Comparison, looks: dict[str, _Look]) -> None:
    """The runs of each budget by their size, and the curve that the candidate's law gives for that budget."""
    fits = comparison.scaling.fits if comparison.scaling else {}
    for (budget, candidate), group in itertools.groupby(comparison.all_cells, lambda c: (c.budget, c.candidate)):
        cells = list(group)
        look = looks[candidate]
        fit = fits.get(candidate)
        _draw_cells(axes, [cell.parameters for cell in cells], cells, look, "none" if fit else ":")
        if fit:
            sizes = np.geomspace(cells[0].parameters, cells[-1].parameters)
            losses = fit.law.predict(sizes, fit.tokens(budget, sizes))
            axes.plot(sizes, losses, color=look.colour, linewidth=0.8, linestyle=look.linestyle)
    axes.set_xscale("log")
    axes.xaxis.set_major_locator(charts.log_ticks(*axes.get_xlim()))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: short(value)))
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.set_xlabel("Parameters (a curve for each budget)")


def _draw_cells(axes: Axes, xs: Sequence[float], cells: Sequence[Cell], look: _Look, linestyle: str) -> None:
    means = [cell.mean for cell in cells]
    margins = [_margin(cell) for cell in cells]
    axes.errorbar(xs, means, yerr=margins, capsize=2.5, linewidth=1.1, linestyle=linestyle, **look.marker_style())


def _margin(cell: Cell) -> float:
    """Half the width of the 95% interval. matplotlib draws no bar for NaN."""
    return cell.interval.high - cell.mean if cell.interval else np.nan


def _add_legend(figure: Figure, looks: dict[str, _Look], columns: int) -> None:
    handles = [
        Line2D([], [], linewidth=1.1, linestyle=look.linestyle, **look.marker_style()) for look in looks.values()
    ]
    # matplotlib drops a label that begins with an underscore, so the labels are set afterwards.
    legend = figure.legend(handles, ["name"] * len(handles), loc="outside lower center", ncols=columns)
    for text, look in zip(legend.get_texts(), looks.values(), strict=True):
        text.set_text(look.label)
