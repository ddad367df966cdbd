"""`raylm report`: one self-contained HTML page for runs, sweeps and comparisons, finished or not."""

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from raylm.artifacts.comparison_folder import ComparisonFolder
from raylm.artifacts.leaks import LEAK_MARK
from raylm.artifacts.run import Run
from raylm.artifacts.sweep_folder import SweepFolder, Trial
from raylm.errors import UserError
from raylm.results import pages, report_charts, run_folders, task_scores
from raylm.results.charts import PALETTE, Line, colours
from raylm.results.comparability import Group, group_runs
from raylm.results.report_samples import shown_samples
from raylm.results.run_folders import DAMAGE, RunFolder, common_parent, describe_damage, name_within
from raylm.results.run_summary import LOSSY_MARK, PARTIAL_MARK, RunSummary
from raylm.results.status import NEED_A_NOTE, STARTING, UNREADABLE, run_status, runs_in
from raylm.storage import Place
from raylm.terminal import cell, plural, printable, short, warn

MAX_TITLE_LENGTH = 60
MAX_GROUPS_IN_FULL = 3  # With more groups, each gets only its main charts.
MAX_RUNS_SIDE_BY_SIDE = 5  # With more runs, the settings that differ get a row for each run instead of a column.
COMPARISON_COLUMNS = (
    "candidate",
    "budget",
    "parameters",
    "lr",
    "seeds",
    "bits_per_byte",
    "ci_low",
    "ci_high",
    "is_bound",
)


@dataclass
class _Content:
    runs: list[RunSummary] = field(default_factory=list)
    sweeps: list[SweepFolder] = field(default_factory=list)
    comparisons: list[dict[str, Any]] = field(default_factory=list)  # Each is a section of the page.
    left_out: dict[str, str] = field(default_factory=dict)  # For each folder that cannot be shown, the reason.


def render(places: Sequence[Place]) -> str:
    """The page for the runs and sweeps in or below these folders."""
    content = _read(places)
    groups, warnings = group_runs(content.runs)
    runs = [run for group in groups for run in group.runs]
    styles = _styles(groups)
    in_full = len(groups) <= MAX_GROUPS_IN_FULL
    differing_settings, shared_settings = _compare_settings(runs)
    return pages.template("report.html").render(
        title=_title(places, content),
        warnings=warnings,
        sweeps=[_sweep_section(sweep) for sweep in content.sweeps],
        comparisons=content.comparisons,
        runs=runs,
        groups=groups,
        styles=styles,
        columns=[column for column in runs[0].cells if any(run.cells[column] for run in runs)] if runs else [],
        samples=shown_samples(runs),
        footnotes=_footnotes(runs),
        tasks=_task_table(runs),
        notes=_notes(runs, content.left_out),
        group_charts=[list(report_charts.group_charts(group, styles, in_full)) for group in groups],
        shared_charts=list(report_charts.shared_charts(groups, styles)),
        differing_settings=differing_settings,
        usual_settings=_usual_settings(runs, differing_settings) if len(runs) > MAX_RUNS_SIDE_BY_SIDE else None,
        shared_settings=shared_settings,
    )


def _read(places: Sequence[Place]) -> _Content:
    """Read all that can be read. A damaged folder is left out with a warning, unless nothing else is left."""
    content = _Content()
    trials: dict[Run, Trial | None] = {}
    for folder in run_folders.find_all(places):
        # A trial may also have been named by itself.
        trials |= {run: trials.get(run) or trial for run, trial in _runs_of(folder, content).items()}

    parent = common_parent([run.place for run in trials])
    for run, trial in trials.items():
        state = run_status(run, trial)
        if state.status == UNREADABLE or state.reason == STARTING:
            content.left_out[run.path] = state.reason
            continue
        try:
            content.runs.append(RunSummary.read(run, name_within(parent, run.place), state))
        except DAMAGE as error:
            content.left_out[run.path] = describe_damage(error)

    if not content.runs and not content.sweeps and not content.comparisons:
        where = ", ".join(map(str, places))
        reason = next(iter(content.left_out.values()), "Give the path that raylm printed, or a folder above it.")
        raise UserError(f"There is no run or sweep to report on in {where}. {reason}")
    for path, reason in content.left_out.items():
        warn(f"The report leaves out {path}. {reason}")
    return content


