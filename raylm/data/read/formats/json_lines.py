"""JSON Lines: one JSON value on each line."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator

from raylm.data.read.byte_ranges import NEWLINE
from raylm.data.read.decoding import text_blocks
from raylm.data.read.fields import field_value
from raylm.data.read.inputs import Reading, Span
from raylm.data.read.records import BadRecord, Record, split_text

DECODER = json.JSONDecoder(strict=False)  # It accepts unescaped tabs and other control characters in strings.
TOO_DEEP = BadRecord("nested too deeply", "the JSON is nested deeper than the limit of some 900 levels")


def read(span: Span, reading: Reading, counts: Counter[str]) -> Iterator[Record]:
    # CRLF is not counted as a change, because the line ends between JSON values are not part of any document.
    blocks = text_blocks(span, reading.encoding, reading.skip_bad)
    return parse(blocks, reading.field)


def record_end(reading: Reading) -> re.Pattern[bytes]:
    return NEWLINE


def parse(blocks: Iterable[str], field: str) -> Iterator[Record]:
    for line, text in split_text(blocks, "\n"):
        text = text.lstrip("\ufeff")  # Files that were joined with `cat` keep their byte-order marks.
        if not text or text.isspace():
            continue
        try:
            value = field_value(DECODER.decode(text), field)
        except RecursionError:
            value = TOO_DEEP
        except json.JSONDecodeError as error:
            value = _invalid(f"{error.msg.removesuffix(' at')} at column {error.colno}")
        except ValueError as error:  # An integer has more digits than Python converts.
            value = _invalid(str(error))
        yield line, value


def _invalid(problem: str) -> BadRecord:
    return BadRecord("not valid JSON", f"this is not valid JSON ({problem})")
