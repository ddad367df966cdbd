"""The end of a metrics log. A long log takes seconds to parse, and `raylm status` needs only a few of its records."""

import json
import os
from typing import Any

from raylm.storage import Place

# The end is read in these sizes, until it holds an evaluation. The first is about a hundred records.
TAIL_BYTES = (64 * 2**10, 2**20)

Record = dict[str, Any]


class LogTail:
    """Its first and last lines may be incomplete, and are then passed over."""

    def __init__(self, log: Place) -> None:
        self._text = b""
        try:
            file = log.open()
        except FileNotFoundError:
            return
        with file:
            size = file.seek(0, os.SEEK_END)
            for count in TAIL_BYTES:
                file.seek(max(0, size - count))
                self._text = file.read(count)
                if count >= size or self.last_with("val/loss"):
                    break

    def last_with(self, key: str) -> Record:
        """Return the last record that has this key, or an empty one."""
        position = len(self._text)
        while (position := self._text.rfind(f'"{key}"'.encode(), 0, position)) >= 0:
            record = self._record_at(position)
            if key in record:
                return record
        return {}

    def first_with(self, key: str) -> Record:
        """Return the first record that has this key, or an empty one."""
        position = -1
        while (position := self._text.find(f'"{key}"'.encode(), position + 1)) >= 0:
            record = self._record_at(position)
            if key in record:
                return record
        return {}

    def _record_at(self, position: int) -> Record:
        start = self._text.rfind(b"\n", 0, position) + 1
        end = self._text.find(b"\n", position)
        try:
            record = json.loads(self._text[start : end if end >= 0 else None])
        except ValueError:
            return {}
        return record if isinstance(record, dict) else {}
