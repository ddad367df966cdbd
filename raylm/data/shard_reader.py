"""One process's view of a list of shards: each is loaded when it is needed or ahead of that, and is let go later."""

from collections import OrderedDict
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from threading import Lock

import numpy as np

from raylm.data import shards
from raylm.data.dataset import Dataset
from raylm.data.shards import Shard, ShardData

DOWNLOAD_THREADS = 4
RECENT_REMOTE_SHARDS = 2  # Each mapped shard keeps its room on the disk, even after the node's cache has deleted it.
RECENT_LOCAL_SHARDS = 8192  # Linux allows a process 65,530 mappings.


class ShardReader:
    """Serves the shards of one source and split, by their index."""

    def __init__(self, dataset: Dataset, entries: list[Shard]) -> None:
        self.dataset = dataset
        self.entries = entries
        self._is_local = dataset.place.is_local
        self._recent: OrderedDict[int, ShardData] = OrderedDict()
        self._held: dict[int, Future[ShardData]] = {}
        self._starts: dict[int, Future[np.ndarray]] = {}  # The first tokens of the shards that follow the held ones.
        self._lock = Lock()

    def __getitem__(self, index: int) -> ShardData:
        held = self._held.get(index)
        if held is not None:
            return held.result()
        with self._lock:
            if index not in self._recent:
                self._recent[index] = self.dataset.load(self.entries[index])
            self._recent.move_to_end(index)
            if len(self._recent) > (RECENT_LOCAL_SHARDS if self._is_local else RECENT_REMOTE_SHARDS):
                self._recent.popitem(last=False)
            return self._recent[index]

    def start_of(self, index: int, count: int) -> np.ndarray:
        """Return a shard's first tokens, which finish the last sequences of the shard before it."""
        start = self._starts.get(index)
        return (self[index].tokens if start is None else start.result())[:count]

    def hold(self, indices: Iterable[int], overflow: int) -> None:
        """Keep just these shards loaded, and fetch the missing ones in the background, in this order.

        The first `overflow` tokens of the shard after each are fetched too.
        """
        if self._is_local:
            return
        pool = ThreadPoolExecutor(DOWNLOAD_THREADS)
        dataset = self.dataset
        held = {index: self._held.get(index) or pool.submit(dataset.load, self.entries[index]) for index in indices}
        following = [index + 1 for index in held if overflow and index + 1 < len(self.entries)]
        self._starts = {
            index: self._starts.get(index)
            or pool.submit(shards.read_start, dataset.place, self.entries[index], overflow, dataset.vocabulary)
            for index in following
            if index not in held
        }
        self._held = held
        pool.shutdown(wait=False)

    def wait(self) -> None:
        """Wait until the held shards are loaded."""
        for future in self._held.values():
            future.result()
