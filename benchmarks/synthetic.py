"""Prepared data sets of any size, made without a corpus."""

from collections.abc import Iterator

import numpy as np

from raylm.data import shards, tokenizer
from raylm.data.dataset import Dataset
from raylm.storage import Place

DOCUMENT_TOKENS = 500


def write_dataset(folder: Place, shard_count: int, shard_tokens: int, validation_tokens: int = 2000) -> Dataset:
    """Write a data set of bytes, in which each letter mostly follows from the one before it."""
    of_bytes = tokenizer.of_bytes()
    vocabulary = of_bytes.vocabulary
    (folder / tokenizer.FILE).write(of_bytes.definition.encode())
    generator = np.random.default_rng(0)

    def write_shards() -> Iterator[shards.Shard]:
        for number in range(shard_count + 1):
            split, count = ("train", shard_tokens) if number < shard_count else ("validation", validation_tokens)
            tokens = ord("a") + generator.integers(1, 4, count).cumsum() % 26
            offsets = np.append(np.arange(0, count, DOCUMENT_TOKENS), count)
            tokens[offsets[1:] - 1] = vocabulary.end_id
            data = shards.ShardData(tokens, offsets)
            name = f"{number:06}"
            yield shards.write(folder, data, name=name, split=split, source="", text_bytes=count, vocabulary=vocabulary)

    return Dataset.write(folder, list(write_shards()), of_bytes, settings={}, sources=[], counts={}, passed_over={})
