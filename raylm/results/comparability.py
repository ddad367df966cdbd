"""Sorts runs into groups whose losses compare, and finds out what sets the groups apart."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from raylm.results.run_summary import RunSummary
from raylm.terminal import cell

MAX_VALUES_LISTED = 4
_HASH_DIGITS = 6
_SEQUENCE_SETTINGS = ("data.seq_len", "train.eval_rows")
_TOKENIZER_SETTINGS = ("data.tokenizer", "data.vocab_size", "data.tokenizer_sample", "train.init_from")
# The other settings of `data` decide which text is validated on.
_NOT_ABOUT_THE_TEXT = {
    *_SEQUENCE_SETTINGS,
    *_TOKENIZER_SETTINGS,
    *("data.stride", "data.seed", "data.shuffle_shards", "data.cache_dir"),
}


@dataclass(frozen=True)
class Group:
    """Runs that were validated on the same sequences of the same tokens, the best first."""

    runs: list[RunSummary]
    label: str  # What sets it apart. It is empty if there is no other group.


def group_runs(runs: Sequence[RunSummary]) -> tuple[list[Group], list[str]]:
    """Return the groups, the largest first, and a warning for each way in which they differ."""
    members = [sorted(group, key=RunSummary.rank) for group in _grouped(runs, lambda run: run.fingerprint)]
    members.sort(key=len, reverse=True)
    if len(members) <= 1:
        return [Group(group, label="") for group in members], []

    examples = [group[0] for group in members]
    tokenizer_causes = _tokenizer_causes(examples)
    sequence_causes = _sequence_causes(examples)
    warnings = []
    codecs = dict.fromkeys(str(run.settings.get("data.codec") or "unset") for run in examples)
    if len(codecs) > 1:
        warnings.append(
            f"These runs differ in data.codec ({', '.join(codecs)}). The bytes of speech are those of its codec's "
            "stream, so neither losses nor bits per byte compare across codecs."
        )
    elif tokenizer_causes:
        warnings.append(
            f"These runs differ in tokenizer ({_list_causes(tokenizer_causes)}), so their losses do not compare. "
            "On the same text, bits per byte do."
        )
    if sequence_causes:
        warnings.append(
            "These runs differ in their validation rows, so their validation figures do not compare exactly. "
            f"The cause is {_list_causes(sequence_causes)}."
        )
    causes = tokenizer_causes | sequence_causes
    groups = []
    for index, group in enumerate(members):
        values = [f"{name}={values[index]}" for name, values in causes.items() if values[index] != "unset"]
        groups.append(Group(group, label=", ".join(values) or "the default settings"))
    return groups, warnings


def by_text(groups: Sequence[Group]) -> list[list[Group]]:
    """Collect the groups that were validated on the same text, as far as their settings tell. Bits per byte compare."""
    texts = []
    for alike in _grouped(groups, lambda group: repr(_text_settings(group.runs[0]))):
        # If the same settings for the tokenizer as well gave other data, then the files changed between the runs.
        same_settings = _grouped([group.runs[0] for group in alike], _tokenizer_settings)
        has_changed = any(len({run.data_identity for run in runs}) > 1 for runs in same_settings)
        texts += _grouped(alike, lambda group: group.runs[0].data_identity) if has_changed else [alike]
    return texts


def _grouped(items: Sequence[Any], key: Callable[[Any], Hashable]) -> list[list[Any]]:
    groups: dict[Hashable, list[Any]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return list(groups.values())


def _tokenizer_settings(run: RunSummary) -> Hashable:
    return tuple(run.settings.get(key) for key in _TOKENIZER_SETTINGS)


def _text_settings(run: RunSummary) -> dict[str, Any]:
    return {
        key: value
        for key, value in sorted(run.settings.items())
        if key.startswith("data.")
        and key not in _NOT_ABOUT_THE_TEXT
        and not key.endswith(".weight")
        and value not in (None, {})
    }


def _differing(runs: Sequence[RunSummary], keys: Sequence[str]) -> dict[str, list[str]]:
    """Return each run's value of those settings in which the runs differ."""
    values = {key: [cell(run.settings.get(key)) or "unset" for run in runs] for key in keys}
    return {key: texts for key, texts in values.items() if len(set(texts)) > 1}


def _tokenizer_causes(runs: Sequence[RunSummary]) -> dict[str, list[str]]:
    hashes = [run.fingerprint.tokenizer[:_HASH_DIGITS] for run in runs]
    if len(set(hashes)) == 1:
        return {}
    causes = _differing(runs, _TOKENIZER_SETTINGS)
    # The same settings learn another tokenizer from another corpus.
    explained = {tuple(values[index] for values in causes.values()) for index in range(len(runs))}
    return causes if len(explained) >= len(set(hashes)) else causes | {"tokenizer's hash": hashes}


def _sequence_causes(runs: Sequence[RunSummary]) -> dict[str, list[str]]:
    causes = _differing(runs, _SEQUENCE_SETTINGS)
    if len({run.data_identity for run in runs}) > 1:
        causes |= _differing(runs, sorted({key for run in runs for key in _text_settings(run)}))

    # What the settings do not explain lies in the files' content, or in the way that a family cuts them into sequences.
    def explanation(index: int) -> Hashable:
        return runs[index].fingerprint.tokenizer, *(values[index] for values in causes.values())

    unexplained = [[runs[index] for index in alike] for alike in _grouped(range(len(runs)), explanation)]
    if any(len({run.data_identity for run in alike}) > 1 for alike in unexplained):
        causes["data's hash"] = [run.data_identity[:_HASH_DIGITS] for run in runs]
    if any(len({run.data_identity for run in alike}) < len(alike) for alike in unexplained):
        causes |= _differing(runs, ["model.rows"]) or {"model.family": [run.family for run in runs]}
    return causes


def _list_causes(causes: dict[str, list[str]]) -> str:
    """Such as "data.seq_len: 64 or 128"."""
    phrases = []
    for name, values in causes.items():
        distinct = list(dict.fromkeys(values))
        listed = " or ".join(distinct) if len(distinct) <= MAX_VALUES_LISTED else f"{len(distinct)} values"
        phrases.append(f"{name}: {listed}")
    return "; ".join(phrases)
