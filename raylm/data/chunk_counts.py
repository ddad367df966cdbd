"""How many sequences each shard gives in the layouts that cut documents into chunks, and in a source of examples.

The order of a run depends on these counts, and only the shards themselves tell them. So that no worker has to fetch a
whole remote data set for that, they are counted once for each layout and length, and stored beside the shards.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from raylm.data import shards
from raylm.data.dataset import Dataset, damaged_error
from raylm.data.example_rows import Fitting
from raylm.data.sequences import Chunking
from raylm.data.shards import Shard
from raylm.errors import UserError
from raylm.storage import Place

FOLDER = "chunks"
SHARDS_PER_TASK = 64


def chunk_counts(
    dataset: Dataset, chunking: Chunking | Fitting, mapper: Callable[[Any, Any], Iterable[Any]] = map
) -> dict[str, list[int]]:
    """Return what `chunking.measure` gives for each shard that it applies to, by the shard's hash."""
    of_examples = isinstance(chunking, Fitting)
    entries = [shard for shard in dataset.shards if (shard.source in dataset.example_kinds) == of_examples]
    if dataset.place.is_local:
        return _count(dataset.place, chunking, entries)

    file = dataset.place / FOLDER / f"{chunking.name}.json"
    with suppress(FileNotFoundError):
        counts = file.read_json()
        if all(shard.hash in counts for shard in entries):
            return counts

    starts = range(0, len(entries), SHARDS_PER_TASK)
    tasks = [entries[start : start + SHARDS_PER_TASK] for start in starts]
    counts = {}
    for result in (mapper if len(tasks) > 1 else map)(partial(_count, dataset.place, chunking), tasks):
        counts |= result
    with suppress(UserError):  # The data set may be read-only. It is then counted again when it is next needed.
        file.write_json(counts)
    return counts


def _count(folder: Place, chunking: Chunking | Fitting, entries: Sequence[Shard]) -> dict[str, list[int]]:
    counts = {}
    for shard in entries:
        try:
            counts[shard.hash] = chunking.measure(shards.read(folder / shard.path))
        except (FileNotFoundError, ValueError):
            raise damaged_error(folder, shard.path) from None
    return counts
