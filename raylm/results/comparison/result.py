"""`Comparison`, which `raylm.compare` returns, and how it looks on a terminal, in a notebook and as JSON."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd
from rich.text import Text

from raylm import terminal
from raylm.errors import UserError
from raylm.results.comparison import tables
from raylm.results.comparison.cells import Cell, finished_trials
from raylm.results.comparison.ladder import Fit, Scaling
from raylm.results.comparison.records import Evidence, Search
from raylm.results.comparison.verdicts import Verdict
from raylm.results.comparison.wording import BOUND_MARK, budget_text

MAX_VERDICTS_IN_FULL = 12  # With more, a terminal or a notebook shows those of the best candidate at each budget.
BOUND_NOTE = (
    f"{BOUND_MARK} marks an upper bound. The true score may be lower, so such a candidate can win but not lose."
)


@dataclass(frozen=True, kw_only=True, repr=False)
class Comparison:
    """The result of a comparison. Start with `table` and `verdicts`."""

    evidence: Evidence
    cells: list[Cell]  # One for each candidate and budget. With a ladder, it has the size that the searches chose.
    all_cells: list[Cell]  # Those of every size.
    verdicts: list[Verdict]  # One for each budget and pair of candidates.
    scaling: Scaling | None  # The laws, if there is a ladder.
    notes: list[str]  # What failed, and other reasons for caution.

    @property
    def path(self) -> str | None:
        """The comparison's folder."""
        return self.evidence.path

    @property
    def table(self) -> pd.DataFrame:
        """A row for each candidate and budget, as in results.csv."""
        return _frame(self._cell_rows(self.cells), tables.CELL_COLUMNS)

    @property
    def ladder(self) -> pd.DataFrame:
        """A row for each candidate, budget and size, as in ladder.csv."""
        return _frame(self._cell_rows(self.all_cells), tables.CELL_COLUMNS)

    @property
    def runs(self) -> pd.DataFrame:
        """A row for each scored run, as in runs.csv."""
        return _frame(self._run_rows(), tables.RUN_COLUMNS)

    def verdict(self, one: str, other: str, budget: float | None = None) -> Verdict:
        """Return the verdict on two candidates, by default at the largest budget at which both have finished."""
        for verdict in reversed(self.verdicts):
            if {verdict.ahead, verdict.behind} == {one, other} and budget in (None, verdict.budget):
                return verdict
        where = "" if budget is None else f" at {budget_text(budget, self.evidence.unit)}"
        finished = ", ".join(dict.fromkeys(cell.candidate for cell in self.cells)) or "none"
        raise UserError(f"There is no verdict on {one} and {other}{where}. The candidates with scores are: {finished}.")

    def to_dict(self) -> dict[str, Any]:
        """Everything as plain values that strict JSON can hold."""
        evidence = self.evidence
        content = {
            "name": evidence.name,
            "path": evidence.path,
            "candidates": evidence.candidates,
            "budget_unit": evidence.unit,
            "data": evidence.data,
            "search_text": evidence.search_text,
            "test_text": evidence.test_text,
            "levelled": evidence.levelled,
            "parameter_counting": evidence.parameter_counting,
            "results": self._cell_rows(self.cells),
            "verdicts": [dataclasses.asdict(verdict) for verdict in self.verdicts],
            "scaling": self.scaling and self._scaling_dict(self.scaling),
            "runs": self._run_rows(),
            "searches": [_search_dict(search) for search in evidence.searches],
            "failures": [dataclasses.asdict(failure) for failure in evidence.failures],
            "notes": self.notes,
        }
        return _plain(content)

    def show(self) -> None:
        """Print the scores, the verdicts and the notes."""
        for text_table in self._text_tables():
            terminal.show(terminal.table(*text_table))
            terminal.result_console.print()
        for line in self._sentences():
            terminal.result_console.print(Text(terminal.printable(line)))
        for note in self.notes:
            terminal.result_console.print(Text(terminal.printable(f"Note: {note}"), "yellow"))

    def __repr__(self) -> str:
        grids = [
            _frame([dict(zip(header, row, strict=True)) for row in rows], header)
            for header, rows in self._text_tables()
        ]
        lines = [*self._sentences(), *(f"Note: {note}" for note in self.notes)]
        return "\n\n".join([*(grid.to_string(index=False) for grid in grids), terminal.printable("\n".join(lines))])

    def _repr_html_(self) -> str:
        parts = [terminal.html_table(*text_table) for text_table in self._text_tables()]
        for title, lines in (("Findings", self._sentences()), ("Notes", self.notes)):
            if lines:
                parts.append(terminal.html_table([title], [[line] for line in lines]))
        return "".join(parts)

    def _text_tables(self) -> list[tables.TextTable]:
        unit = self.evidence.unit
        both = [tables.scores_table(self.cells, unit), tables.tasks_table(self.cells, unit)]
        return [text_table for text_table in both if text_table.rows]

    def _sentences(self) -> list[str]:
        verdicts = self.verdicts
        if len(verdicts) > MAX_VERDICTS_IN_FULL:
            leaders = {cell.budget: cell.candidate for cell in reversed(tables.ranked(self.cells))}
            verdicts = [verdict for verdict in verdicts if leaders[verdict.budget] in (verdict.ahead, verdict.behind)]
        sentences = [verdict.sentence for verdict in verdicts]
        if len(verdicts) < len(self.verdicts):
            sentences.append(f"report.html has the verdicts on all {len(self.verdicts)} pairs.")
        if any(cell.is_bound for cell in self.cells):
            sentences.append(BOUND_NOTE)
        return sentences + (self.scaling.sentences if self.scaling else [])

    def _cell_rows(self, cells: Sequence[Cell]) -> list[dict[str, Any]]:
        return [tables.cell_row(cell, self.evidence.unit) for cell in cells]

    def _run_rows(self) -> list[dict[str, Any]]:
        return [tables.run_row(run) for cell in self.all_cells for run in cell.runs]

    def _scaling_dict(self, scaling: Scaling) -> dict[str, Any]:
        return {
            "ladder": self._cell_rows(self.all_cells),
            "fits": {candidate: _fit_dict(fit) for candidate, fit in scaling.fits.items()},
            "unfitted": scaling.unfitted,
            "crossings": [dataclasses.asdict(crossing) for crossing in scaling.crossings],
            "sentences": scaling.sentences,
        }


