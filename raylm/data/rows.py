"""Rows are views of the shards, so their length can change without a new preparation."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from raylm.data.shards import Packed
from raylm.settings.families import SequenceLayout


class Rows(Protocol):
    tokens_per_row: float  # Positions that a row feeds the model, on average.

    def __len__(self) -> int: ...
    def __getitem__(self, index: int) -> np.ndarray: ...


def rows_of(shards: Sequence[Packed], layout: SequenceLayout, seq_len: int, stride: int | None, held_out: bool) -> Rows:
    if layout == "windows":
        return Windows(shards, seq_len, seq_len if held_out else stride or seq_len, held_out)
    return Parts(shards, seq_len - 2, overlap=0) if layout == "pieces" else Parts(shards, seq_len, overlap=1)


def window_count(tokens: int, length: int, stride: int) -> int:
    return max(0, (tokens - 1 - length) // stride + 1)


class Windows:
    """`length` inputs and one more token, running on across documents and shards."""

    def __init__(self, shards: Sequence[Packed], length: int, stride: int, keep_rest: bool) -> None:
        self.arrays = [shard.tokens for shard in shards]
        self.starts = np.cumsum([0, *map(len, self.arrays)])
        self.length, self.stride, self.tokens_per_row = length, stride, float(length)
        total = int(self.starts[-1])
        # Held-out text ends in a short row, so that every token is scored.
        self.count = max(0, -(-(total - 1) // length)) if keep_rest else window_count(total, length, stride)

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> np.ndarray:
        start = index * self.stride
        shard = int(self.starts.searchsorted(start, "right")) - 1
        row = self.arrays[shard][start - self.starts[shard] :][: self.length + 1]
        while len(row) <= self.length and (shard := shard + 1) < len(self.arrays):
            row = np.concatenate([row, self.arrays[shard][: self.length + 1 - len(row)]])
        return row


class Parts:
    """Each document in parts of `length` tokens; the last has the end id too. Rows never mix documents.

    With an overlap of 1, a part also holds the first token of the next, as its last target.
    """

    def __init__(self, shards: Sequence[Packed], length: int, overlap: int) -> None:
        self.shards, self.length, self.overlap = shards, length, overlap
        counts = [np.maximum(-(-(np.diff(shard.offsets) - 1) // length), 1 - overlap) for shard in shards]
        self.ends = [np.cumsum(count, dtype=np.int32) for count in counts]  # Rows up to each document's end.
        self.starts = np.cumsum([0, *(int(ends[-1]) for ends in self.ends)])
        tokens = sum(len(shard.tokens) - overlap * (len(shard.offsets) - 1) for shard in shards)
        self.tokens_per_row = tokens / max(1, len(self)) + 1 - overlap  # A piece is given a start marker.

    def __len__(self) -> int:
        return int(self.starts[-1])

    def __getitem__(self, index: int) -> np.ndarray:
        shard = int(self.starts.searchsorted(index, "right")) - 1
        index -= int(self.starts[shard])
        (tokens, offsets), ends = self.shards[shard], self.ends[shard]
        document = int(ends.searchsorted(index, "right"))
        start = offsets[document] + (index - (ends[document - 1] if document else 0)) * self.length
        is_last = index == ends[document] - 1
        return tokens[start : offsets[document + 1] if is_last else start + self.length + self.overlap]
