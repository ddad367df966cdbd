"""CSV and TSV. `table_layout` finds the header and the delimiter, and this module reads the rows below them.

Some tables, such as GLUE's and LJ Speech's, have no quoting: a quote is a character like any other. Read with quoting,
a cell that starts with a quote would swallow the rows up to the next one. So unless `data.quoting` says which kind a
table is, a quoted cell that seems to hold whole rows is refused.
"""

import csv
import itertools
from collections import Counter
from collections.abc import Iterator

from raylm.data.read import records
from raylm.data.read.decoding import text_blocks
from raylm.data.read.formats import table_layout
from raylm.data.read.formats.table_layout import NUMBER, Row, TableLayout, is_blank
from raylm.data.read.inputs import Reading, Span
from raylm.data.read.records import BadRecord, Fields, Record, UnreadableFile

NO_DELIMITER = "\uffff"  # The csv module needs some delimiter, and Unicode reserves this one as a noncharacter.
PUNCTUATION = ",;"  # Unlike a tab or a bar, these delimiters are common in text.
NO_QUOTING_ADVICE = "If quotes are plain text in this file, set data.quoting=false"


def read_csv(span: Span, reading: Reading, counts: Counter[str]) -> Iterator[Record]:
    return _read(span, reading, counts, usual_delimiter=",")


def read_tsv(span: Span, reading: Reading, counts: Counter[str]) -> Iterator[Record]:
    return _read(span, reading, counts, usual_delimiter="\t")


def _read(span: Span, reading: Reading, counts: Counter[str], usual_delimiter: str) -> Iterator[Record]:
    csv.field_size_limit(records.MAX_RECORD_CHARACTERS)  # The default is 128 kB, and no reader can have its own.
    lines = records.split_lines(text_blocks(span, reading, counts))
    first_lines = list(itertools.islice(lines, table_layout.SEARCHED_LINES))
    if is_blank(first_lines):
        first_lines += itertools.islice(itertools.dropwhile(str.isspace, lines), 1)
    if is_blank(first_lines):
        return

    layout = table_layout.find(first_lines, reading, usual_delimiter)
    prompt_columns = table_layout.prompt_columns(layout, reading)
    heading = first_lines[: layout.header_line]
    counts["title lines above a header passed over"] += sum(bool(line.strip(" \t\r\n,;")) for line in heading[:-1])

    is_quoting_in_doubt = reading.quoting is None and not reading.as_first_release
    is_header_quoted = bool(heading) and heading[-1].startswith('"')
    body = itertools.chain(first_lines[layout.header_line :], lines)
    for line, row, row_lines in _rows(body, layout, reading):
        if isinstance(row, BadRecord):
            yield line, row
            continue
        if is_quoting_in_doubt and not is_header_quoted:
            _check_quotes(row, row_lines, line, layout, counts)
        if is_blank(row):
            continue
        if layout.header_line and _is_repeated_header(row, row_lines, layout, reading):
            counts["repeated headers passed over"] += 1
            continue
        cell = _cell(row, row_lines, layout)
        if reading.reads_examples and not isinstance(cell, BadRecord):
            yield line, Fields(tuple(row[column] for column in prompt_columns), cell)
        else:
            yield line, cell


def _rows(
    lines: Iterator[str], layout: TableLayout, reading: Reading
) -> Iterator[tuple[int, Row | BadRecord, list[str]]]:
    """Each row below the header, with the number of its first line and with the lines that spell it."""
    row_lines: list[str] = []

    def recorded_lines() -> Iterator[str]:
        for text in lines:
            row_lines.append(text)
            yield text

    # In a file with one column, a comma is part of the text even without quotes.
    delimiter = layout.delimiter if len(layout.names) > 1 else NO_DELIMITER
    reader = csv.reader(recorded_lines(), delimiter=delimiter, quoting=table_layout.quoting_mode(reading), strict=True)
    while True:
        line = layout.header_line + reader.line_num + 1
        row_lines.clear()
        try:
            row: Row | BadRecord = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            if len(row_lines) > 1:  # The open quote may have swallowed other rows.
                problem = f"a quote opens here and is not closed properly ({error})"
                raise UnreadableFile(line, f"{problem}. {NO_QUOTING_ADVICE}. Otherwise, mend it.") from None
            detail = f"the row is badly quoted ({error}); a quote inside a cell is doubled. {NO_QUOTING_ADVICE}"
            row = BadRecord("badly quoted (see data.quoting)", detail, "".join(row_lines))
        yield line, row, row_lines


def _is_repeated_header(row: Row, row_lines: list[str], layout: TableLayout, reading: Reading) -> bool:
    """Files that were joined with `cat` keep their headers, and the byte-order mark before each."""
    if row_lines[0].startswith("\ufeff") and not reading.as_first_release:
        return table_layout.parse_rows([row_lines[0][1:]], layout.delimiter, reading)[0] == layout.names
    return len(row) > 1 and row == layout.names  # In a single column, the same word may well be a document.


def _cell(row: Row, row_lines: list[str], layout: TableLayout) -> str | BadRecord:
    if len(row) != len(layout.names):
        # Spreadsheets may add empty columns on the right. A row need not have those.
        width = 1 + max(index for index, name in enumerate(layout.names) if name.strip())
        if len(row) < width or not is_blank(row[len(layout.names) :]):
            text = "".join(row_lines)
            detail = f"the row has {len(row)} cells and the {'header' if layout.header_line else 'first row'} {width}"
            if '"' in text:
                detail += f". {NO_QUOTING_ADVICE}"
            return BadRecord("with the wrong number of cells", detail, text)
    return row[layout.column]


def _check_quotes(row: Row, row_lines: list[str], line: int, layout: TableLayout, counts: Counter[str]) -> None:
    """Refuse a row that may be several rows of a table without quoting, and count the quotes that may be text."""
    if len(row_lines) > 1 and _may_be_several_rows(row_lines, layout):
        raise UnreadableFile(
            line,
            f"a quote opens here and closes on line {line + len(row_lines) - 1}, but each of those lines also looks "
            f"like a row of its own. {NO_QUOTING_ADVICE}. If they are one row, set data.quoting=true.",
        )
    if layout.delimiter not in PUNCTUATION and len(row_lines) == 1 and len(row) == len(layout.names):
        cell = row[layout.column]
        plain_cells = row_lines[0].rstrip("\r\n").split(layout.delimiter)
        if cell and len(plain_cells) == len(row) and plain_cells[layout.column] == f'"{cell}"':
            counts["cells that lost needless quotes (data.quoting=false keeps them)"] += 1


def _may_be_several_rows(row_lines: list[str], layout: TableLayout) -> bool:
    """Whether each line has all of a row's cells, and a later line has cells of the same kinds as the first."""
    kinds_by_line = []
    for text in row_lines:
        if text.isspace():
            continue
        cells = text.split(layout.delimiter)
        if len(cells) != len(layout.names) or len(cells) == 1:
            return False
        kinds_by_line.append([_kind(cell) for index, cell in enumerate(cells) if index != layout.column])

    first, *later = kinds_by_line
    if layout.delimiter in PUNCTUATION:
        # Lines of prose often have the right number of commas, so it takes a column of numbers to raise a doubt.
        return "number" in first and bool(later) and all(kinds == first for kinds in later)
    return first in later


def _kind(cell: str) -> str:
    if NUMBER.fullmatch(cell):
        return "number"
    return "text" if cell.strip() else "empty"
