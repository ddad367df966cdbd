"""The ways to ask a run or a sweep to stop: Ctrl-C, SIGTERM and `raylm stop`.

All three set one event. The training loop reads it after each step, saves a checkpoint and returns.
"""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FrameType

from raylm.errors import RaylmError
from raylm.storage import Place, outages

STOP = "stop"  # The file that `raylm stop` creates in the folder.
LOCAL_POLL_SECONDS = 0.1
REMOTE_POLL_SECONDS = 2.0  # Each poll of an object store is a request.
_STDERR = 2


@contextmanager
def stop_requests(folder: Place) -> Iterator[threading.Event]:
    """Yield an event that the first signal or a stop file sets. A Ctrl-C after that raises `KeyboardInterrupt`."""
    stop = threading.Event()
    with _watching_stop_file(folder / STOP, stop), _handling_signals(stop):
        yield stop


@contextmanager
def _watching_stop_file(file: Place, stop: threading.Event) -> Iterator[None]:
    poll_seconds = LOCAL_POLL_SECONDS if file.is_local else REMOTE_POLL_SECONDS
    closed = threading.Event()

    def watch() -> None:
        while not closed.wait(poll_seconds):
            with outages.without_waiting(), suppress(RaylmError):  # A store that is out is polled again.
                if file.exists():
                    stop.set()

    file.remove()  # A file that is already there was meant for an earlier process.
    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        closed.set()
        with outages.without_waiting(), suppress(RaylmError):
            file.remove()


@contextmanager
def _handling_signals(stop: threading.Event) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield  # Python lets only the main thread install signal handlers.
        return

    def on_signal(number: int, frame: FrameType | None) -> None:
        if stop.is_set() and number == signal.SIGINT:
            raise KeyboardInterrupt
        stop.set()
        # This bypasses the console, because the interrupted code may hold the console's lock.
        with suppress(OSError):
            os.write(_STDERR, b"\nStopping after a checkpoint. Press Ctrl-C again to end at once.\n")

    previous_handlers = {number: signal.signal(number, on_signal) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