def _runs_of(folder: RunFolder, content: _Content) -> dict[Run, Trial | None]:
    """Return a folder's runs that have started. A sweep is added to `content`."""
    if folder.kind == "run":
        return {Run(folder.place): None}
    if folder.kind == "comparison":
        return dict.fromkeys(_runs_of_comparison(folder.place, content))
    started = runs_in(folder.place)
    trials = {}
    try:
        sweep = SweepFolder.at(folder.place)
        if sweep:
            trials = {sweep.run(trial): trial for trial in sweep.ranked()}
            content.sweeps.append(sweep)
    except DAMAGE as error:
        content.left_out[str(folder.place)] = describe_damage(error)
    return {run: trials.get(run) for run in started}


def _runs_of_comparison(place: Place, content: _Content) -> list[Run]:
    """Return the fresh seeds of a comparison's latest command, and add its findings to `content`."""
    started = runs_in(place)
    try:
        comparison = ComparisonFolder.at(place)
        if comparison is None:
            return started
        content.comparisons.append(_comparison_section(comparison))
    except DAMAGE as error:
        content.left_out[str(place)] = describe_damage(error)
        return started
    seeds = [comparison.run(trial) for trial in comparison.trials if trial.role == "seed"]
    return [run for run in started if run in seeds] or started


def _comparison_section(comparison: ComparisonFolder) -> dict[str, Any]:
    """The results are written when a command ends, so those of one that is running or was killed are not shown."""
    section: dict[str, Any] = {"name": comparison.place.name, "columns": COMPARISON_COLUMNS, "rows": []}
    status = comparison.state().status
    file = comparison.place / "results.json"
    if status not in ("completed", "stopped") or not file.exists():
        done = sum(trial.status != "unfinished" for trial in comparison.trials)
        return section | {"sentences": [f"Its status is {status}, after {done} of {comparison.expected} runs."]}

    results = file.read_json()
    verdicts = [verdict["sentence"] for verdict in results["verdicts"]]
    closing = f"Its own report, with the figure and the searches, is {comparison.place / 'report.html'}."
    return section | {"rows": results["results"], "sentences": [*verdicts, *results["notes"], closing]}


def _title(places: Sequence[Place], content: _Content) -> str:
    names = ", ".join(dict.fromkeys(place.name for place in places))
    if len(places) == 1 or len(names) <= MAX_TITLE_LENGTH:
        return names
    parent = common_parent(places)
    return plural(len(content.runs), "run") + (f" in {parent.name}" if parent else "")


def _styles(groups: Sequence[Group]) -> dict[RunSummary, Line]:
    """Give each run a colour of its own. The strong colours go to the best runs of each group, in turn."""
    in_turn = itertools.chain.from_iterable(itertools.zip_longest(*(group.runs for group in groups)))
    runs = [run for run in in_turn if run is not None]
    return {
        run: Line([], colour, name=run.name, css_class=f"run-{number}", is_thin=number >= len(PALETTE))
        for number, (run, colour) in enumerate(zip(runs, colours(), strict=False))
    }


