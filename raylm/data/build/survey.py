"""A first pass over the corpus, for what must be known before any of it is tokenized."""

import heapq
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from raylm.data.build.selection import Selection, fingerprint
from raylm.data.read.units import Unit
from raylm.data.word_ends import WORD_END

PASSAGE = 8192  # Long documents are sampled in passages of about this many characters.
SAMPLED_UNITS = 64


class Passage(NamedTuple):
    priority: int  # From its hash: keeping the highest gives a sample that no order of work can change.
    unit: str
    number: int
    text: str


class Sample:
    """The passages of highest priority that fit a budget of characters."""

    def __init__(self, budget: int) -> None:
        self.passages: list[Passage] = []
        self.room = budget

    def add(self, passage: Passage) -> None:
        heapq.heappush(self.passages, passage)
        self.room -= len(passage.text)
        while self.room < 0 and len(self.passages) > 1:
            self.room += len(heapq.heappop(self.passages).text)


@dataclass(frozen=True)
class Questions:
    unit: Unit
    selection: Selection
    sample: int = 0  # Characters of training text.
    alphabet: bool = False
    fingerprints: bool = False


@dataclass
class Answers:
    passages: list[Passage] = field(default_factory=list)
    alphabet: set[str] = field(default_factory=set)
    fingerprints: bytearray = field(default_factory=bytearray)  # 16 bytes for each document.


def survey(questions: Questions) -> Answers:
    sample = Sample(questions.sample)
    answers = Answers(sample.passages)
    number = 0
    for split, document in questions.selection.documents(questions.unit, Counter()):
        content = document.content
        if questions.fingerprints:
            answers.fingerprints += fingerprint(content, 16)
        if questions.alphabet:
            answers.alphabet.update(content)
        if questions.sample and split == "train" and isinstance(content, str):
            for text in _passages(content):
                number += 1
                priority = int.from_bytes(fingerprint(text))
                sample.add(Passage(priority, questions.unit.name, number, text))
    return answers


def _passages(text: str) -> Iterator[str]:
    start = 0
    while len(text) - start > 2 * PASSAGE:
        match = WORD_END.search(text, start + PASSAGE, start + 2 * PASSAGE)
        end = match.start() if match else start + PASSAGE
        yield text[start:end]
        start = end
    yield text[start:]


def sample_budgets(units: Sequence[Unit], budget: int) -> dict[str, int]:
    """Characters to ask of evenly spread units. There is slack, since bytes on disk say little about characters."""
    by_source: dict[str, list[Unit]] = {}
    for unit in units:
        if unit.split == "train":
            by_source.setdefault(unit.source, []).append(unit)
    chosen = [unit for group in by_source.values() for unit in group[:: -(-len(group) // SAMPLED_UNITS)]]
    total = sum(unit.size for unit in chosen) or 1
    return {unit.name: min(budget, max(budget // len(chosen), 4 * budget * unit.size // total, 1)) for unit in chosen}


def training_texts(passages: Iterable[Passage], units: Sequence[Unit], selections: dict[str, Selection]) -> list[str]:
    """The sample in the input's order, well clear of any tail that will be held out."""
    source_of = {unit.name: unit.source for unit in units}
    ordered = sorted(passages, key=lambda passage: (passage.unit, passage.number))
    texts = []
    for source, rules in selections.items():
        own = [passage.text for passage in ordered if source_of[passage.unit] == source]
        held_out = (rules.validation + rules.test) * rules.by_tail
        room = round(sum(map(len, own)) * (1 - held_out) ** 2)
        for text in own:
            texts.append(text[: max(0, room)])
            room -= len(text)
    return texts


def repeats(units: Sequence[Unit], fingerprints: dict[str, bytearray]) -> dict[str, np.ndarray]:
    """For each unit, which of its documents stand earlier too. Held-out files count as earliest."""
    ordered = sorted(units, key=lambda unit: unit.split == "train")
    everything = np.frombuffer(b"".join(fingerprints[unit.name] for unit in ordered), "V16")
    repeated = np.ones(len(everything), bool)
    repeated[np.unique(everything, return_index=True)[1]] = False
    ends = np.cumsum([len(fingerprints[unit.name]) // 16 for unit in ordered])
    return {unit.name: flags for unit, flags in zip(ordered, np.split(repeated, ends[:-1]), strict=True)}
