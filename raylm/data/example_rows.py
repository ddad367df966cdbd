"""Serving examples: each is one sequence, whatever the family's layout is.

An example that is longer than `data.seq_len` loses its end, and never its start. If that would leave nothing to score,
it is left out. Both are counted. The shards hold every example whole, so another length needs no new preparation.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from raylm.data.sequences import INDEXED_SHARDS
from raylm.data.shard_reader import ShardReader
from raylm.data.shards import ShardData
from raylm.models.rows import PromptedRow


class Spans(NamedTuple):
    """The part of each example of a shard that is served. All have one entry for each example that is not left out."""

    starts: np.ndarray
    stops: np.ndarray
    needs_start: np.ndarray  # Whether an id is put before it.
    is_cut: np.ndarray


class ExampleCounts(NamedTuple):
    served: int
    positions: int  # The number that the served examples feed the model.
    cut: int
    left_out: int


class Fitting(NamedTuple):
    """How a source's examples are made into sequences."""

    seq_len: int
    start_id: int | None  # The model's start token, unless a chat template decides what comes first.

    @property
    def name(self) -> str:
        return f"examples-{self.seq_len}-{self.start_id}"

    def spans(self, shard: ShardData) -> Spans:
        assert shard.is_scored is not None
        starts = shard.offsets[:-1].astype(np.int64)
        ends = shard.offsets[1:]
        # With an empty prompt, the first token is scored, and needs an input to be predicted from.
        needs_start = shard.is_scored[starts]
        if self.start_id is not None:
            needs_start = needs_start | (shard.tokens[starts] != self.start_id)
        limits = np.minimum(ends, starts + self.seq_len + 1 - needs_start)

        # A sequence stops after its last scored token, since nothing would be learned from the tokens that follow.
        scored_positions = np.concatenate([[-1], np.flatnonzero(shard.is_scored)])
        stops = scored_positions[scored_positions.searchsorted(limits) - 1] + 1
        is_served = stops > starts
        return Spans(starts[is_served], stops[is_served], needs_start[is_served], is_cut=(limits < ends)[is_served])

    def measure(self, shard: ShardData) -> list[int]:
        """The values of `ExampleCounts`."""
        spans = self.spans(shard)
        served = len(spans.starts)
        positions = int((spans.stops - spans.starts + spans.needs_start - 1).sum())
        return [served, positions, int(spans.is_cut.sum()), len(shard.offsets) - 1 - served]


class ExampleRows:
    """The `Sequences` of a source with prompts. `counts` has those of each shard; see `raylm.data.chunk_counts`."""

    overflow = 0

    def __init__(self, reader: ShardReader, fitting: Fitting, counts: Sequence[ExampleCounts]) -> None:
        self.reader = reader
        self.shard_starts = np.cumsum([0, *(shard.served for shard in counts)])
        self.positions = sum(shard.positions for shard in counts)
        self.tokens_per_sequence = self.positions / max(1, len(self))
        self._first_id = reader.dataset.vocabulary.end_id if fitting.start_id is None else fitting.start_id
        self._spans = lru_cache(INDEXED_SHARDS)(lambda shard: fitting.spans(reader[shard]))

    def __len__(self) -> int:
        return int(self.shard_starts[-1])

    def __getitem__(self, index: int) -> PromptedRow:
        shard = int(self.shard_starts.searchsorted(index, "right")) - 1
        data = self.reader[shard]
        assert data.is_scored is not None
        spans = self._spans(shard)
        example = index - int(self.shard_starts[shard])

        span = slice(spans.starts[example], spans.stops[example])
        ids = data.tokens[span]
        is_scored = data.is_scored[span]
        if spans.needs_start[example]:
            return PromptedRow.of(np.insert(ids, 0, self._first_id), np.insert(is_scored, 0, False))
        return PromptedRow.of(ids, is_scored)
