"""How many sequences each shard gives in the layouts that cut documents into chunks.

The order of a run depends on these counts, and only the shards themselves tell them. So that no worker has to fetch a
whole remote data set for that, they are counted once for each layout and length, and stored beside the shards.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from raylm.data import shards
from raylm.data.dataset import Dataset, damaged_error
from raylm.data.sequences import Chunking
from raylm.data.shards import Shard
from raylm.errors import UserError
from raylm.storage import Place

FOLDER = "chunks"
SHARDS_PER_TASK = 64


def chunk_counts(
    dataset: Dataset, chunking: Chunking, mapper: Callable[[Any, Any], Iterable[Any]] = map
) -> dict[str, list[int]]:
    """Return the numbers of chunks and of documents in each shard, by the shard's hash."""
    if dataset.place.is_local:
        return _count(dataset.place, chunking, dataset.shards)

    file = dataset.place / FOLDER / f"{chunking.length}-{chunking.overlap}.json"
    with suppress(FileNotFoundError):
        counts = file.read_json()
        if all(shard.hash in counts for shard in dataset.shards):
            return counts

    starts = range(0, len(dataset.shards), SHARDS_PER_TASK)
    tasks = [dataset.shards[start : start + SHARDS_PER_TASK] for start in starts]
    counts = {}
    for result in (mapper if len(tasks) > 1 else map)(partial(_count, dataset.place, chunking), tasks):
        counts |= result
    with suppress(UserError):  # The data set may be read-only. It is then counted again when it is next needed.
        file.write_json(counts)
    return counts


def _count(folder: Place, chunking: Chunking, entries: Sequence[Shard]) -> dict[str, list[int]]:
    counts = {}
    for shard in entries:
        try:
            chunks = chunking.chunks_per_document(shards.read(folder / shard.path))
        except (FileNotFoundError, ValueError):
            raise damaged_error(folder, shard.path) from None
        counts[shard.hash] = [int(chunks.sum()), len(chunks)]
    return counts
