"""One reader for each file format. Each yields (number, value): a line or row, and what the wanted field holds."""

import csv
import io
import itertools
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from raylm.data.read.decoding import opened
from raylm.data.read.units import Span
from raylm.errors import UserError

MOST_CHARACTERS = 256 << 20  # In one record. A text file that is one document has no limit where it can be cut.
HEADER_LINES = 50
_JSON = json.JSONDecoder(strict=False)  # Lets tabs stand unescaped in strings.
_SPACE = re.compile(r"[\s\ufeff]*")


@dataclass(frozen=True)
class Bad:
    """Stands for the value of a record that cannot be read."""

    kind: str  # Skipped records are counted by this.
    detail: str


class Unreadable(Exception):
    """The rest of the file cannot be parted into records, so skipping is no way out."""

    def __init__(self, line: int, problem: str) -> None:
        self.line, self.problem = line, problem


Records = Iterator[tuple[int, Any]]
_TOO_DEEP = Bad("nested too deeply", "the JSON is nested deeper than the limit of some 900 levels")


def too_long(line: int) -> Unreadable:
    return Unreadable(
        line,
        f"a record is longer than the limit of {MOST_CHARACTERS:,} characters. "
        "Part it into documents; for text files, set data.separator.",
    )


def parted(blocks: Iterable[str], separator: str) -> Iterator[tuple[int, str]]:
    """The texts between separators, each with the line on which it starts."""
    parts: list[str] = []
    line, size, tail = 1, 0, ""
    for block in blocks:
        *whole, rest = (tail + block).split(separator)
        for text in whole:
            if parts:
                text, parts, size = "".join([*parts, text]), [], 0
            yield line, text
            line += 1 if separator == "\n" else text.count("\n") + separator.count("\n")
        settled = max(0, len(rest) - len(separator) + 1)  # The rest may end in the start of a separator.
        parts.append(rest[:settled])
        size, tail = size + settled, rest[settled:]
        if size > MOST_CHARACTERS:
            raise too_long(line)
    if last := "".join([*parts, tail]):
        yield line, last


def texts(blocks: Iterable[str], separator: str) -> Records:
    if separator == "blank-line":
        for blank, group in itertools.groupby(parted(blocks, "\n"), key=lambda record: not record[1].strip()):
            if not blank:
                yield _paragraph(group)
    else:
        for line, text in parted(blocks, "\n" if separator == "line" else separator):
            if text.strip():
                yield line, text.strip("\n")  # A marker's own line ends belong to it.


def _paragraph(lines: Iterator[tuple[int, str]]) -> tuple[int, str]:
    first, text = next(lines)
    parts, size = [text], len(text)
    for _, text in lines:
        parts.append(text)
        if (size := size + len(text)) > MOST_CHARACTERS:
            raise too_long(first)
    return first, "\n".join(parts)


def _named(names: Iterable[Any], field: str) -> Any:
    """The name that means `field`: itself, or else one that differs in case and surrounding space only."""
    names = list(names)
    alike = (name for name in names if name.strip().casefold() == field.casefold())
    return field if field in names else next(alike, None)


def _no_field(field: str, names: Iterable[str]) -> str:
    found = ", ".join(repr(name[:40]) for name in itertools.islice(names, 30)) or "none"
    return f"there is no field {field!r}; the fields are {found}. Name the right one in data.field"


def pick(record: Any, field: str) -> Any:
    if not isinstance(record, Mapping):
        return record  # A bare string or list of ids is its own document.
    if field in record:
        return record[field]
    if (name := _named(record, field)) is not None:
        return record[name]
    outer, dot, inner = field.partition(".")
    if dot and isinstance(nested := record.get(_named(record, outer)), Mapping):
        return pick(nested, inner)
    return Bad("without the field", _no_field(field, record))


def json_lines(blocks: Iterable[str], field: str) -> Records:
    for line, text in parted(blocks, "\n"):
        if text := text.lstrip("\ufeff"):  # Files joined by `cat` keep their byte-order marks.
            try:
                yield line, pick(_JSON.decode(text), field)
            except RecursionError:
                yield line, _TOO_DEEP
            except ValueError as error:
                if text.strip():
                    yield line, Bad("not valid JSON", f"this is not valid JSON ({_json_problem(error)})")


def _json_problem(error: ValueError) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"{error.msg.removesuffix(' at')} at column {error.colno}"
    return str(error)


def json_values(blocks: Iterator[str], field: str) -> Records:
    """A file named .json: an array of records, or records one after another."""
    first = next(blocks, "")
    blocks = itertools.chain([first], blocks)
    if re.match(r'\s*\{\s*"[^\n]*\}[ \t]*\n\s*\{', first):  # JSON Lines under another name, as C4 has them.
        yield from json_lines(blocks, field)
        return
    stream = _JSONStream(blocks)
    while stream.peek():
        if not stream.take("["):
            yield stream.record(field)
            continue
        while not stream.take("]"):
            yield stream.record(field)
            if not stream.take(",") and stream.peek() != "]":
                raise Unreadable(stream.line, "the JSON array lacks a comma or its closing bracket. Mend the file.")


class _JSONStream:
    """Lets `json` decode one value at a time from a file of any size."""

    def __init__(self, blocks: Iterator[str]) -> None:
        self.blocks, self.text, self.at, self.line = blocks, "", 0, 1

    def _advance(self, to: int) -> None:
        self.line += self.text.count("\n", self.at, to)
        self.at = to

    def _read_more(self) -> bool:
        """At least double what is at hand, so that a long record is not parsed over and over."""
        parts = [self.text[self.at :]]
        if len(parts[0]) > MOST_CHARACTERS:
            raise too_long(self.line)
        added = 0
        for block in self.blocks:
            parts.append(block)
            if (added := added + len(block)) > len(parts[0]):
                break
        self.text, self.at = "".join(parts), 0
        return added > 0

    def peek(self) -> str:
        while True:
            self._advance(_SPACE.match(self.text, self.at).end())  # type: ignore[union-attr]
            if self.at < len(self.text) or not self._read_more():
                return self.text[self.at : self.at + 1]

    def take(self, mark: str) -> bool:
        found = self.peek() == mark
        self.at += found
        return found

    def record(self, field: str) -> tuple[int, Any]:
        self.peek()
        while True:
            try:
                value, end = _JSON.raw_decode(self.text, self.at)
                break
            except RecursionError:
                raise Unreadable(self.line, f"{_TOO_DEEP.detail}. Mend the file.") from None
            except json.JSONDecodeError as error:
                line = self.line + self.text.count("\n", self.at, error.pos)
                may_go_on = error.msg.startswith("Unterminated") or error.pos > len(self.text) - 16
                if not (may_go_on and self._read_more()):
                    raise Unreadable(line, f"this is not valid JSON ({error.msg}). Mend the file.") from None
        line = self.line
        self._advance(end)
        return line, pick(value, field)


def delimited(blocks: Iterable[str], field: str, usual: str, counts: Counter[str]) -> Records:
    """CSV or TSV. The header is the first row that names the field, and it reveals the delimiter."""
    csv.field_size_limit(MOST_CHARACTERS)
    lines = (f"{text}\n" for _, text in parted(blocks, "\n"))
    top = list(itertools.islice(lines, HEADER_LINES))
    if not any(line.strip() for line in top):
        return
    above, delimiter, header = _header(top, field, usual)
    counts["title lines above a header passed over"] += sum(bool(line.strip(" \t\n,;")) for line in top[:above])
    column = header.index(_named(header, field))
    width = max(index for index, name in enumerate(header) if name.strip()) + 1
    # With one column, no character delimits: a comma in it is text, quoted or not.
    rows = csv.reader(
        itertools.chain(top[above + 1 :], lines), delimiter=delimiter if len(header) > 1 else "\uffff", strict=True
    )
    while True:
        line = above + 2 + rows.line_num
        try:
            row = next(rows)
        except StopIteration:
            return
        except csv.Error as error:
            if above + 1 + rows.line_num > line:
                raise Unreadable(line, f"a quote opens here and is not closed properly ({error}). Mend it.") from None
            yield line, Bad("badly quoted", f"the row is badly quoted ({error}); a quote inside a cell is doubled")
            continue
        if not "".join(row).strip():
            continue
        if width > 1 and row == header:
            counts["repeated headers passed over"] += 1
        elif len(row) < width or "".join(row[len(header) :]).strip():
            yield line, Bad("with the wrong number of cells", f"the row has {len(row)} cells and the header {width}")
        else:
            yield line, row[column]


def _header(lines: list[str], field: str, usual: str) -> tuple[int, str, list[str]]:
    widest: list[str] = []
    for index, line in enumerate(lines):
        rows = []
        for delimiter in dict.fromkeys(usual + ",;\t|"):
            try:
                rows.append((delimiter, next(csv.reader([line], delimiter=delimiter), [])))
            except csv.Error:
                raise Unreadable(index + 1, "lines end in a lone CR. Save the file with LF or CRLF.") from None
        rows.sort(key=lambda candidate: -len(candidate[1]))
        for delimiter, row in rows:
            if _named(row, field) is not None:
                return index, delimiter, row
        if len(widest) < 2 and (len(rows[0][1]) > 1 or not widest):
            widest = rows[0][1]
    raise Unreadable(1, f"{_no_field(field, widest)}.")


def table_rows(span: Span, field: str) -> Records:
    """Parquet or Arrow."""
    file = span.file
    with opened(file) as stream:
        if file.compression:  # These formats need to seek.
            stream = io.BytesIO(stream.read())
        try:
            row, batches = (_parquet if file.format == "parquet" else _arrow)(stream, span, field)
            for batch in batches:
                name = _column(batch.schema, span, field)
                for start in range(0, len(batch), 1024):
                    for value in batch.column(name).slice(start, 1024).to_pylist():
                        row += 1
                        yield row, pick({name: value}, field) if value is not None else None
        except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
            raise UserError(f"{file.place} is not a whole {file.format} file ({error}). Fetch it again.") from None


def _column(schema: pa.Schema, span: Span, field: str) -> str:
    name = _named(schema.names, field) or _named(schema.names, field.partition(".")[0])
    if name is None:
        raise UserError(f"{span.file.place}: {_no_field(field, schema.names)}.")
    return name


def _parquet(stream: Any, span: Span, field: str) -> tuple[int, Iterable[pa.RecordBatch]]:
    table = pq.ParquetFile(stream)
    columns = [_column(table.schema_arrow, span, field)]
    groups = range(span.start, table.num_row_groups if span.end is None else span.end)
    before = sum(table.metadata.row_group(group).num_rows for group in range(span.start))
    return before, (batch for group in groups for batch in table.iter_batches(1024, [group], columns, False))


def _arrow(stream: Any, span: Span, field: str) -> tuple[int, Iterable[pa.RecordBatch]]:
    is_file = stream.read(6) == b"ARROW1"
    stream.seek(0)
    if not is_file:  # The stream form, which Hugging Face `datasets` saves.
        return 0, pa.ipc.open_stream(stream)
    reader = pa.ipc.open_file(stream)
    return 0, map(reader.get_batch, range(reader.num_record_batches))
