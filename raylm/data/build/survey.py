"""A first pass over the corpus, for what must be known before any of it is tokenized.

It collects a sample of text to train BPE on, the alphabet for a character tokenizer, or a fingerprint of each document
to find duplicates. Where held-out examples may have prompts that are trained on too, it also collects a hash of each
prompt. Each work unit is surveyed on its own, and the results are then combined.
"""

import heapq
import itertools
import math
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from raylm.data.build.selection import Selection, fingerprint, hash64, prompt_hash
from raylm.data.examples import Example
from raylm.data.read.units import Unit
from raylm.data.word_ends import WORD_END

PASSAGE_CHARACTERS = 8192  # A long document is sampled in passages of about this length.
MAX_SAMPLED_UNITS = 64  # For each source.
OVERSAMPLING = 4  # Bytes on disk say little about characters, so a unit is asked for this many times its part.
MAX_SAMPLED_CHARACTERS = 16 << 20  # Of each unit, in a corpus so large that its units have grown.
FINGERPRINT_BYTES = 16


class Passage(NamedTuple):
    """A candidate for the BPE sample. Passages compare by priority first."""

    priority: int  # A hash of the text. Keeping the highest gives a sample that the order of work cannot change.
    unit_name: str
    position: int  # Among the passages of its unit.
    text: str


class PassageSample:
    """Keeps the passages of highest priority that fit a budget of characters, and at least one."""

    def __init__(self, budget: int) -> None:
        self.passages: list[Passage] = []  # A heap, with the lowest priority first.
        self._budget = budget
        self._characters = 0

    def add(self, passage: Passage) -> None:
        heapq.heappush(self.passages, passage)
        self._characters += len(passage.text)
        while self._characters > self._budget and len(self.passages) > 1:
            dropped = heapq.heappop(self.passages)
            self._characters -= len(dropped.text)


@dataclass(frozen=True)
class SurveyTask:
    """What to collect from one work unit."""

    unit: Unit
    selection: Selection
    sample_budget: int  # In characters of training text. Zero asks for no sample.
    collect_alphabet: bool
    collect_fingerprints: bool
    collect_prompts: bool = False
    max_characters: int | None = None  # If only a sample is wanted, it is drawn from this much of the unit's start.


@dataclass(frozen=True)
class SurveyResult:
    """What was collected from one work unit. What the task did not ask for is empty."""

    passages: list[Passage]
    alphabet: set[str]  # Of all splits.
    fingerprints: bytearray  # FINGERPRINT_BYTES for each document.
    prompts: dict[str, array]  # The hash of each example's prompt, by split.


def survey_unit(task: SurveyTask) -> SurveyResult:
    """Read one work unit. This may run on any worker."""
    sample = PassageSample(task.sample_budget)
    alphabet: set[str] = set()
    fingerprints = bytearray()
    prompts: dict[str, array] = {}
    position = 0
    collects_all = task.collect_alphabet or task.collect_fingerprints or task.collect_prompts
    needs_whole_unit = collects_all or task.max_characters is None
    characters_left = math.inf if needs_whole_unit else task.max_characters or 0
    for split, document in task.selection.documents(task.unit, Counter()):
        if characters_left <= 0:
            break
        content = document.content
        characters_left -= len(content)
        if task.collect_fingerprints:
            fingerprints += fingerprint(content, FINGERPRINT_BYTES)
        if task.collect_prompts and isinstance(content, Example):
            prompts.setdefault(split, array("Q")).append(prompt_hash(content))

        texts = content.texts if isinstance(content, Example) else [content] if isinstance(content, str) else []
        if task.collect_alphabet:
            alphabet.update(*texts)
        if task.sample_budget and split == "train":
            for text in itertools.chain.from_iterable(map(_split_into_passages, texts)):
                position += 1
                sample.add(Passage(priority=hash64(text), unit_name=task.unit.name, position=position, text=text))
    return SurveyResult(sample.passages, alphabet, fingerprints, prompts)


