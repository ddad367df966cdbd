"""A JSON Lines file with one record for each step, also after a resume."""

import json
import math
import time
from contextlib import suppress
from typing import Any

from raylm.storage import Place

UPLOAD_SECONDS = 30.0


def read_records(file: Place) -> list[dict[str, Any]]:
    """All whole records. A crash may have torn the last."""
    records = []
    with suppress(FileNotFoundError):
        for line in file.read().splitlines():
            with suppress(ValueError):
                records.append(json.loads(line))
    return records


def _line(record: dict[str, Any]) -> bytes:
    finite = {key: value for key, value in record.items() if not isinstance(value, float) or math.isfinite(value)}
    return json.dumps(finite, ensure_ascii=False).encode() + b"\n"


class MetricsLog:
    def __init__(self, file: Place, up_to_step: int | None) -> None:
        """Later steps than the checkpoint's are about to be trained again, so their records go."""
        self.file = file
        earlier = [] if up_to_step is None else read_records(file)
        self._content = bytearray().join(_line(record) for record in earlier if record["step"] <= up_to_step)
        self._upload()

    def add(self, record: dict[str, Any]) -> None:
        if self.file.is_local:
            self.file.append(_line(record))
            return
        self._content += _line(record)
        if time.monotonic() - self._uploaded > UPLOAD_SECONDS:
            self._upload()

    def flush(self) -> None:
        if not self.file.is_local:
            self._upload()

    def _upload(self) -> None:
        """An object store cannot append, so there the file is written whole."""
        self.file.write(bytes(self._content))
        self._uploaded = time.monotonic()
