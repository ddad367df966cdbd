"""A data set as training sees it: the batch of each step, and the held-out sequences.

The loader keeps no position. A batch is a function of the settings and the step, so a checkpoint stores nothing of it.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from raylm.data.chunk_counts import chunk_counts
from raylm.data.dataset import HELD_OUT_SPLITS, Dataset
from raylm.data.example_rows import ExampleCounts, ExampleRows, Fitting
from raylm.data.order import SequenceOrder
from raylm.data.sequences import Chunking, DocumentChunks, Sequences, Windows, window_count
from raylm.data.shard_reader import ShardReader
from raylm.data.shards import Shard
from raylm.data.speech.transcripts import prompt_text
from raylm.data.started_documents import StartedDocuments
from raylm.data.tokenizer import Tokenizer
from raylm.errors import UserError
from raylm.models.rows import is_prompted, target_mask
from raylm.settings.config import Config
from raylm.terminal import plural, warn

MAX_UNIGRAM_TOKENS = 1 << 26  # Unigram counts are taken from about this many tokens at most.
MAX_UNIGRAM_SHARDS = 16  # In a split with more tokens, they are taken from this many shards of each source.
BINCOUNT_BLOCK = 1 << 22  # np.bincount copies its input to int64, so it is given this many tokens at a time.
MAX_EAGER_SHARDS = 1024  # A local data set with more shards is mapped as they are needed, so that it starts at once.


def check_size(dataset: Dataset, config: Config) -> None:
    """Refuse a source that cannot fill one training sequence. This needs only the manifest."""
    if config.model.layout(dataset.vocabulary.is_text) != "windows":
        return
    seq_len = config.data.seq_len
    for source in dataset.sources:
        tokens = dataset.totals("train", source)["tokens"]
        if source not in dataset.example_kinds and window_count(tokens, length=seq_len, stride=seq_len) == 0:
            corpus = f"The corpus {source}" if source else "The corpus"
            raise UserError(
                f"{corpus} is too small: its training split has {tokens:,} tokens, and one sequence of "
                f"data.seq_len={seq_len} needs {seq_len + 1:,}. Add text, or lower data.seq_len."
            )


def chunking_for(dataset: Dataset, config: Config) -> Chunking | None:
    return Chunking.of(config.model.layout(dataset.vocabulary.is_text), config.data.seq_len)


def check_scoring_prompts(dataset: Dataset, config: Config) -> None:
    """Refuse a model that cannot score the examples of this data set."""
    if config.model.layout(dataset.vocabulary.is_text) == "pieces":
        raise UserError(
            f"model.family={config.model.family} scores every token of a piece of text, so it cannot take prompts or "
            "chats. Choose a family that predicts the next token, such as gpt, or a corpus of plain documents."
        )
    if getattr(config.model, "mask_documents", None) and "chats" in dataset.example_kinds.values():
        raise UserError(
            "model.mask_documents would hide each turn of a chat from the next, since a turn may end in the end token. "
            "Train with model.mask_documents=false. Each chat is a sequence of its own anyway."
        )


def fitting_for(dataset: Dataset, config: Config, source: str) -> Fitting:
    is_chat = dataset.example_kinds[source] == "chats"
    return Fitting(config.data.seq_len, start_id=None if is_chat else config.model.document_start_id())


def _example_counts_by_shard(
    dataset: Dataset, config: Config, mapper: Callable[[Any, Any], Iterable[Any]] = map
) -> Iterator[tuple[Shard, ExampleCounts]]:
    """Yield each shard of examples, with how they fit `data.seq_len`."""
    for source in dataset.example_kinds:
        by_hash = chunk_counts(dataset, fitting_for(dataset, config, source), mapper)
        for shard in dataset.shards:
            if shard.source == source:
                yield shard, ExampleCounts(*by_hash[shard.hash])


def overlong_examples(dataset: Dataset, config: Config, split: str) -> int:
    """Return how many examples of a split `data.seq_len` cuts or leaves out."""
    by_shard = _example_counts_by_shard(dataset, config)
    return sum(counts.cut + counts.left_out for shard, counts in by_shard if shard.split == split)


def with_length_counts(dataset: Dataset, config: Config, mapper: Callable[[Any, Any], Iterable[Any]] = map) -> Dataset:
    """The data set, with the numbers of examples that are too long for this run among its counts."""
    cut = 0
    left_out = 0
    for _, counts in _example_counts_by_shard(dataset, config, mapper):
        cut += counts.cut
        left_out += counts.left_out
    if not cut and not left_out:
        return dataset

    total = sum(shard.documents for shard in dataset.shards if shard.source in dataset.example_kinds)
    warning = (
        f"data.seq_len={config.data.seq_len} is too short for {cut + left_out:,} of {plural(total, 'example')}. "
        f"Cut at the end: {cut:,}. Left out, since the prompt alone fills a sequence: {left_out:,}. "
        "Raise it to keep them whole."
    )
    warn(warning)
    added = {"examples too long, and cut at the end": cut, "examples too long, and left out": left_out}
    changes = {
        "counts": dataset.manifest["counts"] | {description: count for description, count in added.items() if count},
        "warnings": [*dataset.manifest["warnings"], warning],
    }
    return Dataset(dataset.place, dataset.manifest | changes)


class BatchLoader:
    """Serves a data set's sequences. Making one reads no remote shard."""

    def __init__(self, dataset: Dataset, config: Config, shuffle_window: int | None = None) -> None:
        """`shuffle_window` is the run's number of shards that are shuffled together, or None for all of them."""
        self.dataset = dataset
        self.config = config
        self.shuffle_window = shuffle_window
        self.sources = dataset.sources
        self.layout = config.model.layout(dataset.vocabulary.is_text)
        self._chunking = chunking_for(dataset, config)
        self._example_counts: dict[Fitting, dict[str, list[int]]] = {}
        self._held_out: dict[str, dict[str, Sequences]] = {}
        self._held_shards: dict[int, list[int]] = {}  # By the index of the source.

    @cached_property
    def _chunk_counts(self) -> dict[str, list[int]]:
        assert self._chunking is not None
        return chunk_counts(self.dataset, self._chunking)

    def sequences(self, split: str, source: str, *, held_out: bool) -> Sequences:
        """View shards in the family's layout. Held-out sequences ignore `stride`, so that each token is scored once."""
        reader = ShardReader(self.dataset, self.dataset.shards_of(split, source))
        if source in self.dataset.example_kinds:
            return self._examples(reader, fitting_for(self.dataset, self.config, source))
        if self._chunking:
            return DocumentChunks(reader, self._chunking, [self._chunk_counts[shard.hash] for shard in reader.entries])
        data = self.config.data
        stride = data.seq_len if held_out else data.stride or data.seq_len
        return Windows(reader, length=data.seq_len, stride=stride, keep_remainder=held_out)

    def first_example(self) -> np.ndarray:
        """The first held-out example of the first source that has examples, or else its first for training."""
        source = next(iter(self.dataset.example_kinds))
        rows = self.held_out("validation").get(source) or self.training[self.sources.index(source)]
        return rows[0]

    def _examples(self, reader: ShardReader, fitting: Fitting) -> ExampleRows:
        check_scoring_prompts(self.dataset, self.config)
        if fitting not in self._example_counts:
            self._example_counts[fitting] = chunk_counts(self.dataset, fitting)
        counts = [ExampleCounts(*self._example_counts[fitting][shard.hash]) for shard in reader.entries]
        rows = ExampleRows(reader, fitting, counts)
        if reader.entries and not len(rows):
            shard = reader.entries[0]
            corpus = f" of {shard.source}" if shard.source else ""
            raise UserError(
                f"In the {shard.split} split{corpus}, every prompt fills data.seq_len={fitting.seq_len} by itself, so "
                "nothing could be scored. Raise it."
            )
        return rows

    @cached_property
    def training(self) -> list[Sequences]:
        """The training sequences of each source."""
        check_size(self.dataset, self.config)
        return [self.sequences("train", source, held_out=False) for source in self.sources]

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
        shard_starts = [sequences.shard_starts for sequences in self.training]
        return SequenceOrder(shard_starts, self.weights.tolist(), self.config.data.seed, self.shuffle_window)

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
        if self.dataset.place.is_local:
            return [self.training[source][index] for source, index in entries]

        # A window may end inside the batch, so the shards to hold are looked up for each sequence.
        draws = self.order.draws(step * batch_size).tolist()
        batch = []
        for source, index in entries:
            self._hold_shards(source, draws[source])
            draws[source] += 1
            batch.append(self.training[source][index])
        return batch

    def _hold_shards(self, source: int, draws: int) -> None:
        shards = self.order.sources[source].shards_near(draws)
        if shards != self._held_shards.get(source):
            self._held_shards[source] = shards
            self.training[source].reader.hold(shards, self.training[source].overflow)

    def fetch(self, step: int) -> None:
        """Bring the shards that this step needs into the node's cache."""
        draws = self.order.draws(step * self.config.train.batch_size).tolist()
        for source, sequences in enumerate(self.training):
            self._hold_shards(source, draws[source])
            sequences.reader.wait()

    def map_shards(self) -> bool:
        """Map all shards now, so that they stay readable if their files are deleted. Return whether that was done."""
        if not self.dataset.place.is_local or len(self.dataset.shards) > MAX_EAGER_SHARDS:
            return False
        held_out = [sequences for split in HELD_OUT_SPLITS for sequences in self.held_out(split).values()]
        for sequences in self.training + held_out:
            for index in range(len(sequences.reader.entries)):
                _ = sequences.reader[index]
        _ = self.unigram_counts
        return True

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
            by_source = {source: self._to_score(split, source) for source in self.sources}
            self._held_out[split] = {source: sequences for source, sequences in by_source.items() if len(sequences)}
        return self._held_out[split]

    def _to_score(self, split: str, source: str) -> Sequences:
        start_id = self.config.model.document_start_id()
        if start_id is None or source in self.dataset.example_kinds:
            return self.sequences(split, source, held_out=True)
        reader = ShardReader(self.dataset, self.dataset.shards_of(split, source))
        return StartedDocuments(reader, self.config.data.seq_len, start_id)

    @cached_property
    def unigram_counts(self) -> np.ndarray:
        """How often each token id occurs in the training split, other than in a prompt.

        In a large split, only the starts of a few shards are counted, which are spread evenly over each source.
        """
        vocab_size = self.dataset.vocabulary.size
        fraction = min(1.0, MAX_UNIGRAM_TOKENS / self.dataset.totals("train")["tokens"])
        counts = np.zeros(vocab_size, np.int64)
        for source in self.sources:
            entries = self.dataset.shards_of("train", source)
            spacing = 1 if fraction == 1 else math.ceil(len(entries) / MAX_UNIGRAM_SHARDS)
            for shard in entries[::spacing]:
                data = self.dataset.load(shard)
                tokens = data.tokens[: round(fraction * spacing * shard.tokens)]
                if data.is_scored is not None:
                    tokens = tokens[data.is_scored[: len(tokens)]]
                for start in range(0, len(tokens), BINCOUNT_BLOCK):
                    counts += np.bincount(tokens[start : start + BINCOUNT_BLOCK], minlength=vocab_size)
        return counts


