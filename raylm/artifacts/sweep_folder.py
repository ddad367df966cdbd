"""The folder of a sweep, and the ranking of its trials.

    sweep.json    the sweep's identity and the state of every trial; a resumed sweep goes on from this file
    attempt.json  the number of trials, their data sets, and how the latest start ended
    trials.csv    a row for each trial, the best first
    best.yaml     the recipe of the best point, with its first seed
    trial-000/    an ordinary run folder for each trial

trials.csv and best.yaml are derived from sweep.json whenever it is saved.
"""

from __future__ import annotations

import statistics
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal

from raylm.artifacts.attempt import Attempt, State
from raylm.artifacts.leaks import LEAK_KEY, describe_leak
from raylm.artifacts.run import READING, READING_KEY, Run, differences
from raylm.artifacts.spreadsheet import to_csv
from raylm.artifacts.user_files import check_unused, rewrite
from raylm.errors import UserError, check_version
from raylm.storage import Place

if TYPE_CHECKING:
    import pandas as pd

FORMAT = "raylm sweep"
VERSION = 1
RECORD = "sweep.json"
TRIALS_TABLE = "trials.csv"
BEST_RECIPE = "best.yaml"
LOST_COLUMN = "text_lost"
TASK_ITEMS_KEY = "the items of the metric's task"  # In the identity of a sweep whose metric is a task's score.
NO_METRIC = "There is no metric"  # This begins the reason of a trial that did not log the sweep's metric.
# A tokenizer that loses more of the validation text than this has a clearly easier task. A smaller loss saves it less
# than 0.01 bits per byte, since a byte has 8.
MAX_HARMLESS_LOSS = 0.001
_STORAGE_ADVICE = "make room or restore the connection"  # The first release failed a trial with this advice.

# "stopped" means stopped early by ASHA, and "invalid" that the point's values do not go together. A trial that the
# user or the time budget interrupted stays "unfinished".
Status = Literal["unfinished", "completed", "stopped", "diverged", "failed", "invalid"]


@dataclass
class Trial:
    """One training run of a sweep. The names of these fields are keys in sweep.json."""

    name: str  # Also the name of its run folder.
    point: int  # The number of its point. Trials that differ only in their seed have the same.
    values: dict[str, Any]  # The values of the searched settings.
    seed: int | None = None  # Set only if the sweep has several seeds for each point.
    status: Status = "unfinished"
    score: float | None = None  # The metric's latest value. For a completed trial, on the whole validation split.
    steps: int = 0
    parameters: int | None = None
    flops: float | None = None
    reason: str = ""  # Why it diverged, failed or is invalid.
    # The evaluations that ASHA has seen, each as (fraction of the trial done, score).
    judged: list[tuple[float, float]] = field(default_factory=list)
    lost_fraction: float | None = None  # Of the validation text, by its tokenizer. It is None until it is known.
    leak: str | None = None  # What its model sees that it must not. Its score is then not valid.

    @property
    def is_lossy(self) -> bool:
        """Whether its tokenizer lost so much text that it must not compete with the trials that lost none."""
        return (self.lost_fraction or 0) > MAX_HARMLESS_LOSS

    def reopen(self) -> None:
        self.status = "unfinished"
        self.reason = ""


