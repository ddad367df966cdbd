"""A run's JSON Lines files, metrics.jsonl and samples.jsonl. A step has one record at most, even after a resume."""

import json
import math
import time
from contextlib import suppress
from typing import Any

from raylm.storage import Place

UPLOAD_SECONDS = 30.0  # The least time between two uploads of a log to an object store.


def read_records(file: Place) -> list[dict[str, Any]]:
    """The file's records, or none if it does not exist. A line that a crash cut short is left out."""
    try:
        lines = file.read().splitlines()
    except FileNotFoundError:
        return []
    records = []
    for line in lines:
        with suppress(ValueError):
            records.append(json.loads(line))
    return records


def _encode_line(record: dict[str, Any]) -> bytes:
    # JSON has no NaN or infinity, so such values are left out.
    finite = {key: value for key, value in record.items() if not isinstance(value, float) or math.isfinite(value)}
    return json.dumps(finite, ensure_ascii=False).encode() + b"\n"


class MetricsLog:
    """Appends records to a file. An object store cannot append, so there the whole file is uploaded now and then."""

    def __init__(self, file: Place, up_to_step: int | None) -> None:
        """Keep the records up to the step of the restored checkpoint, or none without one.

        Later steps are about to be trained and logged again.
        """
        self.file = file
        self._content = bytearray()
        if up_to_step is not None:
            for record in read_records(file):
                if record["step"] <= up_to_step:
                    self._content += _encode_line(record)
        self._rewrite()

    def add(self, record: dict[str, Any]) -> None:
        line = _encode_line(record)
        if self.file.is_local:
            self.file.append(line)
            return
        self._content += line
        if time.monotonic() - self._last_write_time > UPLOAD_SECONDS:
            self._rewrite()

    def flush(self) -> None:
        if not self.file.is_local:
            self._rewrite()

    def _rewrite(self) -> None:
        self.file.write(bytes(self._content))
        self._last_write_time = time.monotonic()
