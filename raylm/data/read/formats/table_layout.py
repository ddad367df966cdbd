"""Finding the header, the delimiter and the column of `data.field` in the first lines of a CSV or TSV file.

Where those lines can be read in two ways, the file is refused with the setting that decides.
"""

import csv
import re
from dataclasses import dataclass
from typing import Any

from raylm.data.read.fields import find_name, missing_field_message, repeated_name_message
from raylm.data.read.inputs import DEFAULT_FIELD, Reading
from raylm.data.read.records import UnreadableFile

SEARCHED_LINES = 50  # Spreadsheets often have a title or notes above the header.
DELIMITERS = ",;\t|"
NUMBER = re.compile(r"\s*[-+]?\d+([.,]\d+)?\s*")
NO_HEADER_ADVICE = "If the file has no header, set data.header=false, and data.field to the column's number, from 1"

Row = list[str]


@dataclass(frozen=True)
class TableLayout:
    header_line: int  # Counted from 1. It is 0 if there is no header.
    delimiter: str
    names: Row  # Without a header, these are the columns' numbers.
    column: int  # The index of `data.field` in `names`.


def find(lines: list[str], reading: Reading, usual_delimiter: str) -> TableLayout:
    delimiters = [reading.delimiter] if reading.delimiter else list(dict.fromkeys(usual_delimiter + DELIMITERS))
    if reading.header is False:
        return _without_header(lines, reading, delimiters)
    return _with_header(lines, reading, delimiters)


def prompt_columns(layout: TableLayout, reading: Reading) -> list[int]:
    """The index in `layout.names` of each name in `data.prompt_field`."""
    columns = []
    for field in reading.prompt_fields:
        name = find_name(layout.names, field)
        if name is None:
            problem = missing_field_message(field, layout.names, "data.prompt_field")
            raise UnreadableFile(max(1, layout.header_line), f"{problem}.")
        _refuse_repeated_name(name, layout)
        columns.append(layout.names.index(name))
    return columns


def _refuse_repeated_name(name: str, layout: TableLayout) -> None:
    if layout.names.count(name) > 1:
        raise UnreadableFile(layout.header_line, f"{repeated_name_message(name, layout.names)}.")


def parse_rows(lines: list[str], delimiter: str, reading: Reading) -> list[Row]:
    """Parse leniently, only to look at the rows."""
    return list(csv.reader(lines, delimiter=delimiter, quoting=quoting_mode(reading)))


def quoting_mode(reading: Reading) -> Any:
    return csv.QUOTE_NONE if reading.quoting is False else csv.QUOTE_MINIMAL


def is_blank(cells: Row) -> bool:
    return not "".join(cells).strip()


def _with_header(lines: list[str], reading: Reading, delimiters: list[str]) -> TableLayout:
    likely_names: Row = []  # For the message: the first row with several cells, or else the first with any.
    for number, line in enumerate(lines, start=1):
        rows = {delimiter: parse_rows([line], delimiter, reading)[0] for delimiter in delimiters}
        # The delimiter that gives the most cells is tried first, and the usual one wins a tie.
        candidates = sorted(rows.items(), key=lambda candidate: -len(candidate[1]))
        for delimiter, names in candidates:
            name = find_name(names, reading.field)
            if name is None:
                continue
            layout = TableLayout(header_line=number, delimiter=delimiter, names=names, column=names.index(name))
            if reading.header is None and not reading.as_first_release:
                _refuse_data_row(layout, lines, reading)
                _refuse_title(layout, lines, reading, delimiters)
            if not reading.as_first_release:
                _refuse_repeated_name(name, layout)
            return layout

        _, widest = candidates[0]
        if not likely_names or (len(likely_names) == 1 and len(widest) > 1):
            likely_names = widest
    raise UnreadableFile(1, f"{missing_field_message(reading.field, likely_names)}. {NO_HEADER_ADVICE}.")


