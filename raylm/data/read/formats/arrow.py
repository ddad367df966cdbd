"""Arrow IPC, both as a file (also called Feather) and as a stream, which is what Hugging Face `datasets` saves."""

from collections import Counter
from collections.abc import Iterator
from typing import BinaryIO

import pyarrow as pa

from raylm.data.read.formats import columnar
from raylm.data.read.inputs import File, Reading, Span
from raylm.data.read.records import Record

FILE_MAGIC = b"ARROW1"  # A stream starts without it.


def read(span: Span, reading: Reading, counts: Counter[str]) -> Iterator[Record]:
    with columnar.open_table(span.file) as stream:
        if _is_file(stream):
            reader = pa.ipc.open_file(stream)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            batches = pa.ipc.open_stream(stream)
        yield from columnar.read_batches(span.file, batches, reading)


def schema(file: File) -> pa.Schema:
    with columnar.open_table(file) as stream:
        return (pa.ipc.open_file(stream) if _is_file(stream) else pa.ipc.open_stream(stream)).schema


def _is_file(stream: BinaryIO) -> bool:
    magic = stream.read(len(FILE_MAGIC))
    stream.seek(0)
    return magic == FILE_MAGIC
