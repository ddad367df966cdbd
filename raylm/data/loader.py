"""A data set as training sees it: the rows of each step, and the held-out rows."""

from functools import cached_property

import numpy as np

from raylm.data.dataset import Dataset
from raylm.data.order import RowOrder
from raylm.data.rows import Rows, rows_of, window_count
from raylm.errors import UserError
from raylm.settings.config import Config

UNIGRAM_TOKENS = 1 << 26


def check_size(dataset: Dataset, config: Config) -> None:
    """Refuse a corpus that cannot fill one row. The manifest is enough to tell."""
    if config.model.layout(dataset.vocabulary.is_text) != "windows":
        return
    length = config.data.seq_len
    for source in dataset.sources:
        tokens = dataset.totals("train", source)["tokens"]
        if not window_count(tokens, length, length):
            raise UserError(
                f"The corpus {source + ' ' if source else ''}is too small: its training split has {tokens:,} tokens, "
                f"and one row of data.seq_len={length} needs {length + 1:,}. Add text, or lower data.seq_len."
            )


class BatchLoader:
    def __init__(self, dataset: Dataset, config: Config) -> None:
        self.dataset, self.config = dataset, config
        self.sources = dataset.sources
        self.layout = config.model.layout(dataset.vocabulary.is_text)
        self._held_out: dict[str, dict[str, Rows]] = {}

    def _rows(self, split: str, source: str, held_out: bool) -> Rows:
        data = self.config.data
        return rows_of(self.dataset.mapped(split, source), self.layout, data.seq_len, data.stride, held_out)

    @cached_property
    def training(self) -> list[Rows]:
        check_size(self.dataset, self.config)
        return [self._rows("train", source, held_out=False) for source in self.sources]

    @cached_property
    def weights(self) -> np.ndarray:
        """Each source's share of the rows. A prepared mixture that is named by its path goes by size."""
        mixture = self.config.data.mixture
        weights = np.array([mixture[name].weight for name in self.sources] if mixture else [*map(len, self.training)])
        return weights / weights.sum()

    @cached_property
    def order(self) -> RowOrder:
        return RowOrder([len(rows) for rows in self.training], self.weights.tolist(), self.config.data.seed)

    @property
    def rows_per_epoch(self) -> int:
        return sum(map(len, self.training))

    @property
    def tokens_per_row(self) -> float:
        return float(self.weights @ [rows.tokens_per_row for rows in self.training])

    @cached_property
    def steps(self) -> int:
        return self.config.train.step_count(self.rows_per_epoch, self.tokens_per_row)

    def batch(self, step: int) -> list[np.ndarray]:
        """The rows of the step that follows `step` finished ones."""
        size = self.config.train.batch_size
        return [self.training[source][row] for source, row in self.order.rows(step * size, size)]

    def tokens_in(self, rows: list[np.ndarray]) -> int:
        """The positions that these rows feed the model: a piece gains a start marker, others lose their last token."""
        return sum(map(len, rows)) + len(rows) * (1 if self.layout == "pieces" else -1)

    def epochs(self, step: int) -> dict[str, float]:
        return dict(zip(self.sources, self.order.epochs(step * self.config.train.batch_size), strict=True))

    def held_out(self, split: str) -> dict[str, Rows]:
        """The rows that score each token of a split once, for the sources that have any."""
        if split not in self._held_out:
            rows = {source: self._rows(split, source, held_out=True) for source in self.sources}
            self._held_out[split] = {source: found for source, found in rows.items() if len(found)}
        return self._held_out[split]

    @cached_property
    def unigram_counts(self) -> np.ndarray:
        """How often each id occurs in the training split; in a large one, in the same share of every shard."""
        counts = np.zeros(self.dataset.vocabulary.size, np.int64)
        share = min(1.0, UNIGRAM_TOKENS / self.dataset.totals("train")["tokens"])
        for source in self.sources:
            for shard in self.dataset.mapped("train", source):
                tokens = shard.tokens[: round(share * len(shard.tokens))]
                for start in range(0, len(tokens), 1 << 22):
                    counts += np.bincount(tokens[start : start + (1 << 22)], minlength=len(counts))
        return counts


def first_sequences(dataset: Dataset, config: Config, count: int) -> list[str]:
    """The first training rows of each source, decoded with their end markers."""
    dataset.fetch()
    layout, data = config.model.layout(dataset.vocabulary.is_text), config.data
    sources = [rows_of(dataset.mapped("train", source), layout, data.seq_len, None, True) for source in dataset.sources]
    return [dataset.tokenizer.decode(rows[row]) for rows in sources for row in range(min(count, len(rows)))]
