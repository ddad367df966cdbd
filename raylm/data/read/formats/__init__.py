"""The file formats. Each has a module here and an entry in `FORMATS`."""

import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

import pyarrow as pa

from raylm.data.read.formats import arrow, csv_tsv, flat_tokens, json_array, json_lines, parquet, text
from raylm.data.read.inputs import File, Reading, Span, split_endings
from raylm.data.read.records import Fields, Record, UnreadableFile

INSPECTED_RECORDS = 8  # With several, one malformed record does not hide what its file holds.


def _no_record_end(reading: Reading) -> None:
    return None


@dataclass(frozen=True)
class Format:
    """How to read one kind of file. Only `endings` and `read` are required."""

    endings: tuple[str, ...]
    """In lower case, and without the ending of a compression."""
    read: Callable[[Span, Reading, Counter[str]], Iterator[Record]]
    """Yields a span's records, and counts in the Counter whatever it passes over or changes."""
    numbered_by: Literal["line", "row", "token"] = "line"
    """What the number of a record means in a message."""
    record_end: Callable[[Reading], re.Pattern[bytes] | None] = _no_record_end
    """Gives a pattern that finds the end of a record from any byte. A large file is then read in parallel ranges."""
    split: Callable[[File, int], list[Span]] | None = None
    """For a format with parts of its own: splits a large file into spans of about the given number of bytes."""


FORMATS = {
    "text": Format(text.ENDINGS, text.read, record_end=text.record_end),
    "jsonl": Format((".jsonl", ".ndjson", ".jsonlines"), json_lines.read, record_end=json_lines.record_end),
    "json": Format((".json",), json_array.read),
    "csv": Format((".csv",), csv_tsv.read_csv),
    "tsv": Format((".tsv",), csv_tsv.read_tsv),
    "parquet": Format((".parquet", ".pq"), parquet.read, numbered_by="row", split=parquet.split),
    "arrow": Format((".arrow", ".feather", ".ipc"), arrow.read, numbered_by="row"),
    "npy": Format((".npy",), flat_tokens.read, numbered_by="token", split=flat_tokens.split),
    "bin": Format((".bin",), flat_tokens.read, numbered_by="token", split=flat_tokens.split),
    # A .bin file takes the narrower of these two that holds the vocabulary, unless `data.format` names one.
    "uint16": Format((), flat_tokens.read, numbered_by="token", split=flat_tokens.split),
    "uint32": Format((), flat_tokens.read, numbered_by="token", split=flat_tokens.split),
}
TABLE_FORMATS = ("csv", "tsv")
COLUMNAR_FORMATS = ("parquet", "arrow")
FORMATS_WITH_FIELDS = ("jsonl", "json", *TABLE_FORMATS, *COLUMNAR_FORMATS)
TOKEN_FORMATS = ("npy", "bin", "uint16", "uint32")

FORMAT_BY_ENDING = {ending: name for name, file_format in FORMATS.items() for ending in file_format.endings}


def schema_of(file: File) -> pa.Schema:
    """The columns of a file in one of the `COLUMNAR_FORMATS`."""
    return parquet.schema(file) if file.format == "parquet" else arrow.schema(file)


def first_values(file: File, reading: Reading) -> Iterator[Any]:
    """The values of `reading.field` in those of a file's first records that have it. It needs `reads_examples`."""
    with suppress(UnreadableFile):  # The field is absent, or reading the file in earnest will say what is wrong.
        records = FORMATS[file.format].read(Span(file), reading, Counter())
        for _, record in itertools.islice(records, INSPECTED_RECORDS):
            if isinstance(record, Fields):
                yield record.value


def format_of(file_name: str) -> str:
    """The key in `FORMATS` for a file. A file with an unknown ending is read as text."""
    ending, _ = split_endings(file_name)
    return FORMAT_BY_ENDING.get(ending, "text")
