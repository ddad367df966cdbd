"""What a format's reader yields or raises, and the splitting of text into records that most readers need."""

import io
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from raylm.data.examples import Example

# A record is held in memory whole. A text file that is one document has no limit if it may be read in pieces.
MAX_RECORD_CHARACTERS = 256 << 20
HEAD_CHARACTERS = 1 << 16  # The hash of this many characters from its start decides which split a document joins.


class Document(NamedTuple):
    """A document, or one piece of a document that is too long to hold at once."""

    content: str | np.ndarray | Example  # Text, token ids, or several fields. An example is never in pieces.
    head: str | np.ndarray | None = None  # For a piece, the first `HEAD_CHARACTERS` of its document. Otherwise None.
    ends: bool = True  # False for every piece but the last.


class Fields(NamedTuple):
    """The values of a record that is read as an example. They are not checked yet."""

    prompts: tuple[Any, ...]  # One for each name in `data.prompt_field`.
    value: Any  # That of `data.field`.


@dataclass(frozen=True)
class BadRecord:
    """The value of a record that cannot be read. It stops the job, or is skipped with `data.bad_records=skip`."""

    kind: str  # The manifest counts skipped records under this name.
    detail: str  # For the error message.
    content: Any  # What skipping the record loses.

    @property
    def size(self) -> int:
        """The bytes of `content`: a text in UTF-8, and any other value as JSON."""
        if isinstance(self.content, bytes | np.ndarray):
            return memoryview(self.content).nbytes  # type: ignore[arg-type]
        text = self.content
        if not isinstance(text, str):
            text = json.dumps(text, ensure_ascii=False, default=str)
        return len(text.encode(errors="replace"))  # An undecodable byte counts as one.


# A record is its line or row number, counted from 1, and its value. Lines count from the start of the span, and rows
# from the start of the file. The value is one that `data.field` leads to, a `BadRecord`, a `Document` for a piece,
# or `Fields` for an example.
Record = tuple[int, Any]

SKIPPED_BYTES = "bytes skipped by data.bad_records"  # A key of the counts.


class UnreadableFile(Exception):
    """The rest of the file cannot be split into records, so skipping a record would not help."""

    def __init__(self, line: int, problem: str) -> None:
        self.line = line
        self.problem = problem


def check_length(characters: int, line: int) -> None:
    """Refuse a record that starts on `line` once it has grown beyond the limit."""
    if characters > MAX_RECORD_CHARACTERS:
        raise UnreadableFile(
            line,
            f"a record is longer than the limit of {MAX_RECORD_CHARACTERS:,} characters. "
            "Split it into documents; for text files, set data.separator.",
        )


def split_text(blocks: Iterable[str], separator: str) -> Iterator[tuple[int, str]]:
    """`str.split` for text that comes in blocks. Each part comes with the line on which it starts."""
    line = 1
    unfinished: list[str] = []  # The start of a part that began in earlier blocks.
    unfinished_length = 0
    held_back = ""
    for block in blocks:
        *finished, rest = (held_back + block).split(separator)
        for text in finished:
            if unfinished:
                text = "".join([*unfinished, text])
                unfinished = []
                unfinished_length = 0
            yield line, text
            line += 1 if separator == "\n" else text.count("\n") + separator.count("\n")

        # The last few characters may be the start of a separator, so they are searched again with the next block.
        safe_length = max(0, len(rest) - len(separator) + 1)
        held_back = rest[safe_length:]
        unfinished.append(rest[:safe_length])
        unfinished_length += safe_length
        check_length(unfinished_length, line)

    last = "".join([*unfinished, held_back])
    if last:
        yield line, last


def split_lines(blocks: Iterable[str]) -> Iterator[str]:
    """The lines of text that comes in blocks, each with its line end, which is LF or CR."""
    lines_before = 0
    unfinished: list[str] = []
    for block in blocks:
        lines = io.StringIO(block, newline="").readlines()
        rest = lines.pop() if lines and not lines[-1].endswith(("\n", "\r")) else ""
        if lines:
            lines[0] = "".join([*unfinished, lines[0]])
            unfinished = []
        yield from lines
        lines_before += len(lines)
        unfinished.append(rest)
        check_length(sum(map(len, unfinished)), lines_before + 1)
    if any(unfinished):
        yield "".join(unfinished)
