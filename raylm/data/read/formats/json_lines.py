"""JSON Lines: one JSON value on each line."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator

from raylm.data.read.byte_ranges import NEWLINE
from raylm.data.read.decoding import text_blocks
from raylm.data.read.fields import field_values, too_deep
from raylm.data.read.inputs import Reading, Span
from raylm.data.read.records import BadRecord, Record, split_text

DECODER = json.JSONDecoder(strict=False)  # It accepts unescaped tabs and other control characters in strings.


def read(span: Span, reading: Reading, counts: Counter[str]) -> Iterator[Record]:
    # No change of line ends is counted, because those between JSON values are not part of any document.
    return parse(text_blocks(span, reading, cr_ends_lines=True), reading)


def record_end(reading: Reading) -> re.Pattern[bytes]:
    return NEWLINE


def parse(blocks: Iterable[str], reading: Reading) -> Iterator[Record]:
    for line, text in split_text(blocks, "\n"):
        text = text.lstrip("\ufeff")  # Files that were joined with `cat` keep their byte-order marks.
        if not text or text.isspace():
            continue
        try:
            values = field_values(DECODER.decode(text), reading)
        except RecursionError:
            values = [too_deep(text)]
        except json.JSONDecodeError as error:
            values = [_invalid(f"{error.msg.removesuffix(' at')} at column {error.colno}", text)]
        except ValueError as error:  # An integer has more digits than Python converts.
            values = [_invalid(str(error), text)]
        for value in values:
            yield line, value


def _invalid(problem: str, text: str) -> BadRecord:
    detail = f"this is not valid JSON ({problem})"
    if text.strip() in ("[", "{"):
        detail += ". If the file's values take several lines each, set data.format=json"
    return BadRecord("not valid JSON", detail, text)
