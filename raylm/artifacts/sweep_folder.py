"""A sweep folder's record of its trials, from which `trials.csv` and `best.yaml` follow."""

from __future__ import annotations

import statistics
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from raylm.artifacts.run import Run, differences
from raylm.errors import UserError, check_version
from raylm.storage import Place

if TYPE_CHECKING:
    import pandas as pd

VERSION = 1
RECORD = "sweep.json"
Status = Literal["unfinished", "completed", "stopped", "diverged", "failed", "invalid"]


@dataclass
class Trial:
    name: str  # Of its run folder.
    point: int
    values: dict[str, Any]
    seed: int | None = None
    status: Status = "unfinished"
    score: float | None = None  # The metric: in the end on the whole validation split.
    steps: int = 0
    parameters: int | None = None
    flops: float | None = None
    reason: str = ""
    judged: list[tuple[float, float]] = field(default_factory=list)  # The share done and the score, at evaluations.


@dataclass
class SweepFolder:
    place: Place
    identity: dict[str, Any]
    metric: str
    sign: int  # What makes the metric a loss.
    trials: list[Trial] = field(default_factory=list)

    @classmethod
    def at(cls, place: Place) -> SweepFolder | None:
        if not (place / RECORD).exists():
            return None
        record = (place / RECORD).read_json()
        check_version("sweep folder", place, record["version"], VERSION)
        return cls(
            place, record["identity"], record["metric"], record["sign"], [Trial(**it) for it in record["trials"]]
        )

    @classmethod
    def open(cls, place: Place, identity: dict[str, Any], metric: str, sign: int) -> SweepFolder:
        """The sweep in this folder, or a new one."""
        if not (ledger := cls.at(place)):
            if strangers := [child.name for child in place.children() if not child.name.startswith(".")]:
                raise UserError(f"run.dir: {place} holds {strangers[0]} and is no sweep. Choose a new folder.")
            return cls(place, identity, metric, sign)
        if changed := differences(ledger.identity, identity):
            raise UserError(f"{place} holds another sweep: {'; '.join(changed)}. Choose another run.dir.")
        return ledger

    def run(self, trial: Trial) -> Run:
        return Run(self.place / trial.name)

    def points(self) -> dict[int, list[Trial]]:
        points: dict[int, list[Trial]] = {}
        for trial in self.trials:
            points.setdefault(trial.point, []).append(trial)
        return points

    def scores(self, point: int) -> list[float]:
        """Those of all of a point's seeds, if all have completed."""
        trials = [trial for trial in self.trials if trial.point == point]
        scores = [trial.score for trial in trials if trial.status == "completed" and trial.score is not None]
        return scores if len(scores) == len(trials) else []

    def ranked(self) -> list[Trial]:
        """Completed points by their mean, then the others by how far they came."""
        means = {point: statistics.mean(scores) for point in self.points() if (scores := self.scores(point))}

        def rank(trial: Trial) -> tuple[float, ...]:
            own = self.sign * (trial.score or 0)
            return (
                (0, self.sign * means[trial.point], trial.point, own)
                if trial.point in means
                else (1, -trial.steps, own)
            )

        return sorted(self.trials, key=rank)

    def best(self) -> Trial | None:
        return next((trial for trial in self.ranked() if trial.status == "completed"), None)

    def rows(self) -> list[dict[str, Any]]:
        has_seeds = len(self.trials) > len(self.points())
        rows = []
        for trial in self.ranked():
            row = {"trial": trial.name, "status": trial.status, **trial.values, self.metric: trial.score}
            if has_seeds:
                scores = self.scores(trial.point)
                row["train.seed"] = trial.seed
                row[f"{self.metric}/mean"] = statistics.mean(scores) if scores else None
                row[f"{self.metric}/std"] = statistics.stdev(scores) if len(scores) > 1 else None
            rows.append(row | {key: getattr(trial, key) for key in ("steps", "parameters", "flops", "reason")})
        return rows

    def frame(self) -> pd.DataFrame:
        import pandas as pd

        frame = pd.DataFrame(self.rows())
        frame = frame.astype({"parameters": "Int64"}) if self.trials else frame
        frame.attrs |= {"path": str(self.place), "best": str(self.place / "best.yaml")}
        return frame

    def save(self) -> None:
        record = {"format": "raylm sweep", "version": VERSION, "identity": self.identity, "metric": self.metric}
        (self.place / RECORD).write_json(record | {"sign": self.sign, "trials": [asdict(it) for it in self.trials]})
        if self.trials:
            frame = self.frame()
            texts = {name: frame[name].map(_inert) for name in frame if frame[name].dtype.kind == "O"}
            (self.place / "trials.csv").write(frame.assign(**texts).to_csv(index=False).encode())
        if best := self.best():
            (self.place / "best.yaml").write(self.run(best).config_file.read())


def _inert(cell: Any) -> Any:
    """A spreadsheet would run text that begins like a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell
