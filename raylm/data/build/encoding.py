"""Tokenizing a stream of documents in batches, on several threads if they are to be had."""

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from raylm.data.example_encoding import encode_examples
from raylm.data.examples import Example
from raylm.data.read.records import Document
from raylm.data.tokenizer import Tokenizer

BATCH_CHARACTERS = 1 << 20
BATCHES_AHEAD_PER_THREAD = 2

Batch = list[tuple[str, Document]]  # Each document comes with its split.


class EncodedDocument(NamedTuple):
    split: str
    ids: np.ndarray
    ends: bool  # Whether the end id has yet to follow. An example has its end already.
    text_bytes: int
    lost_bytes: int  # How many of `text_bytes` the ids do not give back.
    is_scored: np.ndarray | None = None  # [ids] bool, for an example.


def encode(documents: Iterable[tuple[str, Document]], tokenizer: Tokenizer, threads: int) -> Iterator[EncodedDocument]:
    """Encode in order. The encoders release the GIL, so this thread reads on while the others encode."""
    if threads == 1:
        for batch in _batches(documents):
            yield from _encode_batch(batch, tokenizer)
        return

    with ThreadPoolExecutor(threads) as pool:
        running: deque[Future[list[EncodedDocument]]] = deque()
        for batch in _batches(documents):
            running.append(pool.submit(_encode_batch, batch, tokenizer))
            if len(running) > BATCHES_AHEAD_PER_THREAD * threads:
                yield from running.popleft().result()
        for future in running:
            yield from future.result()


def _batches(documents: Iterable[tuple[str, Document]]) -> Iterator[Batch]:
    batch: Batch = []
    characters = 0
    for split, document in documents:
        batch.append((split, document))
        characters += len(document.content)
        if characters >= BATCH_CHARACTERS:
            yield batch
            batch = []
            characters = 0
    if batch:
        yield batch


def _encode_batch(batch: Batch, tokenizer: Tokenizer) -> list[EncodedDocument]:
    texts = [document.content for _, document in batch if isinstance(document.content, str)]
    encoded_texts = tokenizer.encode_each(texts)
    examples = [document.content for _, document in batch if isinstance(document.content, Example)]
    encoded_examples = iter(encode_examples(examples, tokenizer))
    encoded = []
    for split, document in batch:
        content = document.content
        if isinstance(content, Example):
            ids, is_scored, text_bytes, lost_bytes = next(encoded_examples)
            encoded.append(EncodedDocument(split, ids, False, text_bytes, lost_bytes, is_scored))
            continue
        if isinstance(content, str):
            ids, lost_bytes = next(encoded_texts)
            # `isascii` takes constant time, and saves encoding a copy of the text just to measure it.
            text_bytes = len(content) if content.isascii() else len(content.encode())
        else:
            ids, lost_bytes = content, 0
            text_bytes = int(tokenizer.byte_lengths[ids].sum())
        encoded.append(EncodedDocument(split, ids, document.ends, text_bytes, lost_bytes))
    return encoded
