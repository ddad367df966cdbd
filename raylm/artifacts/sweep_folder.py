"""The folder of a sweep, and the ranking of its trials.

    sweep.json    the sweep's identity and the state of every trial; a resumed sweep goes on from this file
    attempt.json  the number of trials, their data sets, and how the latest start ended
    trials.csv    a row for each trial, the best first
    best.yaml     a copy of the best trial's recipe
    trial-000/    an ordinary run folder for each trial

trials.csv and best.yaml are derived from sweep.json whenever it is saved.
"""

from __future__ import annotations

import statistics
from dataclasses import asdict, dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal

from raylm.artifacts.attempt import Attempt, State
from raylm.artifacts.run import READING, READING_KEY, Run, differences
from raylm.errors import UserError, check_version
from raylm.storage import Place

if TYPE_CHECKING:
    import pandas as pd

VERSION = 1
RECORD = "sweep.json"
TRIALS_TABLE = "trials.csv"
BEST_RECIPE = "best.yaml"
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")  # A spreadsheet may run a cell that begins with one of these.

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


@dataclass
class SweepFolder:
    """The content of sweep.json. Changes reach the folder only through `save`."""

    place: Place
    identity: dict[str, Any]
    metric: str
    sign: int  # +1 to minimise the metric, -1 to maximise it.
    trials: list[Trial] = field(default_factory=list)
    reading: int | None = READING  # It is None for a sweep that began before this was recorded.

    @classmethod
    def at(cls, place: Place) -> SweepFolder | None:
        """Load the sweep in a folder, or return None if the folder holds none."""
        if not (place / RECORD).exists():
            return None
        record = (place / RECORD).read_json()
        check_version("sweep folder", place, record["version"], VERSION)
        trials = [Trial(**fields) for fields in record["trials"]]
        return cls(
            place,
            identity=record["identity"],
            metric=record["metric"],
            sign=record["sign"],
            trials=trials,
            reading=record.get(READING_KEY),
        )

    @classmethod
    def open(cls, place: Place, identity: dict[str, Any], metric: str, sign: int) -> SweepFolder:
        """Load the sweep in a folder, or begin a new one there. Raise a `UserError` if it holds anything else."""
        existing = cls.at(place)
        if existing is None:
            visible_names = [child.name for child in place.children() if not child.name.startswith(".")]
            if visible_names:
                raise UserError(f"run.dir: {place} holds {visible_names[0]} and is no sweep. Choose a new folder.")
            return cls(place, identity=identity, metric=metric, sign=sign)

        changes = differences(existing.identity, identity)
        if changes:
            raise UserError(f"{place} holds another sweep: {'; '.join(changes)}. Choose another run.dir.")
        return existing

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

    def scores(self, point: int) -> list[float]:
        """Return the final score of each of a point's trials, or an empty list unless they have all completed."""
        trials = [trial for trial in self.trials if trial.point == point]
        scores = [trial.score for trial in trials if trial.status == "completed" and trial.score is not None]
        return scores if len(scores) == len(trials) else []

    def ranked(self) -> list[Trial]:
        """Return the trials, the best first.

        Points whose trials have all completed come first, in the order of their mean scores. The other trials follow,
        in the order of how many steps they trained.
        """
        mean_losses = {}
        for point in self.points():
            scores = self.scores(point)
            if scores:
                mean_losses[point] = self.sign * statistics.mean(scores)

        def loss(trial: Trial) -> float:
            return self.sign * (trial.score or 0)

        complete = [trial for trial in self.trials if trial.point in mean_losses]
        complete.sort(key=lambda trial: (mean_losses[trial.point], trial.point, loss(trial)))
        others = [trial for trial in self.trials if trial.point not in mean_losses]
        others.sort(key=lambda trial: (-trial.steps, loss(trial)))
        return complete + others

    def best(self) -> Trial | None:
        return next((trial for trial in self.ranked() if trial.status == "completed"), None)

    def rows(self) -> list[dict[str, Any]]:
        """Return the rows of trials.csv, the best first."""
        has_several_seeds = len(self.trials) > len(self.points())
        rows = []
        for trial in self.ranked():
            row = {"trial": trial.name, "status": trial.status, **trial.values, self.metric: trial.score}
            if has_several_seeds:
                scores = self.scores(trial.point)
                row["train.seed"] = trial.seed
                row[f"{self.metric}/mean"] = statistics.mean(scores) if scores else None
                row[f"{self.metric}/std"] = statistics.stdev(scores) if len(scores) > 1 else None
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
        record = {
            "format": "raylm sweep",
            "version": VERSION,
            "identity": self.identity,
            "metric": self.metric,
            "sign": self.sign,
            "trials": [asdict(trial) for trial in self.trials],
        }
        if self.reading is not None:
            record[READING_KEY] = self.reading
        (self.place / RECORD).write_json(record)

        if self.trials:
            (self.place / TRIALS_TABLE).write(self._to_csv().encode())

        best = self.best()
        if best:
            (self.place / BEST_RECIPE).write(self.run(best).config_file.read())

    def _to_csv(self) -> str:
        frame = self.frame()
        for column in frame.columns:
            may_hold_text = frame[column].dtype.kind == "O"
            if may_hold_text:
                frame[column] = frame[column].map(_escape_formula)
        return frame.to_csv(index=False)


def _escape_formula(cell: Any) -> Any:
    """Put an apostrophe before text that a spreadsheet would take for a formula."""
    if isinstance(cell, str) and cell.startswith(_FORMULA_STARTS):
        return f"'{cell}"
    return cell
