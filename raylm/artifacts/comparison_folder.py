"""The folder of a comparison.

    comparison.json   the data that all its runs share, and every trial with its scores; a resume goes on from this file
    attempt.json      the data sets of the latest start, and how that start ended
    NAME-HASH/        an ordinary run folder for each trial

The results, such as results.csv, are derived from comparison.json by `raylm.results.comparison`.

A trial is known by a hash of all that determines its result, and not by its candidate's name. So the folder only ever
gains trials: a command uses those that it needs, whichever command trained them, and an edited model gets new ones.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal

from raylm.artifacts.attempt import Attempt, State
from raylm.artifacts.run import Run, differences
from raylm.artifacts.user_files import check_unused
from raylm.errors import UserError, check_version
from raylm.storage import Place

FORMAT = "raylm comparison"
VERSION = 1
RECORD = "comparison.json"

# A "timing" trial measures the speed of a step, a "search" trial tries a learning rate, and a "seed" trial is scored.
Role = Literal["timing", "search", "seed"]
Status = Literal["unfinished", "completed", "diverged", "failed"]


@dataclass
class Trial:
    """One training run of a comparison. The names of these fields are keys in comparison.json."""

    name: str  # Also the name of its run folder.
    role: Role
    fingerprint: str  # A hash of its candidate's code, settings and data.
    steps: int
    lr: float
    seed: int  # It is added to `train.seed` and `data.seed`. The search has 0, and the fresh seeds count from 1.
    status: Status = "unfinished"
    reason: str = ""  # Why it diverged or failed.
    origin: str | None = None  # The name of the shorter trial that it branched off.

    # These are known once it has completed.
    score: float | None = None  # Bits per byte: on the test split for a seed, and otherwise on the validation split.
    is_bound: bool = False
    unigram_ratio: float | None = None  # A seed's test loss, divided by that of the unigram baseline.
    leak: str | None = None  # How the model sees what it must not, if it does.
    tokens: int = 0
    flops: float = 0.0
    seconds: float = 0.0  # In training steps. Like the tokens and FLOPs, this includes those before a branch.
    own_seconds: float = 0.0  # In the steps that it trained itself.
    seconds_per_step: float | None = None  # Only a timing trial has this.
    hardware: str = ""
    tasks: dict[str, Any] = field(default_factory=dict)
    task_items: str | None = None  # A hash of the items on which `tasks` were scored.
    warnings: list[str] = field(default_factory=list)

    def reopen(self) -> None:
        self.status = "unfinished"
        self.reason = ""


@dataclass
class ComparisonFolder:
    """The content of comparison.json. Changes reach the folder only through `save`."""

    place: Place
    identity: dict[str, Any]  # The shared data and context.
    by_key: dict[str, Trial] = field(default_factory=dict)
    current: list[str] = field(default_factory=list)  # The keys of the trials that the latest command uses.
    expected: int = 0  # How many trials that command needs, unless a search has to go on.

    @classmethod
    def at(cls, place: Place) -> ComparisonFolder | None:
        """Load the comparison in a folder, or return None if the folder holds none."""
        if not (place / RECORD).exists():
            return None
        record = (place / RECORD).read_json()
        if not isinstance(record, dict) or record.get("format") != FORMAT:
            return None
        try:
            check_version("comparison folder", place, record["version"], VERSION)
            return cls(
                place,
                identity=record["identity"],
                by_key={key: Trial(**fields) for key, fields in record["trials"].items()},
                current=record["current"],
                expected=record["expected"],
            )
        except (KeyError, TypeError, AttributeError):
            raise UserError(f"{place / RECORD} is damaged. Restore it, or choose another run.dir.") from None

    @classmethod
    def check(cls, place: Place) -> None:
        """Raise a `UserError` unless the folder holds a comparison, or a new one may begin there."""
        if cls.at(place) is None:
            check_unused(place, "comparison")

    @classmethod
    def open(cls, place: Place, identity: dict[str, Any]) -> ComparisonFolder:
        """Load the comparison in a folder, or begin a new one. This writes nothing."""
        cls.check(place)
        folder = cls.at(place) or cls(place, identity)
        changes = differences(folder.identity, identity)
        if changes:
            raise UserError(
                f"{place} holds a comparison on other data: {'; '.join(changes)}. The data settings come from the "
                "first recipe, so keep that one first, or choose another run.dir."
            )
        # A crash may have had a cause outside the trial, such as too little memory, so each start tries once more.
        for trial in folder.by_key.values():
            if trial.status == "failed":
                trial.reopen()
        return folder

    @property
    def trials(self) -> list[Trial]:
        """The trials of the latest command."""
        return [self.by_key[key] for key in self.current]

    @property
    def attempt(self) -> Attempt:
        return Attempt(self.place)

    def state(self) -> State:
        return self.attempt.state()

    def run(self, trial: Trial) -> Run:
        return Run(self.place / trial.name)

    def save(self) -> None:
        record = {
            "format": FORMAT,
            "version": VERSION,
            "identity": self.identity,
            "current": self.current,
            "expected": self.expected,
            "trials": {key: vars(trial) for key, trial in self.by_key.items()},
        }
        (self.place / RECORD).write_json(record)
