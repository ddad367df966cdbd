"""From a file's bytes to text: decompression, decoding and line ends."""

import bz2
import codecs
import gzip
import io
import lzma
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

import pyarrow as pa

from raylm.data.read.inputs import File, Span
from raylm.errors import StorageError, UserError

BLOCK_BYTES = 1 << 20

DECOMPRESSORS: dict[str, Callable[[BinaryIO], Any]] = {
    "gzip": gzip.open,
    "bzip2": bz2.open,
    "xz": lzma.open,
    "zstd": lambda raw: io.BufferedReader(pa.CompressedInputStream(raw, "zstd")),
}

BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",  # It starts with the mark of UTF-16-LE, so it must be tried first.
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}
# Python's codecs of these names look for a byte-order mark. The values are what they mean for a file without one.
ENCODINGS_WITHOUT_MARK = {"utf-16": "utf-16-le", "utf-32": "utf-32-le", "utf-8-sig": "utf-8"}

# NUL is valid UTF-8, so a binary file or unmarked UTF-16 may decode without an error. Real text has hardly any NULs,
# while half the bytes of English in UTF-16 are NUL.
NUL_SAMPLE_BYTES = 4096
MAX_NUL_FRACTION = 0.2

REPLACEMENT_CHARACTER = "\ufffd"
UNDECODABLE = "\udcff"  # A lone surrogate, which valid text never holds. It makes its record a bad one.


@contextmanager
def open_decompressed(file: File) -> Iterator[BinaryIO]:
    """Open a file's content. An I/O error inside the `with` block becomes a message that names the file."""
    with file.place.open() as raw:
        try:
            yield DECOMPRESSORS[file.compression](raw) if file.compression else raw
        except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
            if isinstance(error, FileNotFoundError) or not file.compression:
                raise StorageError(f"Cannot read {file.place}: {error}. Run the same command again.") from error
            raise UserError(
                f"{file.place} is cut off, damaged or not {file.compression} at all ({error}). Fetch it again."
            ) from None


def byte_blocks(file: File, start: int = 0, end: int | None = None) -> Iterator[bytes]:
    """The decompressed bytes from `start` to `end`, one block at a time."""
    with open_decompressed(file) as stream:
        if start:
            stream.seek(start)
        position = start
        while True:
            size = BLOCK_BYTES if end is None else min(BLOCK_BYTES, end - position)
            block = stream.read(size)
            if not block:
                return
            position += len(block)
            yield block


def line_at(file: File, offset: int) -> int:
    """The number of the line that holds this byte. It reads all that comes before, so it is only for messages."""
    return 1 + sum(block.count(b"\n") for block in byte_blocks(file, 0, offset))


def encoding_of(file: File, first_block: bytes, setting: str | None) -> tuple[str, int]:
    """A file's encoding and the length of its byte-order mark. A mark overrides `setting`, which is `data.encoding`."""
    for mark, encoding in BYTE_ORDER_MARKS.items():
        if first_block.startswith(mark):
            return encoding, len(mark)
    if setting:
        return ENCODINGS_WITHOUT_MARK.get(setting, setting), 0

    sample = first_block[:NUL_SAMPLE_BYTES]
    if sample.count(0) > MAX_NUL_FRACTION * len(sample):
        raise UserError(
            f"{file.place} is not utf-8 text: it is full of NUL bytes, from offset {sample.index(0)} on. If it is "
            "UTF-16 or UTF-32 without a byte-order mark, name its encoding, as in data.encoding=utf-16-le."
        )
    return "utf-8", 0


def text_blocks(span: Span, encoding: str | None, skip_bad: bool, counts: Counter[str] | None = None) -> Iterator[str]:
    """A span's text, one block at a time, with LF for each CRLF. Those changes are added to `counts`, if it is given.

    Bytes that cannot be decoded raise an error, or become `UNDECODABLE` with `skip_bad`.
    """
    held_back = ""
    for decoded, is_last in _decode(span, encoding, skip_bad):
        text = held_back + decoded
        held_back = ""
        if text.endswith("\r") and not is_last:  # Its LF may start the next block.
            text = text[:-1]
            held_back = "\r"
        if "\r" in text and "\r\n" in text:  # The search for one character is much faster, and nearly always fails.
            if counts is not None:
                counts["CRLF line ends read as LF"] += text.count("\r\n")
            text = text.replace("\r\n", "\n")
        yield text


def _decode(span: Span, setting: str | None, skip_bad: bool) -> Iterator[tuple[str, bool]]:
    """The text of each block, and whether it is the last. An empty span has one empty block."""
    blocks = byte_blocks(span.file, span.start, span.end)
    block = next(blocks, b"")
    if span.start:
        encoding, mark_length = "utf-8", 0  # Only UTF-8 files are split into spans.
    else:
        encoding, mark_length = encoding_of(span.file, block, setting)
    decoder = _MarkingDecoder(encoding) if skip_bad else codecs.getincrementaldecoder(encoding)()

    block_end = span.start + len(block)
    block = block[mark_length:]
    while True:
        next_block = next(blocks, b"")
        is_last = not next_block
        try:
            text = decoder.decode(block, is_last)
        except UnicodeDecodeError as error:
            # `error.object` ends where the block ends, but may begin with bytes left over from the previous block.
            offset = block_end - len(error.object) + error.start
            raise _undecodable(span.file, encoding, offset) from None
        yield text, is_last
        if is_last:
            return
        block = next_block
        block_end += len(block)


def _undecodable(file: File, encoding: str, offset: int) -> UserError:
    return UserError(
        f"{file.place}, line {line_at(file, offset)}: the bytes at offset {offset} are not {encoding} text. Convert "
        "the file to UTF-8, or name its encoding, as in data.encoding=cp1252 (Western Windows) or "
        "data.encoding=gb18030 (Chinese); that setting covers every file without a byte-order mark. "
        "If the file is only damaged, data.bad_records=skip leaves out the damaged records."
    )


class _MarkingDecoder:
    """An incremental decoder that puts `UNDECODABLE` where bytes cannot be decoded.

    No built-in error handler does this. "surrogateescape" fails on damaged UTF-16, and the U+FFFD of "replace" also
    occurs in sound text from the web. A U+FFFD stands for an error only if decoding with "ignore" lacks it.
    """

    def __init__(self, encoding: str) -> None:
        self.replacing = codecs.getincrementaldecoder(encoding)("replace")
        self.ignoring = codecs.getincrementaldecoder(encoding)("ignore")

    def decode(self, block: bytes, final: bool) -> str:
        replaced = self.replacing.decode(block, final)
        sound = self.ignoring.decode(block, final)
        if len(replaced) == len(sound):
            return sound

        first, *others = replaced.split(REPLACEMENT_CHARACTER)
        parts = [first]
        position = len(first)  # In `sound`.
        for text in others:
            if sound.startswith(REPLACEMENT_CHARACTER, position):
                parts.append(REPLACEMENT_CHARACTER)
                position += 1
            else:
                parts.append(UNDECODABLE)
            parts.append(text)
            position += len(text)
        return "".join(parts)
