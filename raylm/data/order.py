"""The order in which a run trains on its sequences.

The order is computed from the seed and a position, and never stored. So a resumed run reaches any step at once, every
rank sees the same order, and no list of all sequences has to fit into memory. Changing a constant here changes the
order of every run, and with it the result of resuming a stored one.
"""

from collections.abc import Sequence

import numpy as np

CYCLE_LENGTH = 10_000  # The sources of a mixture alternate in a pattern that repeats after about this many sequences.
BLOCK_SIZE = 4096  # Positions are computed in blocks, because NumPy takes about as long for one as for this many.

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


class SequenceOrder:
    """An endless stream of (source, index of a sequence in that source).

    Sources take turns in a fixed cycle, in proportion to their weights. Each source goes through its own epochs, and is
    shuffled anew for each.
    """

    def __init__(self, sizes: Sequence[int], weights: Sequence[float], seed: int) -> None:
        self.sizes = sizes  # The number of sequences in each source.
        self.seed = seed

        fractions = np.array(weights) / sum(weights)
        self._draws_per_cycle = np.maximum(1, np.round(fractions * CYCLE_LENGTH)).astype(np.int64)  # [sources]

        # Each source's draws are spread evenly over the cycle, so that a short stretch has the right proportions too.
        sources = np.repeat(np.arange(len(sizes)), self._draws_per_cycle)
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
            indices[selected] = permute(indices[selected], self.sizes[source], key=(self.seed, source, epoch))
        return list(zip(sources.tolist(), indices.tolist(), strict=True))

    def epochs(self, position: int) -> list[float]:
        """The number of passes over each source before this position."""
        cycles, slot = divmod(position, len(self._slot_source))
        draws_in_last_cycle = np.bincount(self._slot_source[:slot], minlength=len(self.sizes))
        draws = cycles * self._draws_per_cycle + draws_in_last_cycle
        return (draws / self.sizes).tolist()
