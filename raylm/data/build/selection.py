"""Which documents are kept, and in which split.

A document's split follows from a hash of its content. So it stays the same when the corpus grows or is reordered, and
copies of a document never land in different splits. A corpus with too few documents for that, such as one long text,
holds out its tail instead.

An example's split follows from a hash of its prompt, so that no prompt is both trained on and held out. With too few
prompts for that, those with the lowest and the highest hashes are held out.
"""

from __future__ import annotations

import hashlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from raylm.data.examples import Example
from raylm.data.read import documents
from raylm.data.read.records import HEAD_CHARACTERS, Document
from raylm.data.read.units import Unit

MIN_DOCUMENTS_TO_SPLIT_BY_HASH = 32
# Fewer prompts than this, with several responses each, are labels such as a speaker's name. Each must be trained on.
MIN_PROMPTS_TO_HOLD_OUT = 16


def fingerprint(content: str | np.ndarray | Example, size: int) -> bytes:
    """The first `size` bytes of the SHA-256 of a text, of token ids or of an example."""
    data = content.encode(errors="surrogatepass") if isinstance(content, str) else content.tobytes()
    return hashlib.sha256(data).digest()[:size]


def hash64(content: str | np.ndarray | Example) -> int:
    """A number below 2^64 that serves as a reproducible random draw for this content."""
    return int.from_bytes(fingerprint(content, size=8))


def prompt_hash(example: Example) -> int:
    return hash64(np.frombuffer(example.question_bytes(), np.uint8))


@dataclass(frozen=True)
class Selection:
    """One source's rules for keeping and splitting documents."""

    validation_fraction: float = 0.0
    test_fraction: float = 0.0
    by_tail: bool = False  # The held-out fractions are cut off the end of the finished shards, not chosen by hash.
    min_length: int = 0
    by_prompt: bool = True  # If not, the hash of a whole example decides its split.
    keeps_whole: bool = False  # For recordings, each of which is held out whole by its own hash, however few there are.

    @property
    def held_out_fraction(self) -> float:
        return self.validation_fraction + self.test_fraction

    def split_of(self, document: Document) -> str:
        """The split of a document from the training files."""
        if self.by_tail or not self.held_out_fraction:
            return "train"
        content = document.content
        if isinstance(content, Example):
            return self._split_of_hash(prompt_hash(content) if self.by_prompt else hash64(content))
        # Only the document's start is hashed, so that all pieces of a long one get the same draw.
        return self._split_of_hash(hash64(content[:HEAD_CHARACTERS] if document.head is None else document.head))

    def _split_of_hash(self, hashed: int) -> str:
        draw = hashed / 2**64
        # The two splits take opposite ends of the range, so that changing one fraction leaves the other split alone.
        if draw < self.validation_fraction:
            return "validation"
        if 1 - draw <= self.test_fraction:
            return "test"
        return "train"

    def documents(self, unit: Unit, counts: Counter[str]) -> Iterator[tuple[str, Document]]:
        """The unit's documents that are kept, each with its split. What is dropped is added to `counts`."""
        for document in documents.read(unit, counts):
            is_whole = document.head is None
            if is_whole and len(document.content) < self.min_length:
                counts["documents dropped as shorter than data.min_length"] += 1
            elif unit.split == "train":
                yield self.split_of(document), document
            else:
                yield unit.split, document

    def with_split_method(self, train_units: Sequence[Unit]) -> Selection:
        """These rules, switched to `by_tail` if there are too few documents for their hashes to fill every split.

        It reads only as far as it must to decide.
        """
        wanted_splits = {"train"}
        if self.validation_fraction:
            wanted_splits.add("validation")
        if self.test_fraction:
            wanted_splits.add("test")

        if len(wanted_splits) > 1 and self.keeps_whole:
            return self._for_recordings(train_units, wanted_splits)
        if len(wanted_splits) > 1 and train_units[0].reading.reads_examples:
            return self._for_examples(train_units, wanted_splits)

        seen = Counter[str]()
        for split in self._document_splits(train_units):
            seen[split] += 1
            if seen.total() >= MIN_DOCUMENTS_TO_SPLIT_BY_HASH and seen.keys() >= wanted_splits:
                return self
        return replace(self, by_tail=len(wanted_splits) > 1)

    def _for_recordings(self, train_units: Sequence[Unit], wanted_splits: set[str]) -> Selection:
        hashes: set[int] = set()
        seen_splits = set()
        for unit in train_units:
            for split, document in self.documents(unit, Counter()):
                content = document.content
                hashes.add(hash64(content if isinstance(content, Example) else content[:HEAD_CHARACTERS]))
                seen_splits.add(split)
                if len(hashes) >= MIN_DOCUMENTS_TO_SPLIT_BY_HASH and seen_splits >= wanted_splits:
                    return self
        return self._with_exact_fractions(hashes)

    def _for_examples(self, train_units: Sequence[Unit], wanted_splits: set[str]) -> Selection:
        prompts: set[int] = set()
        examples: set[int] = set()
        seen_splits = set()
        for unit in train_units:
            for split, document in self.documents(unit, Counter()):
                assert isinstance(document.content, Example)
                prompts.add(prompt_hash(document.content))
                examples.add(hash64(document.content))
                seen_splits.add(split)
                if len(prompts) >= MIN_DOCUMENTS_TO_SPLIT_BY_HASH and seen_splits >= wanted_splits:
                    return self

        are_labels = len(prompts) < MIN_PROMPTS_TO_HOLD_OUT and len(examples) >= max(1, 2 * len(prompts))
        return replace(self, by_prompt=not are_labels)._with_exact_fractions(examples if are_labels else prompts)

    def _with_exact_fractions(self, hashes: set[int]) -> Selection:
        """Move the bounds between the splits, so that each gets its share of these hashes and at least one.

        If there are too few for that, training comes first, and then validation.
        """
        draws = np.sort(np.array(list(hashes), np.float64)) / 2**64
        spare = max(0, len(draws) - 1)

        def share(fraction: float, at_most: int) -> int:
            return min(at_most, max(1, round(fraction * len(draws)))) if fraction else 0

        validation = share(self.validation_fraction, at_most=spare)
        test = share(self.test_fraction, at_most=spare - validation)
        midpoints = (draws[:-1] + draws[1:]) / 2
        return replace(
            self,
            validation_fraction=float(midpoints[validation - 1]) if validation else 0.0,
            test_fraction=float(1 - midpoints[-test]) if test else 0.0,
        )

    def _document_splits(self, units: Sequence[Unit]) -> Iterator[str]:
        """The split of each document. A document that is read in pieces counts once."""
        for unit in units:
            for span in unit.spans:
                file_is_one_document = span.file.format == "text" and not unit.reading.separator
                if file_is_one_document and span.start:
                    continue
                for split, document in self.documents(replace(unit, spans=(span,)), Counter()):
                    if document.ends or file_is_one_document:
                        yield split
                    if file_is_one_document:
                        break
