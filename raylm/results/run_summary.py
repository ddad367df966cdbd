"""What the report shows of one run, read once from its folder."""

from dataclasses import dataclass
from typing import Any, Self

import yaml

from raylm.artifacts.metrics_log import read_records
from raylm.artifacts.run import Run
from raylm.settings.section import flatten
from raylm.terminal import duration, short

MAX_SAMPLES = 3


@dataclass(frozen=True)
class RunSummary:
    name: str
    colour: str
    status: str
    record: dict[str, Any]  # From run.json.
    settings: dict[str, Any]  # From config.yaml, by dotted key.
    metrics: list[dict[str, Any]]
    samples: list[dict[str, Any]]  # The last few.
    report: dict[str, Any]

    @classmethod
    def read(cls, run: Run, name: str, colour: str, trial_status: str | None) -> Self:
        """`trial_status` is for a trial of a sweep, which knows better than the run folder why the run ended."""
        report = run.report
        return cls(
            name=name,
            colour=colour,
            status=trial_status or report.get("status", "unfinished"),
            record=run.record() or {},
            settings=flatten(yaml.safe_load(run.config_file.read())),
            metrics=run.metrics,
            samples=read_records(run.samples_file)[-MAX_SAMPLES:],
            report=report,
        )

    def points(self, key: str, x_key: str = "step") -> list[tuple[float, float]]:
        """One metric against another, from the metrics log."""
        return [(record.get(x_key, 0), record[key]) for record in self.metrics if record.get(key) is not None]

    def latest(self, key: str) -> Any:
        """A metric's last value, or None. report.json comes before the metrics log, since it covers whole splits."""
        reported = flatten(self.report).get(key.replace("/", "."))
        if reported is not None:
            return reported
        points = self.points(key)
        return points[-1][1] if points else None

    def table_row(self) -> dict[str, Any]:
        """The run's row in the table at the top of the report. A cell that is not known is None."""
        parameters = self.latest("parameters")
        tokens = self.latest("tokens")
        seconds = self.latest("perf/train_seconds")
        mfu = self.latest("utilisation") or self.latest("perf/utilisation")
        return {
            "status": self.status,
            "family": self.settings["model.family"].rpartition(":")[2],
            "parameters": short(parameters) if parameters else parameters,
            "steps": self.latest("step"),
            "tokens": short(tokens) if tokens else tokens,
            "training time": duration(seconds) if seconds else seconds,
            "MFU": f"{mfu:.0%}" if mfu else mfu,
            "validation loss": self.latest("val/loss"),
            "unigram": self.latest("val/unigram_loss"),
            "bits per byte": self.latest("val/bits_per_byte"),
            "test loss": self.latest("test/loss"),
        }
