"""Which charts the report has. To chart another key of metrics.jsonl, add it to one of the tables below."""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from raylm.artifacts.sweep_folder import SweepFolder
from raylm.results.charts import Chart, Line, ScatterPoint, colours, line_chart, scatter_plot
from raylm.results.comparability import Group, by_text
from raylm.results.run_summary import LOSSY_MARK, RunSummary

# These limits keep the page of a large sweep or a long run small.
MAX_RUNS_PER_BREAKDOWN = 6
MAX_RUNS_WITH_TRAINING_LOSS = 4  # With more, the validation losses have their charts to themselves.
MAX_MARKS = 200
MAX_CHARTED_TASKS = 8

_CHANCE_COLOUR = "#94a3b8"
_LOSS_X_LABELS = {"step": "steps", "tokens": "tokens", "perf/train_seconds": "training seconds"}
# These compare only within a group.
_GROUP_METRICS = {
    "average/val/loss": "Validation loss of the averaged weights",
    "val/accuracy": "Validation accuracy",
    "val/active_expert_loss": "Validation loss with the active expert only",
}
_SHARED_METRICS = {
    "train/lr": "Learning rate",
    "perf/tokens_per_s": "Tokens per second",
    "perf/utilisation": "Model FLOPs utilisation (MFU)",
    "moe/balance_loss": "Balance loss",
    "srcn/spike_rate": "Spike rate",
}


class _Breakdown(NamedTuple):
    """A chart of a single run, with a line for each metric whose key matches a pattern."""

    title: str
    key_pattern: str
    label: str = "{}"  # The pattern's group fills the braces.
    marks_rotations: bool = False


_BREAKDOWNS = (
    _Breakdown("Expert loads; dashes mark rotations", r"moe/load/(\d+)", "expert {}", marks_rotations=True),
    _Breakdown("Accuracy by mask rate", r"val/mask_([\d.]+)/accuracy", "mask rate {}"),
    _Breakdown("Validation loss by source", r"val/(?!mask_)(.+)/loss"),
    _Breakdown("Gradient norm by layer", r"layers/(.+)/grad_norm"),
    _Breakdown("Weight norm by layer", r"layers/(.+)/weight_norm"),
    _Breakdown("Wall-clock seconds so far, by what they were spent on", r"perf/seconds/(.+)"),
)

Styles = Mapping[RunSummary, Line]  # For each run, a line without points that has its colour and its name.


def group_charts(group: Group, styles: Styles, in_full: bool) -> Iterator[Chart]:
    """The charts of what compares only within a group. Without `in_full`, there is only the loss against tokens."""
    runs = group.runs
    has_training_loss = len(runs) <= MAX_RUNS_WITH_TRAINING_LOSS or not any("val/loss" in run.keys for run in runs)
    x_labels = _LOSS_X_LABELS if in_full else {"tokens": "tokens"}
    for x_key, x_label in x_labels.items():
        training = [replace(styles[run], points=run.points("train/loss", x_key), is_faint=True) for run in runs]
        validation = [replace(styles[run], points=run.points("val/loss", x_key)) for run in runs]
        if has_training_loss:
            yield from _chart(f"Loss against {x_label} (training faint)", x_label, [*validation, *training])
        else:
            yield from _chart(f"Loss against {x_label} (validation)", x_label, validation, crops=True)

    peaks = [replace(styles[run], points=run.peaks("train/loss")) for run in runs]
    yield from _chart(_peaks_title("Training loss", "train/loss", runs), "steps", peaks)
    if in_full:
        yield from _metric_charts(_GROUP_METRICS, runs, styles)


def shared_charts(groups: Sequence[Group], styles: Styles) -> Iterator[Chart]:
    """The charts that several groups can share, and those of single runs."""
    texts = by_text(groups)
    for same_text in texts:
        runs = [run for group in same_text for run in group.runs]
        title = "Validation bits per byte"
        if len(texts) > 1:
            title += f": {same_text[0].label}" + (", and others on that text" if len(same_text) > 1 else "")
        if any(run.lost_fraction for run in runs):
            title += f" (dashed: too low {LOSSY_MARK})"
        if any(run.is_bound for run in runs):
            title += " (dashed: an upper bound)"
        dashed = [run for run in runs if run.lost_fraction or run.is_bound]
        lines = [replace(styles[run], points=run.points("val/bits_per_byte"), is_dashed=run in dashed) for run in runs]
        yield from _chart(title, "steps", lines, crops=True)

    runs = list(styles)
    yield from _task_charts(runs, styles)
    peaks = [replace(styles[run], points=run.peaks("train/grad_norm")) for run in runs]
    yield from _chart(_peaks_title("Gradient norm", "train/grad_norm", runs), "steps", peaks)
    yield from _metric_charts(_SHARED_METRICS, runs, styles)
    yield from _breakdown_charts(runs)