def _frame(rows: Sequence[dict[str, Any]], first_columns: Sequence[str]) -> pd.DataFrame:
    # pandas cannot hold the lone surrogates of a file name that is not UTF-8.
    rows = [{terminal.printable(column): _printable(value) for column, value in row.items()} for row in rows]
    columns = list(dict.fromkeys([*first_columns, *(column for row in rows for column in row)]))
    frame = pd.DataFrame(rows, columns=columns)
    # A column of intervals that are all missing should still hold numbers.
    return frame.astype({column: float for column in ("ci_low", "ci_high") if column in columns})


def _printable(value: Any) -> Any:
    return terminal.printable(value) if isinstance(value, str) else value


def _search_dict(search: Search) -> dict[str, Any]:
    finished = finished_trials(search)
    return {
        "candidate": search.candidate,
        "budget": search.budget,
        "size": search.size,
        "lr": search.lr,
        "is_at_edge": search.is_at_edge,
        "trials": [{"lr": lr, "bits_per_byte": finished.get(lr)} for lr in sorted(search.scores)],
    }


def _fit_dict(fit: Fit) -> dict[str, Any]:
    return fit.law.to_dict() | {
        "is_bound": fit.is_bound,
        "cost_scale": fit.cost_scale,
        "cost_exponent": fit.cost_exponent,
        "best_sizes": [dataclasses.asdict(best) for best in fit.best_sizes()],
        "held_out": [dataclasses.asdict(check) for check in fit.held_out],
    }


def _plain(value: Any) -> Any:
    """Turn mappings into dicts, tuples into lists, and numbers that are not finite into None."""
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    return value
