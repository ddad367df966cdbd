"""A .json file: an array of records, or records one after another. The file need not fit in memory.

Python's `json` parses each record. A streaming parser such as ijson cannot take its place: ijson refuses the NaN that
`json.dump` writes and unescaped tabs in strings, silently turns half a surrogate pair into "?", and gives no line
numbers.
"""

import itertools
import json
import re
from collections import Counter
from collections.abc import Iterator

from raylm.data.read.decoding import text_blocks
from raylm.data.read.fields import field_values, too_deep
from raylm.data.read.formats import json_lines
from raylm.data.read.inputs import Reading, Span
from raylm.data.read.records import Record, UnreadableFile, check_length

# A whole object on the first line, and another after it. C4, for one, gives its JSON Lines files the ending .json.
JSON_LINES_START = re.compile(r'\s*\{\s*"[^\n]*\}[ \t]*\n\s*\{')
NOT_SPACE = re.compile(r"[^\s\ufeff]")  # Files that were joined with `cat` keep their byte-order marks.

# An error this near the end of the buffer may only mean that a token such as "-Infinity" or "\ud83d\ude42" is cut off.
MAX_TOKEN_CHARACTERS = 16


def read(span: Span, reading: Reading, counts: Counter[str]) -> Iterator[Record]:
    blocks = text_blocks(span, reading, cr_ends_lines=True)
    first_block = next(blocks)
    blocks = itertools.chain([first_block], blocks)
    if JSON_LINES_START.match(first_block):
        yield from json_lines.parse(blocks, reading)  # Read like this, a broken line can be skipped.
        return
    for line, record in _values(_TextBuffer(blocks)):
        for value in field_values(record, reading):
            yield line, value


class _TextBuffer:
    """The part of a file's text that has been read, and the position and line up to which it has been parsed."""

    def __init__(self, blocks: Iterator[str]) -> None:
        self.blocks = blocks
        self.text = ""
        self.position = 0
        self.line = 1

    def line_at(self, position: int) -> int:
        return self.line + self.text.count("\n", self.position, position)

    def advance_to(self, position: int) -> None:
        self.line = self.line_at(position)
        self.position = position

    def read_more(self) -> bool:
        """Drop the parsed text and read on. Return False at the end of the file."""
        unparsed = self.text[self.position :]
        check_length(len(unparsed), self.line)
        parts = [unparsed]
        added = 0
        for block in self.blocks:
            parts.append(block)
            added += len(block)
            if added > len(unparsed):  # The text at least doubles, so a long record is parsed only a few times.
                break
        self.text = "".join(parts)
        self.position = 0
        return added > 0

    def peek(self) -> str:
        """Skip white space and return the next character, or "" at the end of the file."""
        while True:
            match = NOT_SPACE.search(self.text, self.position)
            if match:
                self.advance_to(match.start())
                return match.group()
            self.advance_to(len(self.text))
            if not self.read_more():
                return ""

    def consume(self, character: str) -> bool:
        """Step over `character` if it comes next, and say whether it did."""
        if self.peek() != character:
            return False
        self.position += 1
        return True


def _values(buffer: _TextBuffer) -> Iterator[Record]:
    """The members of each top-level array, and each other top-level value."""
    while buffer.peek():
        if not buffer.consume("["):
            yield _next_value(buffer)
            continue
        while not buffer.consume("]"):
            yield _next_value(buffer)
            if not buffer.consume(",") and buffer.peek() != "]":
                raise UnreadableFile(buffer.line, "the JSON array lacks a comma or its closing bracket. Mend the file.")


def _next_value(buffer: _TextBuffer) -> Record:
    """Parse the value at the buffer's position, reading more text until it is complete."""
    line = buffer.line
    while True:
        try:
            value, end = json_lines.DECODER.raw_decode(buffer.text, buffer.position)
        except RecursionError:
            raise UnreadableFile(line, f"{too_deep('').detail}. Mend the file.") from None
        except json.JSONDecodeError as error:
            error_line = buffer.line_at(error.pos)
            is_near_end = error.pos > len(buffer.text) - MAX_TOKEN_CHARACTERS
            may_be_cut_off = is_near_end or error.msg.startswith("Unterminated string")
            if not may_be_cut_off or not buffer.read_more():
                raise UnreadableFile(error_line, f"this is not valid JSON ({error.msg}). Mend the file.") from None
        except ValueError as error:  # An integer has more digits than Python converts.
            raise UnreadableFile(line, f"this is not valid JSON ({error}). Mend the file.") from None
        else:
            buffer.advance_to(end)
            return line, value
