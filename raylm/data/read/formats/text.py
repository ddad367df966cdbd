"""Plain text. A file is one document, unless `data.separator` splits it at lines, blank lines or a marker."""

import itertools
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import cast

from raylm.data.read.byte_ranges import NEWLINE
from raylm.data.read.decoding import UNDECODABLE, text_blocks
from raylm.data.read.formats import json_lines
from raylm.data.read.inputs import DEFAULT_FIELD, File, Reading, Span
from raylm.data.read.records import (
    HEAD_CHARACTERS,
    SKIPPED_BYTES,
    BadRecord,
    Document,
    Record,
    UnreadableFile,
    check_length,
    split_text,
)
from raylm.data.word_ends import WORD_END_BYTES, last_word_end

ENDINGS = (".txt", ".text", ".md", ".markdown", ".rst")
PIECE_CHARACTERS = 1 << 19  # A long document is cut in the next block once this much of it has been read.
BLANK_LINE = re.compile(rb"\n[ \t\r]{0,100}\n")  # The bound keeps a match within `byte_ranges.MAX_MATCH_BYTES`.
LEFT_WHOLE = "files that data.separator left in one piece"  # A key of the counts.
# With `data.bad_records=skip`, a longer document loses only its undecodable bytes, and a shorter one is skipped whole.
MAX_SKIPPED_CHARACTERS = 1000


def read(span: Span, reading: Reading, counts: Counter[str]) -> Iterator[Record]:
    blocks = text_blocks(span, reading, counts, cr_ends_lines=reading.separator in ("line", "blank-line"))
    first_block = next(blocks)
    _refuse_json_lines(first_block, span, reading)

    document_count = 0
    for line, document in _documents(itertools.chain([first_block], blocks), span, reading):
        document_count += 1
        if reading.skip_bad and not reading.as_first_release:
            document = _without_undecodable_bytes(document, counts)
        yield line, document
    if reading.separator and span.is_whole_file and document_count == 1:
        counts[LEFT_WHOLE] += 1


def _documents(blocks: Iterator[str], span: Span, reading: Reading) -> Iterator[Record]:
    if not reading.separator:
        return _one_document(blocks, span, reading)
    if reading.separator == "blank-line":
        return _paragraphs(blocks)
    marker = "\n" if reading.separator == "line" else reading.separator
    return _between_markers(blocks, marker, line_ends="\n" if reading.as_first_release else "\r\n")


def _refuse_json_lines(first_block: str, span: Span, reading: Reading) -> None:
    """A file whose ending says nothing of its format is read as text. If it holds records, that is hardly meant."""
    is_meant_as_text = reading.format == "text" or (span.file.ending in ENDINGS and reading.field == DEFAULT_FIELD)
    if is_meant_as_text or span.start or reading.as_first_release or not first_block.startswith("{"):
        return
    first_line = first_block.partition("\n")[0]
    _, value = next(json_lines.parse([first_line], reading))
    if not isinstance(value, BadRecord):
        raise UnreadableFile(
            1,
            f"this is JSON with the field {reading.field!r}, but the file's ending does not say so, and data.field "
            "does not apply to text. Name the format: data.format=jsonl, or data.format=text for the JSON itself.",
        )


def _without_undecodable_bytes(document: Document, counts: Counter[str]) -> Document:
    text = cast(str, document.content)
    is_long = document.head is not None or len(text) > MAX_SKIPPED_CHARACTERS
    if not is_long or UNDECODABLE not in text:
        return document
    counts[SKIPPED_BYTES] += text.count(UNDECODABLE)
    return document._replace(content=text.replace(UNDECODABLE, ""))


def record_end(reading: Reading) -> re.Pattern[bytes] | None:
    separator = reading.separator
    if separator is None:
        return WORD_END_BYTES if reading.in_pieces else None
    if separator == "blank-line":
        return BLANK_LINE
    if separator == "line":
        return NEWLINE
    # A marker that overlaps itself cannot be found from any byte: where "---" ends in "-----" depends on where the
    # search began. Nor can one with a line end, which the file may spell as CRLF.
    overlaps_itself = any(separator.startswith(separator[shift:]) for shift in range(1, len(separator)))
    if overlaps_itself or "\n" in separator or "\r" in separator:
        return None
    return re.compile(re.escape(separator.encode()))


def _between_markers(blocks: Iterator[str], marker: str, line_ends: str) -> Iterator[Record]:
    for line, text in split_text(blocks, marker):
        if text.strip():
            yield line, Document(text.strip(line_ends))  # The line ends around a marker belong to the marker.


def _paragraphs(blocks: Iterator[str]) -> Iterator[Record]:
    numbered_lines = split_text(blocks, "\n")
    for is_blank, group in itertools.groupby(numbered_lines, key=lambda numbered: not numbered[1].strip()):
        if not is_blank:
            yield _join_lines(group)


def _join_lines(numbered_lines: Iterator[tuple[int, str]]) -> Record:
    first_line, text = next(numbered_lines)
    texts = [text]
    length = len(text)
    for _, text in numbered_lines:
        texts.append(text)
        length += len(text)
        check_length(length, first_line)
    return first_line, Document("\n".join(texts))


def _one_document(blocks: Iterator[str], span: Span, reading: Reading) -> Iterator[Record]:
    """A file as one document. With `reading.in_pieces`, a long one comes in pieces, so it need not fit in memory."""
    line = 1
    head = None  # Only pieces need it, so it is read at the first cut.
    pending: list[str] = []
    pending_length = 0
    for block in blocks:
        cut = last_word_end(block) if reading.in_pieces and pending_length >= PIECE_CHARACTERS else 0
        if cut:
            piece = "".join([*pending, block[:cut]])
            head = head or _read_head(span.file, reading)
            yield line, Document(piece, head, ends=False)
            line += piece.count("\n")
            pending = []
            pending_length = 0
        pending.append(block[cut:])
        pending_length += len(block) - cut
        check_length(pending_length, line)

    if head is None and not span.is_whole_file:
        head = _read_head(span.file, reading)
    yield line, Document("".join(pending), head, ends=span.reaches_end)


def _read_head(file: File, reading: Reading) -> str:
    """The start of a file's text. Bad bytes are let through, because the span that holds them reports them."""
    head = ""
    for block in text_blocks(Span(file), replace(reading, skip_bad=True)):
        head += block
        if len(head) >= HEAD_CHARACTERS:
            break
    return head[:HEAD_CHARACTERS]
