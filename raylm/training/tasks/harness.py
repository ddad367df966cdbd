"""Runs tasks of lm-eval, EleutherAI's evaluation harness. It needs the extra `tasks`.

lm-eval builds the requests and computes its own metrics. They are renamed to match those of task files, and the chance
level and the right answer's bits per byte are added.
"""

import difflib
import os
import random
import re
import statistics
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from functools import cache, partialmethod
from pathlib import Path
from typing import Any

import numpy as np
from lm_eval.evaluator import evaluate
from lm_eval.tasks import TaskManager
from tqdm import tqdm

from raylm.errors import UserError
from raylm.settings.recipe import is_task_path
from raylm.training.tasks.adapter import ScorerLM
from raylm.training.tasks.scorer import Pair, Scorer
from raylm.training.tasks.scores import Scores, bits_per_byte, caveats, stderr_name

# These are the defaults of lm-eval's command, so that the same few-shot examples are drawn.
PYTHON_SEED = 0
NUMPY_SEED = 1234
FEWSHOT_SEED = 1234
BOOTSTRAP_ITERATIONS = 1000  # lm-eval's 100,000 would take longer than scoring a small model.

Sample = dict[str, Any]  # lm-eval's record of one item.


@contextmanager
def _isolated() -> Iterator[None]:
    """A block in which lm-eval finds seeded generators, leaves them as they were, and prints nothing among results."""
    os.environ.setdefault("DISABLE_MULTIPROC", "1")  # Otherwise its bootstrap forks the process that is training.
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    random.seed(PYTHON_SEED)
    np.random.seed(NUMPY_SEED)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


@contextmanager
def _without_progress_bars() -> Iterator[None]:
    """lm-eval has no option for this, and would draw its bars across raylm's at each evaluation of a run."""
    constructor = vars(tqdm)["__init__"]
    tqdm.__init__ = partialmethod(constructor, disable=True)
    try:
        yield
    finally:
        tqdm.__init__ = constructor


@cache
def load(specs: tuple[str, ...]) -> dict[str, Any]:
    """Build the tasks and groups that these names and YAML files stand for. This downloads their data."""
    names = [spec for spec in specs if not is_task_path(spec)]
    group_folders = [str(Path(spec).parent) for spec in specs if is_task_path(spec) and _defines_group(spec)]
    with _isolated():
        # Indexing lm-eval's own thousands of tasks takes seconds, so it is done only if one of them may be meant.
        manager = TaskManager(include_path=group_folders, include_defaults=bool(names or group_folders))
        for name in names:
            if name not in manager.task_index:
                similar = difflib.get_close_matches(name, manager.all_tasks, n=1)
                advice = f"Did you mean {similar[0]}?" if similar else "`lm-eval ls tasks` lists its tasks."
                raise UserError(f"eval.tasks: {name} is neither a file nor a task of lm-eval. {advice}")
        try:
            loaded: Any = manager.load(list(specs))
        except Exception as error:  # A task may fail in its definition, in its download or in code of its own.
            reason = f"{type(error).__name__}: {error}"
            raise UserError(
                f"eval.tasks: lm-eval cannot load {', '.join(specs)} ({reason}). Check that the task's definition is "
                "right and that its data can be reached."
            ) from None

    for name, task in loaded["tasks"].items():
        if getattr(task, "UNSAFE_CODE", False) or getattr(task, "MULTIMODAL", False):
            raise UserError(f"eval.tasks: {name} runs code that the model writes, or needs more than text. Drop it.")
    return loaded


def _defines_group(path: str) -> bool:
    """A group refers to its tasks by name. They may be lm-eval's own, or be defined beside it."""
    return bool(re.search(rb"^group\s*:", Path(path).read_bytes(), re.MULTILINE))


@_isolated()
def score_names(specs: tuple[str, ...]) -> dict[str, list[str]]:
    """For each task and group, the names of the scores that it will have."""
    loaded = load(specs)
    names = {}
    for name, task in loaded["tasks"].items():
        filters = [pipeline["name"] for pipeline in task.config.filter_list or [{"name": "none"}]]
        own = [_score_name(metric, filter_name) for metric in task.higher_is_better() for filter_name in filters]
        added = [] if _hides_its_answers(task) else ["bits_per_byte"]
        names[name] = list(dict.fromkeys(own + added))
    for name, group in loaded["groups"].items():
        of_tasks = dict.fromkeys(score for task in group.get_all_tasks() for score in names[task.task_name])
        aggregated = tuple(entry.metric for entry in group.aggregate_metric_list or [])
        names[name] = [score for score in of_tasks if score.startswith(aggregated) or score == "bits_per_byte"]
    return names