def _chart(
    title: str, x_label: str, lines: Sequence[Line], marks: Sequence[float] = (), *, crops: bool = False
) -> Iterator[Chart]:
    """Yield a chart of those lines that have points, if any has."""
    lines = [line for line in lines if line.points]
    if lines:
        yield line_chart(title, x_label, lines, marks, crops=crops)


def _peaks_title(name: str, key: str, runs: Sequence[RunSummary]) -> str:
    has_peaks = any(f"{key}_max" in run.keys for run in runs)
    return f"{name}, the largest of each interval" if has_peaks else name


def _metric_charts(titles: Mapping[str, str], runs: Sequence[RunSummary], styles: Styles) -> Iterator[Chart]:
    for key, title in titles.items():
        yield from _chart(title, "steps", [replace(styles[run], points=run.points(key)) for run in runs])


def _task_charts(runs: Sequence[RunSummary], styles: Styles) -> Iterator[Chart]:
    """Each task's accuracy beside its chance level, and its bits per byte."""
    scores = {run: run.task_scores() for run in runs}
    names = list(dict.fromkeys(name for run in runs for name in scores[run]))
    for name in names[:MAX_CHARTED_TASKS]:
        scored = [run for run in runs if name in scores[run]]
        bounded = [run for run in scored if scores[run][name][1].get("is_bound")]
        notes = ["dashed: from a bound"] if bounded else []
        for key, label in (("acc", "accuracy"), ("bits_per_byte", "bits per byte of the right answer")):
            lines = [
                replace(styles[run], points=run.points(f"tasks/{name}/{key}"), is_dashed=run in bounded)
                for run in scored
            ]
            chance = sorted({point for run in scored for point in run.points(f"tasks/{name}/chance")})
            has_chance = key == "acc" and any(line.points for line in lines) and any(level for _, level in chance)
            if has_chance:
                lines.append(Line(chance, _CHANCE_COLOUR, name="chance", is_thin=True))
            legend = "; ".join([*notes, *(["grey: chance"] if has_chance else [])])
            yield from _chart(f"{name}: {label}" + (f" ({legend})" if legend else ""), "steps", lines)


def _breakdown_charts(runs: Sequence[RunSummary]) -> Iterator[Chart]:
    for breakdown in _BREAKDOWNS:
        candidates = ((run, _breakdown_lines(run, breakdown)) for run in runs)
        runs_with_lines = ((run, lines) for run, lines in candidates if lines)
        for run, lines in itertools.islice(runs_with_lines, MAX_RUNS_PER_BREAKDOWN):
            title = breakdown.title if len(runs) == 1 else f"{breakdown.title}: {run.name}"
            marks = _rotation_steps(run) if breakdown.marks_rotations else []
            yield from _chart(title, "steps", lines, marks[:MAX_MARKS])


def _breakdown_lines(run: RunSummary, breakdown: _Breakdown) -> list[Line]:
    matches = [match for key in run.keys if (match := re.fullmatch(breakdown.key_pattern, key))]
    return [
        Line(run.points(match[0]), colour, name=breakdown.label.format(match[1]))
        for match, colour in zip(matches, colours(), strict=False)
    ]


def _rotation_steps(run: RunSummary) -> Sequence[int]:
    """The steps at which the `moe` family moved on to train another expert."""
    period = run.settings.get("model.rotation_steps")
    return range(period, run.metrics[-1]["step"], period) if period else []


def sweep_charts(sweep: SweepFolder) -> Iterator[Chart]:
    """The trials' scores against each setting that was searched. Those of models that leak are left out."""
    scored = [(trial, trial.score) for trial in sweep.trials if trial.score is not None and not trial.leak]
    if not scored:
        return
    first_trial, _ = scored[0]
    for key in first_trial.values:
        points = [ScatterPoint(trial.values[key], score, trial.status == "completed") for trial, score in scored]
        note = "" if all(point.is_filled for point in points) else " (hollow: ended early)"
        yield scatter_plot(f"{sweep.metric} against {key}{note}", key, points)
