"""CSV and TSV. The header is the first line that names `data.field`, and it shows which delimiter the file uses."""

import csv
import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from raylm.data.read import records
from raylm.data.read.decoding import text_blocks
from raylm.data.read.fields import find_name, missing_field_message
from raylm.data.read.inputs import Reading, Span
from raylm.data.read.records import BadRecord, Record, UnreadableFile

HEADER_SEARCH_LINES = 50  # Spreadsheets often have a title or notes above the header.
DELIMITERS = ",;\t|"
NO_DELIMITER = "\uffff"  # The csv module needs some delimiter, and Unicode reserves this one as a noncharacter.


@dataclass(frozen=True)
class _Header:
    line: int
    delimiter: str
    names: list[str]
    column: int  # The index of `data.field` in `names`.


def read_csv(span: Span, reading: Reading, counts: Counter[str]) -> Iterator[Record]:
    return _read(span, reading, counts, usual_delimiter=",")


def read_tsv(span: Span, reading: Reading, counts: Counter[str]) -> Iterator[Record]:
    return _read(span, reading, counts, usual_delimiter="\t")


def _read(span: Span, reading: Reading, counts: Counter[str], usual_delimiter: str) -> Iterator[Record]:
    csv.field_size_limit(records.MAX_RECORD_CHARACTERS)  # The default is 128 kB, and no reader can have its own.
    blocks = text_blocks(span, reading.encoding, reading.skip_bad, counts)
    lines = (f"{text}\n" for _, text in records.split_text(blocks, "\n"))
    first_lines = list(itertools.islice(lines, HEADER_SEARCH_LINES))
    if not any(line.strip() for line in first_lines):
        return

    header = _find_header(first_lines, reading.field, usual_delimiter)
    titles = [line for line in first_lines[: header.line - 1] if line.strip(" \t\n,;")]
    counts["title lines above a header passed over"] += len(titles)
    yield from _read_rows(itertools.chain(first_lines[header.line :], lines), header, counts)


def _find_header(lines: list[str], field: str, usual_delimiter: str) -> _Header:
    likely_names: list[str] = []  # For the message: the first row with several cells, or else the first with any.
    for number, line in enumerate(lines, start=1):
        try:
            rows = {
                delimiter: next(csv.reader([line], delimiter=delimiter), [])
                for delimiter in usual_delimiter + DELIMITERS
            }
        except csv.Error:
            raise UnreadableFile(number, "lines end in a lone CR. Save the file with LF or CRLF.") from None

        # The delimiter that gives the most cells is tried first, and the usual one wins a tie.
        candidates = sorted(rows.items(), key=lambda candidate: -len(candidate[1]))
        for delimiter, names in candidates:
            name = find_name(names, field)
            if name is not None:
                return _Header(line=number, delimiter=delimiter, names=names, column=names.index(name))

        _, widest = candidates[0]
        if not likely_names or (len(likely_names) == 1 and len(widest) > 1):
            likely_names = widest
    raise UnreadableFile(1, f"{missing_field_message(field, likely_names)}.")


def _read_rows(lines: Iterator[str], header: _Header, counts: Counter[str]) -> Iterator[Record]:
    """The records in the lines below the header."""
    # Spreadsheets may add empty columns on the right. A row need not have those.
    width = 1 + max(index for index, name in enumerate(header.names) if name.strip())
    # In a file with one column, a comma is part of the text even without quotes.
    delimiter = header.delimiter if len(header.names) > 1 else NO_DELIMITER
    reader = csv.reader(lines, delimiter=delimiter, strict=True)
    while True:
        line = header.line + reader.line_num + 1
        try:
            row = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            last_line = header.line + reader.line_num
            if last_line > line:  # The open quote may have swallowed other rows.
                raise UnreadableFile(
                    line, f"a quote opens here and is not closed properly ({error}). Mend it."
                ) from None
            detail = f"the row is badly quoted ({error}); a quote inside a cell is doubled"
            yield line, BadRecord("badly quoted", detail)
            continue

        if _is_blank(row):
            continue
        if width > 1 and row == header.names:
            counts["repeated headers passed over"] += 1
        elif len(row) < width or not _is_blank(row[len(header.names) :]):
            detail = f"the row has {len(row)} cells and the header {width}"
            yield line, BadRecord("with the wrong number of cells", detail)
        else:
            yield line, row[header.column]


def _is_blank(cells: list[str]) -> bool:
    return not "".join(cells).strip()