def _footnotes(runs: Sequence[RunSummary]) -> list[str]:
    footnotes = []
    if any(run.is_partial for run in runs):
        footnotes.append(
            f"{PARTIAL_MARK} A partial figure: the last evaluation during training, on at most train.eval_rows "
            "sequences. It ranks after the unmarked figures, which score the final weights on the whole split."
        )
    if any(run.lost_fraction for run in runs):
        footnotes.append(
            f"{LOSSY_MARK} The tokenizer lost up to {100 * max(run.lost_fraction for run in runs):.2g}% of the text. "
            "That text is never predicted, so these bits per byte are too low, and do not compare with others."
        )
    if any(run.state.leak for run in runs):
        footnotes.append(
            f"{LEAK_MARK} The model leaks: it sees later tokens or other rows, so none of its losses or scores is "
            "valid, in any table or chart. It ranks last."
        )
    return footnotes


def _task_table(runs: Sequence[RunSummary]) -> dict[str, Any]:
    """For each task, a row for each run that was scored on it, and another for its averaged weights."""
    rows: dict[str, list[dict[str, Any]]] = {}
    for run in runs:
        for prefix in ("", "average/"):
            for name, (step, scores) in run.task_scores(prefix).items():
                cells = task_scores.cells(scores) | {"step": f"{step:,}", "scored": task_scores.item_count(scores)}
                row = {"run": run, "is_averaged": bool(prefix), "is_bound": scores.get("is_bound"), "cells": cells}
                rows.setdefault(name, []).append(row)

    all_rows = list(itertools.chain.from_iterable(rows.values()))
    columns = dict.fromkeys(column for row in all_rows for column in row["cells"])
    return {
        "rows": rows,
        "columns": sorted(columns, key=lambda column: column in ("step", "scored")),
        "bound_note": task_scores.BOUND_NOTE if any(row["is_bound"] for row in all_rows) else "",
    }


def _notes(runs: Sequence[RunSummary], left_out: dict[str, str]) -> dict[str, list[str]]:
    """The names of the runs to which each warning or reason for a bad end applies."""
    notes: dict[str, list[str]] = {}
    for path, reason in left_out.items():
        notes.setdefault(f"Left out. {reason}", []).append(path)
    for run in runs:
        reasons = [run.state.reason] if run.state.status in NEED_A_NOTE else []
        for note in [*reasons, *run.state.warnings]:
            notes.setdefault(note, []).append(run.name)
    return notes


def _compare_settings(runs: Sequence[RunSummary]) -> tuple[list[str], list[str]]:
    """The keys of the settings that differ between the runs, and of those that are set and equal in all."""
    differing = []
    shared = []
    for key in dict.fromkeys(key for run in runs for key in run.settings):
        values = [run.settings.get(key) for run in runs]
        if len({repr(value) for value in values}) > 1:
            differing.append(key)
        elif values[0] not in (None, {}):
            shared.append(key)
    return [key for key in differing if key != "run.dir"], shared


def _usual_settings(runs: Sequence[RunSummary], keys: Sequence[str]) -> dict[str, str]:
    """The value of each setting that most of the runs with that setting share, as text."""
    usual = {}
    for key in keys:
        counts = Counter(printable(cell(run.settings[key])) for run in runs if key in run.settings)
        value, count = counts.most_common(1)[0]
        if count > counts.total() / 2:
            usual[key] = value
    return usual


def _sweep_section(sweep: SweepFolder) -> dict[str, Any]:
    trials = {trial.name: trial for trial in sweep.trials}
    rows = sweep.rows()
    for row in rows:
        trial = trials[row["trial"]]
        if trial.score is not None:
            partial = "" if trial.status == "completed" else PARTIAL_MARK
            lossy = LOSSY_MARK if trial.lost_fraction else ""
            leaky = LEAK_MARK if trial.leak else ""
            row[sweep.metric] = f"{cell(trial.score)}{partial}{lossy}{leaky}"
        for column in ("parameters", "flops"):
            row[column] = short(row[column]) if row[column] else None
    columns = [column for column in rows[0] if any(cell(row.get(column)) for row in rows)] if rows else []
    return {
        "name": sweep.place.name,
        "columns": columns,
        "rows": rows,
        "charts": list(report_charts.sweep_charts(sweep)),
    }
