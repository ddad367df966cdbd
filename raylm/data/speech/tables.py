"""Tables of recordings: which fields hold the speech and its text, and the rows of those fields.

The readers in `raylm.data.read.formats` do the reading, so a table may be saved in any way that a table of text may.
"""

import itertools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from raylm.data.read import documents
from raylm.data.read.decoding import text_blocks
from raylm.data.read.fields import find_name
from raylm.data.read.formats import COLUMNAR_FORMATS, FORMATS, TABLE_FORMATS, first_values, schema_of
from raylm.data.read.inputs import DEFAULT_FIELD, File, Reading, Span
from raylm.data.read.records import BadRecord, Fields, UnreadableFile, split_lines
from raylm.errors import UserError

# Unless the settings name the fields, the first of these that a table has is read.
SPEECH_FIELDS = ("audio_token", "audio", "file_name", "audio_filepath", "path")
TEXT_FIELDS = ("text", "text_normalized", "normalized_text", "transcription", "transcript", "sentence")
_SAMPLED_LINES = 200
_SPELLED_IDS = re.compile(r"\s*(\[[\d\s,]*\]|\d+([\s,]+\d+)+)\s*")


class Row(NamedTuple):
    origin: str  # The table and the line, for messages.
    speech: Any  # The name of a clip, its content or its token ids. It is not checked yet.
    prompt: tuple[str, ...]


class Flaw(NamedTuple):
    """A recording that cannot be used. It stops the job, or is skipped with `data.bad_records=skip`."""

    kind: str  # The manifest counts skipped recordings under this name.
    message: str


@dataclass(frozen=True)
class Table:
    file: File
    reading: Reading  # Its `field` holds the speech, and its `prompt_fields` hold the text, if there is any.
    # LJ Speech has a transcript and then a normalized one, which its imitators leave empty at times.
    takes_last_text: bool = False

    @property
    def prompt_names(self) -> tuple[str, ...]:
        return ("text",) if self.takes_last_text else self.reading.prompt_fields

    def names_clips(self) -> bool:
        """Whether its rows name audio files, and do not hold the speech themselves."""
        values = [value for value in first_values(self.file, replace(self.reading, prompt_fields=())) if value]
        return bool(values) and clip_name(values[0]) is not None

    def rows(self, span: Span, counts: Counter[str]) -> Iterator[Row | Flaw]:
        """`span` starts at the start of the file, or at a row group."""
        try:
            for number, record in FORMATS[self.file.format].read(span, self.reading, counts):
                origin = f"{self.file.place}, {FORMATS[self.file.format].numbered_by} {number}"
                if isinstance(record, BadRecord):
                    yield Flaw(record.kind, f"{origin}: {record.detail}")
                else:
                    yield self._row(origin, record)
        except UnreadableFile as error:
            raise UserError(f"{self.file.place}, line {error.line}: {error.problem}") from None

    def _row(self, origin: str, record: Fields) -> Row | Flaw:
        values = record.prompts
        if self.takes_last_text:
            values = (values[-1].strip() or values[0],)

        prompt = []
        for name, value in zip(self.prompt_names, values, strict=True):
            text = str(value) if type(value) is int else documents.as_text(value)  # A speaker is often a number.
            if isinstance(text, BadRecord):
                return Flaw(text.kind, f"{origin}: in the field {name!r}, {text.detail}")
            if not text.strip():
                clip = clip_name(record.value) or "this recording"
                advice = "data.transcripts=false trains on the speech alone"
                return Flaw("without text", f"{origin}: the field {name!r} of {clip} is empty ({advice})")
            prompt.append(text)
        return Row(origin, record.value, tuple(prompt))


def clip_name(value: Any) -> str | None:
    """The file that a field's value names, if it names one."""
    if isinstance(value, dict) and not value.get("bytes") and not value.get("array"):
        value = value.get("path")
    if type(value) is int:
        value = str(value)
    return value.strip() if isinstance(value, str) and not _SPELLED_IDS.fullmatch(value) else None


def inspect(file: File, reading: Reading, *, with_text: bool) -> Table | None:
    """The file as a table of recordings, or None if it has no field for speech."""
    candidates = SPEECH_FIELDS if reading.field == DEFAULT_FIELD else [reading.field]
    field = _first_present(candidates, file, reading)
    if field is None:
        return _as_lj_speech(file, reading, with_text)

    prompt_fields = reading.prompt_fields
    if with_text and not prompt_fields:
        text_field = _first_present(TEXT_FIELDS, file, reading)
        prompt_fields = (text_field,) if text_field else ()
    return Table(file, replace(reading, field=field, prompt_fields=prompt_fields))


def _as_lj_speech(file: File, reading: Reading, with_text: bool) -> Table | None:
    """Its lines are `NAME|text|normalized text`, without a header and without quoting."""
    if file.format not in TABLE_FORMATS or reading.field not in (DEFAULT_FIELD, "1") or reading.header:
        return None
    lines = split_lines(text_blocks(Span(file), reading))
    rows = [line.split("|") for line in itertools.islice(filter(str.strip, lines), _SAMPLED_LINES)]
    columns = len(rows[0]) if rows else 0
    if columns < 2:
        return None
    reading = replace(reading, field="1", header=False, delimiter="|", quoting=bool(reading.quoting))
    if reading.prompt_fields or not with_text:
        return Table(file, reading)
    if _third_column_is_a_label(rows):
        raise UserError(
            f"The third column of {file.place} repeats for different texts, so it is a speaker or the like, and not LJ "
            "Speech's normalized text. Name the columns of the prompt, as in data.prompt_field=2 or [3,2]."
        )
    return Table(file, replace(reading, prompt_fields=("2", "3")[: columns - 1]), takes_last_text=True)


def _third_column_is_a_label(rows: Sequence[Sequence[str]]) -> bool:
    filled = [row for row in rows if len(row) > 2 and row[2].strip()]
    texts = {row[1] for row in filled}
    labels = {row[2].strip() for row in filled}
    return 0 < 2 * len(labels) <= len(texts)


def _first_present(fields: Sequence[str], file: File, reading: Reading) -> str | None:
    if file.format in COLUMNAR_FORMATS:
        names = schema_of(file).names
        return next((field for field in fields if find_name(names, field.partition(".")[0])), None)
    reading = replace(reading, prompt_fields=())
    return next((field for field in fields if list(first_values(file, replace(reading, field=field)))), None)
