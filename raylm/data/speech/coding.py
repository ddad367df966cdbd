"""Running the codec over a part of a corpus, and writing the token ids into a temporary Arrow file.

A finished part leaves a receipt, from which an interrupted preparation resumes.
"""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from raylm import codecs
from raylm.codecs import audio
from raylm.codecs.audio import BadAudio, Sound
from raylm.codecs.interface import layout_problem
from raylm.data import shards
from raylm.data.mapper import DeviceChoice
from raylm.data.read import documents
from raylm.data.read.decoding import byte_blocks
from raylm.data.read.formats import FORMATS
from raylm.data.read.inputs import Span, TokenIds
from raylm.data.read.records import BadRecord
from raylm.data.speech import transcripts
from raylm.data.speech.clips import Clip
from raylm.data.speech.tables import Flaw, Row, Table, clip_name
from raylm.errors import UserError
from raylm.storage import Place, digest, not_visible
from raylm.vocabulary import CodecInfo, Vocabulary

PROMPT_COLUMN = "prompt"
SPEECH_COLUMN = "speech"
MAX_CLIPS_PER_TASK = 500


class TablePart(NamedTuple):
    """Rows of a table that holds the speech itself."""

    table: Table
    span: Span
    size: int  # Bytes on disk, roughly.


@dataclass(frozen=True)
class CodingTask:
    inputs: tuple[Clip | TablePart, ...]
    vocabulary: Vocabulary
    skip_bad: bool
    folder: Place

    @property
    def size(self) -> int:
        return sum(map(_size, self.inputs))

    def output(self, ending: str) -> Place:
        """Its files are named by a hash of all that decides their content."""
        return self.folder / f"{digest([repr(self.inputs), self.vocabulary.to_dict(), self.skip_bad])}{ending}"


@dataclass
class Receipt:
    recordings: int = 0
    size: int = 0  # Of the Arrow file.
    counts: Counter[str] = field(default_factory=Counter)
    skipped: list[Flaw] = field(default_factory=list)
    unknown_characters: str = ""


def coder_for(codec: CodecInfo) -> Callable[[CodingTask], Receipt]:
    if codecs.is_neural(codec):
        return DeviceChoice(on_cpu=code, on_gpu=partial(code, device="auto"))
    return code


def divide(inputs: Sequence[Clip | Table], size: int) -> Iterator[tuple[Clip | TablePart, ...]]:
    """The inputs of each task, in order. A task has about `size` bytes."""
    bundle: list[Clip | TablePart] = []
    bundle_bytes = 0
    for part in itertools.chain.from_iterable(_parts(item, size) for item in inputs):
        if bundle and (bundle_bytes + _size(part) > size or len(bundle) >= MAX_CLIPS_PER_TASK):
            yield tuple(bundle)
            bundle = []
            bundle_bytes = 0
        bundle.append(part)
        bundle_bytes += _size(part)
    if bundle:
        yield tuple(bundle)