def _split_into_passages(text: str) -> Iterator[str]:
    """Cut a text into passages of at most twice PASSAGE_CHARACTERS, at word ends where there are any."""
    start = 0
    while len(text) - start > 2 * PASSAGE_CHARACTERS:
        earliest = start + PASSAGE_CHARACTERS
        word_end = WORD_END.search(text, earliest, earliest + PASSAGE_CHARACTERS)
        stop = word_end.start() if word_end else earliest
        yield text[start:stop]
        start = stop
    yield text[start:]


def sample_budgets(units: Sequence[Unit], budget: int) -> dict[str, int]:
    """Choose training units evenly from each source, and return the characters to ask of each, by the unit's name."""
    by_source: dict[str, list[Unit]] = defaultdict(list)
    for unit in units:
        if unit.split == "train":
            by_source[unit.source].append(unit)

    chosen = []
    for source_units in by_source.values():
        step = math.ceil(len(source_units) / MAX_SAMPLED_UNITS)
        chosen += source_units[::step]

    total_bytes = sum(unit.size for unit in chosen) or 1
    budgets = {}
    for unit in chosen:
        equal_part = budget // len(chosen)
        part_by_size = OVERSAMPLING * budget * unit.size // total_bytes
        budgets[unit.name] = min(budget, max(equal_part, part_by_size, 1))
    return budgets


def training_texts(passages: Iterable[Passage], units: Sequence[Unit], selections: dict[str, Selection]) -> list[str]:
    """The texts to train BPE on: the sample in the order of the input, without any tail that will be held out."""
    source_of = {unit.name: unit.source for unit in units}
    ordered = sorted(passages, key=lambda passage: (passage.unit_name, passage.position))
    texts = []
    for source, selection in selections.items():
        source_texts = [passage.text for passage in ordered if source_of[passage.unit_name] == source]
        # The tail will be measured in tokens, which do not exist yet. Squaring leaves a margin of about its own size.
        tail_fraction = selection.held_out_fraction if selection.by_tail else 0.0
        remaining = round(sum(len(text) for text in source_texts) * (1 - tail_fraction) ** 2)
        for text in source_texts:
            texts.append(text[: max(0, remaining)])
            remaining -= len(text)
    return texts


def find_duplicates(units: Sequence[Unit], fingerprints: dict[str, bytearray]) -> dict[str, np.ndarray]:
    """For each unit's name, a mask of its documents that repeat an earlier one.

    Held-out files count as the earliest, so a document that is also in the training files is dropped from those.
    """
    held_out_units = [unit for unit in units if unit.split != "train"]
    train_units = [unit for unit in units if unit.split == "train"]
    names = [unit.name for unit in held_out_units + train_units]

    joined = b"".join(fingerprints[name] for name in names)
    all_fingerprints = np.frombuffer(joined, dtype=f"V{FINGERPRINT_BYTES}")  # [documents]
    _, first_occurrences = np.unique(all_fingerprints, return_index=True)
    is_duplicate = np.ones(len(all_fingerprints), bool)
    is_duplicate[first_occurrences] = False

    unit_ends = np.cumsum([len(fingerprints[name]) // FINGERPRINT_BYTES for name in names])
    return dict(zip(names, np.split(is_duplicate, unit_ends[:-1]), strict=True))


def units_that_may_share_prompts(units: Sequence[Unit]) -> set[str]:
    """The names of the units whose prompts must be compared. Hashes keep apart only the splits of one set of files."""
    example_units = [unit for unit in units if unit.reading.reads_examples]
    file_sets = {(unit.source, unit.split) for unit in example_units}
    return {unit.name for unit in example_units} if len(file_sets) > 1 else set()


def count_leaked_prompts(prompts: dict[str, array]) -> dict[str, int]:
    """For each held-out split, how many of its examples have a prompt that is trained on too."""
    trained = prompts.get("train", array("Q"))
    return {split: int(np.isin(hashes, trained).sum()) for split, hashes in prompts.items() if split != "train"}