class TrainedSequence(NamedTuple):
    """One sequence of a step's batch."""

    source: str  # Its name in the mixture. It is empty for a plain corpus.
    epoch: int  # The pass over its source in which it was drawn, from 1.
    ids: list[int]
    text: str  # With its end markers.
    scored: list[bool] | None = None  # For each id, whether it is scored. Only an example has this.


def marked_text(
    ids: Sequence[int] | np.ndarray, scored: Sequence[bool] | np.ndarray | None, tokenizer: Tokenizer
) -> str:
    """A sequence as text. In an example, each scored stretch stands between ⟦ and ⟧."""
    if scored is None:
        return tokenizer.decode(ids)
    if tokenizer.vocabulary.codec:
        return f"{prompt_text(ids, tokenizer.vocabulary)}⟦{tokenizer.decode(np.compress(scored, ids))}⟧"
    pieces = []
    start = 0
    for is_scored, run in itertools.groupby(scored):
        stop = start + len(list(run))
        # The ids before the stretch are decoded too, since the space before a token can depend on them.
        text = tokenizer.decode(ids[:stop]).removeprefix(tokenizer.decode(ids[:start]))
        pieces.append(f"⟦{text}⟧" if is_scored else text)
        start = stop
    return "".join(pieces)


def _scored(row: np.ndarray) -> list[bool] | None:
    return target_mask(row).tolist() if is_prompted(row) else None


