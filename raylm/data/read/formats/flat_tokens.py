"""Flat files of token ids: raw integers, as nanoGPT and llm.c write them, and NumPy's .npy.

The end id divides such a file into documents. Each row of a two-dimensional .npy array is a record of its own.
"""

import math
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from raylm.data.read import decoding
from raylm.data.read.inputs import File, Reading, Span
from raylm.data.read.records import HEAD_CHARACTERS, Document, Record
from raylm.errors import UserError

PIECE_TOKENS = 1 << 20  # A longer document comes in pieces. This must not be less than a document's head.
MAX_UINT16_VOCAB_SIZE = 1 << 16
RAW_TYPES: dict[str, np.dtype] = {"uint16": np.dtype("<u2"), "uint32": np.dtype("<u4")}
MIN_IDS_TO_SUSPECT_WIDTH = 8

# llm.c and modded-nanogpt start a file with 256 int32 values: a magic number, a version and the number of ids.
LLM_C_HEADER_BYTES = 1024
LLM_C_TYPES = {20240520: RAW_TYPES["uint16"], 20240801: RAW_TYPES["uint32"]}


class _Array(NamedTuple):
    dtype: np.dtype
    offset: int = 0  # The length of the file's header.
    length: int | None = None  # The number of ids, if the header gives it.
    row_length: int | None = None


def read(span: Span, reading: Reading, counts: Counter[str]) -> Iterator[Record]:
    """A record's number is the position of its first id in the file, from 1."""
    if reading.token_ids is None:
        raise UserError(
            f"{span.file.place} holds token ids. Name the tokenizer that made them in data.tokenizer, or set "
            "data.tokenizer=none and data.vocab_size."
        )
    array = _describe(span.file, reading.token_ids.vocab_size)
    start = _ids_before(span.start, array)
    stop = math.inf if span.end is None else _ids_before(span.end, array)
    if start >= stop:
        return iter(())
    if array.row_length:
        return _rows(span.file, array, start, stop)
    return _documents(span.file, array, start, stop, reading.token_ids.end_id)


def split(file: File, size: int) -> list[Span]:
    """Ranges of at most `size` bytes. Each reads the documents that start in it."""
    return [Span(file, start, min(start + size, file.size)) for start in range(0, file.size, size)]


def _ids_before(offset: int, array: _Array) -> int:
    return max(0, offset - array.offset) // array.dtype.itemsize


def _describe(file: File, vocab_size: int) -> _Array:
    array = _describe_npy(file) if file.format == "npy" else _describe_raw(file, vocab_size)
    if not file.compression:
        _check_complete(file, array, file.size)
    return array


def _describe_npy(file: File) -> _Array:
    with decoding.open_decompressed(file) as stream:
        try:
            major, _ = np.lib.format.read_magic(stream)
            read_header = np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0
            shape, is_column_major, dtype = read_header(stream)
        except ValueError:
            raise UserError(
                f"{file.place} lacks the header of a .npy file. If it holds raw token ids, name their type: "
                "data.format=uint16 or data.format=uint32."
            ) from None
        offset = stream.tell()
    if dtype.kind not in "iu" or len(shape) not in (1, 2) or is_column_major:
        raise UserError(
            f"{file.place} is an array of {dtype} with shape {shape}, but token ids are integers, in one dimension "
            "or in rows of C order. Save them like that."
        )
    return _Array(dtype, offset, length=math.prod(shape), row_length=shape[1] if len(shape) == 2 else None)


def _describe_raw(file: File, vocab_size: int) -> _Array:
    with decoding.open_decompressed(file) as stream:
        start = stream.read(LLM_C_HEADER_BYTES)
    words = np.frombuffer(start, "<i4", count=len(start) // 4).tolist()
    if len(start) == LLM_C_HEADER_BYTES and words[0] in LLM_C_TYPES:
        return _Array(LLM_C_TYPES[words[0]], LLM_C_HEADER_BYTES, length=words[2])
    if file.format in RAW_TYPES:
        return _Array(RAW_TYPES[file.format])

    name = "uint16" if vocab_size <= MAX_UINT16_VOCAB_SIZE else "uint32"
    ids = np.frombuffer(start, RAW_TYPES[name], count=len(start) // RAW_TYPES[name].itemsize)
    if len(ids) >= MIN_IDS_TO_SUSPECT_WIDTH and not ids[1::2].any():
        raise UserError(
            f"Read as {name}, every second token id of {file.place} is 0, so they are probably wider. "
            "Name their type, data.format=uint32 or data.format=uint16, or save them as a .npy file."
        )
    return _Array(RAW_TYPES[name])


def _check_complete(file: File, array: _Array, size: int) -> None:
    count, odd_bytes = divmod(size - array.offset, array.dtype.itemsize)
    if odd_bytes or array.length not in (None, count):
        expected = "a whole number of" if array.length is None else f"the {array.length:,}"
        raise UserError(f"{file.place} does not hold {expected} token ids of {array.dtype}. Fetch it again.")


def _blocks(file: File, array: _Array, start: int, multiple: int = 1) -> Iterator[np.ndarray]:
    """The ids from position `start` to the file's end, in blocks whose lengths are multiples of `multiple`."""
    step_bytes = multiple * array.dtype.itemsize
    position = array.offset + start * array.dtype.itemsize
    rest = b""
    for block in decoding.byte_blocks(file, position):
        position += len(block)
        content = rest + block
        usable = len(content) - len(content) % step_bytes
        rest = content[usable:]
        yield np.frombuffer(content, array.dtype, count=usable // array.dtype.itemsize)
    if file.compression:
        _check_complete(file, array, position)


def _rows(file: File, array: _Array, start: int, stop: float) -> Iterator[Record]:
    length = array.row_length or 1
    position = math.ceil(start / length) * length
    for block in _blocks(file, array, position, multiple=length):
        for row in block.reshape(-1, length):
            if position >= stop:
                return
            yield position + 1, row
            position += length


def _documents(file: File, array: _Array, start: int, stop: float, end_id: int) -> Iterator[Record]:
    """The documents that start at a position from `start` up to `stop`, without their end ids."""
    # A document starts at `start` only if the id before it is the end id.
    position = max(0, start - 1)
    document_start = None if start else 0
    pending: list[np.ndarray] = []
    head = None
    for run, has_ended in _runs(_blocks(file, array, position), end_id):
        position += len(run) + has_ended
        if document_start is not None:
            pending.append(run)
            length = sum(map(len, pending))
            if has_ended and (length or head is not None):
                yield document_start + 1, Document(np.concatenate(pending), head)
            elif length >= PIECE_TOKENS:
                piece = np.concatenate(pending)
                head = piece[:HEAD_CHARACTERS].astype(np.uint32) if head is None else head
                yield document_start + 1, Document(piece, head, ends=False)
                pending = [run[:0]]
        if position >= stop and (has_ended or document_start is None):
            return
        if has_ended:
            document_start = position
            pending = []
            head = None

    if document_start is not None and (head is not None or any(map(len, pending))):
        yield document_start + 1, Document(np.concatenate(pending), head)


def _runs(blocks: Iterator[np.ndarray], end_id: int) -> Iterator[tuple[np.ndarray, bool]]:
    """Cut each block at its end ids. Yield each run of other ids, and whether an end id follows it."""
    for block in blocks:
        start = 0
        for end in np.flatnonzero(block == end_id).tolist():
            yield block[start:end], True
            start = end + 1
        yield block[start:], False
