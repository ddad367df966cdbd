"""Arrow IPC, both as a file (also called Feather) and as a stream, which is what Hugging Face `datasets` saves."""

from collections import Counter
from collections.abc import Iterator

import pyarrow as pa

from raylm.data.read.formats import columnar
from raylm.data.read.inputs import Reading, Span
from raylm.data.read.records import Record

FILE_MAGIC = b"ARROW1"  # A stream starts without it.


def read(span: Span, reading: Reading, counts: Counter[str]) -> Iterator[Record]:
    with columnar.open_table(span.file) as stream:
        is_file = stream.read(len(FILE_MAGIC)) == FILE_MAGIC
        stream.seek(0)
        if is_file:
            reader = pa.ipc.open_file(stream)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            batches = pa.ipc.open_stream(stream)
        yield from columnar.read_batches(span.file, batches, reading)
