"""What the Parquet and Arrow readers share: opening the file, choosing the columns and reading record batches."""

import io
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import BinaryIO

import pyarrow as pa

from raylm.data.read.decoding import is_read_error, open_decompressed
from raylm.data.read.fields import field_values, find_name, missing_field_message, repeated_name_message
from raylm.data.read.inputs import File, Reading
from raylm.data.read.records import Record
from raylm.errors import UserError

BATCH_ROWS = 1024  # At most this many rows are held as Python objects at once.


@contextmanager
def open_table(file: File) -> Iterator[BinaryIO]:
    """Open a file for pyarrow. Damage that is found inside the `with` block becomes a message that names the file."""
    with open_decompressed(file) as stream:
        if file.compression:
            stream = io.BytesIO(stream.read())  # pyarrow needs to seek.
        try:
            yield stream
        except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
            if is_read_error(error):
                raise
            raise UserError(f"{file.place} is not a whole {file.format} file ({error}). Fetch it again.") from None


def find_columns(file: File, schema: pa.Schema, reading: Reading) -> list[str]:
    """The columns that hold `data.field` and `data.prompt_field`, each once."""
    columns = [_find_column(file, schema, reading.field, "data.field")]
    columns += [_find_column(file, schema, field, "data.prompt_field") for field in reading.prompt_fields]
    return list(dict.fromkeys(columns))


def _find_column(file: File, schema: pa.Schema, field: str, setting: str) -> str:
    """The column that holds `field`. For "meta.body", that may be the struct column "meta"."""
    outer_field = field.partition(".")[0]
    column = find_name(schema.names, field) or find_name(schema.names, outer_field)
    if column is None:
        raise UserError(f"{file.place}: {missing_field_message(field, schema.names, setting)}.")
    if schema.names.count(column) > 1:
        raise UserError(f"{file.place}: {repeated_name_message(column, schema.names)}.")
    return column


def read_batches(
    file: File, batches: Iterable[pa.RecordBatch], reading: Reading, rows_before: int = 0
) -> Iterator[Record]:
    row = rows_before
    for batch in batches:
        columns = find_columns(file, batch.schema, reading)
        for start in range(0, len(batch), BATCH_ROWS):
            cells_by_column = [batch.column(column).slice(start, BATCH_ROWS).to_pylist() for column in columns]
            for cells in zip(*cells_by_column, strict=True):
                row += 1
                for value in field_values(dict(zip(columns, cells, strict=True)), reading):
                    yield row, value
