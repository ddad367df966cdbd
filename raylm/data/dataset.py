"""A prepared data set: a folder with shards, their tokenizer, and a manifest that lists the shards and their hashes.

    manifest.json
    tokenizer.json
    train/*.arrow, validation/*.arrow, test/*.arrow

The manifest is written last, so a folder without one is unfinished.
"""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Any

from raylm.data import node_cache, shards, tokenizer
from raylm.data.chat_template import ChatTemplate
from raylm.data.shards import Shard, ShardData
from raylm.data.tokenizer import Tokenizer
from raylm.errors import UserError, check_version
from raylm.storage import Place, digest, not_visible
from raylm.terminal import html_facts, plural
from raylm.vocabulary import Vocabulary

MANIFEST = "manifest.json"
FORMAT = "raylm data set"
VERSION = 1
EXAMPLES_VERSION = 2  # That of a data set with prompts. A raylm that knows only version 1 would score them.
SPEECH_VERSION = 3  # That of a data set with a codec.
READING = 2  # The version of the rules by which files become documents. Those of release 0.1.0 count as 1.

SPLITS = ("train", "validation", "test")
HELD_OUT_SPLITS = ("validation", "test")

FOLDER_NAME_DIGITS = 16  # A cache folder is named by this many hexadecimal digits of a hash.


def damaged_error(folder: Place, file: str) -> UserError:
    return UserError(f"{folder / file} is damaged or missing. Delete {folder} and prepare the data again.")


class Dataset:
    """Shards, their tokenizer and a manifest, as `raylm.prepare` returns them."""

    def __init__(self, place: Place, manifest: dict[str, Any]) -> None:
        check_version("data set", place, manifest["version"], SPEECH_VERSION)
        self.place = place
        self.manifest = manifest
        self.shards = [Shard(**entry) for entry in manifest["shards"]]
        self.vocabulary = Vocabulary.from_dict(manifest["vocabulary"])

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
        version = VERSION if all(shard.scored_tokens is None for shard in packed) else EXAMPLES_VERSION
        manifest = {
            "format": FORMAT,
            "version": SPEECH_VERSION if used.vocabulary.codec else version,
            "vocabulary": used.vocabulary.to_dict(),
            "tokenizer": {"hash": used.hash, "revision": used.revision},
            **record,
            "shards": [shard.entry() for shard in sorted(packed, key=lambda shard: shard.path)],
        }
        (place / MANIFEST).write_json(manifest)
        if place.is_local:
            verified = node_cache.VerifiedFiles(place)
            for shard in packed:
                verified.trust(shard)
            verified.save()
        return cls(place, manifest)

    def __repr__(self) -> str:
        return f"<raylm data set at {self.place}: {self.splits}>"

    def _repr_html_(self) -> str:
        splits = {
            split.capitalize(): f"{plural(totals['documents'], 'document')}, {plural(totals['tokens'], 'token')}"
            for split, totals in self.splits.items()
        }
        counts = {description.capitalize(): f"{count:,}" for description, count in self.manifest["counts"].items()}
        return html_facts({"Data set": self.path, "Vocabulary": f"{self.vocabulary.size:,} ids"} | splits | counts)

    def __reduce__(self) -> tuple[type[Dataset], tuple[Place, dict[str, Any]]]:
        """Pickle without the cached properties. A worker reads the tokenizer itself if it needs it."""
        return Dataset, (self.place, self.manifest)

    @property
    def path(self) -> str:
        return str(self.place)

    @property
    def reading(self) -> int:
        return self.manifest.get("reading", 1)

    @cached_property
    def identity(self) -> str:
        """A hash of the tokenizer, the shards and any codec. It does not depend on where any of them are."""
        contents = [(shard.split, shard.source, shard.hash) for shard in self.shards]
        codec = self.vocabulary.codec
        return digest([self._tokenizer_hash, contents, *([codec.fingerprint] if codec else [])])

    @property
    def _tokenizer_hash(self) -> str:
        return self.manifest["tokenizer"]["hash"]

    @cached_property
    def tokenizer(self) -> Tokenizer:
        stored = Tokenizer.read(self.place, self.vocabulary)
        if stored.hash != self._tokenizer_hash:
            raise self.damaged(tokenizer.FILE)
        stored.chat_template = self.chat_template
        return stored

    @property
    def has_only_examples(self) -> bool:
        return set(self.example_kinds) == set(self.sources)

    @property
    def example_kinds(self) -> dict[str, str]:
        """For each source that holds examples and not documents, whether they are "pairs" or "chats"."""
        return self.manifest.get("examples", {})

    @property
    def chat_template(self) -> ChatTemplate | None:
        """The template that laid out its chats, if it has any."""
        stored = self.manifest.get("chat_template")
        return ChatTemplate(**stored) if stored else None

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
        """The numbers of documents, tokens and bytes of text in a split, from one source or from all.

        An example counts as a document. A data set with examples also has the number of `scored_tokens`.
        """
        selected = self.shards_of(split, source)
        totals = {
            "documents": sum(shard.documents for shard in selected),
            "tokens": sum(shard.tokens for shard in selected),
            "bytes": sum(shard.bytes for shard in selected),
        }
        if self.example_kinds:
            totals["scored_tokens"] = sum(shard.scored_tokens or shard.tokens for shard in selected)
        return totals

    def lost_fraction(self, split: str) -> float:
        """The fraction of a split's text that the tokenizer dropped or altered. Above 0, bits per byte read too low."""
        lost_bytes = sum(shard.lost_bytes for shard in self.shards_of(split))
        return lost_bytes / self.totals(split)["bytes"] if lost_bytes else 0.0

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
            "warnings": self.manifest.get("warnings", []),
            **({"codec": self.vocabulary.codec.name} if self.vocabulary.codec else {}),
        }

    def damaged(self, file: str) -> UserError:
        """The error to raise for a file that does not match the manifest."""
        return damaged_error(self.place, file)

    def first_damage(self) -> str | None:
        """The first file that does not match the manifest, or None.

        Remote shards are not downloaded for this. `load` checks each when it is needed.
        """
        if Tokenizer.read(self.place, self.vocabulary).hash != self._tokenizer_hash:
            return tokenizer.FILE
        if not self.place.is_local:
            return None
        verified = node_cache.VerifiedFiles(self.place)
        with ThreadPoolExecutor() as pool:
            verdicts = list(pool.map(verified.is_intact, self.shards))
        verified.save()
        return next((shard.path for shard, is_intact in zip(self.shards, verdicts, strict=True) if not is_intact), None)

    def fetch(self) -> None:
        """Check that this node can read the data set. Remote shards are fetched later, as `load` needs them."""
        self.place.assume_reachable()
        if self.place.is_local and not (self.place / MANIFEST).exists():
            raise not_visible(self.place)

    def load(self, shard: Shard) -> ShardData:
        """Memory-map a shard. A remote one goes through this node's cache."""
        try:
            if self.place.is_local:
                return shards.read(self.place / shard.path)
            return node_cache.load(self.place, shard)
        except (FileNotFoundError, node_cache.Damaged):
            raise self.damaged(shard.path) from None

    def mapped(self, split: str, source: str) -> list[ShardData]:
        """Load all of one source's shards of a split."""
        return [self.load(shard) for shard in self.shards_of(split, source)]
