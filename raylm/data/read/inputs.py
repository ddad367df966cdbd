"""What a format's reader is given: a part of a file, and the settings for reading it."""

import io
import os
from dataclasses import dataclass
from typing import BinaryIO, NamedTuple, cast

from raylm.codecs import audio
from raylm.data.chat_template import ChatLayout
from raylm.storage import Place
from raylm.storage.remote import RemoteFile

COMPRESSIONS = {".gz": "gzip", ".gzip": "gzip", ".zst": "zstd", ".zstd": "zstd", ".bz2": "bzip2", ".xz": "xz"}
SHORT_TAR_ENDINGS = {".tgz": "gzip", ".tzst": "zstd", ".tbz2": "bzip2", ".txz": "xz"}
DEFAULT_FIELD = "text"
AUDIO_FORMAT = "audio"  # The format of a clip in a corpus of speech. No reader in `formats` is given one.
AUDIO_ADVICE = "for speech, use the recipe rwkv7-speech, or set data.codec"


def split_endings(name: str) -> tuple[str, str | None]:
    """A file name's ending in lower case and its compression, such as (".jsonl", "gzip") for "a.JSONL.gz"."""
    stem, ending = os.path.splitext(name.lower())
    if ending in SHORT_TAR_ENDINGS:
        return ".tar", SHORT_TAR_ENDINGS[ending]
    if ending in COMPRESSIONS:
        return os.path.splitext(stem)[1], COMPRESSIONS[ending]
    return ending, None


class Unpacked(NamedTuple):
    """Where the content of an archive's member lies; see `archives`."""

    place: Place
    offset: int


@dataclass(frozen=True)
class File:
    """One input file, or one member of an archive."""

    place: Place  # For a member, this is the archive's path and the member's name, and exists only in messages.
    size: int  # Bytes on disk.
    modified: int  # In nanoseconds, or 0 where the store does not say.
    format: str  # A key of `formats.FORMATS`.
    unpacked: Unpacked | None = None

    @property
    def ending(self) -> str:
        return split_endings(self.place.name)[0]

    @property
    def compression(self) -> str | None:
        return split_endings(self.place.name)[1]

    @property
    def is_audio(self) -> bool:
        return self.ending in audio.ENDINGS

    @property
    def is_metadata(self) -> bool:
        """Whether it has the name of a table that lists the clips beside it, such as metadata.csv."""
        return self.place.name.lower().partition(".")[0] == "metadata" and self.ending != ".json"

    def open(self) -> BinaryIO:
        """Open the file for reading and seeking. It is not decompressed."""
        if self.unpacked is None:
            return self.place.open()
        place, start = self.unpacked
        window = RemoteFile(self.size, lambda offset, length: place.read_range(start + offset, length))
        return cast(BinaryIO, io.BufferedReader(window))


@dataclass(frozen=True)
class Span:
    """A whole file, or a part of one. `start` and `end` count bytes, except that for Parquet they count row groups."""

    file: File
    start: int = 0
    end: int | None = None  # None for a whole file.

    @property
    def reaches_end(self) -> bool:
        return self.end in (None, self.file.size)

    @property
    def is_whole_file(self) -> bool:
        return self.start == 0 and self.reaches_end


class TokenIds(NamedTuple):
    """What a record of token ids may hold."""

    vocab_size: int
    end_id: int


@dataclass(frozen=True)
class Reading:
    """The settings that decide how files become documents. Those up to `header` are keys of `data`."""

    format: str | None = None
    field: str = DEFAULT_FIELD
    encoding: str | None = None
    separator: str | None = None
    delimiter: str | None = None
    quoting: bool | None = None
    header: bool | None = None
    skip_bad: bool = False
    takes_text: bool = True  # False if there is no tokenizer, so that a text can only spell token ids.
    token_ids: TokenIds | None = None  # None if the tokenizer is one that no other tool can have made ids for.
    in_pieces: bool = False  # Whether a long text may be cut at word ends. The tokenizer must give the same ids then.
    # Read as release 0.1.0 did, mistakes included. See `raylm.data.build.first_release`.
    as_first_release: bool = False
    reads_examples: bool = False  # Each record is a prompt with its response, or a chat, and not a document.
    prompt_fields: tuple[str, ...] = ()  # The fields that are read before `field`, in order.
    chat: ChatLayout | None = None  # What lays the examples out, if they are chats.
