"""Cutting the input into work units. They depend on the input alone, so the shards do too."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.parquet as pq

from raylm.data.read.decoding import byte_blocks, encoding_of
from raylm.data.read.files import File
from raylm.data.word_ends import WORD_END_BYTES

UNIT_BYTES = 16 << 20
MOST_UNITS = 4096  # Units grow with the corpus beyond this, since each worker maps every shard.
FILES_IN_A_UNIT = 500  # Opening a file takes time too, above all in an object store.


@dataclass(frozen=True)
class Reading:
    """How files become documents."""

    field: str = "text"
    encoding: str | None = None
    separator: str | None = None
    skip_bad: bool = False
    id_limit: int | None = None  # Documents are lists of ids below this, not text.
    in_pieces: bool = False  # A long text may be cut at word ends without changing its tokens.


@dataclass(frozen=True)
class Span:
    """A whole file, or those of its records that start in a range of bytes (of row groups, for Parquet)."""

    file: File
    start: int = 0
    end: int | None = None


@dataclass(frozen=True)
class Unit:
    name: str
    source: str
    split: str  # Where the user put these files. Documents given for "train" may still be held out.
    reading: Reading
    spans: tuple[Span, ...]
    size: int  # Bytes on disk, roughly.


def unit_bytes(total: int) -> int:
    return max(UNIT_BYTES, total // MOST_UNITS)


def cut(files: Sequence[File], reading: Reading, size: int) -> Iterator[tuple[tuple[Span, ...], int]]:
    """Spans in the input's order, in groups of about `size` bytes."""
    bundle: list[Span] = []
    filled = 0
    for file in files:
        if bundle and (filled + file.size > size or len(bundle) * UNIT_BYTES >= FILES_IN_A_UNIT * size):
            yield tuple(bundle), filled
            bundle, filled = [], 0
        if file.size > size and len(spans := _spans(file, reading, size)) > 1:
            yield from (((span,), file.size // len(spans)) for span in spans)
        else:
            bundle.append(Span(file))
            filled += file.size
    if bundle:
        yield tuple(bundle), filled


def _spans(file: File, reading: Reading, size: int) -> list[Span]:
    if file.compression:
        return [Span(file)]
    if file.format == "parquet":
        # A damaged file is left to its reader, who explains.
        with suppress(pa.ArrowException, OSError), file.place.open() as stream:
            groups = pq.ParquetFile(stream).num_row_groups
            step = max(1, groups * size // file.size)
            return [Span(file, start, min(start + step, groups)) for start in range(0, groups, step)]
    elif _boundary(file, reading) and encoding_of(file, next(byte_blocks(file)), reading.encoding)[0] == "utf-8":
        count = -(-file.size // size)
        return [Span(file, file.size * part // count, file.size * (part + 1) // count) for part in range(count)]
    return [Span(file)]


def _boundary(file: File, reading: Reading) -> re.Pattern[bytes] | None:
    """What ends a record, if it can be recognised from anywhere in the file."""
    separator = reading.separator
    if file.format == "jsonl" or (file.format == "text" and separator == "line"):
        return re.compile(rb"\n")
    if file.format != "text":
        return None
    if separator is None:
        return re.compile(WORD_END_BYTES) if reading.in_pieces else None
    if separator == "blank-line":
        return re.compile(rb"\n[ \t\r]{0,100}\n")
    # Where "---" ends in "-----" depends on where the search began.
    overlaps = any(separator.startswith(separator[shift:]) for shift in range(1, len(separator)))
    return None if overlaps or set(separator) & set("\r\n") else re.compile(re.escape(separator.encode()))


def byte_range(span: Span, reading: Reading) -> tuple[int, int | None]:
    """The span moved forward to boundaries. Neighbours find the same one, so each byte belongs to one span."""
    if span.end is None or not (boundary := _boundary(span.file, reading)):
        return 0, None
    overlap = 128 + len(boundary.pattern)
    start = _search(span.file, span.start, boundary.search, overlap) if span.start else 0
    return start, _search(span.file, span.end, boundary.search, overlap)


def _search(file: File, offset: int, search: Callable[[bytes], re.Match[bytes] | None], overlap: int) -> int:
    window = b""
    for block in byte_blocks(file, offset):
        kept = window[-overlap:]  # A match may straddle two blocks.
        offset += len(window) - len(kept)
        window = kept + block
        if match := search(window):
            return offset + match.end()
    return file.size
