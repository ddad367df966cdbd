"""Reading a work unit: its format's reader yields records, and this module checks that each is a document."""

import json
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from raylm.data.read import byte_ranges
from raylm.data.read.decoding import line_at
from raylm.data.read.formats import FORMATS
from raylm.data.read.inputs import Reading, Span
from raylm.data.read.records import HEAD_CHARACTERS, BadRecord, Document, UnreadableFile
from raylm.data.read.units import Unit
from raylm.errors import UserError
from raylm.storage import not_visible

HEAD = HEAD_CHARACTERS
MAX_CHARACTERS_SHOWN = 60  # Of a wrong value, in a message.


def read(unit: Unit, counts: Counter[str]) -> Iterator[Document]:
    """A unit's documents, in order. Whatever is skipped, dropped or changed on the way is added to `counts`."""
    for span in unit.spans:
        try:
            yield from _read_span(span, unit.reading, counts)
        except FileNotFoundError:
            # The driver found this file, so it is this node that cannot see it.
            raise not_visible(span.file.place) from None


def _read_span(span: Span, reading: Reading, counts: Counter[str]) -> Iterator[Document]:
    file_format = FORMATS[span.file.format]
    record_end = file_format.record_end(reading)
    if record_end:
        span = byte_ranges.align(span, record_end)
        if span.start == span.end:  # One long record covers this span, and an earlier span reads it.
            return

    try:
        for number, value in file_format.read(span, reading, counts):
            document = value if isinstance(value, Document) else Document(value)
            is_piece = document.head is not None
            content = _checked_content(document.content, reading)
            if isinstance(content, BadRecord):
                if not reading.skip_bad:
                    raise UserError(
                        f"{_location(span, number)}: {content.detail}. To skip such records: data.bad_records=skip."
                    )
                counts[f"records skipped: {content.kind}"] += 1
                if is_piece:  # The other pieces are kept, and this one may be the piece that ends their document.
                    yield document._replace(content="")
            elif len(content) or is_piece:
                yield document._replace(content=content)
            else:
                counts["empty documents dropped"] += 1
    except UnreadableFile as error:
        raise UserError(f"{_location(span, error.line)}: {error.problem}") from None


def _location(span: Span, number: int) -> str:
    """The file and the line or row of a record, for a message."""
    file = span.file
    if FORMATS[file.format].numbered_by == "row":
        return f"{file.place}, row {number}"
    return f"{file.place}, line {line_at(file, span.start) + number - 1}"


def _checked_content(value: Any, reading: Reading) -> str | np.ndarray | BadRecord:
    if isinstance(value, BadRecord):
        return value
    if reading.id_limit is None:
        return _as_text(value)
    return _as_token_ids(value, reading.id_limit)


def _as_text(value: Any) -> str | BadRecord:
    try:
        if isinstance(value, str):
            if not value.isascii():
                value.encode()  # This fails on a lone surrogate, which is also what undecodable bytes become.
            return value
        if isinstance(value, bytes):
            return value.decode()
    except UnicodeError:
        return BadRecord("not valid Unicode", "the text holds broken bytes or half of a surrogate pair")
    if value is None:
        return ""
    hint = " (for token ids, set data.tokenizer=none)" if isinstance(value, list) else ""
    return BadRecord("not text", f"the document is {_shown(value)}, which is not text{hint}")


def _as_token_ids(value: Any, limit: int) -> np.ndarray | BadRecord:
    if value is None or value == "":
        value = []
    elif isinstance(value, str) and value.strip():  # A cell or a line such as "[1, 2]" or "1 2".
        numbers = value.strip().strip("[]").replace(",", " ").split()
        with suppress(ValueError, RecursionError):  # The value then stays a string, and is refused below.
            value = json.loads(f"[{','.join(numbers)}]")

    # Types are compared exactly, because `isinstance` takes True for an int.
    if not isinstance(value, list) or not set(map(type, value)) <= {int}:
        return BadRecord("not a list of ids", f"data.tokenizer=none needs a list of whole numbers, not {_shown(value)}")
    extremes = [min(value), max(value)] if value else []
    for token_id in extremes:
        if not 0 <= token_id < limit:
            return BadRecord(
                "with an id out of range",
                f"the id {token_id} is not in 0…{limit - 1}; data.vocab_size={limit + 1} keeps its last id for the end",
            )
    return np.array(value, np.uint32)


def _shown(value: Any) -> str:
    return repr(value)[:MAX_CHARACTERS_SHOWN]
