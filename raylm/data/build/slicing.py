"""Cutting a source's finished training shards at exact token positions.

`data.max_tokens` and a held-out tail are both measured in tokens, so they can only be applied after tokenizing:

    | train | validation | test | dropped by data.max_tokens |

A shard that is cut is written under a new name. The original stays intact until the manifest is about to be written, so
an interrupted preparation can still resume from its receipts.
"""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np

from raylm.data import shards
from raylm.data.build.selection import Selection
from raylm.data.shards import Shard, ShardData
from raylm.data.tokenizer import Tokenizer
from raylm.errors import UserError
from raylm.storage import Place

MIN_TAIL_TOKENS = 2  # One input and one target.
MAX_TOKENS_PER_CHARACTER = 4  # A character has up to four bytes in UTF-8, and each may be a token.
REPLACEMENT_CHARACTER = "\ufffd"  # Decoding gives this for a part of a character.


class ShardSlicer:
    """Treats one source's training shards as a single stream of tokens, and writes slices of it as shards."""

    def __init__(
        self, folder: Place, train_shards: Sequence[Shard], tokenizer: Tokenizer, counts: Counter[str]
    ) -> None:
        self.folder = folder
        self.train_shards = train_shards
        self.tokenizer = tokenizer
        self.vocabulary = tokenizer.vocabulary
        self.counts = counts  # What is dropped or cut is added to these.

    def apply_limit_and_tails(self, selection: Selection, max_tokens: int | None) -> list[Shard]:
        """The shards that replace the training shards: those of the held-out tails, and what is left to train on."""
        total_tokens = sum(shard.tokens for shard in self.train_shards)
        if self.train_shards[0].scored_tokens is not None or self.vocabulary.codec:
            return self._whole_examples(max_tokens or total_tokens)
        kept_tokens = total_tokens
        if max_tokens and total_tokens > max_tokens:
            kept_tokens = max(1, max_tokens - 1)  # This leaves room for the end id of the document that is cut.
        self.counts["tokens dropped by data.max_tokens"] += total_tokens - kept_tokens

        tail_shards = []
        stop = kept_tokens
        if selection.by_tail:
            for split, fraction in (("test", selection.test_fraction), ("validation", selection.validation_fraction)):
                tail_tokens = max(MIN_TAIL_TOKENS, round(kept_tokens * fraction))
                if fraction and tail_tokens < stop:
                    start = self._find_boundary(stop - tail_tokens, tolerance=tail_tokens // 2)
                    tail_shards += self._slice(start, stop, split)
                    stop = start

        if stop == total_tokens:
            return [*tail_shards, *self.train_shards]
        return tail_shards + self._slice(0, stop, "train")

    def _whole_examples(self, max_tokens: int) -> list[Shard]:
        """The first examples or recordings that fit into `max_tokens` together. They are not cut, and have no tails."""
        kept = []
        room = max_tokens
        for shard in self.train_shards:
            if shard.tokens > room:
                offsets = shards.read(self.folder / shard.path).offsets
                stop = int(offsets[offsets <= room][-1])
                if stop:
                    kept.append(self._write_part(shard, 0, stop, "train", close_document=False))
                break
            kept.append(shard)
            room -= shard.tokens
        if not kept:
            raise UserError(f"data.max_tokens={max_tokens} is less than the first example has. Raise it.")

        dropped = sum(shard.tokens for shard in self.train_shards) - sum(shard.tokens for shard in kept)
        self.counts["tokens dropped by data.max_tokens"] += dropped
        return kept

    def _find_boundary(self, target: int, tolerance: int) -> int:
        """A position to cut at: a document's end within `tolerance` of `target`, or else the next character's start."""
        shard_start = 0
        for shard in self.train_shards:
            if target < shard_start + shard.tokens:
                tokens = shards.read(self.folder / shard.path).tokens
                return shard_start + self._find_boundary_in(tokens, target - shard_start, tolerance)
            shard_start += shard.tokens
        return target

    def _find_boundary_in(self, tokens: np.ndarray, target: int, tolerance: int) -> int:
        document_ends = np.flatnonzero(tokens == self.vocabulary.end_id) + 1
        if len(document_ends):
            nearest = int(document_ends[np.abs(document_ends - target).argmin()])
            if abs(nearest - target) <= tolerance:
                return nearest

        self.counts["documents cut in two, to hold out a tail"] += 1
        for position in range(target, target + MAX_TOKENS_PER_CHARACTER):
            text = self.tokenizer.decode(tokens[position : position + MAX_TOKENS_PER_CHARACTER])
            if not text.startswith(REPLACEMENT_CHARACTER):
                return position
        return target

    def _slice(self, start: int, stop: int, split: str) -> list[Shard]:
        """The tokens from `start` to `stop` as shards of `split`. A document that is cut at `stop` gains an end id."""
        sliced = []
        shard_start = 0
        for shard in self.train_shards:
            shard_stop = shard_start + shard.tokens
            local_start = max(start, shard_start) - shard_start
            local_stop = min(stop, shard_stop) - shard_start
            is_last = stop <= shard_stop
            if local_start == 0 and not is_last and shard.split == split:
                sliced.append(shard)
            elif local_start < local_stop:
                sliced.append(self._write_part(shard, local_start, local_stop, split, close_document=is_last))
            shard_start = shard_stop
        return sliced

    def _write_part(self, shard: Shard, start: int, stop: int, split: str, *, close_document: bool) -> Shard:
        """Write the tokens from `start` to `stop` of one shard as a new shard."""
        original = shards.read(self.folder / shard.path)
        tokens = original.tokens[start:stop]
        if close_document and tokens[-1] != self.vocabulary.end_id:
            tokens = np.append(tokens, np.array(self.vocabulary.end_id, tokens.dtype))
        is_inside = (original.offsets > start) & (original.offsets < stop)
        offsets = np.concatenate([[0], original.offsets[is_inside] - start, [len(tokens)]])

        # Measuring text means decoding it, so measure the part or the rest of the shard, whichever is shorter.
        if 2 * (stop - start) <= shard.tokens:
            text_bytes = self._text_bytes(tokens)
        else:
            other_bytes = self._text_bytes(original.tokens[:start]) + self._text_bytes(original.tokens[stop:])
            text_bytes = max(0, shard.bytes - other_bytes)

        return shards.write(
            self.folder,
            ShardData(tokens, offsets, None if original.is_scored is None else original.is_scored[start:stop]),
            name=f"{shard.name}-cut",
            split=split,
            source=shard.source,
            text_bytes=text_bytes,
            # Where in the shard the text was lost is not known any more, so each part gets its share.
            lost_bytes=min(text_bytes, math.ceil(shard.lost_bytes * (stop - start) / shard.tokens)),
            vocabulary=self.vocabulary,
        )

    def _text_bytes(self, tokens: np.ndarray) -> int:
        if not self.vocabulary.is_text:
            return 0
        text = self.tokenizer.decode(tokens[tokens != self.vocabulary.end_id])
        return len(text.encode())
