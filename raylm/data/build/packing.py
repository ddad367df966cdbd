"""Tokenizing one work unit and writing its shards.

A finished unit leaves a receipt that lists its shards. An interrupted preparation resumes from those receipts.
"""

import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from functools import lru_cache

import numpy as np

from raylm.data import shards
from raylm.data.build import encoding
from raylm.data.build.encoding import EncodedDocument
from raylm.data.build.pins import without_commit
from raylm.data.build.selection import Selection, fingerprint
from raylm.data.first_release_tokenizer import FirstReleaseTokenizer
from raylm.data.read.records import Document
from raylm.data.read.units import Unit
from raylm.data.shards import Shard, ShardData
from raylm.data.tokenizer import Tokenizer
from raylm.errors import UserError
from raylm.storage import Place, digest, not_visible
from raylm.vocabulary import Vocabulary

RECEIPTS_FOLDER = "receipts"
RECEIPT_THREADS = 16
MAX_ENCODING_THREADS = 8  # One thread reads the unit, and cannot keep more than these busy.
LOST_BYTES = "bytes of text that the tokenizer dropped or altered"  # A key of the counts.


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
    uses_all_cores: bool = False  # It changes only the speed.

    def digest(self) -> str:
        """A hash of all that decides the unit's shards. A receipt counts only for a task with the same."""
        unit = self.unit
        spans = [(without_commit(span.file.place), span.file.modified, span.start, span.end) for span in unit.spans]
        duplicates = None if self.is_duplicate is None else fingerprint(self.is_duplicate, size=32).hex()
        rules = [asdict(part) for part in (unit.reading, self.selection, self.vocabulary)]
        return digest([unit.source, unit.split, spans, rules, self.tokenizer_hash, self.shard_tokens, duplicates])


@dataclass
class Receipt:
    """The shards of a finished work unit, and the counts of what was dropped or changed on the way."""

    shards: list[Shard] = field(default_factory=list)
    counts: Counter[str] = field(default_factory=Counter)


class _ShardBuffer:
    """The token ids of the documents that will make up the next shard of a split."""

    def __init__(self, end_id: int) -> None:
        self.token_count = 0
        self.text_bytes = 0
        self.lost_bytes = 0
        self._end = np.array([end_id], np.uint32)
        self._arrays: list[np.ndarray] = []
        self._masks: list[np.ndarray] = []  # For examples: which of their ids are scored.
        self._offsets = [0]

    def add(self, document: EncodedDocument) -> None:
        self.text_bytes += document.text_bytes
        self.lost_bytes += document.lost_bytes
        self._arrays.append(document.ids)
        self.token_count += len(document.ids)
        if document.is_scored is not None:
            self._masks.append(document.is_scored)
        if document.ends:
            self._arrays.append(self._end)
            self.token_count += 1
        self._offsets.append(self.token_count)

    def data(self) -> ShardData:
        is_scored = np.concatenate(self._masks) if self._masks else None
        return ShardData(np.concatenate(self._arrays), np.array(self._offsets), is_scored)


def pack_unit(task: PackTask) -> Receipt:
    """Write a work unit's shards, and then its receipt. This may run on any worker."""
    for place in (task.folder, task.unit.spans[0].file.place):
        place.assume_reachable()
    kind = FirstReleaseTokenizer if task.unit.reading.as_first_release else Tokenizer
    tokenizer = _load_tokenizer(kind, task.folder, task.vocabulary, task.tokenizer_hash)
    receipt = Receipt()
    buffers: dict[str, _ShardBuffer] = defaultdict(lambda: _ShardBuffer(task.vocabulary.end_id))  # By split.

    threads = min(MAX_ENCODING_THREADS, os.cpu_count() or 1) if task.uses_all_cores else 1
    for document in encoding.encode(_kept_documents(task, receipt.counts), tokenizer, threads):
        split = document.split
        buffers[split].add(document)
        if buffers[split].token_count >= task.shard_tokens:
            _write_shard(task, split, buffers.pop(split), receipt)
    for split in sorted(buffers):
        _write_shard(task, split, buffers.pop(split), receipt)

    stored = {"task": task.digest(), "shards": [shard.entry() for shard in receipt.shards], "counts": receipt.counts}
    (task.folder / RECEIPTS_FOLDER / f"{task.unit.name}.json").write_json(stored)
    return receipt


def _kept_documents(task: PackTask, counts: Counter[str]) -> Iterator[tuple[str, Document]]:
    for index, (split, document) in enumerate(task.selection.documents(task.unit, counts)):
        is_whole = document.head is None  # A piece of a document is never dropped on its own.
        if task.is_duplicate is not None and task.is_duplicate[index] and is_whole:
            counts["duplicates dropped"] += 1
        else:
            yield split, document


@lru_cache(maxsize=1)
def _load_tokenizer(kind: type[Tokenizer], folder: Place, vocabulary: Vocabulary, tokenizer_hash: str) -> Tokenizer:
    """Read the tokenizer once for all of a worker's units. `tokenizer_hash` only serves as part of the cache key."""
    try:
        return kind.read(folder, vocabulary)
    except FileNotFoundError:
        raise not_visible(folder) from None


def _write_shard(task: PackTask, split: str, buffer: _ShardBuffer, receipt: Receipt) -> None:
    """Write the buffer as the unit's next shard, and add that to the receipt."""
    data = buffer.data()
    vocabulary = task.vocabulary
    # Some tokenizers name their end token as the unknown one too. Counting that would count the documents.
    if vocabulary.unknown_id is not None and vocabulary.unknown_id != vocabulary.end_id:
        receipt.counts["unknown tokens"] += int(np.count_nonzero(data.tokens == vocabulary.unknown_id))
    receipt.counts[LOST_BYTES] += buffer.lost_bytes

    shard = shards.write(
        task.folder,
        data,
        name=f"{task.unit.name}-{len(receipt.shards):05}",
        split=split,
        source=task.unit.source,
        text_bytes=buffer.text_bytes,
        lost_bytes=buffer.lost_bytes,
        vocabulary=vocabulary,
    )
    receipt.shards.append(shard)


def read_receipts(folder: Place, tasks: Sequence[PackTask]) -> dict[str, Receipt]:
    """The receipts that an interrupted preparation left for these very tasks, by the unit's name."""
    task_of_file = {f"{task.unit.name}.json": task for task in tasks}
    files = [file for file in (folder / RECEIPTS_FOLDER).children() if file.name in task_of_file]
    stored_paths = {info.path for info in folder.listing(recursive=True)} if files else set()

    def is_usable(shard: Shard) -> bool:
        # An object appears only once it is complete, so a listing is enough. Training verifies each shard's hash.
        return shards.is_intact(folder, shard) if folder.is_local else (folder / shard.path).path in stored_paths

    def read(file: Place) -> Receipt | None:
        try:
            stored = file.read_json()
        except UserError:  # It is damaged, so the unit is packed again.
            return None
        if stored.get("task") != task_of_file[file.name].digest():
            return None
        receipt = Receipt(shards=[Shard(**entry) for entry in stored["shards"]], counts=Counter(stored["counts"]))
        return receipt if all(map(is_usable, receipt.shards)) else None

    with ThreadPoolExecutor(RECEIPT_THREADS) as pool:
        receipts = zip(files, pool.map(read, files), strict=True)
        return {file.name.removesuffix(".json"): receipt for file, receipt in receipts if receipt}
