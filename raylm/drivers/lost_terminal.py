"""Lets a run go on, or save and stop, after its terminal has closed or the reader of its output has died.

Each write to such an output fails, and the first can come before the SIGHUP. A job that was disowned gets no signal.
"""

import errno
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import Any, TextIO


@contextmanager
def ignoring_lost_output() -> Iterator[None]:
    """A block in which standard output and standard error are discarded once nothing reads them."""
    stdout: Any = _DiscardedIfLost(sys.stdout)
    stderr: Any = _DiscardedIfLost(sys.stderr)
    try:
        with redirect_stdout(stdout), redirect_stderr(stderr):
            yield
    finally:
        for stream in (stdout, stderr):  # The command's last messages must not fail either.
            with suppress(OSError, AttributeError, ValueError):  # It need not be a real file.
                write_unbuffered(stream.fileno(), b"")


def write_unbuffered(descriptor: int, content: bytes) -> None:
    """Write without taking any lock, which makes this safe in a signal handler."""
    with _discarding_if_lost(descriptor):
        os.write(descriptor, content)


@contextmanager
def _discarding_if_lost(output: int | TextIO) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.EIO, errno.EPIPE):
            raise
        with open(os.devnull, "wb") as null:
            os.dup2(null.fileno(), output if isinstance(output, int) else output.fileno())


class _DiscardedIfLost:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        with _discarding_if_lost(self._stream):
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with _discarding_if_lost(self._stream):
            self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)