def _score_name(metric: str, filter_name: str) -> str:
    """A filter post-processes generated text. A task may have several, and scores each."""
    return metric if filter_name == "none" else f"{metric}_{filter_name}"


@_isolated()
def score_tasks(specs: tuple[str, ...], limit: int | None, scorer: Scorer) -> dict[str, Scores]:
    """The scores of each task and group."""
    loaded = load(specs)
    for task in loaded["tasks"].values():
        task.set_fewshot_seed(FEWSHOT_SEED)
    with _without_progress_bars():
        output: Any = evaluate(ScorerLM(lambda: scorer), loaded, limit=limit, bootstrap_iters=BOOTSTRAP_ITERATIONS)

    members = {name: [task] for name, task in loaded["tasks"].items()}
    members |= {name: group.get_all_tasks() for name, group in loaded["groups"].items()}
    scores = {}
    for name, tasks in members.items():
        samples = [(task, sample) for task in tasks for sample in _one_for_each_item(output["samples"][task.task_name])]
        own = _renamed(output["results"].get(name, {}))
        scores[name] = own | {key: value for key, value in _added(samples, scorer).items() if own.get(key) is None}
        scores[name] |= {"items": len(samples), "total_items": sum(len(task.eval_docs) for task in tasks)}
    return scores


def _one_for_each_item(samples: list[Sample]) -> list[Sample]:
    """lm-eval records an item once for each filter."""
    return list({sample["doc_id"]: sample for sample in samples}.values())


def _renamed(results: dict[str, Any]) -> Scores:
    """lm-eval's keys are "METRIC,FILTER" and "METRIC_stderr,FILTER". It writes "N/A" for an error that it lacks."""
    scores: Scores = {}
    for key, value in results.items():
        metric, comma, filter_name = key.partition(",")
        if comma:
            name = _score_name(metric.removesuffix("_stderr"), filter_name)
            is_number = isinstance(value, int | float | np.number)
            scores[stderr_name(name) if metric.endswith("_stderr") else name] = float(value) if is_number else None
    return scores


def _added(samples: list[tuple[Any, Sample]], scorer: Scorer) -> Scores:
    """The chance level and the right answer's bits per byte. The scorer has most of these answers already."""
    kinds = {task.OUTPUT_TYPE for task, _ in samples}
    if kinds == {"loglikelihood_rolling"}:
        texts = [sample["arguments"][0][0] for _, sample in samples]
        answers = scorer.loglikelihood_rolling(texts)
        return bits_per_byte([("", text) for text in texts], answers) | caveats([[answer] for answer in answers])

    if any(_hides_its_answers(task) for task, _ in samples):
        return {}

    scores: Scores = {"chance": statistics.fmean(_chance(task, sample) for task, sample in samples)}
    pairs = [pair for task, sample in samples if (pair := _right_answer(task, sample))]
    if len(pairs) == len(samples):  # A figure for only some of the items would mislead.
        answers = scorer.loglikelihood(pairs)
        scores |= bits_per_byte(pairs, answers) | caveats([[answer] for answer in answers])
    return scores


def _hides_its_answers(task: Any) -> bool:
    """A task that judges choices with its own function may give a placeholder as its target, as TruthfulQA does."""
    return task.OUTPUT_TYPE == "multiple_choice" and task.config.process_results is not None


def _chance(task: Any, sample: Sample) -> float:
    """An answer that must be written out is as good as never guessed."""
    if task.OUTPUT_TYPE != "multiple_choice":
        return 0.0
    right_choices = len(sample["target"]) if task.multiple_target else 1
    return right_choices / len(task.doc_to_choice(sample["doc"]))


def _right_answer(task: Any, sample: Sample) -> Pair | None:
    """The request that scores an item's right answer, or None if it has none. Of several, this is the first."""
    requests = sample["arguments"]
    if task.OUTPUT_TYPE == "loglikelihood":
        return requests[0]

    # If the choices are contexts, as in WinoGrande, then lm-eval keeps the right one's index in place of the text.
    answer = task.doc_to_text(sample["doc"]) if getattr(task, "multiple_input", False) else sample["target"]
    if isinstance(answer, list) and answer:
        answer = answer[0]
    if task.OUTPUT_TYPE == "multiple_choice":
        choices = task.doc_to_choice(sample["doc"])
        index = choices.index(answer) if answer in choices else answer
        return requests[index] if isinstance(index, int) and 0 <= index < len(choices) else None
    if task.OUTPUT_TYPE == "generate_until" and isinstance(answer, str) and answer:
        return requests[0][0], f"{task.config.target_delimiter}{answer}"
    return None