def _parts(item: Clip | Table, size: int) -> Sequence[Clip | TablePart]:
    if isinstance(item, Clip):
        return [item]
    file = item.file
    split = FORMATS[file.format].split
    spans = split(file, size) if split and file.size > size and not file.compression else [Span(file)]
    return [TablePart(item, span, file.size // len(spans)) for span in spans]


def _size(part: Clip | TablePart) -> int:
    return part.file.size if isinstance(part, Clip) else part.size


def refusal(flaws: Sequence[Flaw]) -> UserError:
    others = f" {len(flaws) - 1:,} more cannot be used either." if len(flaws) > 1 else ""
    return UserError(f"{flaws[0].message}.{others} To skip such recordings: data.bad_records=skip.")


def code(task: CodingTask, device: str = "cpu") -> Receipt:
    """Write a task's Arrow file, and then its receipt. This may run on any worker."""
    task.folder.assume_reachable()
    finished = _read_receipt(task)
    if finished:
        return finished

    receipt = Receipt()
    columns: dict[str, list[np.ndarray]] = {PROMPT_COLUMN: [], SPEECH_COLUMN: []}
    unknown_characters: set[str] = set()
    for row in _rows(task, receipt.counts):
        ids = row if isinstance(row, Flaw) else _speech_ids(row, task.vocabulary, device)
        if isinstance(ids, Flaw):
            if not task.skip_bad:
                raise refusal([ids])
            receipt.skipped.append(ids)
            continue
        assert isinstance(row, Row)
        columns[SPEECH_COLUMN].append(ids)
        columns[PROMPT_COLUMN].append(np.array(transcripts.prompt_ids(row.prompt, task.vocabulary), np.uint32))
        unknown_characters.update(transcripts.unknown_characters(" ".join(row.prompt)))

    receipt.recordings = len(columns[SPEECH_COLUMN])
    receipt.unknown_characters = "".join(sorted(unknown_characters))
    if receipt.recordings:
        content = shards.serialize_lists({name: _list_array(rows) for name, rows in columns.items()})
        task.output(".arrow").write(content)
        receipt.size = len(content)
    task.output(".json").write_json(asdict(receipt) | {"counts": dict(receipt.counts)})
    return receipt


def _list_array(rows: list[np.ndarray]) -> pa.Array:
    return shards.list_array(np.concatenate(rows), np.cumsum([0, *map(len, rows)], dtype=np.int32))


def _read_receipt(task: CodingTask) -> Receipt | None:
    file = task.output(".json")
    if not file.exists():
        return None
    try:
        stored = file.read_json()
    except UserError:  # It is damaged, so the task runs again.
        return None
    skipped = [Flaw(*flaw) for flaw in stored["skipped"]]
    receipt = Receipt(**stored | {"counts": Counter(stored["counts"]), "skipped": skipped})
    return receipt if not receipt.recordings or task.output(".arrow").exists() else None


def _rows(task: CodingTask, counts: Counter[str]) -> Iterator[Row | Flaw]:
    """Each recording. The origin of a row is now all that a message needs to name it."""
    for part in task.inputs:
        file = part.file if isinstance(part, Clip) else part.table.file
        try:
            if isinstance(part, Clip):
                name = f"{part.origin}: the clip {file.place}" if part.origin else f"The clip {file.place}"
                yield Row(name, b"".join(byte_blocks(file)), part.prompt)
                continue
            for row in part.table.rows(part.span, counts):
                yield row if isinstance(row, Flaw) else row._replace(origin=f"{row.origin}: {_name_of(row.speech)}")
        except FileNotFoundError:
            # The driver found this file, so it is this node that cannot see it.
            raise not_visible(file.place) from None


def _name_of(speech: Any) -> str:
    path = speech.get("path") if isinstance(speech, dict) else None
    return f"the clip {path}" if path else "the recording"


def _speech_ids(row: Row, vocabulary: Vocabulary, device: str) -> np.ndarray | Flaw:
    assert vocabulary.codec is not None
    if not isinstance(row.speech, bytes | dict):
        return _checked_ids(row, vocabulary)
    try:
        sound = _sound_of(row.speech)
    except BadAudio as error:
        return Flaw(error.kind, f"{row.origin} {error.problem}")
    return _load(vocabulary.codec, device).encode(sound.samples, sound.sample_rate)


def _sound_of(value: bytes | dict[str, Any]) -> Sound:
    """Hugging Face `datasets` keeps a file's content under "bytes", or the samples under "array"."""
    if isinstance(value, bytes):
        return audio.parse(value)
    if isinstance(value.get("bytes"), bytes):
        return audio.parse(value["bytes"])
    if value.get("array") is None:
        raise BadAudio("missing", "is missing: the row holds no audio, although the table's first row does")

    sample_rate = value.get("sampling_rate")
    if type(sample_rate) is not int:
        raise BadAudio("damaged", f"is damaged: its sampling_rate is {sample_rate!r}")
    try:
        samples = np.array(value["array"])
        is_integer = samples.dtype.kind in "iu"
        scale = audio.INT16_SCALE if is_integer else 1
        channels = np.atleast_2d(samples.astype(np.float32) / scale)
    except (TypeError, ValueError):
        raise BadAudio("damaged", "is damaged: its array is not one of numbers") from None
    if is_integer and np.abs(channels).max(initial=0) > 1:
        raise BadAudio("damaged", "has integers of more than 16 bits, whose scale is unknown: store them as floats")
    if channels.ndim > 2:
        raise BadAudio("damaged", f"is damaged: its array has {channels.ndim} dimensions")
    # Libraries differ in whether channels come first, but there are always fewer of them than samples.
    samples = channels.mean(axis=int(np.argmin(channels.shape))) if channels.size else channels.ravel()
    return audio.checked(samples, sample_rate)


def _checked_ids(row: Row, vocabulary: Vocabulary) -> np.ndarray | Flaw:
    assert vocabulary.codec is not None
    if isinstance(row.speech, str) and clip_name(row.speech):
        return Flaw("missing", f"{row.origin} names a file, although the table's first row holds the speech itself")
    ids = documents.as_token_ids(row.speech, TokenIds(vocabulary.scored_size, vocabulary.end_id), allows_end_id=True)
    if isinstance(ids, BadRecord):
        is_out_of_range = ids.kind == documents.OUT_OF_RANGE
        problem: str | None = f"some are outside 0…{vocabulary.end_id - 1}" if is_out_of_range else ids.detail
    else:
        ids = ids[:-1] if ids[-1:].tolist() == [vocabulary.end_id] else ids
        if not len(ids):
            return Flaw("empty", f"{row.origin} is empty")
        problem = layout_problem(ids, vocabulary.codec)
        if not problem:
            return ids
    return Flaw(
        "not ids of the codec",
        f"{row.origin} does not have ids of {vocabulary.codec.name}: {problem}. Name the codec that made them in "
        "data.codec, or set data.codec=none and data.vocab_size",
    )


@lru_cache(maxsize=1)
def _load(codec: CodecInfo, device: str) -> codecs.Codec:
    """Load the codec once for all of a worker's tasks."""
    return codecs.load(codec, device)


def unload_codec() -> None:
    """Free the weights of a codec that ran in this process."""
    _load.cache_clear()
