"""Locks that let one process at a time write to a folder, and that a dead process does not keep.

A local folder uses a file lock, which the kernel releases when its holder dies. An object store has no locks, so there
the holder takes a lease: it writes a file with a token of its own, and keeps rewriting it. No two clocks are compared.
A lease has expired once an observer has seen it unchanged for long enough.

A holder that was cut off for that long may still be running. So the lease is fenced: the holder reads the file before
each renewal, and whoever writes to the folder on its behalf first checks its `Fence`.
"""

import fcntl
import json
import os
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import filelock
import psutil

from raylm.errors import RaylmError, StorageError, UserError
from raylm.storage import outages, remote
from raylm.storage.place import Place, to_json
from raylm.terminal import say

LOCK = ".lock"  # The name of the lock or lease file in the folder.
RENEWAL_SECONDS = 10.0  # How often the holder renews its lease.
LEASE_SECONDS = 45.0  # How long a lease lasts. It spans several renewals, so that a few may fail.
RACE_SECONDS = 0.3  # How long a new holder waits to see whether another process overwrites its lease.
LEASE_BYTES = 512
START_TIME_TOLERANCE = 2.0  # A process's start time follows from the boot time, which is known only roughly.
PROBE_SECONDS = 0.25  # `is_locked` holds a file lock for an instant. Whoever wants that lock waits this long for it.
RETRY_SECONDS = 0.5  # How often `locked_in_turn` tries again.

Lease = dict[str, Any]  # The content of a lease file: "token", "host", "pid", "started" and "renewed".


class LeaseLost(RaylmError):
    """Another process has taken over the folder."""

    def __init__(self, folder: Place) -> None:
        super().__init__(folder)  # Unpickling passes these arguments to `__init__` again, so they cannot be a message.

    def __str__(self) -> str:
        (folder,) = self.args
        return f"Another process took over {folder} while this one could not renew its lease. This one has stopped."


@dataclass(frozen=True)
class Fence:
    """Proof of holding a folder's lock, which can be sent to workers. A file lock cannot be lost, and has no token."""

    folder: Place
    token: str | None = None

    def check(self) -> None:
        """Raise `LeaseLost` unless the lock is still held."""
        if self.token is not None and (_read_lease(self.folder / LOCK) or {}).get("token") != self.token:
            raise LeaseLost(self.folder)

    @contextmanager
    def guarding(self) -> Iterator[None]:
        """A block in which this thread checks the fence before every attempt to change an object store."""
        token = remote.before_change.set(self.check)
        try:
            yield
        finally:
            remote.before_change.reset(token)


class Busy(UserError):
    """Another process holds the folder's lock."""

    def __init__(self, folder: Place) -> None:
        super().__init__(folder)

    def __str__(self) -> str:
        (folder,) = self.args
        return (
            f"Another process is working in {folder}. Wait for it, end it with `raylm stop {folder}`, "
            "or choose another run.dir."
        )


def locked(folder: Place) -> AbstractContextManager[Fence]:
    """Hold the folder's lock during a `with` block. Raise `Busy` if another process holds it."""
    return _hold_file_lock(folder) if folder.is_local else _hold_lease(folder)


@contextmanager
def locked_in_turn(folder: Place) -> Iterator[Fence]:
    """Like `locked`, but wait for the lock instead of raising `Busy`."""
    has_announced = False
    with ExitStack() as stack:
        while True:
            try:
                fence = stack.enter_context(locked(folder))
                break
            except Busy:
                if not has_announced:
                    say(f"Waiting for another process that is working in {folder}.")
                    has_announced = True
                time.sleep(RETRY_SECONDS)
        yield fence


def is_locked(folder: Place, *, wait: bool = True) -> bool:
    """Return whether a live process holds the folder's lock. This writes nothing.

    A lease may look expired only because the clocks differ, or because the store was out. With `wait`, such a lease is
    watched until that is known.
    """
    if folder.is_local:
        return _is_file_locked(folder / LOCK)
    lease = _read_lease(folder / LOCK)
    if lease is None or _holder_died_here(lease):
        return False
    # A wrong yes does no harm here, so a lease that looks fresh by this machine's clock is believed.
    return _looks_fresh(lease) or (wait and _is_renewed(folder / LOCK, lease))


