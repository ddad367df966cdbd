"""One self-contained HTML page for runs and sweeps, finished or not."""

import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib import resources
from typing import Any

import jinja2
import yaml

from raylm.artifacts.metrics_log import read_records
from raylm.artifacts.run import Run
from raylm.artifacts.sweep_folder import SweepFolder
from raylm.errors import UserError
from raylm.results import charts
from raylm.results.charts import COLOURS, Chart, Line
from raylm.settings.section import flatten
from raylm.storage import Place
from raylm.terminal import cell, duration, printable, short

SAMPLES = 3
_AXES = {"step": "steps", "tokens": "tokens", "perf/train_seconds": "training seconds"}
_TITLES = {
    "train/lr": "Learning rate",
    "train/grad_norm": "Gradient norm",
    "perf/tokens_per_s": "Tokens a second",
    "perf/utilisation": "Share of the device's peak",
    "val/accuracy": "Validation accuracy",
    "val/bits_per_byte": "Validation bits per byte",
    "val/active_expert_loss": "Validation loss with the active expert only",
    "moe/balance_loss": "Balance loss",
    "srcn/spike_rate": "Spike rate",
}
# Charts of one run, with a line for each key that matches.
_FANS = {
    r"moe/load/(\d+)": ("Expert loads; dashes mark rotations", "expert {}"),
    r"val/mask_([\d.]+)/accuracy": ("Accuracy by mask rate", "rate {}"),
    r"val/(?!mask_)(.+)/loss": ("Validation loss by source", "{}"),
}


@dataclass(frozen=True)
class _Entry:
    name: str
    colour: str
    status: str
    record: dict[str, Any]
    settings: dict[str, Any]
    metrics: list[dict[str, Any]]
    samples: list[dict[str, Any]]
    report: dict[str, Any]

    @classmethod
    def of(cls, run: Run, name: str, number: int, status: str | None) -> "_Entry":
        settings, report = flatten(yaml.safe_load(run.config_file.read())), run.report
        status = status or report.get("status", "unfinished")
        samples, colour = read_records(run.samples_file)[-SAMPLES:], COLOURS[number % len(COLOURS)]
        return cls(name, colour, status, run.record() or {}, settings, run.metrics, samples, report)

    def points(self, key: str, x: str = "step") -> list[tuple[float, float]]:
        return [(record.get(x, 0), record[key]) for record in self.metrics if record.get(key) is not None]

    def latest(self, key: str) -> Any:
        """From the report, which is of the whole split, or else from the log."""
        reported = flatten(self.report).get(key.replace("/", "."))
        return reported if reported is not None else next((y for _, y in reversed(self.points(key))), None)

    def summary(self) -> dict[str, Any]:
        seconds, tokens, parameters = (
            self.latest("perf/train_seconds"),
            self.latest("tokens"),
            self.latest("parameters"),
        )
        return {
            "status": self.status,
            "family": self.settings["model.family"].rpartition(":")[2],
            "parameters": parameters and short(parameters),
            "steps": self.latest("step"),
            "tokens": tokens and short(tokens),
            "training time": seconds and duration(seconds),
            "utilisation": (share := self.latest("utilisation") or self.latest("perf/utilisation")) and f"{share:.0%}",
            "validation loss": self.latest("val/loss"),
            "unigram": self.latest("val/unigram_loss"),
            "bits per byte": self.latest("val/bits_per_byte"),
            "test loss": self.latest("test/loss"),
        }


def render(places: Sequence[Place]) -> str:
    runs: list[tuple[Run, str | None]] = []
    sweeps = []
    for place in dict.fromkeys(places):
        if ledger := SweepFolder.at(place):
            sweeps.append({"name": place.name, "rows": ledger.rows(), "charts": list(_sweep_charts(ledger))})
            runs += [(ledger.run(it), it.status) for it in ledger.ranked() if ledger.run(it).config_file.exists()]
        elif Run(place).record():
            runs.append((Run(place), None))
        else:
            raise UserError(f"{place} is no run or sweep folder. Give the path that raylm printed.")
    names = [run.place.name for run, _ in runs]
    entries = [
        _Entry.of(run, name if names.count(name) == 1 else f"{run.place.parent.name}/{name}", number, status)
        for number, ((run, status), name) in enumerate(zip(runs, names, strict=True))
    ]
    keys = list(dict.fromkeys(key for entry in entries for key in entry.settings))
    differing = [key for key in keys if len({repr(entry.settings.get(key)) for entry in entries}) > 1]
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters["text"] = lambda value: printable(cell(value))
    template = environment.from_string(resources.files(__package__).joinpath("report.html").read_text("utf-8"))
    return template.render(
        title=", ".join(place.name for place in places),
        entries=entries,
        columns=[key for key in entries[0].summary() if any(it.summary()[key] for it in entries)] if entries else [],
        warnings=list(_warnings(entries)),
        sweeps=sweeps,
        charts=list(_charts(entries)),
        differing=differing,
        shared=[key for key in keys if key not in differing and entries[0].settings.get(key) not in (None, {})],
    )


def _warnings(entries: list[_Entry]) -> Iterator[str]:
    def differ(*values: Any) -> bool:
        return len(set(values)) > 1

    if differ(*(entry.record["yardstick"]["tokenizer"] for entry in entries)):
        yield "These runs differ in tokenizer, so their losses do not compare. On the same text, bits per byte do."
    elif differ(*(entry.record["yardstick"]["rows"] for entry in entries)):
        yield "These runs differ in their validation rows, so their validation figures do not compare exactly."


def _charts(entries: list[_Entry]) -> Iterator[Chart]:
    for x, label in _AXES.items():
        lines = [
            Line(points, entry.colour, name * (len(entries) == 1), is_faint=key == "train/loss")
            for entry in entries
            for key, name in (("train/loss", "training"), ("val/loss", "validation"))
            if (points := entry.points(key, x))
        ]
        if lines:
            yield charts.curves(f"Loss against {label}" + " (training faint)" * (len(entries) > 1), label, lines)
    for key, title in _TITLES.items():
        if lines := [Line(points, entry.colour) for entry in entries if (points := entry.points(key))]:
            yield charts.curves(title, "steps", lines)
    for pattern, (title, label) in _FANS.items():
        fans = ((entry, lines) for entry in entries if (lines := _fan(entry, pattern, label)))
        for entry, lines in itertools.islice(fans, 6):
            period = entry.settings.get("model.rotation_steps")
            marks = range(period, entry.metrics[-1]["step"], period) if period and "moe" in pattern else []
            yield charts.curves(f"{title}: {entry.name}" if len(entries) > 1 else title, "steps", lines, marks[:200])


def _fan(entry: _Entry, pattern: str, label: str) -> list[Line]:
    keys = dict.fromkeys(key for record in entry.metrics for key in record)
    matches = [match for key in keys if (match := re.fullmatch(pattern, key))]
    coloured = zip(matches, itertools.cycle(COLOURS))
    return [Line(entry.points(match[0]), colour, label.format(match[1])) for match, colour in coloured]


def _sweep_charts(ledger: SweepFolder) -> Iterator[Chart]:
    scored = [trial for trial in ledger.trials if trial.score is not None]
    for key in scored[0].values if scored else ():
        points: Any = [(trial.values[key], trial.score, trial.status == "completed") for trial in scored]
        note = "" if all(is_completed for _, _, is_completed in points) else " (hollow: ended early)"
        yield charts.scatter(f"{ledger.metric} against {key}{note}", key, points)
