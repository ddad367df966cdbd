"""How the scores of a task are written, on the terminal and in the report."""

from collections.abc import Mapping

from raylm.terminal import plural, short
from raylm.training.tasks.scores import Scores, stderr_name

BOUND_NOTE = "≤ marks a bound. A denoiser has no exact likelihood, so its accuracies come from comparing bounds."

_CAVEATS = {
    "truncated_items": "too long for the model's context",
    "unknown_items": "with characters that the tokenizer lacks, so bits/byte may read too low",
}
_NOT_SCORES = ("chance", "items", "total_items", "is_bound", *_CAVEATS)
_LABELS = {"bits_per_byte": "bits/byte"}


def cells(scores: Scores) -> dict[str, str]:
    """Each score with its standard error, and then the chance level, by label."""
    texts = {}
    for name, value in scores.items():
        if name in _NOT_SCORES or name.endswith("stderr") or value is None:
            continue
        is_fraction = name.startswith(("acc", "exact_match"))
        text = _number(value, is_fraction)
        error = scores.get(stderr_name(name))
        if error is not None:
            text += f" ± {_number(error, is_fraction)}"
        if scores.get("is_bound"):
            is_likelihood = name.endswith(("bits_per_byte", "perplexity"))
            text = f"≤ {text}" if is_likelihood else f"{text} (from a bound)"
        texts[_LABELS.get(name, name)] = text
    if scores.get("chance") is not None:
        texts["chance"] = f"{scores['chance']:.1%}"
    return texts


def item_count(scores: Scores) -> str:
    """Such as "2,376 items", or "first 100 of 2,376 items" under `eval.limit`, followed by any caveats."""
    items = scores["items"]
    total_items = scores["total_items"]
    count = plural(items, "item") if items == total_items else f"first {items:,} of {total_items:,} items"
    return "; ".join([count, *(f"{scores[key]:,} {text}" for key, text in _CAVEATS.items() if key in scores)])


def is_incomplete(scores: Scores) -> bool:
    """Whether some items were not scored, or not as they were written. `item_count` says which."""
    return scores.get("items") != scores.get("total_items") or any(key in scores for key in _CAVEATS)


def describe(scores: Scores) -> str:
    """All scores in one line."""
    parts = [f"{label} {text}" for label, text in cells(scores).items()]
    return f"{'  '.join(parts)}  ({item_count(scores)})"


def as_facts(tasks: Mapping[str, Scores], label: str = "Task") -> dict[str, str]:
    """A line for each task, for `terminal.facts`."""
    return {f"{label} {name}": describe(scores) for name, scores in tasks.items()}


def _number(value: float, is_fraction: bool) -> str:
    if is_fraction:
        return f"{value:.1%}"
    return f"{value:.3f}" if abs(value) < 1000 else short(value)
