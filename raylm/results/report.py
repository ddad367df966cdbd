"""`raylm report`: one self-contained HTML page for runs and sweeps, finished or not.

To chart another key of metrics.jsonl, add it to `_METRIC_TITLES`.
"""

import itertools
import re
from collections.abc import Iterator, Sequence
from importlib import resources
from typing import Any, NamedTuple

import jinja2

from raylm.artifacts.run import FINGERPRINT_KEY, Run
from raylm.artifacts.sweep_folder import SweepFolder
from raylm.errors import UserError
from raylm.results.charts import COLOURS, Chart, Line, ScatterPoint, line_chart, scatter_plot
from raylm.results.run_summary import RunSummary
from raylm.storage import Place
from raylm.terminal import cell, printable

# These two limits keep the page of a large sweep or a long run small.
MAX_RUNS_PER_BREAKDOWN = 6
MAX_MARKS = 200

_LOSS_X_LABELS = {"step": "steps", "tokens": "tokens", "perf/train_seconds": "training seconds"}
_METRIC_TITLES = {
    "train/lr": "Learning rate",
    "train/grad_norm": "Gradient norm",
    "perf/tokens_per_s": "Tokens per second",
    "perf/utilisation": "Model FLOPs utilisation (MFU)",
    "val/accuracy": "Validation accuracy",
    "val/bits_per_byte": "Validation bits per byte",
    "val/active_expert_loss": "Validation loss with the active expert only",
    "moe/balance_loss": "Balance loss",
    "srcn/spike_rate": "Spike rate",
}


class _Breakdown(NamedTuple):
    """A chart of a single run, with a line for each metric whose key matches a pattern."""

    title: str
    key_pattern: str
    label: str  # The pattern's group fills the braces.
    marks_rotations: bool = False


_BREAKDOWNS = (
    _Breakdown("Expert loads; dashes mark rotations", r"moe/load/(\d+)", "expert {}", marks_rotations=True),
    _Breakdown("Accuracy by mask rate", r"val/mask_([\d.]+)/accuracy", "mask rate {}"),
    _Breakdown("Validation loss by source", r"val/(?!mask_)(.+)/loss", "{}"),
    _Breakdown("Wall-clock seconds so far, by what they were spent on", r"perf/seconds/(.+)", "{}"),
)


class _FoundRun(NamedTuple):
    run: Run
    trial_status: str | None = None  # Only a trial of a sweep has one.


def render(places: Sequence[Place]) -> str:
    """The page for these run folders and sweep folders."""
    found_runs, sweeps = _find_runs_and_sweeps(places)
    runs = _read_runs(found_runs)
    differing_settings, shared_settings = _compare_settings(runs)
    return _template().render(
        title=", ".join(place.name for place in places),
        warnings=_comparability_warnings(runs),
        sweeps=[_sweep_section(sweep) for sweep in sweeps],
        runs=runs,
        columns=_filled_columns(runs),
        charts=[*_loss_charts(runs), *_metric_charts(runs), *_breakdown_charts(runs)],
        differing_settings=differing_settings,
        shared_settings=shared_settings,
    )


def _template() -> jinja2.Template:
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters["text"] = lambda value: printable(cell(value))
    return environment.from_string(resources.files(__package__).joinpath("report.html").read_text("utf-8"))


def _find_runs_and_sweeps(places: Sequence[Place]) -> tuple[list[_FoundRun], list[SweepFolder]]:
    """The runs include each sweep's trials that have started, with the best first."""
    runs = []
    sweeps = []
    for place in dict.fromkeys(places):  # A folder that is named twice is shown once.
        sweep = SweepFolder.at(place)
        if sweep:
            sweeps.append(sweep)
            trials = [_FoundRun(sweep.run(trial), trial.status) for trial in sweep.ranked()]
            runs += [trial for trial in trials if trial.run.config_file.exists()]
        elif Run(place).record():
            runs.append(_FoundRun(Run(place)))
        else:
            raise UserError(f"{place} is no run or sweep folder. Give the path that raylm printed.")
    return runs, sweeps


def _read_runs(found_runs: list[_FoundRun]) -> list[RunSummary]:
    folder_names = [found.run.place.name for found in found_runs]
    summaries = []
    for (run, trial_status), colour in zip(found_runs, itertools.cycle(COLOURS)):
        name = run.place.name
        if folder_names.count(name) > 1:
            name = f"{run.place.parent.name}/{name}"
        summaries.append(RunSummary.read(run, name, colour, trial_status))
    return summaries


