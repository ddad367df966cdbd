"""One writer to a folder at a time, without a dead writer blocking the next."""

import os
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any

import filelock
import psutil

from raylm.errors import StorageError, UserError
from raylm.storage import Place
from raylm.terminal import say

LOCK = ".lock"
RENEWAL_SECONDS = 10.0
LEASE_SECONDS = 45.0


class Busy(UserError):
    def __init__(self, folder: Place) -> None:
        super().__init__(
            f"Another process is working in {folder}. Wait for it, end it with `raylm stop {folder}`, "
            "or choose another run.dir."
        )


def locked(folder: Place) -> AbstractContextManager[None]:
    """Hold the folder for the length of the block, or raise `Busy`."""
    return _file_lock(folder) if folder.is_local else _lease(folder)


@contextmanager
def locked_in_turn(folder: Place) -> Iterator[None]:
    """Hold the folder, after whoever holds it now."""
    told = False
    while True:
        lock = locked(folder)
        try:
            lock.__enter__()
            break
        except Busy:
            if not told:
                say(f"Waiting for another process that is working in {folder}.")
            told = True
            time.sleep(0.5)
    try:
        yield
    finally:
        lock.__exit__(None, None, None)


def is_locked(folder: Place) -> bool:
    if not folder.is_local:
        return _is_alive(_read(folder / LOCK))
    try:
        with locked(folder):
            return False
    except Busy:
        return True


@contextmanager
def _file_lock(folder: Place) -> Iterator[None]:
    """The kernel releases this lock when its holder dies."""
    folder.make_folder()
    try:
        lock = filelock.FileLock((folder / LOCK).path, thread_local=False).acquire(blocking=False)
    except filelock.Timeout:
        raise Busy(folder) from None
    except OSError as error:
        raise UserError(f"Cannot write to {folder}: {error.strerror}. Choose another folder.") from None
    with lock:
        yield


@contextmanager
def _lease(folder: Place) -> Iterator[None]:
    """An object store has no locks, so the holder keeps rewriting a file, and silence means death."""
    file = folder / LOCK
    _outlast(file)
    holder = {"token": uuid.uuid4().hex, "host": socket.gethostname(), "pid": os.getpid()}
    file.write_json(holder | {"renewed": time.time()})
    time.sleep(0.3)  # Of two that began together, the later write wins.
    if (_read(file) or {}).get("token") != holder["token"]:
        raise Busy(folder)
    released = threading.Event()

    def renew() -> None:
        while not released.wait(RENEWAL_SECONDS):
            with suppress(StorageError):
                file.write_json(holder | {"renewed": time.time()})

    renewer = threading.Thread(target=renew, daemon=True)
    renewer.start()
    try:
        yield
    finally:
        released.set()
        renewer.join()
        with suppress(StorageError):
            file.remove()


def _outlast(file: Place) -> None:
    """Return once the lease is free. Only time tells whether a holder on another machine still lives."""
    first = _read(file)
    if not first or not _is_alive(first):
        return
    if first["host"] != socket.gethostname():
        say(f"{first['host']} held {file.parent} a moment ago. Waiting to see whether it still does.")
        while (now := _read(file)) == first and _is_alive(now):
            time.sleep(RENEWAL_SECONDS / 10)
        if not _is_alive(now):
            return
    raise Busy(file.parent)


def _read(file: Place) -> dict[str, Any] | None:
    with suppress(FileNotFoundError):
        return file.read_json()
    return None


def _is_alive(holder: dict[str, Any] | None) -> bool:
    if not holder or time.time() - holder["renewed"] > LEASE_SECONDS:
        return False
    return holder["host"] != socket.gethostname() or psutil.pid_exists(holder["pid"])
