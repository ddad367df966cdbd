"""Plain text. A file is one document, unless `data.separator` splits it at lines, blank lines or a marker."""

import itertools
import re
from collections import Counter
from collections.abc import Iterator

from raylm.data.read.byte_ranges import NEWLINE
from raylm.data.read.decoding import text_blocks
from raylm.data.read.inputs import File, Reading, Span
from raylm.data.read.records import HEAD_CHARACTERS, Document, Record, check_length, split_text
from raylm.data.word_ends import WORD_END_BYTES, last_word_end

PIECE_CHARACTERS = 1 << 19  # A long document is cut in the next block once this much of it has been read.
BLANK_LINE = re.compile(rb"\n[ \t\r]{0,100}\n")  # The bound keeps a match within `byte_ranges.MAX_MATCH_BYTES`.


def read(span: Span, reading: Reading, counts: Counter[str]) -> Iterator[Record]:
    blocks = text_blocks(span, reading.encoding, reading.skip_bad, counts)
    if not reading.separator:
        return _one_document(blocks, span, reading)
    if reading.separator == "blank-line":
        return _paragraphs(blocks)
    if reading.separator == "line":
        return _between_markers(blocks, "\n")
    return _between_markers(blocks, reading.separator)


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


def _between_markers(blocks: Iterator[str], marker: str) -> Iterator[Record]:
    for line, text in split_text(blocks, marker):
        if text.strip():
            yield line, text.strip("\n")  # The line ends around a marker belong to the marker.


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
    return first_line, "\n".join(texts)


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

    reaches_end = span.end in (None, span.file.size)
    is_whole_file = span.start == 0 and reaches_end
    if head is None and not is_whole_file:
        head = _read_head(span.file, reading)
    yield line, Document("".join(pending), head, ends=reaches_end)


def _read_head(file: File, reading: Reading) -> str:
    """The start of a file's text. Bad bytes are let through, because the span that holds them reports them."""
    head = ""
    for block in text_blocks(Span(file), reading.encoding, skip_bad=True):
        head += block
        if len(head) >= HEAD_CHARACTERS:
            break
    return head[:HEAD_CHARACTERS]