def sequences_of_step(dataset: Dataset, config: Config, shuffle_shards: int | None, step: int) -> list[TrainedSequence]:
    """What a step trains on, in the order of its batch. Steps count from 1, as in the metrics log.

    The other arguments are the fields of the run's `Job`, so that a stored run's own order is used.
    """
    dataset.fetch()
    loader = BatchLoader(dataset, config, shuffle_shards)
    if not 1 <= step <= loader.steps:
        raise UserError(f"This run has no step {step:,}. Its steps are numbered from 1 to {loader.steps:,}.")

    start = (step - 1) * config.train.batch_size
    draws = loader.order.draws(start).tolist()
    batch = []
    for source, index in loader.order.take(start, config.train.batch_size):
        sequences = loader.training[source]
        ids = sequences[index]
        epoch = draws[source] // len(sequences) + 1
        draws[source] += 1
        text = dataset.tokenizer.decode(ids)
        batch.append(TrainedSequence(loader.sources[source], epoch, ids.tolist(), text, _scored(ids)))
    return batch


def first_sequences(dataset: Dataset, config: Config, count: int) -> list[str]:
    """The first `count` sequences of each source's training split, unshuffled, as `marked_text`."""
    dataset.fetch()
    loader = BatchLoader(dataset, config)
    texts = []
    for source in dataset.sources:
        # They are cut like held-out ones, so that they do not overlap and even a tiny corpus has one.
        sequences = loader.sequences("train", source, held_out=True)
        for index in range(min(count, len(sequences))):
            row = sequences[index]
            texts.append(marked_text(row, _scored(row), dataset.tokenizer))
    return texts
