"""The ways in which a run is asked to stop: Ctrl-C, SIGTERM and `raylm stop`."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from raylm.errors import RaylmError
from raylm.storage import Place

STOP = "stop"


@contextmanager
def stop_requests(folder: Place) -> Iterator[threading.Event]:
    """An event that is set by the first signal, or by a file `stop` in the folder. A second Ctrl-C interrupts."""
    asked, over = threading.Event(), threading.Event()
    file = folder / STOP

    def on_signal(number: int, frame: Any) -> None:
        if asked.is_set() and number == signal.SIGINT:
            raise KeyboardInterrupt
        asked.set()
        with suppress(OSError):  # Not through the console, whose lock the interrupted code may hold.
            os.write(2, b"\nStopping after a checkpoint. Press Ctrl-C again to end at once.\n")

    def watch() -> None:
        while not over.wait(0.1 if folder.is_local else 2.0):
            with suppress(RaylmError):
                if file.exists():
                    asked.set()

    file.remove()
    threading.Thread(target=watch, daemon=True).start()
    signals = [signal.SIGINT, signal.SIGTERM] if threading.current_thread() is threading.main_thread() else []
    before = {number: signal.signal(number, on_signal) for number in signals}
    try:
        yield asked
    finally:
        over.set()
        for number, handler in before.items():
            signal.signal(number, handler)
        with suppress(RaylmError):
            file.remove()
