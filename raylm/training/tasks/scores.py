"""The scores of a task file, with their standard errors. The definitions are those of lm-eval (Gao et al.).

A small model is at chance on most tasks. The bits per byte of the right answer still rank such models, because that
figure is continuous (Heineman et al., "Signal and Noise", 2025).
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from raylm.data.tasks import Item, TaskFile
from raylm.training.tasks.scorer import Likelihood, Pair, Scorer

Scores = dict[str, Any]  # Of one task, by the score's name.

_MAX_LOG_PERPLEXITY = 700  # math.exp overflows just above 709.


def score_names(task: TaskFile) -> list[str]:
    """The scores that measure a model. The other entries of a task's result describe those scores."""
    return ["acc", "acc_norm", "bits_per_byte", *(["perplexity"] if task.kind == "last word" else [])]


def stderr_name(score: str) -> str:
    return "stderr" if score == "acc" else f"{score}_stderr"


def score_file(task: TaskFile, scorer: Scorer) -> Scores:
    pairs = [[(item.context, f" {choice}") for choice in item.choices] for item in task.items]
    in_order = iter(scorer.loglikelihood(list(itertools.chain.from_iterable(pairs))))
    answers = [[next(in_order) for _ in item.choices] for item in task.items]
    right_pairs = [of_item[item.answer] for item, of_item in zip(task.items, pairs, strict=True)]
    right_answers = [of_item[item.answer] for item, of_item in zip(task.items, answers, strict=True)]

    scores = _last_word_scores(right_answers) if task.kind == "last word" else _choice_scores(task.items, answers)
    return {
        **scores,
        **bits_per_byte(right_pairs, right_answers),
        "items": len(task.items),
        "total_items": task.total_items,
        **caveats(answers),
    }


def _choice_scores(items: Sequence[Item], answers: Sequence[Sequence[Likelihood]]) -> Scores:
    is_right = []
    is_right_normalised = []
    for item, of_item in zip(items, answers, strict=True):
        values = [answer.log_likelihood for answer in of_item]
        per_character = [value / len(choice) for value, choice in zip(values, item.choices, strict=True)]
        is_right.append(_picks_answer(item, values))
        is_right_normalised.append(_picks_answer(item, per_character))
    chance = float(np.mean([1 / len(item.choices) for item in items]))
    return {**_mean("acc", is_right), **_mean("acc_norm", is_right_normalised), "chance": chance}


def _last_word_scores(answers: Sequence[Likelihood]) -> Scores:
    """A word is right if greedy decoding gives it. There are no choices, so normalising changes nothing."""
    is_right = [answer.is_greedy for answer in answers]
    perplexity = _perplexity([answer.log_likelihood for answer in answers])
    return {**_mean("acc", is_right), **_mean("acc_norm", is_right), "chance": 0.0, **perplexity}


def caveats(answers: Sequence[Sequence[Likelihood]]) -> Scores:
    """Count the items that the model did not get as they were written. A count of zero is left out."""
    counts = {
        "truncated_items": sum(any(answer.is_truncated for answer in of_item) for of_item in answers),
        "unknown_items": sum(any(answer.has_unknown for answer in of_item) for of_item in answers),
    }
    return {name: count for name, count in counts.items() if count}


def _picks_answer(item: Item, values: Sequence[float]) -> bool:
    """Whether the right choice beats every other text.

    A tie is wrong, or a model that finds everything equally likely would be right on all pairs of equal length. Choices
    with the same text always tie. Of those, the first is picked, as in lm-eval.
    """
    right_text = item.choices[item.answer]
    rivals = [value for value, choice in zip(values, item.choices, strict=True) if choice != right_text]
    return item.choices.index(right_text) == item.answer and all(values[item.answer] > rival for rival in rivals)


def _standard_error(values: Sequence[float] | np.ndarray) -> float | None:
    """The standard error of the values' mean. A single value has none."""
    if len(values) < 2:
        return None
    return float(np.std(values, ddof=1)) / math.sqrt(len(values))


def _mean(name: str, values: Sequence[float]) -> Scores:
    return {name: float(np.mean(values)), stderr_name(name): _standard_error(values)}


def bits_per_byte(pairs: Sequence[Pair], answers: Sequence[Likelihood]) -> Scores:
    """All bits of the continuations over all their bytes, with the delta method's standard error of that ratio."""
    bits = -np.array([answer.log_likelihood for answer in answers]) / math.log(2)
    # The whitespace at the end of a context is scored with the continuation.
    sizes = np.array([len(f"{context[len(context.rstrip()) :]}{text}".encode()) for context, text in pairs])
    ratio = float(bits.sum() / sizes.sum())
    return {"bits_per_byte": ratio, "bits_per_byte_stderr": _standard_error((bits - ratio * sizes) / sizes.mean())}


def _perplexity(log_likelihoods: Sequence[float]) -> Scores:
    """The perplexity per item, and so per word, with the delta method's standard error."""
    perplexity = math.exp(min(-float(np.mean(log_likelihoods)), _MAX_LOG_PERPLEXITY))
    error = _standard_error(log_likelihoods)
    return {"perplexity": perplexity, "perplexity_stderr": None if error is None else perplexity * error}
