"""From a file's bytes to text: decompression, encodings and line ends."""

import bz2
import codecs
import gzip
import io
import lzma
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pyarrow as pa

from raylm.data.read.files import File
from raylm.errors import StorageError, UserError

BLOCK = 1 << 20
_MARKS = [  # UTF-32's marks come first, since one begins with UTF-16's.
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF8, "utf-8"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
]
_DECOMPRESSORS: dict[str, Any] = {
    "gzip": gzip.open,
    "bzip2": bz2.open,
    "xz": lzma.open,
    "zstd": lambda raw: io.BufferedReader(pa.CompressedInputStream(raw, "zstd")),
}
# Bytes that cannot be decoded become a lone surrogate, which spoils their record and no other.
codecs.register_error("raylm-spoil", lambda error: ("\udcff", error.end))


@contextmanager
def opened(file: File) -> Iterator[Any]:
    """The file's content, decompressed."""
    with file.place.open() as raw:
        try:
            yield _DECOMPRESSORS[file.compression](raw) if file.compression else raw
        except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
            if "AWS Error" in str(error) or not file.compression:
                raise StorageError(f"Cannot read {file.place}: {error}. Run the same command again.") from error
            raise UserError(
                f"{file.place} is cut off, damaged or not {file.compression} at all ({error}). Fetch it again."
            ) from None


def byte_blocks(file: File, start: int = 0, end: int | None = None) -> Iterator[bytes]:
    with opened(file) as stream:
        if start:
            stream.seek(start)
        while block := stream.read(BLOCK if end is None else min(BLOCK, end - start)):
            start += len(block)
            yield block


def encoding_of(file: File, head: bytes, given: str | None) -> tuple[str, int]:
    """The encoding of a file that begins with `head`, and the length of its byte-order mark."""
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding, len(mark)
    sample = head[:4096]
    if not given and sample.count(0) > len(sample) / 5:  # Valid UTF-8, but no text looks like it.
        raise _undecodable(file, "utf-8", sample.index(0), sample)
    return {"utf-16": "utf-16-le", "utf-32": "utf-32-le", "utf-8-sig": "utf-8"}.get(given or "", given or "utf-8"), 0


def text_blocks(
    file: File, start: int, end: int | None, encoding: str | None, lenient: bool, counts: Counter[str]
) -> Iterator[str]:
    """The text of a byte range, with LF for CRLF. A range that starts inside a file is UTF-8."""
    blocks = byte_blocks(file, start, end)
    block = next(blocks, b"")
    encoding, mark = ("utf-8", 0) if start else encoding_of(file, block, encoding)
    decoder = codecs.getincrementaldecoder(encoding)("raylm-spoil" if lenient else "strict")
    block, offset, held = block[mark:], start + mark, ""
    while True:
        following = next(blocks, b"")
        try:
            text = held + decoder.decode(block, final=not following)
        except UnicodeDecodeError as error:
            at = offset + len(block) - len(error.object) + error.start
            raise _undecodable(file, encoding, at, error.object[max(0, error.start - 8192) :][:32768]) from None
        text, held = (text[:-1], "\r") if following and text.endswith("\r") else (text, "")
        if "\r" in text and (line_ends := text.count("\r\n")):
            text = text.replace("\r\n", "\n")
            counts["CRLF line ends read as LF"] += line_ends
        yield text
        if not following:
            return
        block, offset = following, offset + len(block)


def line_at(file: File, offset: int) -> int:
    """The number of the line that holds this byte. It reads all that comes before, so it is for messages only."""
    return 1 + sum(block.count(b"\n") for block in byte_blocks(file, 0, offset))


def _undecodable(file: File, encoding: str, offset: int, sample: bytes) -> UserError:
    from charset_normalizer import from_bytes

    guesses = [codecs.lookup(match.encoding).name for match in from_bytes(sample)]
    if 0 not in sample and sum(byte > 127 for byte in sample) < len(sample) / 4:
        guesses.insert(0, "cp1252")  # Latin letters fit many code pages equally well; this is by far the most common.
    likely = [name for name in dict.fromkeys(guesses) if name != encoding][:3]
    remedy = f"It may be {' or '.join(likely)}: try data.encoding={likely[0]}." if likely else "Set data.encoding."
    return UserError(
        f"{file.place}, line {line_at(file, offset)}: the bytes at offset {offset} are not {encoding} text. {remedy}"
    )
