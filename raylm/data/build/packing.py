"""One work unit's way from files to shards, and the cuts that are made in finished shards."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from functools import lru_cache

import numpy as np

from raylm.data import shards
from raylm.data.build.selection import Selection
from raylm.data.read.units import Unit
from raylm.data.shards import Packed, Shard
from raylm.data.tokenizer import Tokenizer
from raylm.storage import Place, not_visible
from raylm.vocabulary import Vocabulary

RECEIPTS = "receipts"


@dataclass(frozen=True)
class Order:
    unit: Unit
    selection: Selection
    folder: Place  # It holds the tokenizer already.
    vocabulary: Vocabulary
    tokenizer_hash: str
    shard_tokens: int
    repeated: np.ndarray | None = None  # For each document, whether to drop it.


@dataclass
class Receipt:
    shards: list[Shard] = field(default_factory=list)
    counts: Counter[str] = field(default_factory=Counter)


@dataclass
class _Pile:
    """Documents waiting for their shard."""

    arrays: list[np.ndarray] = field(default_factory=list)
    offsets: list[int] = field(default_factory=lambda: [0])
    text_bytes: int = 0


@lru_cache(maxsize=1)  # A worker builds its encoder once, not for each unit.
def _tokenizer(folder: Place, vocabulary: Vocabulary, hash: str) -> Tokenizer:
    try:
        return Tokenizer.read(folder, vocabulary)
    except FileNotFoundError:
        raise not_visible(folder) from None


def pack(order: Order) -> Receipt:
    """Write the unit's shards and then its receipt, by which a cut-off preparation knows that it is done."""
    unit, vocabulary = order.unit, order.vocabulary
    tokenizer = _tokenizer(order.folder, vocabulary, order.tokenizer_hash)
    receipt = Receipt()
    piles: dict[str, _Pile] = defaultdict(_Pile)
    end = np.array([vocabulary.end_id], np.uint32)

    def flush(split: str) -> None:
        pile = piles.pop(split)
        packed = Packed(np.concatenate(pile.arrays), np.array(pile.offsets))
        if vocabulary.unknown_id not in (None, vocabulary.end_id):
            receipt.counts["unknown tokens"] += int(np.count_nonzero(packed.tokens == vocabulary.unknown_id))
        name = f"{unit.name}-{len(receipt.shards):05}"
        receipt.shards.append(shards.write(order.folder, name, split, unit.source, packed, pile.text_bytes, vocabulary))

    for number, (split, document) in enumerate(order.selection.documents(unit, receipt.counts)):
        if order.repeated is not None and order.repeated[number]:
            receipt.counts["duplicates dropped"] += 1
            continue
        content, pile = document.content, piles[split]
        if isinstance(content, str):
            pile.text_bytes += len(content) if content.isascii() else len(content.encode())
            content = tokenizer.encode(content)
        pile.arrays += [content, end] if document.ends else [content]
        pile.offsets.append(pile.offsets[-1] + len(content) + document.ends)
        if pile.offsets[-1] >= order.shard_tokens:
            flush(split)
    for split in sorted(piles):
        flush(split)
    written = {"shards": [asdict(shard) for shard in receipt.shards], "counts": receipt.counts}
    (order.folder / RECEIPTS / f"{unit.name}.json").write_json(written)
    return receipt


def earlier_receipts(folder: Place) -> dict[str, Receipt]:
    """The units that an earlier preparation finished, and whose shards are still whole."""
    found = {}
    for file in (folder / RECEIPTS).children():
        if file.name.endswith(".json"):
            written = file.read_json()
            receipt = Receipt([Shard(**shard) for shard in written["shards"]], Counter(written["counts"]))
            if all(shards.is_intact(folder, shard) for shard in receipt.shards):
                found[file.name.removesuffix(".json")] = receipt
    return found


class Cutter:
    """Takes stretches out of a row of shards, under new names so that the old ones stay whole until the end."""

    def __init__(self, folder: Place, tokenizer: Tokenizer, counts: Counter[str]) -> None:
        self.folder, self.tokenizer, self.counts = folder, tokenizer, counts

    def good_place(self, row: Sequence[Shard], target: int, leeway: int) -> int:
        """A document's end within `leeway` tokens of `target`, or else a character's start just after it."""
        before = 0
        for shard in row:
            if target < before + shard.tokens:
                tokens, at = shards.read(self.folder / shard.path).tokens, target - before
                ends = np.flatnonzero(tokens == self.tokenizer.vocabulary.end_id) + 1
                if len(ends) and abs((nearest := int(ends[np.abs(ends - at).argmin()])) - at) <= leeway:
                    return before + nearest
                self.counts["documents cut in two, to hold out a tail"] += 1
                whole = (n for n in range(4) if not self.tokenizer.decode(tokens[at + n :][:4]).startswith("\ufffd"))
                return target + next(whole, 0)
            before += shard.tokens
        return target

    def take(self, row: Sequence[Shard], start: int, stop: int, split: str) -> list[Shard]:
        """Tokens `start` to `stop` as shards of `split`. A document cut at `stop` is given an end id."""
        taken = []
        for shard in row:
            if start <= 0 and shard.tokens < stop and shard.split == split:
                taken.append(shard)
            elif max(start, 0) < min(stop, shard.tokens):
                taken.append(self._rewrite(shard, max(start, 0), min(stop, shard.tokens), split, stop <= shard.tokens))
            start, stop = start - shard.tokens, stop - shard.tokens
        return taken

    def _rewrite(self, shard: Shard, start: int, stop: int, split: str, is_last: bool) -> Shard:
        vocabulary = self.tokenizer.vocabulary
        old = shards.read(self.folder / shard.path)
        tokens = old.tokens[start:stop]
        if is_last and tokens[-1] != vocabulary.end_id:
            tokens = np.append(tokens, np.array(vocabulary.end_id, tokens.dtype))
        inner = old.offsets[(old.offsets > start) & (old.offsets < stop)] - start
        packed = Packed(tokens, np.concatenate([[0], inner, [len(tokens)]]))
        # Decode the shorter side only.
        if 2 * (stop - start) <= shard.tokens:
            text_bytes = self._bytes(tokens)
        else:
            text_bytes = max(0, shard.bytes - self._bytes(old.tokens[:start]) - self._bytes(old.tokens[stop:]))
        return shards.write(self.folder, f"{shard.name}-cut", split, shard.source, packed, text_bytes, vocabulary)

    def _bytes(self, tokens: np.ndarray) -> int:
        vocabulary = self.tokenizer.vocabulary
        return len(self.tokenizer.decode(tokens[tokens != vocabulary.end_id]).encode()) if vocabulary.is_text else 0
