"""Which documents are kept, and in which split. Both follow from a document's content alone."""

import hashlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from raylm.data.read import documents
from raylm.data.read.documents import HEAD, Document
from raylm.data.read.units import Unit

FEW_DOCUMENTS = 32


def fingerprint(content: str | np.ndarray, size: int = 8) -> bytes:
    data = content.encode(errors="surrogatepass") if isinstance(content, str) else content.tobytes()
    return hashlib.sha256(data).digest()[:size]


@dataclass(frozen=True)
class Selection:
    """A source's rules."""

    validation: float = 0.0
    test: float = 0.0
    by_tail: bool = False  # The held-out shares are cut off the end afterwards, rather than chosen by hash.
    min_length: int = 0

    def split_of(self, document: Document) -> str:
        if self.by_tail or not self.validation + self.test:
            return "train"
        draw = int.from_bytes(fingerprint(document.head or document.content[:HEAD])) / 2**64
        return "validation" if draw < self.validation else "test" if 1 - draw <= self.test else "train"

    def documents(self, unit: Unit, counts: Counter[str]) -> Iterator[tuple[str, Document]]:
        for document in documents.read(unit, counts):
            if document.head is None and len(document.content) < self.min_length:
                counts["documents dropped as shorter than data.min_length"] += 1
            else:
                yield self.split_of(document) if unit.split == "train" else unit.split, document

    def settled(self, units: Sequence[Unit]) -> "Selection":
        """These rules, by tail if the documents are too few for their hashes to fill every split."""
        wanted = {"train"} | {split for split in ("validation", "test") if getattr(self, split)}
        seen = Counter[str]()
        for unit in units:
            for span in unit.spans:
                is_one_document = span.file.format == "text" and not unit.reading.separator
                if is_one_document and span.start:
                    continue
                for split, _ in self.documents(replace(unit, spans=(span,)), Counter()):
                    seen[split] += 1
                    if seen.total() >= FEW_DOCUMENTS and seen.keys() >= wanted:
                        return self
                    if is_one_document:
                        break
        return replace(self, by_tail=len(wanted) > 1)
