"""What the driver of a comparison hands over for analysis: its scored runs, its searches and its failures.

A *cell* is one candidate at one budget and, with a ladder, at one size. Each cell has a search for the learning rate,
and then a run for each fresh seed.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

BudgetUnit = Literal["flops", "seconds"]


@dataclass(frozen=True, kw_only=True)
class ScoredRun:
    """A finished run on a fresh seed, scored on text that chose nothing."""

    candidate: str
    budget: float  # What was asked for, in the unit of the `Evidence`. Runs are compared if it is equal.
    size: str | None = None  # The name of the ladder's rung.
    seed: int  # Runs of different candidates that have the same seed are paired.
    bits_per_byte: float  # A score that is not finite counts as a diverged run.
    is_bound: bool = False  # The score is an upper bound, as the denoiser's is.
    flops: float  # What the run really spent. For a branch, this includes its part of the trunk.
    seconds: float  # The time in training steps, counted in the same way.
    parameters: int
    tokens: int
    lr: float
    tasks: Mapping[str, Mapping[str, float | None]] = field(default_factory=dict)  # As `raylm evaluate` gives them.
    trunk: str | None = None  # The same name for all runs that branched from one run.
    path: str | None = None  # The run's folder.


@dataclass(frozen=True, kw_only=True)
class Search:
    """The search for one cell's learning rate."""

    candidate: str
    budget: float
    size: str | None = None
    scores: Mapping[float, float | None]  # Each rate's bits per byte on the search's text, or None if it diverged.
    lr: float | None  # The rate that was chosen, or None if no run finished.
    is_at_edge: bool = False  # The search ended with its best rate as the lowest or the highest that it tried.


@dataclass(frozen=True, kw_only=True)
class Failure:
    """Something that gave no score. A field that is None widens it: without a budget, it is the whole candidate."""

    candidate: str
    kind: Literal["refused", "failed", "diverged", "stopped"]
    reason: str
    budget: float | None = None
    size: str | None = None
    seed: int | None = None


@dataclass(frozen=True, kw_only=True)
class Evidence:
    """All that a comparison has found so far. It need not have finished."""

    candidates: Sequence[str]  # In the user's order, including those that failed.
    unit: BudgetUnit = "flops"
    runs: Sequence[ScoredRun]
    searches: Sequence[Search] = ()
    failures: Sequence[Failure] = ()
    name: str = "comparison"
    path: str | None = None  # The comparison's folder.
    data: str = ""  # The training data, such as "corpus/ (1.1M tokens)".
    search_text: str = ""  # The text that chose the learning rates.
    test_text: str = ""  # The text on which the runs were scored.
    levelled: Mapping[str, str] = field(default_factory=dict)  # Each setting that was made equal, and a word on it.
    parameter_counting: str = "all trainable parameters, including the embeddings"
    notes: Sequence[str] = ()  # Further warnings, as sentences. They are shown beside the verdicts.
