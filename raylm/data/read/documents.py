"""The documents of a work unit: each exactly once and unaltered, or a message that says what is wrong and where."""

import json
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from raylm.data.read import records
from raylm.data.read.decoding import line_at, text_blocks
from raylm.data.read.records import Bad, Unreadable
from raylm.data.read.units import Reading, Span, Unit, byte_range
from raylm.data.word_ends import last_word_end
from raylm.errors import UserError
from raylm.storage import not_visible

HEAD = 1 << 16  # A document's split follows from this many of its first characters.
PIECE = 1 << 19


class Document(NamedTuple):
    """A document, or a piece of a text file too long to hold at once."""

    content: str | np.ndarray
    head: str | None = None  # For a piece: how its document begins.
    ends: bool = True


def read(unit: Unit, counts: Counter[str]) -> Iterator[Document]:
    """What is passed over or changed on the way is added to `counts`."""
    for span in unit.spans:
        try:
            yield from _read_span(span, unit.reading, counts)
        except FileNotFoundError:
            raise not_visible(span.file.place) from None


def _read_span(span: Span, reading: Reading, counts: Counter[str]) -> Iterator[Document]:
    file = span.file
    is_table = file.format in ("parquet", "arrow")
    start, end = (0, None) if is_table else byte_range(span, reading)

    def where(number: int) -> str:
        return f"{file.place}, row {number}" if is_table else f"{file.place}, line {line_at(file, start) + number - 1}"

    try:
        for number, value in _records(span, start, end, reading, counts):
            document = value if isinstance(value, Document) else Document(value)
            content = _text(document.content) if reading.id_limit is None else _ids(document.content, reading.id_limit)
            if isinstance(content, Bad):
                if not reading.skip_bad:
                    raise UserError(f"{where(number)}: {content.detail}. To skip such records: data.bad_records=skip.")
                counts[f"records skipped: {content.kind}"] += 1
                if document.head is not None:  # The document that this piece belongs to goes on, and must end.
                    yield document._replace(content="")
            elif len(content) or document.head is not None:
                yield document._replace(content=content)
            else:
                counts["empty documents dropped"] += 1
    except Unreadable as error:
        raise UserError(f"{where(error.line)}: {error.problem}") from None


def _records(span: Span, start: int, end: int | None, reading: Reading, counts: Counter[str]) -> records.Records:
    file = span.file
    if file.format in ("parquet", "arrow"):
        return records.table_rows(span, reading.field)
    if start == end:  # One long record covers this span, and belongs to an earlier one.
        return iter(())
    # Between JSON values, line ends are nobody's text.
    changes = Counter[str]() if file.format.startswith("json") else counts
    blocks = text_blocks(file, start, end, reading.encoding, reading.skip_bad, changes)
    if file.format == "jsonl":
        return records.json_lines(blocks, reading.field)
    if file.format == "json":
        return records.json_values(blocks, reading.field)
    if file.format in ("csv", "tsv"):
        return records.delimited(blocks, reading.field, "," if file.format == "csv" else "\t", counts)
    if reading.separator:
        return records.texts(blocks, reading.separator)
    return _whole_text(span, blocks, start == 0, end in (None, file.size), reading)


def _whole_text(span: Span, blocks: Iterator[str], begins: bool, ends: bool, reading: Reading) -> records.Records:
    parts: list[str] = []
    size, line, head = 0, 1, None
    for block in blocks:
        if reading.in_pieces and size >= PIECE and (cut := last_word_end(block)):
            piece = "".join([*parts, block[:cut]])
            head = head or _head(span, reading)
            yield line, Document(piece, head, ends=False)
            parts, size, line, block = [], 0, line + piece.count("\n"), block[cut:]
        parts.append(block)
        if (size := size + len(block)) > records.MOST_CHARACTERS:
            raise records.too_long(line)
    is_whole = begins and ends and head is None
    yield line, Document("".join(parts), None if is_whole else head or _head(span, reading), ends)


def _head(span: Span, reading: Reading) -> str:
    head = ""
    for block in text_blocks(span.file, 0, None, reading.encoding, True, Counter()):
        if len(head := head + block) >= HEAD:
            break
    return head[:HEAD]


def _text(value: Any) -> str | Bad:
    try:
        if isinstance(value, str):
            if not value.isascii():
                value.encode()
            return value
        if isinstance(value, bytes):
            return value.decode()
    except UnicodeError:
        return Bad("not valid Unicode", "the text holds broken bytes or half of a surrogate pair")
    if value is None or isinstance(value, Bad):
        return value or ""
    hint = " (for ready ids, set data.tokenizer=none)" if isinstance(value, list) else ""
    return Bad("not text", f"the document is {repr(value)[:60]}, which is not text{hint}")


def _ids(value: Any, limit: int) -> np.ndarray | Bad:
    if isinstance(value, Bad):
        return value
    if isinstance(value, str) and value.strip():  # A cell or line such as "[1, 2]" or "1 2".
        with suppress(ValueError, RecursionError):
            value = json.loads(f"[{','.join(value.strip().strip('[]').replace(',', ' ').split())}]")
    value = [] if value in (None, "") else value
    if not isinstance(value, list) or not set(map(type, value)) <= {int}:
        return Bad("not a list of ids", f"data.tokenizer=none needs a list of whole numbers, not {repr(value)[:60]}")
    if value and not 0 <= min(value) <= max(value) < limit:
        wrong = min(value) if min(value) < 0 else max(value)
        return Bad(
            "with an id out of range",
            f"the id {wrong} is not in 0…{limit - 1}; data.vocab_size={limit + 1} keeps its last id for the end",
        )
    return np.array(value, np.uint32)
