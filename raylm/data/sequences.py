"""Cutting shards into the sequences that a model reads.

Sequences are views of the shards, so `data.seq_len` can change without preparing the data again. A family chooses one
of three layouts:

- "windows": `seq_len` inputs and one more token as the last target. They run on across documents.
- "documents": the same, but a sequence never crosses a document's end, so the last one of each document may be short.
- "pieces": at most `seq_len - 2` tokens of one document, without overlap. The model adds a start marker, and the last
  piece of a document also has the end id.
"""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from raylm.data.shards import ShardData
from raylm.settings.families import SequenceLayout

MARKERS_PER_PIECE = 2  # The start marker and the end id.


class Sequences(Protocol):
    """The sequences of one source and split, by index."""

    tokens_per_sequence: float  # The mean number of positions that a sequence feeds the model.

    def __len__(self) -> int: ...
    def __getitem__(self, index: int) -> np.ndarray: ...


def make_sequences(
    shards: Sequence[ShardData], layout: SequenceLayout, seq_len: int, *, stride: int | None = None, held_out: bool
) -> Sequences:
    """View shards in a layout. Held-out sequences ignore `stride`, so that each token is scored exactly once."""
    if layout == "pieces":
        return DocumentChunks(shards, length=seq_len - MARKERS_PER_PIECE, overlap=0)
    if layout == "documents":
        return DocumentChunks(shards, length=seq_len, overlap=1)
    if held_out:
        return Windows(shards, length=seq_len, stride=seq_len, keep_remainder=True)
    return Windows(shards, length=seq_len, stride=stride or seq_len, keep_remainder=False)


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

    def __init__(self, shards: Sequence[ShardData], *, length: int, stride: int, keep_remainder: bool) -> None:
        self.length = length
        self.stride = stride
        self.tokens_per_sequence = float(length)
        self._shard_tokens = [shard.tokens for shard in shards]
        self._shard_starts = np.cumsum([0, *map(len, self._shard_tokens)])  # In tokens. The last entry is the total.

        total_tokens = int(self._shard_starts[-1])
        if keep_remainder:
            target_count = total_tokens - 1  # The first token is never a target.
            self._count = max(0, _ceil_div(target_count, length))
        else:
            self._count = window_count(total_tokens, length, stride)

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> np.ndarray:
        size = self.length + 1
        position = index * self.stride
        shard = int(self._shard_starts.searchsorted(position, "right")) - 1
        start = position - self._shard_starts[shard]
        window = self._shard_tokens[shard][start : start + size]

        # A window that reaches the end of its shard continues in the following ones.
        while len(window) < size and shard + 1 < len(self._shard_tokens):
            shard += 1
            missing = size - len(window)
            window = np.concatenate([window, self._shard_tokens[shard][:missing]])
        return window


class DocumentChunks:
    """Each document in chunks of `length` tokens. A document's last chunk holds the end id as well.

    `overlap` is 0 or 1. With 1, a chunk also holds the first token of the next chunk, as its last target.
    """

    def __init__(self, shards: Sequence[ShardData], *, length: int, overlap: int) -> None:
        self.length = length
        self.overlap = overlap
        self._shards = shards
        # For each shard, the number of its chunks up to the end of each document.
        self._document_ends = [np.cumsum(self._chunks_per_document(shard), dtype=np.int32) for shard in shards]
        chunks_per_shard = [int(ends[-1]) for ends in self._document_ends]
        self._shard_starts = np.cumsum([0, *chunks_per_shard])  # In chunks. The last entry is the total.

        # With an overlap, each document's last token is only a target. Without one, each chunk gains a start marker.
        document_count = sum(len(shard.offsets) - 1 for shard in shards)
        input_tokens = sum(len(shard.tokens) for shard in shards) - overlap * document_count
        self.tokens_per_sequence = input_tokens / max(1, len(self)) + 1 - overlap

    def _chunks_per_document(self, shard: ShardData) -> np.ndarray:
        lengths = np.diff(shard.offsets) - 1  # Without the end id.
        # A lone end id is still a piece, but with an overlap it has no target and so makes no chunk.
        minimum = 0 if self.overlap else 1
        return np.maximum(_ceil_div(lengths, self.length), minimum)

    def __len__(self) -> int:
        return int(self._shard_starts[-1])

    def __getitem__(self, index: int) -> np.ndarray:
        shard = int(self._shard_starts.searchsorted(index, "right")) - 1
        tokens, offsets = self._shards[shard]
        document_ends = self._document_ends[shard]

        chunk = index - int(self._shard_starts[shard])
        document = int(document_ends.searchsorted(chunk, "right"))
        first_chunk = document_ends[document - 1] if document else 0
        last_chunk = document_ends[document] - 1

        start = offsets[document] + (chunk - first_chunk) * self.length
        if chunk == last_chunk:
            return tokens[start : offsets[document + 1]]
        return tokens[start : start + self.length + self.overlap]
