"""Which documents are kept, and in which split.

A document's split follows from a hash of its content. So it stays the same when the corpus grows or is reordered, and
copies of a document never land in different splits. A corpus with too few documents for that, such as one long text,
holds out its tail instead.
"""

from __future__ import annotations

import hashlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from raylm.data.read import documents
from raylm.data.read.records import HEAD_CHARACTERS, Document
from raylm.data.read.units import Unit

MIN_DOCUMENTS_TO_SPLIT_BY_HASH = 32


def fingerprint(content: str | np.ndarray, size: int) -> bytes:
    """The first `size` bytes of the SHA-256 of a text or of token ids."""
    data = content.encode(errors="surrogatepass") if isinstance(content, str) else content.tobytes()
    return hashlib.sha256(data).digest()[:size]


def hash64(content: str | np.ndarray) -> int:
    """A number below 2^64 that serves as a reproducible random draw for this content."""
    return int.from_bytes(fingerprint(content, size=8))


@dataclass(frozen=True)
class Selection:
    """One source's rules for keeping and splitting documents."""

    validation_fraction: float = 0.0
    test_fraction: float = 0.0
    by_tail: bool = False  # The held-out fractions are cut off the end of the finished shards, not chosen by hash.
    min_length: int = 0

    @property
    def held_out_fraction(self) -> float:
        return self.validation_fraction + self.test_fraction

    def split_of(self, document: Document) -> str:
        """The split of a document from the training files."""
        if self.by_tail or not self.held_out_fraction:
            return "train"
        # Only the document's start is hashed, so that all pieces of a long one get the same draw.
        head = document.content[:HEAD_CHARACTERS] if document.head is None else document.head
        draw = hash64(head) / 2**64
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

        seen = Counter[str]()
        for split in self._document_splits(train_units):
            seen[split] += 1
            if seen.total() >= MIN_DOCUMENTS_TO_SPLIT_BY_HASH and seen.keys() >= wanted_splits:
                return self
        return replace(self, by_tail=len(wanted_splits) > 1)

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
