"""A shard: an uncompressed Arrow file whose list column `tokens` holds documents, each with its end id."""

import hashlib
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from raylm.storage import Place
from raylm.vocabulary import Vocabulary


@dataclass(frozen=True)
class Shard:
    """A shard's entry in the manifest."""

    name: str
    split: str
    source: str
    documents: int
    tokens: int
    bytes: int  # Of the text, in UTF-8.
    hash: str

    @property
    def path(self) -> str:
        return f"{self.split}/{self.name}.arrow"


class Packed(NamedTuple):
    tokens: np.ndarray  # The documents end to end.
    offsets: np.ndarray  # Where each starts, and where the last ends. A very long one comes in several pieces.


def write(
    folder: Place, name: str, split: str, source: str, packed: Packed, text_bytes: int, vocabulary: Vocabulary
) -> Shard:
    tokens = packed.tokens.astype(np.uint16 if vocabulary.size <= 1 << 16 else np.uint32, copy=False)
    # From buffers, since `pa.array` imports pandas: half a second in every worker.
    flat = pa.Array.from_buffers(pa.from_numpy_dtype(tokens.dtype), len(tokens), [None, pa.py_buffer(tokens)])
    offsets = pa.py_buffer(packed.offsets.astype(np.int32))
    column = pa.Array.from_buffers(pa.list_(flat.type), len(packed.offsets) - 1, [None, offsets], children=[flat])
    batch = pa.RecordBatch.from_arrays([column], ["tokens"])
    sink = pa.BufferOutputStream()
    with pa.ipc.new_file(sink, batch.schema) as writer:
        writer.write_batch(batch)
    content = memoryview(sink.getvalue())
    documents = int(np.count_nonzero(tokens == vocabulary.end_id))
    shard = Shard(name, split, source, documents, len(tokens), text_bytes, hashlib.sha256(content).hexdigest())
    (folder / shard.path).write(content)
    return shard


def read(file: Place) -> Packed:
    """A local shard is mapped, not loaded."""
    with pa.memory_map(file.path) if file.is_local else pa.BufferReader(file.read()) as source:
        column = pa.ipc.open_file(source).get_batch(0).column("tokens")
    _, offsets, _, tokens = column.buffers()
    dtype = np.uint16 if column.type.value_type == pa.uint16() else np.uint32
    return Packed(np.frombuffer(tokens, dtype, len(column.values)), np.frombuffer(offsets, np.int32, len(column) + 1))


def is_intact(folder: Place, shard: Shard) -> bool:
    return (folder / shard.path).digest() == shard.hash
