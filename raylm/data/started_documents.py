"""Held-out sequences for a model that has a start token, such as a published Llama."""

import numpy as np

from raylm.data.sequences import Chunking, DocumentChunks
from raylm.data.shard_reader import ShardReader


class StartedDocuments(DocumentChunks):
    """Each document alone, after the start id. A long one is cut into chunks, and each of them gets the start id.

    So every token is a target once, the first and the end id included, and the start id never is.
    """

    def __init__(self, reader: ShardReader, seq_len: int, start_id: int) -> None:
        # A document's last chunk also holds the end id, so that it has at most `seq_len` targets.
        chunking = Chunking(length=max(1, seq_len - 1), overlap=0)
        counts = [chunking.measure(reader[shard]) for shard in range(len(reader.entries))]
        super().__init__(reader, chunking, counts)
        self.start_id = start_id
        self.positions = sum(shard.tokens for shard in reader.entries)  # The start id takes the last token's place.

    def __getitem__(self, index: int) -> np.ndarray:
        return np.insert(super().__getitem__(index), 0, self.start_id)
