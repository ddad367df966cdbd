"""Groups a comparison's runs into cells, and chooses the size with which each candidate enters at each budget."""

import dataclasses
import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from raylm.results.comparison.intervals import Estimate, mean_of
from raylm.results.comparison.records import Evidence, Failure, ScoredRun, Search
from raylm.results.scaling import Interval

TASK_METRICS = ("acc", "acc_norm", "bits_per_byte")


@dataclass(frozen=True, kw_only=True)
class Cell:
    """One candidate at one budget and size, with at least one finished run."""

    candidate: str
    budget: float
    size: str | None
    runs: Sequence[ScoredRun]
    search: Search | None
    diverged_seeds: int

    @property
    def scores(self) -> dict[int, float]:
        """The bits per byte of each seed."""
        return {run.seed: run.bits_per_byte for run in self.runs}

    @cached_property
    def mean(self) -> float:
        return statistics.fmean(self.scores.values())

    @cached_property
    def interval(self) -> Interval | None:
        return mean_of(list(self.scores.values())).interval()

    @property
    def is_bound(self) -> bool:
        return any(run.is_bound for run in self.runs)

    @property
    def is_at_edge(self) -> bool:
        return self.search is not None and self.search.is_at_edge

    @property
    def parameters(self) -> int:
        return self.runs[0].parameters

    @property
    def lr(self) -> float:
        return self.runs[0].lr

    @property
    def search_score(self) -> float | None:
        """The best score of the search, which has seen neither the fresh seeds nor the held-out text."""
        return min(finished_trials(self.search).values(), default=None) if self.search else None

    def mean_spent(self, quantity: str) -> float:
        """The mean "flops", "seconds" or "tokens" of the runs."""
        return statistics.fmean(getattr(run, quantity) for run in self.runs)

    def task_scores(self) -> dict[tuple[str, str], Estimate]:
        """The mean over the seeds for each task and metric."""
        values = defaultdict(list)
        for run in self.runs:
            for task, metrics in run.tasks.items():
                for metric in TASK_METRICS:
                    value = metrics.get(metric)
                    if value is not None and math.isfinite(value):
                        values[task, metric].append(value)
        return {key: mean_of(scores) for key, scores in values.items()}


def finished_trials(search: Search) -> dict[float, float]:
    """The score of each learning rate that did not diverge, by rising rate."""
    return {lr: score for lr, score in sorted(search.scores.items()) if score is not None and math.isfinite(score)}


def without_diverged_runs(evidence: Evidence) -> Evidence:
    """Move the runs whose score is not finite to the failures."""
    runs = []
    failures = list(evidence.failures)
    for run in evidence.runs:
        if math.isfinite(run.bits_per_byte):
            runs.append(run)
            continue
        failure = Failure(
            candidate=run.candidate,
            kind="diverged",
            reason="Its score is not finite.",
            budget=run.budget,
            size=run.size,
            seed=run.seed,
        )
        failures.append(failure)
    return dataclasses.replace(evidence, runs=runs, failures=failures)


def group_into_cells(evidence: Evidence) -> list[Cell]:
    """Return the cells by budget, then in the user's order of the candidates, and then by size."""
    runs_by_cell = defaultdict(list)
    for run in sorted(evidence.runs, key=lambda run: run.seed):
        runs_by_cell[_key(run)].append(run)
    searches = {_key(search): search for search in evidence.searches}
    divergences = [failure for failure in evidence.failures if failure.kind == "diverged" and failure.seed is not None]

    cells = []
    for key, runs in runs_by_cell.items():
        if len({run.seed for run in runs}) < len(runs):
            raise ValueError(f"The cell {key} has two runs with one seed, which would count twice.")
        cell = Cell(
            candidate=runs[0].candidate,
            budget=runs[0].budget,
            size=runs[0].size,
            runs=runs,
            search=searches.get(key),
            diverged_seeds=len({failure.seed for failure in divergences if _key(failure) == key}),
        )
        cells.append(cell)
    return sorted(cells, key=lambda cell: (cell.budget, evidence.candidates.index(cell.candidate), cell.parameters))


def choose_sizes(cells: Sequence[Cell]) -> list[Cell]:
    """Keep one cell for each candidate and budget.

    The searches choose it. The lowest of several means is partly luck, so choosing by the means would flatter it.
    """
    rivals = defaultdict(list)
    for cell in cells:
        rivals[cell.budget, cell.candidate].append(cell)
    return [min(sizes, key=_rank_for_choice) for sizes in rivals.values()]


def _rank_for_choice(cell: Cell) -> tuple[bool, float]:
    """A size without a search comes last, and only there does the mean decide."""
    return (True, cell.mean) if cell.search_score is None else (False, cell.search_score)


def _key(record: ScoredRun | Search | Failure) -> tuple[str, float | None, str | None]:
    return record.candidate, record.budget, record.size
