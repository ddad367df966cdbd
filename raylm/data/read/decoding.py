"""From a file's bytes to text: decompression, decoding and line ends."""

import bz2
import codecs
import gzip
import lzma
import shlex
import sys
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO, cast

from raylm.data.read.inputs import File, Reading, Span
from raylm.errors import StorageError, UserError

BLOCK_BYTES = 1 << 20
ZSTD_MAX_WINDOW_LOG = 31  # The format's largest window, 2 GiB, as `zstd --long=31` writes. The default limit is 27.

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

# With `data.bad_records=skip`, each byte that cannot be decoded becomes this lone surrogate, which valid text never
# holds. No built-in error handler would do: "surrogateescape" fails on damaged UTF-16, and the U+FFFD of "replace" also
# occurs in sound text from the web.
UNDECODABLE = "\udcff"
MARK_UNDECODABLE = "raylm.mark"


def _mark_undecodable(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeDecodeError)
    return UNDECODABLE * (error.end - error.start), error.end


codecs.register_error(MARK_UNDECODABLE, _mark_undecodable)


@contextmanager
def _open_zstd(raw: BinaryIO) -> Iterator[BinaryIO]:
    if sys.version_info >= (3, 14):
        from compression import zstd
    else:
        from backports import zstd

    options: dict[int, int] = {zstd.DecompressionParameter.window_log_max: ZSTD_MAX_WINDOW_LOG}
    try:
        with zstd.open(raw, options=options) as stream:
            yield cast(BinaryIO, stream)
    except zstd.ZstdError as error:
        raise OSError(str(error)) from None


DECOMPRESSORS: dict[str, Callable[[BinaryIO], Any]] = {
    "gzip": gzip.open,
    "bzip2": bz2.open,
    "xz": lzma.open,
    "zstd": _open_zstd,
}


@contextmanager
def open_decompressed(file: File) -> Iterator[BinaryIO]:
    """Open a file's content. An I/O error inside the `with` block becomes a message that names the file."""
    with file.open() as raw:
        try:
            with DECOMPRESSORS[file.compression](raw) if file.compression else raw as stream:
                yield stream
        except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
            if is_read_error(error) or not file.compression:
                raise StorageError(f"Cannot read {file.place}: {error}. Run the same command again.") from error
            raise UserError(
                f"{file.place} is cut off, damaged or not {file.compression} at all ({error}). Fetch it again."
            ) from None


def is_read_error(error: BaseException | None) -> bool:
    """Whether the disk or the store failed. Libraries raise `OSError` for damaged content too, but without a number."""
    return isinstance(error, FileNotFoundError) or getattr(error, "errno", None) is not None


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
            f"{file.place} is not utf-8 text: it is full of NUL bytes, from offset {sample.index(0)} on. If it is an "
            "archive or holds token ids, give it its usual ending. If it is UTF-16 or UTF-32 without a byte-order "
            "mark, convert it to UTF-8. If all files are, name their encoding, as in data.encoding=utf-16-le."
        )
    return "utf-8", 0


def text_blocks(
    span: Span, reading: Reading, counts: Counter[str] | None = None, *, cr_ends_lines: bool = False
) -> Iterator[str]:
    """A span's text, one block at a time, with LF for each CRLF. Such changes are added to `counts`, if it is given.

    Bytes that cannot be decoded raise an error, or become `UNDECODABLE` with `reading.skip_bad`. With `cr_ends_lines`,
    a lone CR becomes LF too.
    """
    line_ends = {"\r\n": "CRLF"}
    if cr_ends_lines and not reading.as_first_release:
        line_ends["\r"] = "CR"

    held_back = ""
    for decoded, is_last in _decode(span, reading):
        text = held_back + decoded
        held_back = ""
        if text.endswith("\r") and not is_last:  # Its LF may start the next block.
            text = text[:-1]
            held_back = "\r"
        if "\r" in text:
            for line_end, name in line_ends.items():
                if counts is not None:
                    counts[f"{name} line ends read as LF"] += text.count(line_end)
                text = text.replace(line_end, "\n")
        yield text


def _decode(span: Span, reading: Reading) -> Iterator[tuple[str, bool]]:
    """The text of each block, and whether it is the last. An empty span has one empty block."""
    blocks = byte_blocks(span.file, span.start, span.end)
    block = next(blocks, b"")
    if span.start:
        encoding, mark_length = "utf-8", 0  # Only UTF-8 files are split into spans.
    else:
        encoding, mark_length = encoding_of(span.file, block, reading.encoding)
    decoder = codecs.getincrementaldecoder(encoding)(MARK_UNDECODABLE if reading.skip_bad else "strict")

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
        f"this file to UTF-8, as with `iconv -f cp1252 -t utf-8 {shlex.quote(file.place.name)}`. If all files have one "
        "other encoding, name it, as in data.encoding=cp1252 (Western Windows) or data.encoding=gb18030 (Chinese); "
        "that setting covers every file without a byte-order mark, and would garble those that are UTF-8. "
        "If the file is only damaged, data.bad_records=skip leaves out the damage."
    )
