"""Turns the evidence of a comparison into its result."""

from collections import defaultdict
from collections.abc import Sequence

from raylm.results.comparison import cells as grouping
from raylm.results.comparison.cells import Cell
from raylm.results.comparison.ladder import fit_ladder
from raylm.results.comparison.records import Evidence
from raylm.results.comparison.result import Comparison
from raylm.results.comparison.verdicts import judge
from raylm.results.comparison.wording import as_sentence, budget_text, cell_text

_WHAT_HAPPENED = {"refused": "was refused", "failed": "failed", "diverged": "diverged", "stopped": "did not finish"}


def analyse(evidence: Evidence) -> Comparison:
    """Work out the means, the verdicts and, with a ladder, the scaling laws. Any runs may be missing."""
    evidence = grouping.without_diverged_runs(evidence)
    all_cells = grouping.group_into_cells(evidence)
    cells = grouping.choose_sizes(all_cells)
    has_ladder = any(cell.size is not None for cell in all_cells)
    return Comparison(
        evidence=evidence,
        cells=cells,
        all_cells=all_cells,
        verdicts=judge(cells, evidence.unit),
        scaling=fit_ladder(all_cells, evidence) if has_ladder else None,
        notes=[
            *evidence.notes,
            *_failure_notes(evidence),
            *_gap_notes(cells, evidence),
            *_cell_notes(cells, evidence),
            *_size_notes(cells, all_cells, evidence),
        ],
    )


def _failure_notes(evidence: Evidence) -> list[str]:
    """One sentence for each cell and reason, which lists the seeds."""
    seeds_by_failure = defaultdict(list)
    for failure in evidence.failures:
        where = cell_text(failure.candidate, failure.budget, failure.size, evidence.unit)
        seeds_by_failure[where, failure.kind, failure.reason].append(failure.seed)

    notes = []
    for (where, kind, reason), seeds in seeds_by_failure.items():
        numbers = sorted({seed for seed in seeds if seed is not None})
        on_seeds = f" on {'seed' if len(numbers) == 1 else 'seeds'} {', '.join(map(str, numbers))}" if numbers else ""
        notes.append(f"{where} {_WHAT_HAPPENED[kind]}{on_seeds}. {as_sentence(reason)}".strip())
    return notes


def _gap_notes(cells: Sequence[Cell], evidence: Evidence) -> list[str]:
    """Name the candidates that lack a score where no failure explains it."""
    budgets = sorted({cell.budget for cell in cells})
    accounted_for = {(record.candidate, record.budget) for record in cells}
    failed = {(failure.candidate, failure.budget) for failure in evidence.failures}
    notes = []
    for candidate in evidence.candidates:
        missing = [budget for budget in budgets if (candidate, budget) not in accounted_for | failed]
        if missing and (candidate, None) not in failed:
            where = ", ".join(budget_text(budget, evidence.unit) for budget in missing)
            notes.append(f"{candidate} has no finished run at {where}.")
    if not cells:
        notes.append("No run has finished, so there is nothing to compare.")
    return notes


def _cell_notes(cells: Sequence[Cell], evidence: Evidence) -> list[str]:
    notes = []
    if any(len(cell.runs) == 1 for cell in cells):
        notes.append("A score from one seed has no interval and gives no verdict. Set compare.seeds to 3 or more.")
    for cell in cells:
        where = cell_text(cell.candidate, cell.budget, cell.size, evidence.unit)
        if len(cell.runs) > 1 and cell.interval is None:
            notes.append(f"{where} has the same score on every seed, so it has no interval.")
        if cell.is_at_edge:
            notes.append(f"The best learning rate of {where}, {cell.lr:.3g}, is at the edge of those that were tried.")
    return notes


def _size_notes(cells: Sequence[Cell], all_cells: Sequence[Cell], evidence: Evidence) -> list[str]:
    notes = []
    for cell in cells:
        sizes = [
            other.parameters for other in all_cells if (other.candidate, other.budget) == (cell.candidate, cell.budget)
        ]
        if len(sizes) < 2:
            continue
        where = cell_text(cell.candidate, cell.budget, None, evidence.unit)
        if cell.search_score is None:
            notes.append(f"The size of {where} was chosen by the scores that are reported, which flatters it.")
        if cell.parameters in (min(sizes), max(sizes)):
            end = "smallest" if cell.parameters == min(sizes) else "largest"
            notes.append(f"The best size of {where} is its {end}, so a size outside the ladder may do better.")
    return notes
