"""Reading and writing shards.

A shard is an Arrow IPC file with one list column, `tokens`. Each row holds the token ids of a document, followed by the
end id. The file is not compressed, so it can be memory-mapped.

In a shard of examples, each row is one whole example. A second list column, `scored`, has a byte for each token: 1 if
it is scored, and 0 if it is only read. Arrow's booleans are bits, which NumPy could not map.
"""

import hashlib
import math
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from raylm.storage import Place
from raylm.vocabulary import Vocabulary

COLUMN = "tokens"
SCORED_COLUMN = "scored"
MAX_UINT16_VOCAB_SIZE = 1 << 16  # A larger vocabulary is stored as uint32.

# Sizes that the Arrow IPC file format fixes.
BUFFER_ALIGNMENT = 8
END_OF_STREAM_BYTES = 8
TRAILER_BYTES = 10  # The footer's length as an int32, and "ARROW1".


@dataclass(frozen=True)
class Shard:
    """A shard's entry in the manifest, which stores these fields by name."""

    name: str
    split: str
    source: str
    documents: int
    tokens: int
    bytes: int  # The size of the text in UTF-8.
    hash: str  # The SHA-256 of the file.
    lost_bytes: int = 0  # How many of `bytes` the tokenizer dropped or altered. Release 0.1.0 did not measure it.
    scored_tokens: int | None = None  # Only a shard of examples has this.

    def entry(self) -> dict[str, Any]:
        return {key: value for key, value in asdict(self).items() if value is not None}

    @property
    def path(self) -> str:
        """The file's path inside the data set's folder."""
        return f"{self.split}/{self.name}.arrow"


class ShardData(NamedTuple):
    """The content of a shard. Document `i` is `tokens[offsets[i] : offsets[i + 1]]`.

    A very long document takes several consecutive entries, and only the last of them has the end id.
    """

    tokens: np.ndarray  # [tokens]
    offsets: np.ndarray  # [entries + 1]
    is_scored: np.ndarray | None = None  # [tokens] bool, in a shard of examples.


def token_dtype(vocabulary: Vocabulary) -> type[np.unsignedinteger]:
    return np.uint16 if vocabulary.size <= MAX_UINT16_VOCAB_SIZE else np.uint32


def write(
    folder: Place,
    data: ShardData,
    *,
    name: str,
    split: str,
    source: str,
    text_bytes: int,
    vocabulary: Vocabulary,
    lost_bytes: int = 0,
) -> Shard:
    """Write a shard into a data set's folder, and return its entry for the manifest."""
    tokens = data.tokens.astype(token_dtype(vocabulary), copy=False)
    columns = {COLUMN: tokens}
    if data.is_scored is None:
        documents = int(np.count_nonzero(tokens == vocabulary.end_id))
        scored_tokens = None
    else:
        columns[SCORED_COLUMN] = data.is_scored.astype(np.uint8)
        documents = len(data.offsets) - 1  # A chat may hold an end id after each turn.
        scored_tokens = int(np.count_nonzero(data.is_scored))
    content = _serialize(columns, data.offsets.astype(np.int32))
    shard = Shard(
        name=name,
        split=split,
        source=source,
        documents=documents,
        tokens=len(tokens),
        bytes=text_bytes,
        hash=hashlib.sha256(content).hexdigest(),
        lost_bytes=lost_bytes,
        scored_tokens=scored_tokens,
    )
    (folder / shard.path).write(content)
    return shard


def list_array(values: np.ndarray, offsets: np.ndarray) -> pa.Array:
    # The arrays are built from buffers, because `pa.array` imports pandas, which costs every worker half a second.
    # The first buffer of each is its validity bitmap, and None means that it has no nulls.
    value_type = pa.from_numpy_dtype(values.dtype)
    flat = pa.Array.from_buffers(value_type, len(values), [None, pa.py_buffer(values)])
    return pa.Array.from_buffers(pa.list_(value_type), len(offsets) - 1, [None, pa.py_buffer(offsets)], children=[flat])


def _serialize(columns: dict[str, np.ndarray], offsets: np.ndarray) -> memoryview:
    return serialize_lists({name: list_array(values, offsets) for name, values in columns.items()})


def serialize_lists(columns: dict[str, pa.Array]) -> memoryview:
    batch = pa.RecordBatch.from_arrays(list(columns.values()), list(columns))
    sink = pa.BufferOutputStream()
    with pa.ipc.new_file(sink, batch.schema) as writer:
        writer.write_batch(batch)
    return memoryview(sink.getvalue())


def read(file: Place) -> ShardData:
    """Memory-map a local shard, or load a remote one."""
    if not file.is_local:
        return parse(file.read())
    with pa.memory_map(file.path) as stream:
        return parse(stream)


def parse(content: bytes | pa.NativeFile) -> ShardData:
    batch = pa.ipc.open_file(content).get_batch(0)
    column = batch.column(COLUMN)
    _, offsets_buffer, _, tokens_buffer = column.buffers()  # The other two are validity bitmaps.
    dtype = np.uint16 if column.type.value_type == pa.uint16() else np.uint32
    is_scored = None
    if SCORED_COLUMN in batch.schema.names:
        is_scored = np.frombuffer(batch.column(SCORED_COLUMN).buffers()[-1], bool, count=len(column.values))
    return ShardData(
        tokens=np.frombuffer(tokens_buffer, dtype, count=len(column.values)),
        offsets=np.frombuffer(offsets_buffer, np.int32, count=len(column) + 1),
        is_scored=is_scored,
    )


def read_start(folder: Place, shard: Shard, count: int, vocabulary: Vocabulary) -> np.ndarray:
    """Read only the first `count` tokens of a shard of documents. Arrow's own reader would load the whole file.

    The file ends with the tokens, padding, an end-of-stream marker, the footer, the footer's length and a magic word.
    """
    file = folder / shard.path
    dtype = np.dtype(token_dtype(vocabulary))
    footer_bytes = int.from_bytes(file.read_range(-TRAILER_BYTES, 4), "little")
    padded_token_bytes = math.ceil(shard.tokens * dtype.itemsize / BUFFER_ALIGNMENT) * BUFFER_ALIGNMENT
    from_end = padded_token_bytes + END_OF_STREAM_BYTES + footer_bytes + TRAILER_BYTES
    return np.frombuffer(file.read_range(-from_end, min(count, shard.tokens) * dtype.itemsize), dtype)


def is_intact(folder: Place, shard: Shard) -> bool:
    """Whether the shard's file exists in `folder` and has the hash that its entry records."""
    return (folder / shard.path).digest() == shard.hash
