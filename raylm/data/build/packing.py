"""Tokenizing one work unit and writing its shards.

A finished unit leaves a receipt that lists its shards. An interrupted preparation resumes from those receipts.
"""

from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from functools import lru_cache

import numpy as np

from raylm.data import shards
from raylm.data.build.selection import Selection
from raylm.data.read.documents import Document
from raylm.data.read.units import Unit
from raylm.data.shards import Shard, ShardData
from raylm.data.tokenizer import Tokenizer
from raylm.storage import Place, not_visible
from raylm.vocabulary import Vocabulary

RECEIPTS_FOLDER = "receipts"
RECEIPT_THREADS = 16


@dataclass(frozen=True)
class PackTask:
    """All that a worker needs to turn one work unit into shards."""

    unit: Unit
    selection: Selection
    folder: Place  # The data set's folder, which already holds the tokenizer.
    vocabulary: Vocabulary
    tokenizer_hash: str
    shard_tokens: int  # A shard is written once it holds this many tokens.
    is_duplicate: np.ndarray | None  # [documents], or None if duplicates are kept.


@dataclass
class Receipt:
    """The shards of a finished work unit, and the counts of what was dropped or changed on the way."""

    shards: list[Shard] = field(default_factory=list)
    counts: Counter[str] = field(default_factory=Counter)


class _ShardBuffer:
    """The token ids of the documents that will make up the next shard of a split."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.token_count = 0
        self.text_bytes = 0
        self._tokenizer = tokenizer
        self._end = np.array([tokenizer.vocabulary.end_id], np.uint32)
        self._arrays: list[np.ndarray] = []
        self._offsets = [0]

    def add(self, document: Document) -> None:
        content = document.content
        if isinstance(content, str):
            # `isascii` takes constant time, and saves encoding a copy of the text just to measure it.
            self.text_bytes += len(content) if content.isascii() else len(content.encode())
            ids = self._tokenizer.encode(content)
        else:
            ids = content

        self._arrays.append(ids)
        self.token_count += len(ids)
        if document.ends:
            self._arrays.append(self._end)
            self.token_count += 1
        self._offsets.append(self.token_count)

    def data(self) -> ShardData:
        return ShardData(np.concatenate(self._arrays), np.array(self._offsets))


def pack_unit(task: PackTask) -> Receipt:
    """Write a work unit's shards, and then its receipt. This may run on any worker."""
    for place in (task.folder, task.unit.spans[0].file.place):
        place.assume_reachable()
    tokenizer = _load_tokenizer(task.folder, task.vocabulary, task.tokenizer_hash)
    receipt = Receipt()
    buffers: dict[str, _ShardBuffer] = defaultdict(lambda: _ShardBuffer(tokenizer))  # By split.

    for index, (split, document) in enumerate(task.selection.documents(task.unit, receipt.counts)):
        if task.is_duplicate is not None and task.is_duplicate[index]:
            receipt.counts["duplicates dropped"] += 1
            continue
        buffers[split].add(document)
        if buffers[split].token_count >= task.shard_tokens:
            _write_shard(task, split, buffers.pop(split), receipt)
    for split in sorted(buffers):
        _write_shard(task, split, buffers.pop(split), receipt)

    stored = {"shards": [asdict(shard) for shard in receipt.shards], "counts": receipt.counts}
    (task.folder / RECEIPTS_FOLDER / f"{task.unit.name}.json").write_json(stored)
    return receipt


@lru_cache(maxsize=1)
def _load_tokenizer(folder: Place, vocabulary: Vocabulary, tokenizer_hash: str) -> Tokenizer:
    """Read the tokenizer once for all of a worker's units. `tokenizer_hash` only serves as part of the cache key."""
    try:
        return Tokenizer.read(folder, vocabulary)
    except FileNotFoundError:
        raise not_visible(folder) from None


def _write_shard(task: PackTask, split: str, buffer: _ShardBuffer, receipt: Receipt) -> None:
    """Write the buffer as the unit's next shard, and add that to the receipt."""
    data = buffer.data()
    vocabulary = task.vocabulary
    # Some tokenizers name their end token as the unknown one too. Counting that would count the documents.
    if vocabulary.unknown_id is not None and vocabulary.unknown_id != vocabulary.end_id:
        receipt.counts["unknown tokens"] += int(np.count_nonzero(data.tokens == vocabulary.unknown_id))

    shard = shards.write(
        task.folder,
        data,
        name=f"{task.unit.name}-{len(receipt.shards):05}",
        split=split,
        source=task.unit.source,
        text_bytes=buffer.text_bytes,
        vocabulary=vocabulary,
    )
    receipt.shards.append(shard)


def read_receipts(folder: Place) -> dict[str, Receipt]:
    """The receipts of an interrupted preparation whose shards are still there, by the unit's name."""
    files = [file for file in (folder / RECEIPTS_FOLDER).children() if file.name.endswith(".json")]
    stored_paths = {info.path for info in folder.listing(recursive=True)} if files else set()

    def is_usable(shard: Shard) -> bool:
        # An object appears only once it is complete, so a listing is enough. Training verifies each shard's hash.
        return shards.is_intact(folder, shard) if folder.is_local else (folder / shard.path).path in stored_paths

    def read(file: Place) -> Receipt | None:
        stored = file.read_json()
        receipt = Receipt(shards=[Shard(**entry) for entry in stored["shards"]], counts=Counter(stored["counts"]))
        return receipt if all(map(is_usable, receipt.shards)) else None

    with ThreadPoolExecutor(RECEIPT_THREADS) as pool:
        receipts = zip(files, pool.map(read, files), strict=True)
        return {file.name.removesuffix(".json"): receipt for file, receipt in receipts if receipt}
