"""Locks that let one process at a time write to a folder, and that a dead process does not keep.

A local folder uses a file lock, which the kernel releases when its holder dies. An object store has no locks, so there
the holder takes a lease: it writes a file and keeps renewing the time in it. A lease that is not renewed expires.
"""

import os
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import Any

import filelock
import psutil

from raylm.errors import StorageError, UserError
from raylm.storage.place import Place
from raylm.terminal import say

LOCK = ".lock"  # The name of the lock or lease file in the folder.
RENEWAL_SECONDS = 10.0  # How often the holder renews its lease.
LEASE_SECONDS = 45.0  # How long a lease lasts. It spans several renewals, so that a few may fail.
RACE_SECONDS = 0.3  # How long a new holder waits to see whether another process overwrites its lease.
RETRY_SECONDS = 0.5  # How often `locked_in_turn` tries again.

Lease = dict[str, Any]  # The content of a lease file: "token", "host", "pid" and "renewed".


class Busy(UserError):
    """Another process holds the folder's lock."""

    def __init__(self, folder: Place) -> None:
        super().__init__(
            f"Another process is working in {folder}. Wait for it, end it with `raylm stop {folder}`, "
            "or choose another run.dir."
        )


def locked(folder: Place) -> AbstractContextManager[None]:
    """Hold the folder's lock during a `with` block. Raise `Busy` if another process holds it."""
    return _hold_file_lock(folder) if folder.is_local else _hold_lease(folder)


@contextmanager
def locked_in_turn(folder: Place) -> Iterator[None]:
    """Like `locked`, but wait for the lock instead of raising `Busy`."""
    has_announced = False
    with ExitStack() as stack:
        while True:
            try:
                stack.enter_context(locked(folder))
                break
            except Busy:
                if not has_announced:
                    say(f"Waiting for another process that is working in {folder}.")
                    has_announced = True
                time.sleep(RETRY_SECONDS)
        yield


def is_locked(folder: Place) -> bool:
    """Return whether a live process holds the folder's lock."""
    if not folder.is_local:
        return _is_alive(_read_lease(folder / LOCK))
    try:
        with locked(folder):
            return False
    except Busy:
        return True


@contextmanager
def _hold_file_lock(folder: Place) -> Iterator[None]:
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
def _hold_lease(folder: Place) -> Iterator[None]:
    file = folder / LOCK
    _wait_until_expired(file)

    holder = {"token": uuid.uuid4().hex, "host": socket.gethostname(), "pid": os.getpid()}
    released = threading.Event()

    def write_lease() -> None:
        file.write_json(holder | {"renewed": time.time()})

    def renew_until_released() -> None:
        while not released.wait(RENEWAL_SECONDS):
            with suppress(StorageError):
                write_lease()

    # If two processes find the lease free at the same time, the one that writes last gets it.
    write_lease()
    time.sleep(RACE_SECONDS)
    stored = _read_lease(file) or {}
    if stored.get("token") != holder["token"]:
        raise Busy(folder)

    renewer = threading.Thread(target=renew_until_released, daemon=True)
    renewer.start()
    try:
        yield
    finally:
        released.set()
        renewer.join()
        with suppress(StorageError):
            file.remove()


def _wait_until_expired(file: Place) -> None:
    """Return once the lease is free, or raise `Busy` if its holder turns out to be alive."""
    lease = _read_lease(file)
    if not lease or not _is_alive(lease):
        return
    if lease["host"] == socket.gethostname():
        raise Busy(file.parent)

    # A process on another machine cannot be inspected, so wait until it either renews its lease or lets it expire.
    say(f"{lease['host']} held {file.parent} a moment ago. Waiting to see whether it still does.")
    while True:
        current = _read_lease(file)
        if not _is_alive(current):
            return
        if current != lease:
            raise Busy(file.parent)
        time.sleep(RENEWAL_SECONDS / 10)


def _read_lease(file: Place) -> Lease | None:
    try:
        return file.read_json()
    except FileNotFoundError:
        return None


def _is_alive(lease: Lease | None) -> bool:
    """Return whether the lease has not expired and, as far as this machine can tell, its holder is running."""
    if not lease or time.time() - lease["renewed"] > LEASE_SECONDS:
        return False
    if lease["host"] == socket.gethostname():
        return psutil.pid_exists(lease["pid"])
    return True
