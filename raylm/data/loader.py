"""A data set as training sees it: the batch of each step, and the held-out sequences.

The loader keeps no position. A batch is a function of the settings and the step, so a checkpoint stores nothing of it.
"""

from functools import cached_property

import numpy as np

from raylm.data.dataset import Dataset
from raylm.data.order import SequenceOrder
from raylm.data.sequences import Sequences, make_sequences, window_count
from raylm.errors import UserError
from raylm.settings.config import Config

MAX_UNIGRAM_TOKENS = 1 << 26  # Unigram counts are taken from about this many tokens at most.
BINCOUNT_BLOCK = 1 << 22  # np.bincount copies its input to int64, so it is given this many tokens at a time.


def check_size(dataset: Dataset, config: Config) -> None:
    """Refuse a source that cannot fill one training sequence. This needs only the manifest."""
    if config.model.layout(dataset.vocabulary.is_text) != "windows":
        return
    seq_len = config.data.seq_len
    for source in dataset.sources:
        tokens = dataset.totals("train", source)["tokens"]
        if window_count(tokens, length=seq_len, stride=seq_len) == 0:
            corpus = f"The corpus {source}" if source else "The corpus"
            raise UserError(
                f"{corpus} is too small: its training split has {tokens:,} tokens, and one sequence of "
                f"data.seq_len={seq_len} needs {seq_len + 1:,}. Add text, or lower data.seq_len."
            )


class BatchLoader:
    """Serves a data set's sequences. Call `Dataset.fetch` first."""

    def __init__(self, dataset: Dataset, config: Config) -> None:
        self.dataset = dataset
        self.config = config
        self.sources = dataset.sources
        self.layout = config.model.layout(dataset.vocabulary.is_text)
        self._held_out: dict[str, dict[str, Sequences]] = {}

    def _sequences(self, split: str, source: str, *, held_out: bool) -> Sequences:
        data = self.config.data
        shards = self.dataset.mapped(split, source)
        return make_sequences(shards, self.layout, data.seq_len, stride=data.stride, held_out=held_out)

    @cached_property
    def training(self) -> list[Sequences]:
        """The training sequences of each source."""
        check_size(self.dataset, self.config)
        return [self._sequences("train", source, held_out=False) for source in self.sources]

    @cached_property
    def weights(self) -> np.ndarray:
        """The fraction of the training sequences that each source supplies."""
        mixture = self.config.data.mixture
        if mixture:
            weights = np.array([mixture[source].weight for source in self.sources])
        else:
            # A prepared mixture that is given as data.path has no weights, so its sources count by their size.
            weights = np.array([len(sequences) for sequences in self.training])
        return weights / weights.sum()

    @cached_property
    def order(self) -> SequenceOrder:
        sizes = [len(sequences) for sequences in self.training]
        return SequenceOrder(sizes, self.weights.tolist(), self.config.data.seed)

    @property
    def sequences_per_epoch(self) -> int:
        return sum(len(sequences) for sequences in self.training)

    @property
    def tokens_per_sequence(self) -> float:
        """The mean number of positions that a training sequence feeds the model."""
        return float(self.weights @ [sequences.tokens_per_sequence for sequences in self.training])

    @cached_property
    def steps(self) -> int:
        """The run's length in steps."""
        return self.config.train.step_count(self.sequences_per_epoch, self.tokens_per_sequence)

    def batch(self, step: int) -> list[np.ndarray]:
        """The sequences of a step, for all ranks together. `step` counts the steps that are already done."""
        batch_size = self.config.train.batch_size
        entries = self.order.take(step * batch_size, batch_size)
        return [self.training[source][index] for source, index in entries]

    def tokens_in(self, batch: list[np.ndarray]) -> int:
        """The number of positions that a batch feeds the model."""
        tokens = sum(len(sequence) for sequence in batch)
        if self.layout == "pieces":
            return tokens + len(batch)  # Each piece gains a start marker.
        return tokens - len(batch)  # The last token of each sequence is only a target.

    def epochs(self, step: int) -> dict[str, float]:
        """The number of passes over each source after `step` steps."""
        position = step * self.config.train.batch_size
        return dict(zip(self.sources, self.order.epochs(position), strict=True))

    def held_out(self, split: str) -> dict[str, Sequences]:
        """Sequences that score each token of a split once, for the sources that have any."""
        if split not in self._held_out:
            by_source = {source: self._sequences(split, source, held_out=True) for source in self.sources}
            self._held_out[split] = {source: sequences for source, sequences in by_source.items() if len(sequences)}
        return self._held_out[split]

    @cached_property
    def unigram_counts(self) -> np.ndarray:
        """How often each token id occurs in the training split.

        In a large split, only the start of each shard is counted: the same fraction of every one.
        """
        vocab_size = self.dataset.vocabulary.size
        fraction = min(1.0, MAX_UNIGRAM_TOKENS / self.dataset.totals("train")["tokens"])
        counts = np.zeros(vocab_size, np.int64)
        for source in self.sources:
            for shard in self.dataset.mapped("train", source):
                tokens = shard.tokens[: round(fraction * len(shard.tokens))]
                for start in range(0, len(tokens), BINCOUNT_BLOCK):
                    counts += np.bincount(tokens[start : start + BINCOUNT_BLOCK], minlength=vocab_size)
        return counts


def first_sequences(dataset: Dataset, config: Config, count: int) -> list[str]:
    """The first `count` sequences of each source's training split, unshuffled, as text with its end markers."""
    dataset.fetch()
    layout = config.model.layout(dataset.vocabulary.is_text)
    texts = []
    for source in dataset.sources:
        # They are cut like held-out ones, so that they do not overlap and even a tiny corpus has one.
        sequences = make_sequences(dataset.mapped("train", source), layout, config.data.seq_len, held_out=True)
        for index in range(min(count, len(sequences))):
            texts.append(dataset.tokenizer.decode(sequences[index]))
    return texts
