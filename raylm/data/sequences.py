"""Cutting shards into the sequences that a model reads.

Sequences are views of the shards, so `data.seq_len` can change without preparing the data again. A family chooses one
of three layouts:

- "windows": `seq_len` inputs and one more token as the last target. They run on across documents.
- "documents": the same, but a sequence never crosses a document's end, so the last one of each document may be short.
- "pieces": at most `seq_len - 2` tokens of one document, without overlap. The model adds a start marker, and the last
  piece of a document also has the end id.

A source with prompts has no layout, since each of its examples is one sequence; see `example_rows.py`.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple, Protocol

import numpy as np

from raylm.data.shard_reader import ShardReader
from raylm.data.shards import ShardData

MARKERS_PER_PIECE = 2  # The start marker and the end id.
INDEXED_SHARDS = 4096  # For this many shards, `DocumentChunks` remembers where each document's chunks end.


class Sequences(Protocol):
    """The sequences of one source and split, by index. They are numbered in the order of the shards."""

    reader: ShardReader
    tokens_per_sequence: float  # The mean number of positions that a sequence feeds the model.
    positions: int  # The number that all sequences together feed it.
    shard_starts: np.ndarray  # The index of the first sequence that begins in each shard, and then the total.
    overflow: int  # How many tokens a sequence may take from the shard after the one in which it begins.

    def __len__(self) -> int: ...
    def __getitem__(self, index: int) -> np.ndarray: ...


class Chunking(NamedTuple):
    """How the layouts "documents" and "pieces" cut a document."""

    length: int
    overlap: int  # 0 or 1. With 1, a chunk also holds the first token of the next chunk, as its last target.

    @classmethod
    def of(cls, layout: str, seq_len: int) -> "Chunking | None":
        if layout == "pieces":
            return cls(length=seq_len - MARKERS_PER_PIECE, overlap=0)
        return cls(length=seq_len, overlap=1) if layout == "documents" else None

    @property
    def name(self) -> str:
        return f"{self.length}-{self.overlap}"

    def measure(self, shard: ShardData) -> list[int]:
        """The numbers of chunks and of documents in a shard."""
        chunks = self.chunks_per_document(shard)
        return [int(chunks.sum()), len(chunks)]

    def chunks_per_document(self, shard: ShardData) -> np.ndarray:
        lengths = np.diff(shard.offsets) - 1  # Without the end id.
        # A lone end id is still a piece, but with an overlap it has no target and so makes no chunk.
        minimum = 0 if self.overlap else 1
        return np.maximum(_ceil_div(lengths, self.length), minimum)


def window_count(tokens: int, length: int, stride: int) -> int:
    """How many full windows of `length + 1` tokens fit into `tokens`."""
    return max(0, (tokens - 1 - length) // stride + 1)


def _ceil_div(dividend: Any, divisor: int) -> Any:
    """Divide an integer, or an array of them, and round up."""
    return -(-dividend // divisor)


class Windows:
    """Windows of `length + 1` tokens over the concatenated shards, one every `stride` tokens.

    With `keep_remainder`, the tokens after the last full window make a short one.
    """

    def __init__(self, reader: ShardReader, *, length: int, stride: int, keep_remainder: bool) -> None:
        self.reader = reader
        self.length = length
        self.stride = stride
        self.overflow = length
        self.tokens_per_sequence = float(length)
        self._token_starts = np.cumsum([0, *(shard.tokens for shard in reader.entries)])  # The last is the total.

        total_tokens = int(self._token_starts[-1])
        if keep_remainder:
            self.positions = max(0, total_tokens - 1)  # The last token is never an input.
            count = _ceil_div(self.positions, length)
        else:
            count = window_count(total_tokens, length, stride)
            self.positions = count * length
        self.shard_starts = np.minimum(_ceil_div(self._token_starts, stride), count)

    def __len__(self) -> int:
        return int(self.shard_starts[-1])

    def __getitem__(self, index: int) -> np.ndarray:
        size = self.length + 1
        position = index * self.stride
        shard = int(self._token_starts.searchsorted(position, "right")) - 1
        start = position - self._token_starts[shard]
        window = self.reader[shard].tokens[start : start + size]

        # A window that reaches the end of its shard continues in the following ones.
        while len(window) < size and shard + 1 < len(self.reader.entries):
            shard += 1
            window = np.concatenate([window, self.reader.start_of(shard, size - len(window))])
        return window


class DocumentChunks:
    """Each document in chunks. A document's last chunk holds the end id as well.

    `counts` has the numbers of chunks and of documents in each shard; see `raylm.data.chunk_counts`.
    """

    overflow = 0

    def __init__(self, reader: ShardReader, chunking: Chunking, counts: Sequence[Sequence[int]]) -> None:
        self.reader = reader
        self.chunking = chunking
        self.shard_starts = np.cumsum([0, *(chunks for chunks, _ in counts)])
        self._document_ends = lru_cache(INDEXED_SHARDS)(self._find_document_ends)

        # With an overlap, each document's last token is only a target. Without one, each chunk gains a start marker.
        document_count = sum(documents for _, documents in counts)
        input_tokens = sum(shard.tokens for shard in reader.entries) - chunking.overlap * document_count
        self.tokens_per_sequence = input_tokens / max(1, len(self)) + 1 - chunking.overlap
        self.positions = input_tokens + len(self) * (1 - chunking.overlap)

    def _find_document_ends(self, shard: int) -> np.ndarray:
        """The number of the shard's chunks up to the end of each document."""
        return np.cumsum(self.chunking.chunks_per_document(self.reader[shard]), dtype=np.int32)

    def __len__(self) -> int:
        return int(self.shard_starts[-1])

    def __getitem__(self, index: int) -> np.ndarray:
        shard = int(self.shard_starts.searchsorted(index, "right")) - 1
        tokens, offsets, _ = self.reader[shard]
        document_ends = self._document_ends(shard)

        chunk = index - int(self.shard_starts[shard])
        document = int(document_ends.searchsorted(chunk, "right"))
        first_chunk = document_ends[document - 1] if document else 0
        last_chunk = document_ends[document] - 1

        length, overlap = self.chunking
        start = offsets[document] + (chunk - first_chunk) * length
        if chunk == last_chunk:
            return tokens[start : offsets[document + 1]]
        return tokens[start : start + length + overlap]
