"""The tables of a comparison: rows of numbers for frames and JSON, and rows of text for people."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

from raylm.results.comparison.cells import Cell
from raylm.results.comparison.records import BudgetUnit, ScoredRun
from raylm.results.comparison.wording import BOUND_MARK, budget_text, decimals_for, range_text
from raylm.terminal import duration, short

CELL_COLUMNS = [
    "candidate", "flops", "parameters", "tokens", "lr", "seeds", "bits_per_byte", "ci_low", "ci_high", "is_bound",
    "budget", "budget_unit", "size", "flops_spent", "seconds", "lr_at_edge", "diverged_seeds",
]  # fmt: skip
RUN_COLUMNS = [field.name for field in dataclasses.fields(ScoredRun) if field.name != "tasks"]


class TextTable(NamedTuple):
    header: list[str]
    rows: list[list[str]]


def cell_row(cell: Cell, unit: BudgetUnit) -> dict[str, Any]:
    """A row of results.csv."""
    row = {
        "candidate": cell.candidate,
        "flops": cell.budget if unit == "flops" else cell.mean_spent("flops"),
        "parameters": cell.parameters,
        "tokens": round(cell.mean_spent("tokens")),
        "lr": cell.lr,
        "seeds": len(cell.runs),
        "bits_per_byte": cell.mean,
        "ci_low": cell.interval.low if cell.interval else None,
        "ci_high": cell.interval.high if cell.interval else None,
        "is_bound": cell.is_bound,
        "budget": cell.budget,
        "budget_unit": unit,
        "size": cell.size,
        "flops_spent": cell.mean_spent("flops"),
        "seconds": cell.mean_spent("seconds"),
        "lr_at_edge": cell.is_at_edge,
        "diverged_seeds": cell.diverged_seeds,
    }
    return row | {f"tasks.{task}.{metric}": score.mean for (task, metric), score in cell.task_scores().items()}


def run_row(run: ScoredRun) -> dict[str, Any]:
    """A row of runs.csv."""
    row = {column: getattr(run, column) for column in RUN_COLUMNS}
    for task, metrics in run.tasks.items():
        row |= {f"tasks.{task}.{metric}": value for metric, value in metrics.items()}
    return row


def score_decimals(cells: Sequence[Cell]) -> int:
    """Enough decimals to show the narrowest interval."""
    return decimals_for(cell.interval.high - cell.mean for cell in cells if cell.interval)


def ranked(cells: Sequence[Cell]) -> list[Cell]:
    return sorted(cells, key=lambda cell: (cell.budget, cell.mean))


def scores_table(cells: Sequence[Cell], unit: BudgetUnit) -> TextTable:
    decimals = score_decimals(cells)
    rows = []
    for cell in ranked(cells):
        mark = f"{BOUND_MARK} " if cell.is_bound else ""
        row = {
            "budget": budget_text(cell.budget, unit),
            "candidate": cell.candidate,
            "size": cell.size or "",
            "bits per byte": f"{mark}{cell.mean:.{decimals}f}",
            "95% interval": range_text(cell.interval, decimals) if cell.interval else "none",
            "seeds": f"{len(cell.runs)}"
            + (f" of {len(cell.runs) + cell.diverged_seeds}" if cell.diverged_seeds else ""),
            "parameters": short(cell.parameters),
            "tokens": short(cell.mean_spent("tokens")),
            "lr": f"{cell.lr:.3g}" + (" (edge)" if cell.is_at_edge else ""),
            "FLOPs": f"{cell.mean_spent('flops'):.2e}".replace("+", ""),
            "time": duration(cell.mean_spent("seconds")),
        }
        rows.append(row)
    return _without_empty_columns(rows)


def tasks_table(cells: Sequence[Cell], unit: BudgetUnit) -> TextTable:
    """A row for each cell and task. Each score is the mean over the seeds, with half the width of its interval."""
    rows: dict[tuple[float, str, str], dict[str, str]] = {}
    for cell in ranked(cells):
        for (task, metric), score in cell.task_scores().items():
            chance = cell.runs[0].tasks.get(task, {}).get("chance")
            blank = {
                "budget": budget_text(cell.budget, unit),
                "task": task,
                "candidate": cell.candidate,
                "acc": "",
                "acc_norm": "",
                "chance": "" if chance is None else f"{chance:.3f}",
                "bits_per_byte": "",
            }
            interval = score.interval()
            mark = f"{BOUND_MARK} " if cell.is_bound and metric == "bits_per_byte" else ""
            margin = f" ± {interval.high - score.mean:.3f}" if interval else ""
            rows.setdefault((cell.budget, task, cell.candidate), blank)[metric] = f"{mark}{score.mean:.3f}{margin}"
    return _without_empty_columns([rows[key] for key in sorted(rows, key=lambda key: key[:2])])


def _without_empty_columns(rows: Sequence[dict[str, str]]) -> TextTable:
    header = [column for column in rows[0] if any(row[column] for row in rows)] if rows else []
    return TextTable(header, [[row[column] for column in header] for row in rows])