def _is_file_locked(file: Place) -> bool:
    """filelock's lock is exclusive and needs write access. A shared one lets anyone ask, and many at the same time."""
    try:
        handle = file.open()
    except FileNotFoundError:
        return False
    with handle:
        try:
            fcntl.flock(handle, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError:  # Either it is held, or the filesystem has no flock, and then the file itself is the lock.
            return True
    return False


@contextmanager
def _hold_file_lock(folder: Place) -> Iterator[Fence]:
    folder.make_folder()
    try:
        lock = filelock.FileLock((folder / LOCK).path, thread_local=False).acquire(timeout=PROBE_SECONDS)
    except filelock.Timeout:
        raise Busy(folder) from None
    except OSError as error:
        raise UserError(f"Cannot write to {folder}: {error.strerror}. Choose another folder.") from None
    with lock:
        yield Fence(folder)


@contextmanager
def _hold_lease(folder: Place) -> Iterator[Fence]:
    file = folder / LOCK
    _wait_until_free(file)

    fence = Fence(folder, token=uuid.uuid4().hex)
    holder = {
        "token": fence.token,
        "host": socket.gethostname(),
        "pid": os.getpid(),
        "started": psutil.Process().create_time(),
    }
    released = threading.Event()

    def write_lease() -> None:
        # A reader asks for the size first, so the padding keeps a renewal from changing it.
        file.write(to_json(holder | {"renewed": time.time()}).ljust(LEASE_BYTES))

    def renew_until_released() -> None:
        # A write that waited out an outage could land on a later holder's lease, so none is repeated unchecked.
        with outages.without_waiting(), suppress(LeaseLost):
            while not released.wait(RENEWAL_SECONDS):
                with suppress(StorageError, UserError):
                    fence.check()
                    write_lease()

    # If two processes find the lease free at the same time, the one that writes last gets it.
    write_lease()
    time.sleep(RACE_SECONDS)
    try:
        fence.check()
    except LeaseLost:
        raise Busy(folder) from None

    renewer = threading.Thread(target=renew_until_released, daemon=True)
    renewer.start()
    try:
        yield fence
    finally:
        released.set()
        renewer.join()
        with outages.without_waiting(), suppress(RaylmError):
            fence.check()
            file.remove()


def _wait_until_free(file: Place) -> None:
    """Return once the lease is free, or raise `Busy` if its holder turns out to be alive."""
    lease = _read_lease(file)
    if lease is None or _holder_died_here(lease):
        return
    # That its process lives is not enough, since a notebook outlives a lease that it could not release in an outage.
    if _is_from_this_machine(lease) and _looks_fresh(lease):
        raise Busy(file.parent)
    say(f"{lease['host']} has held {file.parent}. Waiting up to {LEASE_SECONDS:.0f} s to see if it still does.")
    if _is_renewed(file, lease):
        raise Busy(file.parent)


def _is_renewed(file: Place, lease: Lease) -> bool:
    """Watch a lease until it is rewritten, is released or expires."""
    unchanged_since = time.monotonic()
    while time.monotonic() - unchanged_since < LEASE_SECONDS:
        time.sleep(RENEWAL_SECONDS / 10)
        asked_at = time.monotonic()
        current = _read_lease(file)
        if current != lease:
            return current is not None
        if time.monotonic() - asked_at > RENEWAL_SECONDS:  # The store was out, so the holder could not renew either.
            unchanged_since = time.monotonic()
    return False


def _read_lease(file: Place) -> Lease | None:
    try:
        content = file.read()
    except FileNotFoundError:
        return None
    if not content:  # A folder that was copied from a disk brings the empty file of its file lock.
        return None
    lease = None
    with suppress(ValueError):
        lease = json.loads(content)
    if not isinstance(lease, dict) or not {"token", "host", "pid", "renewed"} <= lease.keys():
        raise UserError(f"{file} is not raylm's lock. Move it away, or choose another folder.")
    return lease


def _looks_fresh(lease: Lease) -> bool:
    return abs(time.time() - float(lease["renewed"])) < LEASE_SECONDS


def _holder_died_here(lease: Lease) -> bool:
    return _is_from_this_machine(lease) and not _is_running(lease)


def _is_from_this_machine(lease: Lease) -> bool:
    return lease["host"] == socket.gethostname()


def _is_running(lease: Lease) -> bool:
    """Return whether the holder's process still exists. Its start time tells it from a later one with the same id."""
    try:
        process = psutil.Process(lease["pid"])
        started = process.create_time()
        is_same = abs(started - lease.get("started", started)) < START_TIME_TOLERANCE
        return is_same and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
