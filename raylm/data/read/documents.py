"""Reading a work unit: its format's reader yields records, and this module checks that each is a document."""

import json
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from raylm.data.examples import Example
from raylm.data.messages import looks_like_chat
from raylm.data.read import byte_ranges, listing
from raylm.data.read.decoding import line_at
from raylm.data.read.example_records import as_example
from raylm.data.read.formats import FORMATS
from raylm.data.read.inputs import AUDIO_ADVICE, File, Reading, Span, TokenIds
from raylm.data.read.records import SKIPPED_BYTES, BadRecord, Document, Fields, UnreadableFile
from raylm.data.read.units import Unit
from raylm.errors import UserError
from raylm.storage import not_visible

MAX_CHARACTERS_SHOWN = 60  # Of a wrong value, in a message.
OUT_OF_RANGE = "with an id out of range"  # A kind of bad record.


def read(unit: Unit, counts: Counter[str]) -> Iterator[Document]:
    """A unit's documents, in order. Whatever is skipped, dropped or changed on the way is added to `counts`."""
    for span in unit.spans:
        try:
            yield from _read_span(span, unit.reading, counts)
        except FileNotFoundError:
            # The driver found this file, so it is this node that cannot see it.
            raise not_visible(span.file.place) from None
        _check_size(span.file)


def _check_size(file: File) -> None:
    """The units were cut for the size that the file had. With another, documents would be lost or read twice."""
    if file.place.is_local and not file.unpacked and listing.stat(file.place).size != file.size:
        raise UserError(f"{file.place} changed while it was read. Run the same command again once it is complete.")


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
            content: str | np.ndarray | Example | BadRecord | None
            if isinstance(value, Fields):
                content = as_example(value, reading, partial(_checked_content, reading=reading), counts)
            else:
                content = _checked_content(document.content, reading)

            if isinstance(content, BadRecord):
                if not reading.skip_bad:
                    raise UserError(
                        f"{_location(span, number)}: {content.detail}. To skip such records: data.bad_records=skip."
                    )
                counts[f"records skipped: {content.kind}"] += 1
                counts[SKIPPED_BYTES] += content.size
                if is_piece:  # The other pieces are kept, and this one may be the piece that ends their document.
                    yield document._replace(content=value.content[:0])
            elif isinstance(content, Example):
                yield Document(content)
            elif content is None:
                continue
            elif is_piece:
                yield document._replace(content=content)
            else:
                parts = [content] if isinstance(content, str) else _split_at_end_ids(content, reading)
                documents = [Document(part) for part in parts if len(part)]
                if not documents:
                    counts["empty documents dropped"] += 1
                yield from documents
    except UnreadableFile as error:
        raise UserError(f"{_location(span, error.line)}: {error.problem}") from None


def _location(span: Span, number: int) -> str:
    """The file and the line, row or token of a record, for a message."""
    file = span.file
    numbered_by = FORMATS[file.format].numbered_by
    if numbered_by == "line":
        number += line_at(file, span.start) - 1
    return f"{file.place}, {numbered_by} {number}"


def _checked_content(value: Any, reading: Reading) -> str | np.ndarray | BadRecord:
    if isinstance(value, BadRecord):
        return value
    if reading.token_ids is None or (reading.takes_text and not isinstance(value, list | np.ndarray)):
        return as_text(value)
    return as_token_ids(value, reading.token_ids, allows_end_id=not reading.as_first_release)


def as_text(value: Any) -> str | BadRecord:
    try:
        if isinstance(value, str):
            if not value.isascii():
                value.encode()  # This fails on a lone surrogate, which is also what undecodable bytes become.
            return value
        if isinstance(value, bytes):
            return value.decode()
    except UnicodeError:
        return BadRecord("not valid Unicode", "the text holds broken bytes or half of a surrogate pair", value)
    if value is None:
        return ""
    hint = ""
    if looks_like_chat([value]) or looks_like_chat(value):
        hint = " (a source is read as chats only if most of its first records are chats)"
    elif isinstance(value, list):
        hint = " (for token ids, name the tokenizer that made them, or set data.tokenizer=none)"
    elif isinstance(value, dict) and value.keys() & {"bytes", "sampling_rate"}:
        hint = f" ({AUDIO_ADVICE})"
    elif isinstance(value, dict):
        hint = " (a dot in data.field reaches inside it)"
    return BadRecord("not text", f"the document is {_shown(value)}, which is not text{hint}", value)


def as_token_ids(value: Any, allowed: TokenIds, allows_end_id: bool) -> np.ndarray | BadRecord:
    if not isinstance(value, np.ndarray):
        value = _parse_token_ids(value)
        if isinstance(value, BadRecord):
            return value
    if not len(value):
        return np.empty(0, np.uint32)

    limit = allowed.vocab_size if allows_end_id else allowed.end_id
    extremes = (value.min(), value.max()) if isinstance(value, np.ndarray) else (min(value), max(value))
    for token_id in extremes:
        if not 0 <= int(token_id) < limit:
            detail = (
                f"the id {token_id} is not in 0…{limit - 1}. The vocabulary of data.tokenizer or data.vocab_size "
                f"has {allowed.vocab_size} ids, of which {allowed.end_id} is the end id"
            )
            return BadRecord(OUT_OF_RANGE, detail, value)
    return np.asarray(value).astype(np.uint32)


def _parse_token_ids(value: Any) -> list[int] | BadRecord:
    if value is None or value == "":
        return []
    if isinstance(value, str) and value.strip():  # A cell or a line such as "[1, 2]" or "1 2".
        numbers = value.strip().strip("[]").replace(",", " ").split()
        with suppress(ValueError, RecursionError):  # The value then stays a string, and is refused below.
            value = json.loads(f"[{','.join(numbers)}]")

    # Types are compared exactly, because `isinstance` takes True for an int.
    if not isinstance(value, list) or not set(map(type, value)) <= {int}:
        return BadRecord("not a list of ids", f"token ids are a list of whole numbers, not {_shown(value)}", value)
    return value


def _split_at_end_ids(ids: np.ndarray, reading: Reading) -> list[np.ndarray]:
    """A row may end in the end id already, or hold several documents. Packing gives each exactly one."""
    assert reading.token_ids is not None
    ends = np.flatnonzero(ids == reading.token_ids.end_id).tolist()
    starts = [0, *(end + 1 for end in ends)]
    return [ids[start:stop] for start, stop in zip(starts, [*ends, len(ids)], strict=True)]


def _shown(value: Any) -> str:
    return repr(value)[:MAX_CHARACTERS_SHOWN]
