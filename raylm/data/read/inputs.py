"""What a format's reader is given: a part of a file, and the settings for reading it."""

import os
from dataclasses import dataclass

from raylm.storage import Place

COMPRESSIONS = {".gz": "gzip", ".gzip": "gzip", ".zst": "zstd", ".zstd": "zstd", ".bz2": "bzip2", ".xz": "xz"}


def split_endings(name: str) -> tuple[str, str | None]:
    """A file name's ending in lower case and its compression, such as (".jsonl", "gzip") for "a.JSONL.gz"."""
    stem, ending = os.path.splitext(name.lower())
    if ending in COMPRESSIONS:
        return os.path.splitext(stem)[1], COMPRESSIONS[ending]
    return ending, None


@dataclass(frozen=True)
class File:
    """One input file."""

    place: Place
    size: int  # Bytes on disk.
    modified: int  # In nanoseconds, or 0 where the store does not say.
    format: str  # A key of `formats.FORMATS`.

    @property
    def ending(self) -> str:
        return split_endings(self.place.name)[0]

    @property
    def compression(self) -> str | None:
        return split_endings(self.place.name)[1]


@dataclass(frozen=True)
class Span:
    """A whole file, or a part of one. `start` and `end` count bytes, except that for Parquet they count row groups."""

    file: File
    start: int = 0
    end: int | None = None  # None for a whole file.


@dataclass(frozen=True)
class Reading:
    """The settings that decide how files become documents."""

    field: str = "text"
    encoding: str | None = None
    separator: str | None = None
    skip_bad: bool = False
    id_limit: int | None = None  # If set, documents are lists of token ids below this limit instead of text.
    in_pieces: bool = False  # Whether a long text may be cut at word ends. The tokenizer must give the same ids then.
