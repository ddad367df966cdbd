"""How shards are cut into sequences, and the order in which training draws those."""

from collections import Counter
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from raylm.data.order import BLOCK_SIZE, SequenceOrder, permute
from raylm.data.sequences import Chunking, DocumentChunks, Windows
from raylm.data.shards import ShardData

# For each of several shards, the lengths of its documents.
document_lengths = st.lists(st.lists(st.integers(2, 15), min_size=1, max_size=4), min_size=1, max_size=4)


def numbered_shards(lengths):
    """Shards in which each token's id is its position in the whole stream."""
    shards = []
    start = 0
    for shard_lengths in lengths:
        stop = start + sum(shard_lengths)
        shards.append(ShardData(tokens=np.arange(start, stop), offsets=np.cumsum([0, *shard_lengths])))
        start = stop
    return shards


class InMemory(list):
    """Serves shards as a `ShardReader` does."""

    @property
    def entries(self):
        return [SimpleNamespace(tokens=len(shard.tokens)) for shard in self]

    def start_of(self, index, count):
        return self[index].tokens[:count]


def all_sequences(lengths, layout, seq_len, stride=None, held_out=False):
    shards = InMemory(numbered_shards(lengths))
    chunking = Chunking.of(layout, seq_len)
    if chunking:
        counts = [(chunking.chunks_per_document(shard).sum(), len(shard.offsets) - 1) for shard in shards]
        sequences = DocumentChunks(shards, chunking, counts)
    else:
        sequences = Windows(shards, length=seq_len, stride=seq_len if held_out else stride, keep_remainder=held_out)

    for shard, first, stop in zip(shards, sequences.shard_starts, sequences.shard_starts[1:], strict=False):
        assert all(sequences[index][0] in shard.tokens for index in range(first, stop))
    return [sequences[index].tolist() for index in range(len(sequences))]


def targets_of(sequences):
    return [token for sequence in sequences for token in sequence[1:]]


def document_boundaries(lengths):
    """The position at which each document starts, and at which the last one stops."""
    return np.cumsum([0, *(length for shard_lengths in lengths for length in shard_lengths)]).tolist()


@given(lengths=document_lengths, seq_len=st.integers(4, 20), stride=st.integers(1, 4))
def test_windows_run_on_across_shards(lengths, seq_len, stride):
    total = document_boundaries(lengths)[-1]
    expected = [list(range(start, start + seq_len + 1)) for start in range(0, total - seq_len, stride)]
    assert all_sequences(lengths, "windows", seq_len, stride) == expected

    held_out = all_sequences(lengths, "windows", seq_len, stride, held_out=True)
    assert targets_of(held_out) == list(range(1, total))


@given(lengths=document_lengths, seq_len=st.integers(4, 20))
def test_pieces_lose_no_token_and_mix_no_documents(lengths, seq_len):
    boundaries = document_boundaries(lengths)
    pieces = all_sequences(lengths, "pieces", seq_len)
    assert [token for piece in pieces for token in piece] == list(range(boundaries[-1]))
    for piece in pieces:
        assert set(piece[1:]).isdisjoint(boundaries)
        has_end_id = piece[-1] + 1 in boundaries
        assert len(piece) <= (seq_len - 1 if has_end_id else seq_len - 2)


@given(lengths=document_lengths, seq_len=st.integers(4, 20))
def test_the_documents_layout_predicts_all_but_each_documents_first_token(lengths, seq_len):
    boundaries = document_boundaries(lengths)
    sequences = all_sequences(lengths, "documents", seq_len)
    assert targets_of(sequences) == [position for position in range(boundaries[-1]) if position not in boundaries]
    for sequence in sequences:
        has_end_id = sequence[-1] + 1 in boundaries
        assert has_end_id or len(sequence) == seq_len + 1


@given(size=st.integers(1, 3000), seed=st.integers(0, 99))
def test_a_permutation_visits_each_index_once(size, seed):
    assert sorted(permute(np.arange(size), size, [seed])) == list(range(size))


def order_of(sizes, weights, seed):
    return SequenceOrder([np.array([0, size]) for size in sizes], weights, seed)


@given(counts=st.lists(st.integers(0, 9), min_size=1, max_size=30).filter(any), window=st.integers(1, 8))
@patch("raylm.data.order.BLOCK_SIZE", 16)  # A block of the usual size would hold thousands of these tiny epochs.
def test_windows_of_shards_visit_each_sequence_once_and_keep_to_the_shards_they_announce(counts, window):
    starts = np.cumsum([0, *counts])
    size = sum(counts)
    order = SequenceOrder([starts], [1], seed=3, window=window)
    indices = [index for _, index in order.take(0, 3 * size)]
    for epoch in range(3):
        assert sorted(indices[epoch * size : (epoch + 1) * size]) == list(range(size))
    for position, index in enumerate(indices):
        near = order.sources[0].shards_near(position)
        assert starts.searchsorted(index, "right") - 1 in near[: 2 * window - 1]
        assert len(near) <= 2 * (2 * window - 1)

    if np.count_nonzero(counts) < 2 * window:
        assert order.take(0, size) == order_of([size], [1], seed=3).take(0, size)


def test_each_epoch_brings_other_shards_together():
    order = SequenceOrder([np.arange(0, 6401, 100)], [1], seed=0, window=8)
    first, second = ([index // 100 for _, index in order.take(start, 100)] for start in (0, 6400))
    assert len(set(first)) == len(set(second)) == 8
    assert len(set(first) & set(second)) < 4


def test_each_epoch_has_a_new_order():
    indices = [index for _, index in order_of(sizes=[1000], weights=[1], seed=1).take(0, 2000)]
    first_epoch = indices[:1000]
    second_epoch = indices[1000:]
    assert sorted(first_epoch) == sorted(second_epoch) == list(range(1000))

    # The order is related neither to the next epoch's, nor to that of the input, nor to itself one position earlier.
    for other in (second_epoch, range(1000), np.roll(first_epoch, 1)):
        assert abs(np.corrcoef(first_epoch, other)[0, 1]) < 0.1


def test_any_position_is_reached_at_once():
    order = order_of(sizes=[1000], weights=[1], seed=1)
    start = BLOCK_SIZE - 6  # The twelve entries from here lie in two blocks.
    entries = order.take(start, 12)
    assert entries == order.take(0, start + 1000)[start : start + 12]
    assert entries != order_of(sizes=[1000], weights=[1], seed=2).take(start, 12)

    huge = order_of(sizes=[10**12], weights=[1], seed=0)
    assert len(set(huge.take(10**13 + 5, 100))) == 100


def test_a_mixture_keeps_its_weights_closely_and_each_source_its_epochs():
    order = order_of(sizes=[30, 500, 7], weights=[6, 3, 1], seed=0)
    entries = order.take(0, 12_000)
    for start in (0, 777, 9_950):
        counts = Counter(source for source, _ in entries[start : start + 100])
        assert [counts[source] for source in range(3)] == pytest.approx([60, 30, 10], abs=1)

    second_source = [index for source, index in entries if source == 1]
    seventh_epoch = second_source[3000:3500]
    assert sorted(seventh_epoch) == list(range(500))
    assert order.epochs(12_000) == pytest.approx([7200 / 30, 3600 / 500, 1200 / 7])
