"""What the report shows of one run, read once from its folder."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

import yaml

from raylm.artifacts.leaks import LEAK_MARK
from raylm.artifacts.metrics_log import read_records
from raylm.artifacts.run import DATA_KEY, FINGERPRINT_KEY, Run
from raylm.results.status import StatusRow
from raylm.settings.section import flatten
from raylm.terminal import cell, duration, short
from raylm.training.tasks.scores import Scores
from raylm.training.tasks.suite import from_metrics

MAX_SAMPLES = 3
# A spike is a training loss that is this many times the highest of the few records before it.
SPIKE_RATIO = 1.25
SPIKE_BASELINE_RECORDS = 5
PARTIAL_MARK = "*"
LOSSY_MARK = "†"

Point = tuple[float, float]


class Fingerprint(NamedTuple):
    """Two runs' validation losses compare if these hashes are equal."""

    tokenizer: str
    sequences: str


@dataclass(frozen=True, eq=False)
class RunSummary:
    name: str
    state: StatusRow
    fingerprint: Fingerprint
    data_identity: str
    settings: dict[str, Any]  # From config.yaml, by dotted key.
    metrics: list[dict[str, Any]]
    samples: list[dict[str, Any]]  # The last few.
    nested_report: dict[str, Any]

    @classmethod
    def read(cls, run: Run, name: str, state: StatusRow) -> Self:
        record = run.record() or {}
        return cls(
            name=f"{name} {LEAK_MARK}" if state.leak else name,  # So every table and legend shows the mark.
            state=state,
            fingerprint=Fingerprint(record[FINGERPRINT_KEY]["tokenizer"], record[FINGERPRINT_KEY]["rows"]),
            data_identity=record["identity"][DATA_KEY],
            settings=flatten(yaml.safe_load(run.config_file.read())),
            metrics=[line for line in run.metrics if isinstance(line, dict) and "step" in line],
            samples=read_records(run.samples_file)[-MAX_SAMPLES:],
            nested_report=run.report,
        )

    @cached_property
    def report(self) -> dict[str, Any]:
        """The content of report.json, by dotted key."""
        return flatten(self.nested_report)

    @cached_property
    def family(self) -> str:
        return str(self.settings.get("model.family", "")).rpartition(":")[2]

    @cached_property
    def keys(self) -> list[str]:
        """The keys of the metrics log, in the order in which they first occur."""
        return list(dict.fromkeys(key for record in self.metrics for key in record))

    def points(self, key: str, x_key: str = "step") -> list[Point]:
        """One metric against another, from the metrics log."""
        if key not in self.keys:
            return []
        return [(record.get(x_key, 0), record[key]) for record in self.metrics if record.get(key) is not None]

    def peaks(self, key: str) -> list[Point]:
        """A metric's largest value in each interval, at its own step. An older log has only the logged values."""
        return [
            (record.get(f"{key}_max_step", record["step"]), value)
            for record in self.metrics
            if (value := record.get(f"{key}_max", record.get(key))) is not None
        ]

    def latest(self, key: str) -> Any:
        """A metric's last value, or None. report.json comes before the metrics log, since it covers whole splits."""
        reported = self.report.get(key.replace("/", "."))
        if reported is not None:
            return reported
        return next((record[key] for record in reversed(self.metrics) if record.get(key) is not None), None)

    @property
    def is_partial(self) -> bool:
        """Whether its validation figures come from the log, and so from only `train.eval_rows` sequences."""
        return "val.loss" not in self.report and "val/loss" in self.keys

    @property
    def is_bound(self) -> bool:
        """Whether its bits per byte are only an upper bound."""
        return bool(self.latest("val/is_bound"))

    @property
    def lost_fraction(self) -> float:
        return self.latest("val/lost_fraction") or 0.0

    def task_scores(self, prefix: str = "") -> dict[str, tuple[int, Scores]]:
        """For each task, the last step at which it was scored, and those scores."""
        latest: dict[str, tuple[int, Scores]] = {}
        for record in self.metrics:
            latest |= {name: (record["step"], scores) for name, scores in from_metrics(record, prefix).items()}
        # A run that was resumed only to write its report may have tasks that are in no record.
        reported = from_metrics(flatten(self.nested_report, separator="/"), prefix)
        return latest | {name: (self.report["steps"], scores) for name, scores in reported.items()}

    def rank(self) -> tuple[bool, bool, bool, float]:
        """A sort key among runs whose losses compare. A partial loss never ranks above one on the whole split."""
        loss = self.latest("val/loss")
        return bool(self.state.leak), loss is None, self.is_partial, loss or 0.0

    def largest_spike(self) -> Point | None:
        """The step and the value at which the training loss rose the most above the records before it."""
        largest = None
        largest_ratio = SPIKE_RATIO
        peaks = self.peaks("train/loss")
        for index in range(1, len(peaks)):
            baseline = max(loss for _, loss in peaks[max(0, index - SPIKE_BASELINE_RECORDS) : index])
            if baseline > 0 and peaks[index][1] / baseline > largest_ratio:
                largest = peaks[index]
                largest_ratio = peaks[index][1] / baseline
        return largest

    @cached_property
    def cells(self) -> dict[str, str]:
        """The run's row in the table at the top of the report. A cell that is not known is empty."""
        parameters = self.latest("parameters")
        tokens = self.latest("tokens")
        seconds = self.latest("perf/train_seconds")
        mfu = self.latest("utilisation") or self.latest("perf/utilisation")
        spike = self.largest_spike()
        steps = f"{self.state.step:,}"
        if self.state.steps and self.state.steps != self.state.step:
            steps += f" of {self.state.steps:,}"
        partial = PARTIAL_MARK if self.is_partial else ""
        leaky = LEAK_MARK if self.state.leak else ""
        lossy = LOSSY_MARK if self.lost_fraction else ""
        bound = "≤ " if self.is_bound and self.latest("val/bits_per_byte") is not None else ""
        return {
            "status": self.state.status,
            "validation loss": _marked(self.latest("val/loss"), partial + leaky),
            "bits per byte": bound + _marked(self.latest("val/bits_per_byte"), partial + lossy + leaky),
            "unigram": _marked(self.latest("val/unigram_loss"), partial),
            "test loss": _marked(self.latest("test/loss"), leaky),
            "largest spike": f"{short(spike[1])} at step {spike[0]:,}" if spike else "",
            "family": self.family,
            "parameters": short(parameters) if parameters else "",
            "steps": steps,
            "tokens": short(tokens) if tokens else "",
            "training time": duration(seconds) if seconds else "",
            "MFU": f"{mfu:.0%}" if mfu else "",
        }


def _marked(value: float | None, marks: str) -> str:
    return "" if value is None else f"{cell(value)}{marks}"