def _refuse_data_row(layout: TableLayout, lines: list[str], reading: Reading) -> None:
    """Raise if the line that names the field may be a row of data that happens to hold that word."""
    rows = [parse_rows([line], layout.delimiter, reading)[0] for line in lines]
    above = rows[: layout.header_line - 1]
    below = rows[layout.header_line :]
    if_meant = f"If line {layout.header_line} is the header, set data.header=true."

    # A blank line ends a title, unless the file has one after every row.
    is_double_spaced = len(below) > 1 and is_blank(below[0])
    blank_lines = [number for number, row in enumerate(above, start=1) if is_blank(row)]
    table_start = blank_lines[-1] if blank_lines and not is_double_spaced else 0
    for row in above[table_start:]:
        if len(row) >= len(layout.names) and _filled_cells(row) >= min(2, len(layout.names)):
            problem = missing_field_message(reading.field, row)
            raise UnreadableFile(above.index(row) + 1, f"{problem}. {NO_HEADER_ADVICE}. {if_meant}")

    names = [name for name in layout.names if name]
    is_numbered_by_pandas = names == [str(number) for number in range(len(names))]
    if not is_numbered_by_pandas and (NUMBER.fullmatch(layout.names[0]) or reading.field.isdecimal()):
        raise UnreadableFile(
            layout.header_line,
            f"this line holds {reading.field!r}, but it looks like data and not like a header. "
            f"{NO_HEADER_ADVICE}. {if_meant}",
        )


def _refuse_title(layout: TableLayout, lines: list[str], reading: Reading, delimiters: list[str]) -> None:
    """Raise if the line holds only the field's name, and the next one looks like a header with further columns."""
    if _filled_cells(layout.names) > 1:
        return
    for delimiter in delimiters:
        below = parse_rows(lines[layout.header_line :], delimiter, reading)
        next_row = next((row for row in below if not is_blank(row)), [])
        if _filled_cells(next_row) > 1 and find_name(next_row, reading.field):
            raise UnreadableFile(
                layout.header_line,
                f"this line may be a title, since the one below it names {reading.field!r} too. If it is a title, "
                "remove it. If it is the header, set data.header=true.",
            )


def _filled_cells(row: Row) -> int:
    return sum(bool(cell.strip()) for cell in row)


def _without_header(lines: list[str], reading: Reading, delimiters: list[str]) -> TableLayout:
    tables = {
        delimiter: [row for row in parse_rows(lines, delimiter, reading) if row and row != [""]]
        for delimiter in delimiters
    }
    delimiter = _delimiter_of_rows(tables)
    width = len(tables[delimiter][0]) if tables[delimiter] else 1
    names = [str(number) for number in range(1, width + 1)]

    field = "1" if width == 1 and reading.field == DEFAULT_FIELD else reading.field
    if field not in names:
        raise UnreadableFile(
            1, f"with data.header=false, data.field is a column's number, here from 1 to {width}, and not {field!r}."
        )
    return TableLayout(header_line=0, delimiter=delimiter, names=names, column=names.index(field))


def _delimiter_of_rows(tables: dict[str, list[Row]]) -> str:
    """The delimiter that cuts every row, given the rows that each one gives. The usual delimiter comes first."""
    usual = next(iter(tables))
    # The last row may go on below the lines that were read.
    widths = {delimiter: {len(row) for row in rows[:-1] or rows} for delimiter, rows in tables.items()}
    cutting = [delimiter for delimiter in tables if min(widths[delimiter], default=1) > 1]
    candidates = [delimiter for delimiter in cutting if len(widths[delimiter]) == 1] or cutting
    if not candidates or (usual == "\t" and usual in cutting):
        return usual
    if len(candidates) > 1:
        shown = " or by ".join(map(repr, candidates))
        raise UnreadableFile(1, f"the cells may be divided by {shown}. Name the right one in data.delimiter.")
    return candidates[0]
