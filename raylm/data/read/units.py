"""Cutting the input files into work units, each of which one task reads.

The units depend only on the input, never on the number of workers, so the shards made from them do too.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from raylm.data.read import byte_ranges
from raylm.data.read.formats import FORMATS
from raylm.data.read.inputs import File, Reading, Span

UNIT_BYTES = 16 << 20
MAX_UNITS = 4096  # Beyond this the units grow instead, because each costs a task and a small shard for each split.
MAX_FILES_PER_UNIT = 500  # For a unit of `UNIT_BYTES`. Opening a file takes time too, above all in an object store.


@dataclass(frozen=True)
class Unit:
    """A part of one large file, or several whole files."""

    name: str
    source: str  # The name of its source in `data.mixture`, or "" without a mixture.
    split: str  # The split that the user gave these files for. Documents given for "train" may still be held out.
    reading: Reading
    spans: tuple[Span, ...]
    size: int  # Bytes on disk, roughly.


def unit_bytes(total: int) -> int:
    """The size of a unit for a corpus of `total` bytes."""
    return max(UNIT_BYTES, total // MAX_UNITS)


def shard_tokens() -> int:
    """The tokens in a full shard, for a corpus of any size: as many as the smallest unit has bytes."""
    return UNIT_BYTES


def cut(files: Sequence[File], reading: Reading, size: int) -> Iterator[tuple[tuple[Span, ...], int]]:
    """The spans and the bytes of each unit, in the order of `files`. A unit has about `size` bytes."""
    max_files = MAX_FILES_PER_UNIT * size / UNIT_BYTES
    bundle: list[Span] = []
    bundle_bytes = 0
    for file in files:
        is_full = bundle_bytes + file.size > size or len(bundle) >= max_files
        if bundle and is_full:
            yield tuple(bundle), bundle_bytes
            bundle = []
            bundle_bytes = 0

        spans = _split(file, reading, size)
        if len(spans) > 1:
            for span in spans:
                yield (span,), file.size // len(spans)
        else:
            bundle.append(Span(file))
            bundle_bytes += file.size
    if bundle:
        yield tuple(bundle), bundle_bytes


def _split(file: File, reading: Reading, size: int) -> list[Span]:
    """Split a large file, if its format allows that. A compressed file can be read only from its start."""
    if file.size <= size or file.compression:
        return [Span(file)]
    file_format = FORMATS[file.format]
    if file_format.split:
        return file_format.split(file, size)
    if file_format.record_end(reading):
        return byte_ranges.split(file, reading.encoding, size)
    return [Span(file)]
