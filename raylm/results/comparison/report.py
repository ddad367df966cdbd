"""A comparison's report.html: one self-contained page with its verdicts, scores, searches and limits."""

import itertools
from collections.abc import Iterator

from raylm.results import charts, pages
from raylm.results.comparison import figure, tables
from raylm.results.comparison.cells import finished_trials
from raylm.results.comparison.ladder import Scaling
from raylm.results.comparison.records import BudgetUnit, Evidence
from raylm.results.comparison.result import BOUND_NOTE, Comparison
from raylm.results.comparison.tables import TextTable
from raylm.results.comparison.wording import budget_text, cell_text
from raylm.results.scaling import COEFFICIENTS
from raylm.terminal import short


def render(comparison: Comparison) -> str:
    evidence = comparison.evidence
    unit = evidence.unit
    scaling = comparison.scaling
    verdicts = itertools.groupby(comparison.verdicts, key=lambda verdict: verdict.budget)
    return pages.template("comparison/report.html").render(
        evidence=evidence,
        notes=comparison.notes,
        colours=figure.colours_of(comparison),
        figure=figure.render(comparison, "svg").decode(),
        scores=tables.scores_table(comparison.cells, unit),
        bound_note=BOUND_NOTE if any(cell.is_bound for cell in comparison.cells) else "",
        verdicts={budget: list(group) for budget, group in verdicts},
        tasks=tables.tasks_table(comparison.cells, unit),
        scaling=scaling,
        laws=scaling and _laws_table(scaling),
        best_sizes=scaling and _best_sizes_table(scaling, unit),
        held_out=scaling and _held_out_table(scaling, unit),
        all_sizes=scaling and tables.scores_table(comparison.all_cells, unit),
        search_charts=list(_search_charts(comparison)),
        searches=_searches_table(evidence),
        runs=_runs_table(comparison),
    )


def _laws_table(scaling: Scaling) -> TextTable:
    rows = []
    for candidate, fit in scaling.fits.items():
        rows.append([candidate, *(f"{getattr(fit.law, name):.4g}" for name in COEFFICIENTS), str(fit.law.runs)])
        rows.append(["", *map(fit.law.interval_text, COEFFICIENTS), ""])
    return TextTable(["candidate", *COEFFICIENTS, "independent runs"], rows)


def _best_sizes_table(scaling: Scaling, unit: BudgetUnit) -> TextTable:
    rows = []
    for candidate, fit in scaling.fits.items():
        for best in fit.best_sizes():
            size = short(best.parameters) + (" (outside the ladder)" if best.is_extrapolated else "")
            interval = f"{short(best.interval.low)} to {short(best.interval.high)}" if best.interval else "none"
            budget = budget_text(best.budget, unit)
            rows.append([candidate, budget, size, interval, short(best.tokens), f"{best.bits_per_byte:.3f}"])
    return TextTable(["candidate", "budget", "best parameters", "95% interval", "tokens", "bits per byte"], rows)


def _held_out_table(scaling: Scaling, unit: BudgetUnit) -> TextTable:
    rows = []
    for candidate, fit in scaling.fits.items():
        for check in fit.held_out:
            figures = [f"{check.predicted:.3f}", f"{check.measured:.3f}", f"{check.error:+.1%}"]
            rows.append([candidate, budget_text(check.budget, unit), short(check.parameters), *figures])
    return TextTable(["candidate", "budget", "parameters", "predicted", "measured", "error"], rows)


def _search_charts(comparison: Comparison) -> Iterator[charts.Chart]:
    """A chart for each budget and size, with a line for each candidate."""
    colours = figure.colours_of(comparison)
    lines: dict[tuple[float, str | None], list[charts.Line]] = {}
    for search in sorted(comparison.evidence.searches, key=lambda search: search.budget):
        points = list(finished_trials(search).items())
        if points:
            # The class leaves out the chart's legend, since the page has one for all of the charts.
            line = charts.Line(points, colours[search.candidate], search.candidate, css_class="search")
            lines.setdefault((search.budget, search.size), []).append(line)
    for (budget, size), own_lines in lines.items():
        title = cell_text("Bits per byte", budget, size, comparison.evidence.unit)
        yield charts.line_chart(title, "learning rate", own_lines, log_x=True)


def _searches_table(evidence: Evidence) -> TextTable:
    rows = []
    for search in evidence.searches:
        finished = finished_trials(search)
        trials = [
            f"{lr:.3g}: {finished[lr]:.4f}" if lr in finished else f"{lr:.3g}: no score" for lr in sorted(search.scores)
        ]
        chosen = "none" if search.lr is None else f"{search.lr:.3g}" + (" (edge)" if search.is_at_edge else "")
        rows.append([cell_text(search.candidate, search.budget, search.size, evidence.unit), chosen, ", ".join(trials)])
    return TextTable(["search", "chosen", "each rate and its bits per byte"], rows)


def _runs_table(comparison: Comparison) -> TextTable:
    rows = []
    for cell in comparison.all_cells:
        name = cell_text(cell.candidate, cell.budget, cell.size, comparison.evidence.unit)
        rows += [[name, str(run.seed), f"{run.bits_per_byte:.5f}", run.path or ""] for run in cell.runs]
    return TextTable(["run", "seed", "bits per byte", "folder"], rows)
