"""What a node remembers between workers and runs: copies of remote shards, and which local files it has verified.

A shard is hashed once, while it is downloaded, and is stored under that hash. When the cache is full, the shards that
were used longest ago are deleted. A worker that has mapped a shard can go on reading it after that.
"""

import hashlib
import os
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import filelock

from raylm.data import shards
from raylm.data.shards import Shard, ShardData
from raylm.errors import RaylmError
from raylm.storage import Place, digest
from raylm.storage.outages import number_from_environment

DEFAULT_LIMIT_GB = 50.0
LOCK_NAME_DIGITS = 2  # Shards share 256 locks, so that lock files do not pile up.
# A verified copy gets this modification time. Any other shows that something has written to the file since.
VERIFIED_MTIME_NS = 1_000_000_000 * 10**9
CLOCK_TICK_NS = 20 * 10**6  # Two writes that are closer than this may get the same modification time.


class Damaged(Exception):
    """A shard is missing from its store, or does not have the hash that the manifest records."""


def root() -> Path:
    default = os.path.join(tempfile.gettempdir(), f"raylm-{os.getuid()}")
    return Path(Place.of(os.environ.get("RAYLM_NODE_CACHE") or default).path)


def load(folder: Place, shard: Shard) -> ShardData:
    """Return a shard of the remote data set in `folder`. All workers of a node share one download."""
    limit = number_from_environment("RAYLM_NODE_CACHE_GB", DEFAULT_LIMIT_GB) * 1e9
    copy = root() / "shards" / f"{shard.hash}.arrow"
    lock = filelock.FileLock(root() / "locks" / shard.hash[:LOCK_NAME_DIGITS])
    with suppress(OSError):  # Without a lock, as on a full disk, two workers may both download the shard.
        Path(lock.lock_file).parent.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    try:
        with suppress(OSError):
            return _map_if_verified(copy)
        content = _download(folder, shard)
        with suppress(OSError, RaylmError):
            _store(content, copy, limit)
            return _map_if_verified(copy)
        return shards.parse(content)  # The disk is full, so this worker keeps the shard in memory.
    finally:
        lock.release()


def _map_if_verified(copy: Path) -> ShardData:
    if copy.stat().st_mtime_ns != VERIFIED_MTIME_NS:
        raise FileNotFoundError(copy)
    _mark_as_used(copy)
    return shards.read(Place.of(copy))


def _mark_as_used(copy: Path) -> None:
    os.utime(copy, ns=(time.time_ns(), VERIFIED_MTIME_NS))


def _download(folder: Place, shard: Shard) -> bytes:
    try:
        content = (folder / shard.path).read()
    except FileNotFoundError:
        raise Damaged(shard.path) from None
    if hashlib.sha256(content).hexdigest() != shard.hash:
        raise Damaged(shard.path)
    return content


def _store(content: bytes, copy: Path, limit: float) -> None:
    if len(content) > limit:
        raise OSError("The shard is larger than the cache.")
    with filelock.FileLock(root() / "locks" / "space"):
        Place.of(copy.parent).remove_drafts()
        _evict(copy.parent, keep_bytes=limit - len(content))
        Place.of(copy).write(content)
        _mark_as_used(copy)


def _evict(folder: Path, keep_bytes: float) -> None:
    statuses = {file: file.stat() for file in folder.glob("*.arrow")}
    total = sum(status.st_size for status in statuses.values())
    for file in sorted(statuses, key=lambda file: statuses[file].st_atime_ns):
        if total <= keep_bytes:
            return
        file.unlink()
        total -= statuses[file].st_size


class VerifiedFiles:
    """The shards of a local data set that this node has hashed. One that has not changed since is not hashed again."""

    def __init__(self, folder: Place) -> None:
        self.folder = folder
        self._record = Place.of(root() / "verified" / f"{digest(folder.path)}.json")
        self._stamps: dict[str, list[object]] = {}
        with suppress(FileNotFoundError, RaylmError):
            self._stamps = self._record.read_json()

    def is_intact(self, shard: Shard) -> bool:
        stamp = self._stamp(shard)
        if stamp is None or (stamp != self._stamps.get(shard.path) and not shards.is_intact(self.folder, shard)):
            return False
        self._stamps[shard.path] = stamp
        return True

    def trust(self, shard: Shard) -> None:
        """Note a shard that was hashed while it was written."""
        self._stamps[shard.path] = self._stamp(shard) or []

    def save(self) -> None:
        with suppress(RaylmError):  # Without the record, the shards are only hashed again.
            self._record.write_json(self._stamps)

    def _stamp(self, shard: Shard) -> list[object] | None:
        try:
            status = os.stat((self.folder / shard.path).path)
        except FileNotFoundError:
            return None
        if 0 <= time.time_ns() - status.st_ctime_ns < CLOCK_TICK_NS:
            time.sleep(CLOCK_TICK_NS / 1e9)
        return [shard.hash, status.st_size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns]
