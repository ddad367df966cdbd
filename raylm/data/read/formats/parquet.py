"""Parquet. Only the columns that the settings name are read, and a large file is split between its row groups."""

from collections import Counter
from collections.abc import Iterator

import pyarrow as pa
import pyarrow.parquet as pq

from raylm.data.read.formats import columnar
from raylm.data.read.inputs import File, Reading, Span
from raylm.data.read.records import Record


def read(span: Span, reading: Reading, counts: Counter[str]) -> Iterator[Record]:
    with columnar.open_table(span.file) as stream:
        table = pq.ParquetFile(stream)
        columns = columnar.find_columns(span.file, table.schema_arrow, reading)
        end = table.num_row_groups if span.end is None else span.end
        rows_before = sum(table.metadata.row_group(group).num_rows for group in range(span.start))
        batches = (
            batch
            for group in range(span.start, end)
            for batch in table.iter_batches(columnar.BATCH_ROWS, [group], columns=columns, use_threads=False)
        )
        yield from columnar.read_batches(span.file, batches, reading, rows_before)


def schema(file: File) -> pa.Schema:
    with columnar.open_table(file) as stream:
        return pq.ParquetFile(stream).schema_arrow


def split(file: File, size: int) -> list[Span]:
    """Ranges of row groups, of about `size` bytes each."""
    with columnar.open_table(file) as stream:
        group_count = pq.ParquetFile(stream).num_row_groups
    groups_per_span = max(1, group_count * size // file.size)
    starts = range(0, group_count, groups_per_span)
    return [Span(file, start, min(start + groups_per_span, group_count)) for start in starts]
