"""A prepared data set: a folder with shards, their tokenizer, and a manifest that lists the shards and their hashes.

    manifest.json
    tokenizer.json
    train/*.arrow, validation/*.arrow, test/*.arrow

The manifest is written last, so a folder without one is unfinished.
"""

from __future__ import annotations

import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from functools import cached_property
from typing import Any

import filelock

from raylm.data import shards, tokenizer
from raylm.data.shards import Shard, ShardData
from raylm.data.tokenizer import Tokenizer
from raylm.errors import UserError, check_version
from raylm.storage import Place, digest, not_visible
from raylm.vocabulary import Vocabulary

MANIFEST = "manifest.json"
FORMAT = "raylm data set"
VERSION = 1

SPLITS = ("train", "validation", "test")
HELD_OUT_SPLITS = ("validation", "test")

FOLDER_NAME_DIGITS = 16  # A cache folder is named by this many hexadecimal digits of a hash.
DOWNLOAD_THREADS = 8


class Dataset:
    """Shards, their tokenizer and a manifest, as `raylm.prepare` returns them."""

    def __init__(self, place: Place, manifest: dict[str, Any]) -> None:
        check_version("data set", place, manifest["version"], VERSION)
        self.place = place
        self.manifest = manifest
        self.shards = [Shard(**entry) for entry in manifest["shards"]]
        self.vocabulary = Vocabulary(**manifest["vocabulary"])

    @classmethod
    def at(cls, place: Place) -> Dataset | None:
        """The data set in this folder, or None if the folder holds no finished one."""
        if not (place / MANIFEST).exists() or not (place / tokenizer.FILE).exists():
            return None
        manifest = (place / MANIFEST).read_json()
        if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
            return None
        return cls(place, manifest)

    @classmethod
    def write(cls, place: Place, packed: list[Shard], used: Tokenizer, **record: Any) -> Dataset:
        """Finish a data set by writing its manifest.

        The folder already holds the shards `packed` and the tokenizer `used`. `record` adds keys to the manifest.
        """
        manifest = {
            "format": FORMAT,
            "version": VERSION,
            "vocabulary": asdict(used.vocabulary),
            "tokenizer": {"hash": used.hash, "revision": used.revision},
            **record,
            "shards": [asdict(shard) for shard in sorted(packed, key=lambda shard: shard.path)],
        }
        (place / MANIFEST).write_json(manifest)
        return cls(place, manifest)

    def __repr__(self) -> str:
        return f"<raylm data set at {self.place}: {self.splits}>"

    def __reduce__(self) -> tuple[type[Dataset], tuple[Place, dict[str, Any]]]:
        """Pickle without the cached properties. A worker reads the tokenizer itself if it needs it."""
        return Dataset, (self.place, self.manifest)

    @property
    def path(self) -> str:
        return str(self.place)

    @cached_property
    def identity(self) -> str:
        """A hash of the tokenizer and the shards. It does not depend on where the corpus and the cache are."""
        contents = [(shard.split, shard.source, shard.hash) for shard in self.shards]
        return digest([self._tokenizer_hash, contents])

    @property
    def _tokenizer_hash(self) -> str:
        return self.manifest["tokenizer"]["hash"]

    @cached_property
    def tokenizer(self) -> Tokenizer:
        stored = Tokenizer.read(self.place, self.vocabulary)
        if stored.hash != self._tokenizer_hash:
            raise self.damaged(tokenizer.FILE)
        return stored

    @property
    def sources(self) -> list[str]:
        """The names of a mixture's sources. A plain corpus has one source, whose name is empty."""
        return sorted({shard.source for shard in self.shards})

    @property
    def splits(self) -> dict[str, dict[str, int]]:
        """The `totals` of each split that has any shard."""
        return {split: self.totals(split) for split in SPLITS if self.shards_of(split)}

    def shards_of(self, split: str, source: str | None = None) -> list[Shard]:
        """The shards of a split, from one source or from all."""
        in_split = [shard for shard in self.shards if shard.split == split]
        if source is None:
            return in_split
        return [shard for shard in in_split if shard.source == source]

    def totals(self, split: str, source: str | None = None) -> dict[str, int]:
        """The numbers of documents, tokens and bytes of text in a split, from one source or from all."""
        selected = self.shards_of(split, source)
        return {
            "documents": sum(shard.documents for shard in selected),
            "tokens": sum(shard.tokens for shard in selected),
            "bytes": sum(shard.bytes for shard in selected),
        }

    def summary(self) -> dict[str, Any]:
        """What `raylm prepare --json` prints."""
        return {
            "path": self.path,
            "identity": self.identity,
            "vocab_size": self.vocabulary.size,
            "end_id": self.vocabulary.end_id,
            "splits": self.splits,
            "counts": self.manifest["counts"],
            "passed_over": self.manifest["passed_over"],
        }

    def damaged(self, file: str) -> UserError:
        """The error to raise for a file that does not match the manifest."""
        return UserError(f"{self.place / file} is damaged or missing. Delete {self.place} and prepare the data again.")

    def first_damage(self) -> str | None:
        """The first file that does not match the manifest, or None.

        Remote shards are not downloaded for this. `fetch` checks them as it copies them.
        """
        if Tokenizer.read(self.place, self.vocabulary).hash != self._tokenizer_hash:
            return tokenizer.FILE
        if not self.place.is_local:
            return None
        with ThreadPoolExecutor() as pool:
            verdicts = pool.map(lambda shard: shards.is_intact(self.place, shard), self.shards)
            for shard, is_intact in zip(self.shards, verdicts, strict=True):
                if not is_intact:
                    return shard.path
        return None

    @property
    def _local_folder(self) -> Place:
        """The folder from which this node memory-maps the shards."""
        if self.place.is_local:
            return self.place
        default_cache = os.path.join(tempfile.gettempdir(), f"raylm-{os.getuid()}")
        node_cache = Place.of(os.environ.get("RAYLM_NODE_CACHE") or default_cache)
        return node_cache / self.identity[:FOLDER_NAME_DIGITS]

    def fetch(self) -> None:
        """Make the shards available on this node. Remote ones are copied once, for all its workers and runs."""
        if self.place.is_local:
            if not (self.place / MANIFEST).exists():
                raise not_visible(self.place)
            return

        folder = self._local_folder
        folder.make_folder()
        with filelock.FileLock((folder / ".lock").path), ThreadPoolExecutor(DOWNLOAD_THREADS) as pool:
            list(pool.map(lambda shard: self._download(shard, folder), self.shards))

    def _download(self, shard: Shard, folder: Place) -> None:
        if shards.is_intact(folder, shard):
            return
        try:
            (folder / shard.path).write((self.place / shard.path).read())
        except FileNotFoundError:
            raise self.damaged(shard.path) from None
        if not shards.is_intact(folder, shard):
            raise self.damaged(shard.path)

    def mapped(self, split: str, source: str) -> list[ShardData]:
        """Memory-map one source's shards of a split. Call `fetch` first."""
        return [shards.read(self._local_folder / shard.path) for shard in self.shards_of(split, source)]
