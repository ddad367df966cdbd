"""Checks and scores all the tasks of `eval.tasks`. lm-eval is imported only if one of them is its own."""

from collections.abc import Mapping
from typing import Any

from raylm.data.tasks import Tasks, read_tasks
from raylm.errors import UserError
from raylm.settings.config import EvalSettings
from raylm.training.tasks.scorer import Scorer
from raylm.training.tasks.scores import Scores, score_file, score_names


def check_tasks(settings: EvalSettings) -> Tasks:
    """Read the task files and load lm-eval's tasks, so that any mistake in them shows before the slow work begins."""
    tasks = read_tasks(settings)
    names_of_scores(tasks)
    return tasks


def names_of_scores(tasks: Tasks) -> dict[str, list[str]]:
    """For each task, the scores that measure a model."""
    names = {file.name: score_names(file) for file in tasks.files}
    if tasks.of_lm_eval:
        from raylm.training.tasks import harness

        for name, scores in harness.score_names(tasks.of_lm_eval).items():
            if name in names:
                raise UserError(f"eval.tasks: a file and a task of lm-eval are both called {name}. Rename the file.")
            names[name] = scores
    return names


def check_reads_text(settings: EvalSettings, *, is_text: bool) -> None:
    if settings.tasks and not is_text:
        raise UserError("eval.tasks are text, and this model reads only token ids. Leave them out.")


def score_tasks(tasks: Tasks, scorer: Scorer) -> dict[str, Scores]:
    """The scores of each task, by its name."""
    scores = {file.name: score_file(file, scorer) for file in tasks.files}
    if tasks.of_lm_eval:
        from raylm.training.tasks import harness

        scores |= harness.score_tasks(tasks.of_lm_eval, tasks.limit, scorer)
    return {name: values | {"is_bound": scorer.model.is_bound} for name, values in scores.items()}


def as_metrics(scores: Mapping[str, Scores]) -> dict[str, Any]:
    """The scores under the keys of metrics.jsonl, such as "tasks/piqa/acc"."""
    return {
        f"tasks/{name}/{key}": value
        for name, values in scores.items()
        for key, value in values.items()
        if value is not None
    }


def from_metrics(record: Mapping[str, Any], prefix: str = "") -> dict[str, Scores]:
    """The inverse of `as_metrics`, for the keys of a record that have this prefix."""
    scores: dict[str, Scores] = {}
    for key, value in record.items():
        if key.startswith(f"{prefix}tasks/"):
            name, _, score = key.removeprefix(f"{prefix}tasks/").partition("/")
            scores.setdefault(name, {})[score] = value
    return scores