def _filled_columns(runs: list[RunSummary]) -> list[str]:
    """The columns of the runs' table in which at least one run has a value."""
    rows = [run.table_row() for run in runs]
    if not rows:
        return []
    return [column for column in rows[0] if any(row[column] for row in rows)]


def _compare_settings(runs: list[RunSummary]) -> tuple[list[str], list[str]]:
    """The keys of the settings that differ between the runs, and of those that are set and equal in all."""
    differing = []
    shared = []
    for key in dict.fromkeys(key for run in runs for key in run.settings):
        values = [run.settings.get(key) for run in runs]
        if len({repr(value) for value in values}) > 1:
            differing.append(key)
        elif values[0] not in (None, {}):
            shared.append(key)
    return differing, shared


def _comparability_warnings(runs: list[RunSummary]) -> list[str]:
    fingerprints = [run.record[FINGERPRINT_KEY] for run in runs]
    if len({fingerprint["tokenizer"] for fingerprint in fingerprints}) > 1:
        return ["These runs differ in tokenizer, so their losses do not compare. On the same text, bits per byte do."]
    if len({fingerprint["rows"] for fingerprint in fingerprints}) > 1:
        return ["These runs differ in their validation sequences, so their validation figures do not compare exactly."]
    return []


def _loss_charts(runs: list[RunSummary]) -> Iterator[Chart]:
    # With several runs, the colour stands for the run, so the title replaces the legend.
    has_legend = len(runs) == 1
    for x_key, x_label in _LOSS_X_LABELS.items():
        lines = []
        for run in runs:
            for key, label in (("train/loss", "training"), ("val/loss", "validation")):
                points = run.points(key, x_key)
                if points:
                    lines.append(Line(points, run.colour, label if has_legend else "", is_faint=key == "train/loss"))
        if lines:
            note = "" if has_legend else " (training faint)"
            yield line_chart(f"Loss against {x_label}{note}", x_label, lines)


def _metric_charts(runs: list[RunSummary]) -> Iterator[Chart]:
    for key, title in _METRIC_TITLES.items():
        lines = [Line(run.points(key), run.colour) for run in runs]
        lines = [line for line in lines if line.points]
        if lines:
            yield line_chart(title, "steps", lines)


def _breakdown_charts(runs: list[RunSummary]) -> Iterator[Chart]:
    for breakdown in _BREAKDOWNS:
        candidates = ((run, _breakdown_lines(run, breakdown)) for run in runs)
        runs_with_lines = ((run, lines) for run, lines in candidates if lines)
        for run, lines in itertools.islice(runs_with_lines, MAX_RUNS_PER_BREAKDOWN):
            title = breakdown.title if len(runs) == 1 else f"{breakdown.title}: {run.name}"
            marks = _rotation_steps(run) if breakdown.marks_rotations else []
            yield line_chart(title, "steps", lines, marks[:MAX_MARKS])


def _breakdown_lines(run: RunSummary, breakdown: _Breakdown) -> list[Line]:
    colours = itertools.cycle(COLOURS)
    lines = []
    for key in dict.fromkeys(key for record in run.metrics for key in record):
        match = re.fullmatch(breakdown.key_pattern, key)
        if match:
            lines.append(Line(run.points(key), next(colours), breakdown.label.format(match[1])))
    return lines


def _rotation_steps(run: RunSummary) -> Sequence[int]:
    """The steps at which the `moe` family moved on to train another expert."""
    period = run.settings.get("model.rotation_steps")
    return range(period, run.metrics[-1]["step"], period) if period else []


def _sweep_section(sweep: SweepFolder) -> dict[str, Any]:
    return {"name": sweep.place.name, "rows": sweep.rows(), "charts": list(_sweep_charts(sweep))}


def _sweep_charts(sweep: SweepFolder) -> Iterator[Chart]:
    """The trials' scores against each setting that was searched."""
    scored = [(trial, trial.score) for trial in sweep.trials if trial.score is not None]
    if not scored:
        return
    first_trial, _ = scored[0]
    for key in first_trial.values:
        points = [ScatterPoint(trial.values[key], score, trial.status == "completed") for trial, score in scored]
        note = "" if all(point.is_filled for point in points) else " (hollow: ended early)"
        yield scatter_plot(f"{sweep.metric} against {key}{note}", key, points)
