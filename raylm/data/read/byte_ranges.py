"""Splitting one large text file into byte ranges that can be read independently.

`split` cuts at even offsets, without looking for records. Before a range is read, `align` moves both its ends forward
to the end of a record. Neighbouring ranges find the same place, so each byte belongs to exactly one range.
"""

import math
import re

from raylm.data.read.decoding import byte_blocks, encoding_of
from raylm.data.read.inputs import File, Span

NEWLINE = re.compile(rb"\n")
MAX_MATCH_BYTES = 128  # A match for the end of a record may be this much longer than its pattern.


def split(file: File, encoding: str | None, size: int) -> list[Span]:
    """Ranges of at most `size` bytes. A file that is not UTF-8 stays whole, because the patterns match UTF-8."""
    file_encoding, _ = encoding_of(file, next(byte_blocks(file)), encoding)
    if file_encoding != "utf-8":
        return [Span(file)]
    count = math.ceil(file.size / size)
    return [Span(file, file.size * index // count, file.size * (index + 1) // count) for index in range(count)]


def align(span: Span, record_end: re.Pattern[bytes]) -> Span:
    """Move a range's ends to the next matches of `record_end`. It becomes empty if one record covers all of it."""
    if span.end is None:
        return span
    start = _next_record_end(span.file, span.start, record_end) if span.start else 0
    end = _next_record_end(span.file, span.end, record_end)
    return Span(span.file, start, end)


def _next_record_end(file: File, offset: int, record_end: re.Pattern[bytes]) -> int:
    overlap = MAX_MATCH_BYTES + len(record_end.pattern)  # A match may straddle two blocks.
    window = b""
    window_end = offset
    for block in byte_blocks(file, offset):
        window = window[-overlap:] + block
        window_end += len(block)
        match = record_end.search(window)
        if match:
            return window_end - len(window) + match.end()
    return file.size
