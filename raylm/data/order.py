"""Which rows a step trains on. It is computed, so any step is reached at once and no list of all rows exists."""

from collections.abc import Sequence

import numpy as np

CYCLE = 10_000  # A mixture's weights are exact over this many rows.


def permute(positions: np.ndarray, size: int, key: Sequence[int]) -> np.ndarray:
    """The images of `positions` under the permutation of range(size) that `key` picks.

    A Feistel network permutes the numbers of 2·half bits; those that land beyond `size` go through again.
    """
    half = np.uint64(max(2, ((size - 1).bit_length() + 1) // 2))
    low = (np.uint64(1) << half) - np.uint64(1)
    round_keys = np.random.SeedSequence(list(key)).generate_state(6, np.uint64)
    values = positions.astype(np.uint64)
    pending = np.arange(len(values))
    while len(pending):
        left, right = values[pending] >> half, values[pending] & low
        for round_key in round_keys:
            mixed = (right + round_key) * np.uint64(0x9E3779B97F4A7C15)
            mixed = (mixed ^ (mixed >> np.uint64(32))) * np.uint64(0xBF58476D1CE4E5B9)
            left, right = right, left ^ (mixed >> (np.uint64(64) - half))
        values[pending] = (left << half) | right
        pending = pending[values[pending] >= size]
    return values.astype(np.int64)


class RowOrder:
    """An endless sequence of (source, row). Each source goes through its own epochs, each in a new order."""

    CHUNK = 4096  # Positions worked out at a time: NumPy needs as long for one.

    def __init__(self, sizes: Sequence[int], weights: Sequence[float], seed: int) -> None:
        self.sizes, self.seed = sizes, seed
        shares = np.array(weights) / sum(weights)
        self.counts = np.maximum(1, np.round(shares * CYCLE)).astype(np.int64)  # Each source's slots in a cycle.
        sources = np.repeat(np.arange(len(sizes)), self.counts)
        ranks = np.concatenate([np.arange(count) for count in self.counts])
        evenly = np.argsort((ranks + 0.5) / self.counts[sources], kind="stable")
        self.source_at, self.rank_at = sources[evenly], ranks[evenly]
        self._chunk: tuple[int, list[tuple[int, int]]] = (-1, [])

    def rows(self, start: int, count: int) -> list[tuple[int, int]]:
        found: list[tuple[int, int]] = []
        while len(found) < count:
            number, offset = divmod(start + len(found), self.CHUNK)
            if (chunk := self._chunk)[0] != number:
                chunk = self._chunk = number, self._compute(np.arange(self.CHUNK) + number * self.CHUNK)
            found += chunk[1][offset : offset + count - len(found)]
        return found

    def _compute(self, positions: np.ndarray) -> list[tuple[int, int]]:
        cycle, slot = np.divmod(positions, len(self.source_at))
        sources = self.source_at[slot]
        epochs, rows = np.divmod(cycle * self.counts[sources] + self.rank_at[slot], np.array(self.sizes)[sources])
        for source, epoch in set(zip(sources.tolist(), epochs.tolist(), strict=True)):
            chosen = (sources == source) & (epochs == epoch)
            rows[chosen] = permute(rows[chosen], self.sizes[source], (self.seed, source, epoch))
        return list(zip(sources.tolist(), rows.tolist(), strict=True))

    def epochs(self, position: int) -> list[float]:
        """How often each source has been gone through before this position."""
        cycle, slot = divmod(position, len(self.source_at))
        drawn = cycle * self.counts + np.bincount(self.source_at[:slot], minlength=len(self.sizes))
        return (drawn / self.sizes).tolist()
