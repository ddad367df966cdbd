"""A prepared data set: its manifest, and its shards on this machine."""

from __future__ import annotations

import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from functools import cached_property
from typing import Any

import filelock

from raylm.data import shards, tokenizer
from raylm.data.shards import Packed, Shard
from raylm.data.tokenizer import Tokenizer
from raylm.errors import UserError, check_version
from raylm.storage import Place, digest, not_visible
from raylm.vocabulary import Vocabulary

MANIFEST = "manifest.json"
FORMAT = "raylm data set"
VERSION = 1


class Dataset:
    """Shards, their tokenizer and a manifest, as `raylm.prepare` returns them."""

    def __init__(self, place: Place, manifest: dict[str, Any]) -> None:
        check_version("data set", place, manifest["version"], VERSION)
        self.place = place
        self.manifest = manifest
        self.shards = [Shard(**shard) for shard in manifest["shards"]]
        self.vocabulary = Vocabulary(**manifest["vocabulary"])

    @classmethod
    def at(cls, place: Place) -> Dataset | None:
        """The data set in this folder, if there is a finished one."""
        if not (place / MANIFEST).exists() or not (place / tokenizer.FILE).exists():
            return None
        manifest = (place / MANIFEST).read_json()
        return cls(place, manifest) if isinstance(manifest, dict) and manifest.get("format") == FORMAT else None

    @classmethod
    def write(cls, place: Place, packed: list[Shard], used: Tokenizer, **record: Any) -> Dataset:
        """Finish a data set, by writing its manifest."""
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
        return Dataset, (self.place, self.manifest)

    @property
    def path(self) -> str:
        return str(self.place)

    @cached_property
    def identity(self) -> str:
        """The same for the same tokens, wherever the corpus and the cache lie."""
        contents = [(shard.split, shard.source, shard.hash) for shard in self.shards]
        return digest([self.manifest["tokenizer"]["hash"], contents])

    @cached_property
    def tokenizer(self) -> Tokenizer:
        found = Tokenizer.read(self.place, self.vocabulary)
        if found.hash != self.manifest["tokenizer"]["hash"]:
            raise self.damaged(tokenizer.FILE)
        return found

    @property
    def sources(self) -> list[str]:
        return sorted({shard.source for shard in self.shards})

    @property
    def splits(self) -> dict[str, dict[str, int]]:
        """Documents, tokens and bytes of text, by split."""
        return {split: self.totals(split) for split in ("train", "validation", "test") if self.shards_of(split)}

    def shards_of(self, split: str, source: str | None = None) -> list[Shard]:
        return [shard for shard in self.shards if shard.split == split and source in (None, shard.source)]

    def totals(self, split: str, source: str | None = None) -> dict[str, int]:
        chosen = self.shards_of(split, source)
        return {key: sum(getattr(shard, key) for shard in chosen) for key in ("documents", "tokens", "bytes")}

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
        return UserError(f"{self.place / file} is damaged or missing. Delete {self.place} and prepare the data again.")

    def first_damage(self) -> str | None:
        """A file that is not as the manifest says. Remote shards are checked as they are copied instead."""
        if Tokenizer.read(self.place, self.vocabulary).hash != self.manifest["tokenizer"]["hash"]:
            return tokenizer.FILE
        with ThreadPoolExecutor() as pool:
            local = self.shards if self.place.is_local else []
            intact = pool.map(lambda shard: shards.is_intact(self.place, shard), local)
            return next((shard.path for shard, whole in zip(local, intact, strict=True) if not whole), None)

    @property
    def _on_this_node(self) -> Place:
        if self.place.is_local:
            return self.place
        default = os.path.join(tempfile.gettempdir(), f"raylm-{os.getuid()}")
        return Place.of(os.environ.get("RAYLM_NODE_CACHE") or default) / self.identity[:16]

    def fetch(self) -> None:
        """Make the shards mappable here. Remote ones are copied once for all workers and runs on this node."""
        local = self._on_this_node
        if self.place.is_local:
            if not (local / MANIFEST).exists():
                raise not_visible(local)
            return

        def copy(shard: Shard) -> None:
            if not shards.is_intact(local, shard):
                try:
                    (local / shard.path).write((self.place / shard.path).read())
                except FileNotFoundError:
                    raise self.damaged(shard.path) from None
                if not shards.is_intact(local, shard):
                    raise self.damaged(shard.path)

        local.make_folder()
        with filelock.FileLock((local / ".lock").path), ThreadPoolExecutor(8) as pool:
            list(pool.map(copy, self.shards))

    def mapped(self, split: str, source: str) -> list[Packed]:
        """After `fetch`."""
        return [shards.read(self._on_this_node / shard.path) for shard in self.shards_of(split, source)]