@dataclass
class SweepFolder:
    """The content of sweep.json. Changes reach the folder only through `save`."""

    place: Place
    identity: dict[str, Any]
    metric: str
    sign: int  # +1 to minimise the metric, -1 to maximise it.
    trials: list[Trial] = field(default_factory=list)
    reading: int | None = READING  # It is None for a sweep that began before this was recorded.
    file_hashes: dict[str, str] = field(default_factory=dict)  # Of trials.csv and best.yaml, as they were written.

    @classmethod
    def at(cls, place: Place) -> SweepFolder | None:
        """Load the sweep in a folder, or return None if the folder holds none."""
        if not (place / RECORD).exists():
            return None
        record = (place / RECORD).read_json()
        if not isinstance(record, dict) or record.get("format") != FORMAT:
            raise UserError(f"raylm did not write {place / RECORD}. Move it away, or choose another run.dir.")
        try:
            check_version("sweep folder", place, record["version"], VERSION)
            return cls(
                place,
                identity=record["identity"],
                metric=record["metric"],
                sign=record["sign"],
                trials=[Trial(**fields) for fields in record["trials"]],
                reading=record.get(READING_KEY),
                file_hashes=record.get("file_hashes", {}),
            )
        except (KeyError, TypeError):
            raise UserError(f"{place / RECORD} is damaged. Restore it, or choose another run.dir.") from None

    @classmethod
    def check(cls, place: Place) -> None:
        """Raise a `UserError` unless the folder holds a sweep, or a new one may begin there."""
        if cls.at(place) is None:
            check_unused(place, "sweep")

    @classmethod
    def open(cls, place: Place, identity: dict[str, Any], metric: str, sign: int) -> SweepFolder:
        """Load the sweep in a folder, or begin a new one there. The caller must hold the folder's lock."""
        cls.check(place)
        folder = cls.at(place) or cls(place, identity=identity, metric=metric, sign=sign)
        folder._adopt(identity, metric, sign)
        place.remove_drafts()
        folder.save()
        return folder

    def _adopt(self, identity: dict[str, Any], metric: str, sign: int) -> None:
        """Go on under this identity. It may have another metric only if no trial has a score in the present one."""
        stored_identity = self.identity
        if all(trial.score is None for trial in self.trials):
            of_metric = ("metric", "sweep.mode", TASK_ITEMS_KEY)
            stored_identity = stored_identity | {key: identity.get(key) for key in of_metric}
        changes = differences(stored_identity, identity)
        if changes:
            raise UserError(f"{self.place} holds another sweep: {'; '.join(changes)}. Choose another run.dir.")

        for trial in self.trials:
            lacked_other_metric = metric != self.metric and trial.reason.startswith(NO_METRIC)
            if trial.status == "failed" and (lacked_other_metric or _STORAGE_ADVICE in trial.reason):
                trial.reopen()
        self.identity = identity
        self.metric = metric
        self.sign = sign  # The first release misjudged the direction of some metrics.

    @property
    def attempt(self) -> Attempt:
        return Attempt(self.place)

    def state(self) -> State:
        """Return whether the sweep is running, stopped, crashed or completed, and why."""
        state = self.attempt.state()
        was_not_recorded = state.status == "stopped" and state.started is None
        if was_not_recorded and self.best() and all(trial.status != "unfinished" for trial in self.trials):
            return replace(state, status="completed", reason="")
        return state

    def run(self, trial: Trial) -> Run:
        return Run(self.place / trial.name)

    def points(self) -> dict[int, list[Trial]]:
        """Return the trials, grouped by the number of their point."""
        points: dict[int, list[Trial]] = {}
        for trial in self.trials:
            points.setdefault(trial.point, []).append(trial)
        return points

    def ranked(self) -> list[Trial]:
        """Return the trials, the best first.

        Points whose trials have all completed come first, in the order of their mean scores, but lossy ones after the
        others. The other points follow, in the order of how many steps they trained. A point's trials stay in the order
        of their seeds, since the seed with the best score was only lucky. Points whose model leaks come last of all.
        """

        def rank(trials: list[Trial]) -> tuple[float, ...]:
            scores = final_scores(trials)
            first = trials[0]
            leaks = any(trial.leak for trial in trials)
            if scores:
                return (leaks, 0, first.is_lossy, self.sign * statistics.fmean(scores))
            return (leaks, 1, first.is_lossy, -first.steps, self.sign * (first.score or 0))

        return [trial for trials in sorted(self.points().values(), key=rank) for trial in trials]

    def best(self) -> Trial | None:
        """Return the first completed trial of the best point."""
        return next((trial for trial in self.ranked() if trial.status == "completed"), None)

    def rows(self) -> list[dict[str, Any]]:
        """Return the rows of trials.csv, the best first."""
        points = self.points()
        has_several_seeds = len(self.trials) > len(points)
        has_lost_text = any(trial.lost_fraction for trial in self.trials)
        has_leak = any(trial.leak for trial in self.trials)
        rows = []
        for trial in self.ranked():
            row = {"trial": trial.name, "status": trial.status, **trial.values, self.metric: trial.score}
            if has_several_seeds:
                scores = final_scores(points[trial.point])
                row["train.seed"] = trial.seed
                row[f"{self.metric}/mean"] = statistics.mean(scores) if scores else None
                row[f"{self.metric}/std"] = statistics.stdev(scores) if len(scores) > 1 else None
            if has_lost_text:
                row[LOST_COLUMN] = trial.lost_fraction
            if has_leak:
                row[LEAK_KEY] = trial.leak
            row.update(steps=trial.steps, parameters=trial.parameters, flops=trial.flops, reason=trial.reason)
            rows.append(row)
        return rows

    def frame(self) -> pd.DataFrame:
        """Return the rows as the data frame that `raylm.sweep` gives its caller."""
        import pandas as pd

        frame = pd.DataFrame(self.rows())
        if self.trials:
            frame = frame.astype({"parameters": "Int64"})  # Otherwise one missing count turns them all into floats.
        frame.attrs["path"] = str(self.place)
        frame.attrs["best"] = str(self.place / BEST_RECIPE)
        return frame

    def save(self) -> None:
        try:
            if self.trials:
                self._rewrite(TRIALS_TABLE, to_csv(self.frame()).encode())
            self._write_best_recipe()
        finally:  # The record matters more, but comes last because it has the hashes of the other two files.
            self._write_record()

    def _write_record(self) -> None:
        record = {
            "format": FORMAT,
            "version": VERSION,
            "identity": self.identity,
            "metric": self.metric,
            "sign": self.sign,
            "file_hashes": self.file_hashes,
            "trials": [vars(trial) for trial in self.trials],
        }
        if self.reading is not None:
            record[READING_KEY] = self.reading
        (self.place / RECORD).write_json(record)

    def _write_best_recipe(self) -> None:
        best = self.best()
        if best is None or not self.run(best).config_file.exists():  # The user may have deleted the trial's folder.
            return
        if BEST_RECIPE not in self.file_hashes and (self.place / BEST_RECIPE).exists():
            self.file_hashes[BEST_RECIPE] = self._hash_of_copied_recipe()
        recipe = self.run(best).config_file.read()
        if best.lost_fraction:
            recipe = f"# Warning: {describe_lost_text(best, self.metric)}\n".encode() + recipe
        if best.leak:
            recipe = f"# Warning: {describe_leak(best.leak)}\n".encode() + recipe
        self._rewrite(BEST_RECIPE, recipe)

    def _hash_of_copied_recipe(self) -> str:
        """The first release stored no hash of best.yaml, which was a plain copy of one trial's recipe."""
        current_hash = (self.place / BEST_RECIPE).digest()
        is_a_copy = any(self.run(trial).config_file.digest() == current_hash for trial in self.ranked())
        return str(current_hash) if is_a_copy else "edited"

    def _rewrite(self, name: str, content: bytes) -> None:
        self.file_hashes[name] = rewrite(self.place / name, content, self.file_hashes.get(name))


def final_scores(trials: list[Trial]) -> list[float]:
    """Return the final score of each of a point's trials, or an empty list unless they have all completed."""
    scores = [trial.score for trial in trials if trial.status == "completed" and trial.score is not None]
    return scores if len(scores) == len(trials) else []


def describe_lost_text(trial: Trial, metric: str) -> str:
    return (
        f"The tokenizer of {trial.name} lost {100 * (trial.lost_fraction or 0):.3g}% of the validation text, so its "
        f"{metric} is not that of the whole text."
    )
