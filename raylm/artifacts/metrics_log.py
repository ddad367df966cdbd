"""A run's JSON Lines files, metrics.jsonl and samples.jsonl. A step has one record at most, even after a resume."""

import json
import math
import threading
import time
from contextlib import suppress
from typing import Any

from raylm.errors import StorageError, UserError
from raylm.storage import Place, outages
from raylm.storage.lock import Fence, LeaseLost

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


def finite_only(record: dict[str, Any]) -> dict[str, Any]:
    """JSON has no NaN or infinity, so such values are left out."""
    return {key: value for key, value in record.items() if not isinstance(value, float) or math.isfinite(value)}


def _encode_line(record: dict[str, Any]) -> bytes:
    return json.dumps(finite_only(record), ensure_ascii=False).encode() + b"\n"


class MetricsLog:
    """Appends records to a file.

    An object store cannot append, so there a thread uploads the whole file now and then. Training never waits for that
    upload, and goes on if it fails.
    """

    def __init__(self, file: Place, up_to_step: int | None, fence: Fence | None = None) -> None:
        """Keep the records up to the step of the restored checkpoint, or none without one.

        Later steps are about to be trained and logged again.
        """
        self.file = file
        self.fence = fence or Fence(file.parent)
        self._lines: list[bytes] = []
        if up_to_step is not None:
            self._lines = [_encode_line(record) for record in read_records(file) if record["step"] <= up_to_step]
        self._uploading = threading.Lock()
        self._lease_lost: LeaseLost | None = None
        self._rewrite()
        self._last_upload_time = time.monotonic()

    def add(self, record: dict[str, Any]) -> None:
        line = _encode_line(record)
        if self.file.is_local:
            self.file.append(line)
            return
        if self._lease_lost:
            raise self._lease_lost
        self._lines.append(line)
        if time.monotonic() - self._last_upload_time > UPLOAD_SECONDS and not self._uploading.locked():
            self._last_upload_time = time.monotonic()
            threading.Thread(target=self._upload_once, daemon=True).start()

    def flush(self) -> None:
        """Upload all records, waiting out an outage."""
        if not self.file.is_local:
            self._rewrite()

    def _upload_once(self) -> None:
        try:
            with outages.without_waiting(), suppress(StorageError, UserError):  # The next upload has these records too.
                self._rewrite()
        except LeaseLost as error:
            self._lease_lost = error

    def _rewrite(self) -> None:
        with self._uploading, self.fence.guarding():
            self.file.write(b"".join(self._lines[:]))
