"""Which trials a comparison needs, given those that have ended, and which of them can start.

Nothing here remembers a phase. `Schedule.update` derives all from the folder's trials, so a resume, a new seed and a
new candidate are the same case. A cell goes on as soon as its own trials allow, without waiting for other cells.
"""

import math
import re
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple

from raylm.artifacts.comparison_folder import ComparisonFolder, Role, Trial
from raylm.drivers.compare.entrants import Entrant
from raylm.drivers.compare.rates import RateSearch, search_rates
from raylm.settings.config import MAX_STEPS
from raylm.settings.study import CompareSettings
from raylm.storage import digest
from raylm.training.schedule import decay_start

TIMING_STEPS = 40
_ORDER_OF_ROLES = ("timing", "search", "seed")  # Other trials wait for the earlier roles, so those go first.
_KEY_DIGITS = 16
_NAME_HASH_DIGITS = 6
_MAX_NAME_CHARACTERS = 60


@dataclass
class Cell:
    """One entrant at one budget, and its trials so far."""

    entrant: Entrant
    budget: float
    timing: Trial | None = None  # Only a budget in seconds needs one.
    steps: int | None = None  # It is None until the entrant is timed, and 0 if the budget is too small for one step.
    searches: dict[float, Trial] = field(default_factory=dict)  # By learning rate.
    search: RateSearch | None = None
    seeds: list[Trial] = field(default_factory=list)

    @property
    def trials(self) -> list[Trial]:
        return [*([self.timing] if self.timing else []), *self.searches.values(), *self.seeds]

    def trials_to_come(self, settings: CompareSettings) -> int:
        """The least number of trials that it will need besides those that it has."""
        if self.timing and self.timing.status == "unfinished":
            return settings.lr_trials + settings.seeds
        return settings.seeds if self.search and not self.search.is_over else 0


class Work(NamedTuple):
    """A trial, and a cell that needs it."""

    trial: Trial
    cell: Cell


