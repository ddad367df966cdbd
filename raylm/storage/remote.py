"""What `Place` needs from a remote store, and a buffered file on top of that."""

from __future__ import annotations

import io
from collections.abc import Callable
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, BinaryIO, Protocol

if TYPE_CHECKING:
    from pyarrow import fs

# Each request has a latency, so reading ahead doubles for as long as a file is read from front to back.
MIN_READ_AHEAD = 1 << 20
MAX_READ_AHEAD = 16 << 20

# A store calls this before each attempt to write or delete. A lease's holder makes it raise once the lease is lost.
before_change: ContextVar[Callable[[], None]] = ContextVar("before_change", default=lambda: None)

ReadRange = Callable[[int, int], bytes]  # From an offset and a length to the bytes there.


class RemoteStore(Protocol):
    """Its methods wait out outages. They raise `FileNotFoundError` for a missing file, and else some `OSError`."""

    name: str

    def info(self, path: str) -> fs.FileInfo: ...
    def listing(self, path: str, recursive: bool) -> list[fs.FileInfo]: ...
    def open(self, path: str) -> RemoteFile: ...
    def upload(self, path: str, open_source: Callable[[], BinaryIO]) -> str: ...
    def remove(self, path: str) -> None: ...


class RemoteFile(io.RawIOBase):
    """A read-only file that turns many small reads into a few requests."""

    def __init__(self, size: int, read_range: ReadRange, on_close: Callable[[], None] = lambda: None) -> None:
        self.size = size
        self.read_range = read_range
        self._on_close = on_close
        self._position = 0
        self._buffer = memoryview(b"")
        self._buffer_start = 0
        self._read_ahead = 0

    def close(self) -> None:
        self._on_close()
        super().close()

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self.size}
        self._position = max(0, origins[whence] + offset)
        return self._position

    def readall(self) -> bytes:
        remaining = self.size - self._position
        content = self.read_range(self._position, remaining) if remaining > 0 else b""
        self._position += len(content)
        return content

    def readinto(self, target: Any) -> int:
        if self._position >= self.size:
            return 0
        if not 0 <= self._position - self._buffer_start < len(self._buffer):
            self._fill(wanted=len(target))
        start = self._position - self._buffer_start
        part = self._buffer[start : start + len(target)]
        target[: len(part)] = part
        self._position += len(part)
        return len(part)

    def _fill(self, wanted: int) -> None:
        # A short jump forward, as over a Parquet file's other columns, still counts as reading on.
        gap = self._position - (self._buffer_start + len(self._buffer))
        is_reading_on = 0 <= gap < self._read_ahead
        self._read_ahead = min(2 * self._read_ahead, MAX_READ_AHEAD) if is_reading_on else MIN_READ_AHEAD

        length = min(max(wanted, self._read_ahead), self.size - self._position)
        self._buffer = memoryview(self.read_range(self._position, length))
        self._buffer_start = self._position
