"""What a model of speech was given to read in training. Its provenance holds this, so that a prompt can be checked."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any, Self

import numpy as np

from raylm.artifacts.model_folder import phases
from raylm.data.dataset import Dataset
from raylm.data.speech.transcripts import BETWEEN_FIELDS, prompt_text

KEY = "seen_prompts"
MAX_SCANNED_TOKENS = 20_000_000  # Over 50 hours of Codec 2. A larger corpus is not read through before each run.
MAX_VALUES = 1000


@dataclass(frozen=True)
class SeenPrompts:
    layouts: list[list[str]]  # The names of a prompt's fields, in order. The sources of a mixture may differ in them.
    characters: str | None  # All that occur, or None if they are not known.
    values: dict[str, list[str]]  # Those of each field that has few, such as the speaker. Only with several fields.

    @classmethod
    def in_dataset(cls, dataset: Dataset) -> Self | None:
        """None unless the data set is one of speech with transcripts."""
        by_source = _field_names(dataset)
        if not by_source:
            return None
        layouts = [list(names) for names in dict.fromkeys(map(tuple, by_source.values()))]
        if dataset.totals("train")["tokens"] > MAX_SCANNED_TOKENS:
            return cls(layouts, characters=None, values={})

        characters: set[str] = set()
        values: dict[str, set[str]] = {}
        for source, names in by_source.items():
            for prompt in _training_prompts(dataset, source):
                characters.update(prompt)
                fields = prompt.split(BETWEEN_FIELDS)
                if len(fields) == len(names) > 1:
                    for name, value in zip(names, fields, strict=True):
                        values.setdefault(name, set()).add(value)
        few = {name: sorted(seen) for name, seen in values.items() if len(seen) <= MAX_VALUES}
        return cls(layouts, "".join(sorted(characters)), few)

    @classmethod
    def of_model(cls, provenance: dict[str, Any]) -> Self | None:
        """All that the weights have read in any run, or None if they were trained on speech alone."""
        seen = [cls(**phase[KEY]) for phase in phases(provenance) if phase.get(KEY)]
        if not seen:
            return None
        layouts = [list(names) for names in dict.fromkeys(tuple(names) for each in seen for names in each.layouts)]
        if any(each.characters is None for each in seen):
            return cls(layouts, characters=None, values={})
        characters = "".join(each.characters or "" for each in seen)
        values = {}
        for name in {name for each in seen for name in each.values}:
            with_field = [each for each in seen if any(name in names for names in each.layouts)]
            if all(name in each.values for each in with_field):  # Otherwise one run had too many to list.
                values[name] = sorted({value for each in with_field for value in each.values[name]})
        return cls(layouts, characters, values)

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


def example_prompt(dataset: Dataset) -> dict[str, str]:
    """The fields of the first training prompt that has them all. Without transcripts, there are none."""
    for source, names in _field_names(dataset).items():
        for prompt in _training_prompts(dataset, source):
            fields = prompt.split(BETWEEN_FIELDS)
            if len(fields) == len(names):
                return dict(zip(names, fields, strict=True))
    return {}


def _field_names(dataset: Dataset) -> dict[str, list[str]]:
    """The names of a prompt's fields, for each source that is speech with transcripts."""
    if not dataset.vocabulary.codec:
        return {}
    return {source: names for source, names in dataset.manifest.get("prompt_fields", {}).items() if names}


def _training_prompts(dataset: Dataset, source: str) -> Iterator[str]:
    vocabulary = dataset.vocabulary
    for shard in dataset.shards_of("train", source):
        data = dataset.load(shard)
        for example in np.split(data.tokens, data.offsets[1:-1]):
            yield prompt_text(example[example >= vocabulary.scored_size].tolist(), vocabulary)
