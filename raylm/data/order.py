"""The order in which a run trains on its sequences.

The order is computed from the seed and a position, and never stored. So a resumed run reaches any step at once, every
rank sees the same order, and no list of all sequences has to fit into memory. Changing a constant here changes the
order of every run, and with it the result of resuming a stored one.

A node may not have room for all shards. So each epoch shuffles the shards, deals them into windows of a few, and
shuffles the sequences within each window. A source with too few shards for two windows is shuffled as a whole.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

CYCLE_LENGTH = 10_000  # The sources of a mixture alternate in a pattern that repeats after about this many sequences.
BLOCK_SIZE = 4096  # Positions are computed in blocks, because NumPy takes about as long for one as for this many.

SHARD_STREAM = 1  # Part of the key that shuffles the shards, to keep it apart from those of the sequences.
WINDOW_STREAM = 2
CACHED_EPOCHS = 4

FEISTEL_ROUNDS = 6
MIN_HALF_BITS = 2
# The round function multiplies by two constants of the SplitMix64 generator. The first is 2^64 over the golden ratio.
_FIRST_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_SECOND_MULTIPLIER = np.uint64(0xBF58476D1CE4E5B9)


def permute(positions: np.ndarray, size: int, key: Sequence[int]) -> np.ndarray:
    """Map `positions` through the pseudo-random permutation of range(size) that `key` selects.

    A Feistel network permutes all numbers of an even number of bits. A result that is not below `size` goes through the
    network again until it is, which is known as cycle walking.
    """
    bits = (size - 1).bit_length()
    half_bits = np.uint64(max(MIN_HALF_BITS, (bits + 1) // 2))
    round_keys = np.random.SeedSequence(list(key)).generate_state(FEISTEL_ROUNDS, np.uint64)

    values = positions.astype(np.uint64)
    pending = np.arange(len(values))
    while len(pending):
        values[pending] = _feistel(values[pending], half_bits, round_keys)
        pending = pending[values[pending] >= size]
    return values.astype(np.int64)


def _feistel(values: np.ndarray, half_bits: np.uint64, round_keys: np.ndarray) -> np.ndarray:
    """Permute the numbers of `2 * half_bits` bits."""
    half_mask = (np.uint64(1) << half_bits) - np.uint64(1)
    left = values >> half_bits
    right = values & half_mask
    for round_key in round_keys:
        mixed = (right + round_key) * _FIRST_MULTIPLIER
        mixed = (mixed ^ (mixed >> np.uint64(32))) * _SECOND_MULTIPLIER
        top_bits = mixed >> (np.uint64(64) - half_bits)
        left, right = right, left ^ top_bits
    return (left << half_bits) | right


class _Epoch(NamedTuple):
    shards: np.ndarray  # The shards that have any sequence, in this epoch's order.
    shard_starts: np.ndarray  # The position in the epoch at which each of them would start, and then the total.
    window_bounds: np.ndarray  # The index in `shards` of each window's first shard, and then their number.


class SourceOrder:
    """The order of one source's sequences in each epoch."""

    def __init__(self, shard_starts: np.ndarray, window: int | None, key: tuple[int, int]) -> None:
        """`shard_starts` is as in `Sequences`. `window` is the least shards in a window, or None for all."""
        self.size = int(shard_starts[-1])
        self._first_sequences = shard_starts
        self._counts = np.diff(shard_starts)
        self._shards = np.flatnonzero(self._counts)
        self._window_count = max(1, len(self._shards) // window) if window else 1
        self._key = key
        self._epoch = lru_cache(CACHED_EPOCHS)(self._lay_out)

    def _lay_out(self, epoch: int) -> _Epoch:
        count = len(self._shards)
        shards = self._shards[permute(np.arange(count), count, key=(*self._key, epoch, SHARD_STREAM))]
        window_bounds = np.arange(self._window_count + 1) * count // self._window_count
        return _Epoch(shards, np.cumsum([0, *self._counts[shards]]), window_bounds)

    def sequences_at(self, epoch: int, positions: np.ndarray) -> np.ndarray:
        """Map positions in an epoch to the indices of sequences."""
        if self._window_count == 1:
            return permute(positions, self.size, key=(*self._key, epoch))

        shards, shard_starts, window_bounds = self._epoch(epoch)
        window_starts = shard_starts[window_bounds]
        windows = window_starts.searchsorted(positions, "right") - 1
        shuffled = np.empty_like(positions)
        for window in np.unique(windows).tolist():
            start, stop = window_starts[window : window + 2].tolist()
            selected = windows == window
            key = (*self._key, epoch, WINDOW_STREAM, window)
            shuffled[selected] = start + permute(positions[selected] - start, stop - start, key)

        slots = shard_starts.searchsorted(shuffled, "right") - 1
        return self._first_sequences[shards[slots]] + shuffled - shard_starts[slots]

    def shards_near(self, draws: int) -> list[int]:
        """Return the shards of the window that follows `draws` sequences. From its middle on, add the next one's."""
        if self._window_count == 1:
            return self._shards.tolist()
        shards, start, stop = self._window_at(draws)
        if 2 * draws >= start + stop:
            shards += self._window_at(stop)[0]
        return list(dict.fromkeys(shards))

    def _window_at(self, draws: int) -> tuple[list[int], int, int]:
        """Return a window's shards, and the numbers of draws at its start and at its end."""
        epoch, position = divmod(draws, self.size)
        shards, shard_starts, window_bounds = self._epoch(epoch)
        window = shard_starts[window_bounds].searchsorted(position, "right") - 1
        first, last = window_bounds[window : window + 2]
        earlier = epoch * self.size
        return shards[first:last].tolist(), earlier + int(shard_starts[first]), earlier + int(shard_starts[last])


class SequenceOrder:
    """An endless stream of (source, index of a sequence in that source).

    Sources take turns in a fixed cycle, in proportion to their weights. Each source goes through its own epochs, and is
    shuffled anew for each.
    """

    def __init__(
        self, shard_starts: Sequence[np.ndarray], weights: Sequence[float], seed: int, window: int | None = None
    ) -> None:
        """Each source has an entry in `shard_starts` and in `weights`. `SourceOrder` explains the arguments."""
        self.sources = [SourceOrder(starts, window, key=(seed, index)) for index, starts in enumerate(shard_starts)]
        self.sizes = [source.size for source in self.sources]

        fractions = np.array(weights) / sum(weights)
        self._draws_per_cycle = np.maximum(1, np.round(fractions * CYCLE_LENGTH)).astype(np.int64)  # [sources]

        # Each source's draws are spread evenly over the cycle, so that a short stretch has the right proportions too.
        sources = np.repeat(np.arange(len(self.sizes)), self._draws_per_cycle)
        draws = np.concatenate([np.arange(count) for count in self._draws_per_cycle])
        times = (draws + 0.5) / self._draws_per_cycle[sources]
        by_time = np.argsort(times, kind="stable")
        self._slot_source = sources[by_time]  # [slots]: which source fills each slot of the cycle.
        self._slot_draw = draws[by_time]  # [slots]: how many earlier slots of the cycle that source has filled.

        self._cached_block: tuple[int, list[tuple[int, int]]] = (-1, [])

    def take(self, start: int, count: int) -> list[tuple[int, int]]:
        """The `count` entries of the stream from position `start`."""
        entries: list[tuple[int, int]] = []
        while len(entries) < count:
            block_index, offset = divmod(start + len(entries), BLOCK_SIZE)
            missing = count - len(entries)
            entries += self._block(block_index)[offset : offset + missing]
        return entries

    def _block(self, block_index: int) -> list[tuple[int, int]]:
        # The index and the entries are one attribute, so that no thread can see one without the other.
        cached_index, entries = self._cached_block
        if cached_index != block_index:
            entries = self._compute(np.arange(BLOCK_SIZE) + block_index * BLOCK_SIZE)
            self._cached_block = (block_index, entries)
        return entries

    def _compute(self, positions: np.ndarray) -> list[tuple[int, int]]:
        cycles, slots = np.divmod(positions, len(self._slot_source))
        sources = self._slot_source[slots]
        earlier_draws = cycles * self._draws_per_cycle[sources] + self._slot_draw[slots]
        epochs, indices = np.divmod(earlier_draws, np.array(self.sizes)[sources])

        for source, epoch in set(zip(sources.tolist(), epochs.tolist(), strict=True)):
            selected = (sources == source) & (epochs == epoch)
            indices[selected] = self.sources[source].sequences_at(epoch, indices[selected])
        return list(zip(sources.tolist(), indices.tolist(), strict=True))

    def draws(self, position: int) -> np.ndarray:
        """The number of sequences that each source has supplied before this position."""
        cycles, slot = divmod(position, len(self._slot_source))
        draws_in_last_cycle = np.bincount(self._slot_source[:slot], minlength=len(self.sizes))
        return cycles * self._draws_per_cycle + draws_in_last_cycle

    def epochs(self, position: int) -> list[float]:
        """The number of passes over each source before this position."""
        return (self.draws(position) / self.sizes).tolist()