class Schedule:
    def __init__(self, entrants: list[Entrant], settings: CompareSettings, folder: ComparisonFolder) -> None:
        self.entrants = entrants
        self.settings = settings
        self.folder = folder
        self.cells: list[Cell] = []
        self.leaks: dict[str, str] = {}  # By candidate, for those that a run has found to leak.
        self.work: dict[str, Work] = {}  # By the trial's key. Candidates that are the same share their trials.
        self.update()

    def update(self) -> None:
        """Derive the cells again. Call this whenever a trial has ended."""
        leak_of = {trial.fingerprint: trial.leak for trial in self.folder.by_key.values() if trial.leak}
        self.leaks = {
            entrant.variant.candidate: leak_of[entrant.fingerprint]
            for entrant in self.entrants
            if entrant.fingerprint in leak_of
        }
        self.work = {}
        entrants = [entrant for entrant in self.entrants if entrant.variant.candidate not in self.leaks]
        self.cells = [self._cell(entrant, budget) for entrant in entrants for budget in self.settings.budgets]
        self.folder.current = list(self.work)
        self.folder.expected = len(self.work) + sum(cell.trials_to_come(self.settings) for cell in self.cells)

    def _cell(self, entrant: Entrant, budget: float) -> Cell:
        cell = Cell(entrant, budget)
        own_rate = entrant.config.optim.lr
        cost_of_step: float | None = entrant.flops_per_step
        if self.settings.seconds:
            cell.timing = self._trial(cell, "timing", TIMING_STEPS, own_rate)
            cost_of_step = cell.timing.seconds_per_step
        if cost_of_step is None:
            return cell
        steps = cell.steps = min(round(budget / cost_of_step), MAX_STEPS)
        if steps == 0:
            return cell

        def score_of(rate: float) -> float | None:
            trial = cell.searches[rate] = self._trial(cell, "search", steps, rate)
            if trial.status == "unfinished":
                return None
            return math.inf if trial.score is None else trial.score

        def all_crashed() -> bool:
            return all(trial.status == "failed" for trial in cell.searches.values())

        cell.search = search_rates(own_rate, self.settings, score_of, gives_up=all_crashed)
        if cell.search.best is not None:
            seeds = range(1, self.settings.seeds + 1)
            cell.seeds = [self._trial(cell, "seed", steps, cell.search.best, seed) for seed in seeds]
        return cell

    def _trial(self, cell: Cell, role: Role, steps: int, lr: float, seed: int = 0) -> Trial:
        """Return the folder's trial with these values, which is added if it is new."""
        fingerprint = cell.entrant.fingerprint
        # A step takes as long at any rate, and an entrant is timed only once.
        values = [] if role == "timing" else [steps, lr, seed]
        key = digest([fingerprint, role, *values])[:_KEY_DIGITS]
        if key not in self.folder.by_key:
            name = _name(cell, role, lr, seed, key)
            self.folder.by_key[key] = Trial(name, role=role, fingerprint=fingerprint, steps=steps, lr=lr, seed=seed)
        trial = self.folder.by_key[key]
        self.work.setdefault(key, Work(trial, cell))
        return trial

    def unfinished(self) -> list[Work]:
        """The trials that are known to be needed. The longest of a role come first, so that the last ones are short."""
        work = [work for work in self.work.values() if work.trial.status == "unfinished"]
        return sorted(work, key=lambda work: (_ORDER_OF_ROLES.index(work.trial.role), -work.cell.budget))

    def next_to_start(self, running: Collection[str], held_back: Collection[str]) -> Work | None:
        """Return a trial that can start now. The arguments name those that have started, and those that must not."""
        for work in self.unfinished():
            if work.trial.name in running or work.trial.name in held_back:
                continue
            # Waiting for a shorter trial costs only its decay, since this one would have to train the rest anyway.
            awaited = [trial for trial in self.shorter_twins(work) if trial.status == "unfinished"]
            if all(trial.name in held_back for trial in awaited):
                return work
        return None

    def shorter_twins(self, work: Work) -> list[Trial]:
        """Return the trials that train exactly as this one does until their decay, the longest first."""
        trial = work.trial
        if trial.role == "timing" or not can_branch(work.cell.entrant):
            return []
        optim = work.cell.entrant.config.optim
        twins = [
            other
            for key, other in self.folder.by_key.items()
            if other.fingerprint == trial.fingerprint
            and (other.role, other.lr, other.seed) == (trial.role, trial.lr, trial.seed)
            and other.steps < trial.steps
            and 0 < (decay_start(optim, other.steps) or 0) < other.steps
            and (other.status == "completed" or (other.status == "unfinished" and key in self.work))
        ]
        return sorted(twins, key=lambda other: -other.steps)

    def steps_to_train(self, work: Work) -> int:
        """Return the trial's steps without those that a branch will spare it."""
        twins = self.shorter_twins(work)
        spared = decay_start(work.cell.entrant.config.optim, twins[0].steps) if twins else 0
        return work.trial.steps - (spared or 0)


def can_branch(entrant: Entrant) -> bool:
    """Whether runs of different lengths are the same until the shorter one decays.

    That needs the `wsd` schedule, and a warm-up that is a number of steps rather than a fraction of the run.
    """
    config = entrant.config
    has_fixed_warmup = config.optim.warmup == 0 or config.optim.warmup >= 1
    return config.optim.schedule == "wsd" and has_fixed_warmup and not config.train.init_from


def _name(cell: Cell, role: Role, lr: float, seed: int, key: str) -> str:
    """Name a run folder. A candidate's name may hold any characters, so only the harmless ones are kept."""
    variant = cell.entrant.variant
    words = re.findall(r"[A-Za-z0-9_]+", f"{variant.candidate} {variant.size or ''}")
    entrant = "-".join(words)[:_MAX_NAME_CHARACTERS] or "model"
    budget = f"{cell.budget:.3g}".replace("+", "")
    purpose = {"timing": "timing", "search": f"{budget}-lr-{lr:g}", "seed": f"{budget}-seed-{seed}"}[role]
    return f"{entrant}-{purpose}-{key[:_NAME_HASH_DIGITS]}"
