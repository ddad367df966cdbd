"""The ways to ask a run or a sweep to stop: Ctrl-C, SIGTERM, SIGHUP and `raylm stop`.

They all set one event. The training loop reads it after each step, saves a checkpoint and returns.
"""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from types import FrameType

from raylm.drivers.lost_terminal import ignoring_lost_output, write_unbuffered
from raylm.errors import RaylmError
from raylm.storage import Place, outages
from raylm.storage.lock import Fence, locked

STOP = "stop"  # The file that `raylm stop` creates in the folder.
LOCAL_POLL_SECONDS = 0.1
REMOTE_POLL_SECONDS = 2.0  # Each poll of an object store is a request.
_STDERR = 2


@contextmanager
def locked_until_stopped(
    folder: Place, stop: threading.Event, lock: Callable[[Place], AbstractContextManager[Fence]] = locked
) -> Iterator[Fence]:
    """Hold the folder's lock, and set `stop` at the first request. A Ctrl-C after that raises `KeyboardInterrupt`."""
    file = folder / STOP
    # `raylm stop` writes the file as soon as it sees the lock, so only an older file was meant for an earlier process.
    written_before = file.info().mtime_ns
    with lock(folder) as fence:
        if written_before is not None and file.info().mtime_ns == written_before:
            file.remove()
        with _watching_stop_file(file, stop), _handling_signals(stop):
            yield fence


@contextmanager
def _watching_stop_file(file: Place, stop: threading.Event) -> Iterator[None]:
    poll_seconds = LOCAL_POLL_SECONDS if file.is_local else REMOTE_POLL_SECONDS
    closed = threading.Event()

    def look() -> None:
        with outages.without_waiting(), suppress(RaylmError):  # A store that is out is polled again.
            if file.exists():
                stop.set()

    def watch() -> None:
        while not closed.wait(poll_seconds):
            look()

    look()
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
        with suppress(OSError):
            write_unbuffered(_STDERR, b"\nStopping after a checkpoint. Press Ctrl-C again to end at once.\n")

    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup starts a program with this signal ignored.
        numbers.append(signal.SIGHUP)
    previous_handlers = {number: signal.signal(number, on_signal) for number in numbers}
    try:
        with ignoring_lost_output():
            yield
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
