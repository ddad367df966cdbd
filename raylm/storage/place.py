"""`Place`: a file or a folder on a local disk or in an object store, behind one small interface.

Remote stores are in `object_store.py` and `hub_store.py`. They, pyarrow and the hub client are imported only where they
are needed, to keep the command line's start quick.
"""

from __future__ import annotations

import errno
import hashlib
import io
import json
import os
import re
import shutil
import socket
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, cast

from raylm.errors import RaylmError, StorageError, UserError
from raylm.storage import outages
from raylm.storage.remote import RemoteStore

if TYPE_CHECKING:
    from pyarrow import fs

HUB_SCHEME = "hf"
COPY_BUFFER_BYTES = 8 * 2**20
DRAFT_PREFIX = ".draft-"  # A draft is a temporary file or folder that is renamed into place once it is complete.
_STORAGE_ADVICE = (
    "What was saved before is intact: make room or restore the connection, then run the same command again."
)
_DRAFT_NAME = re.compile(re.escape(DRAFT_PREFIX) + r"[0-9a-f]{32}(\.old)?")  # A user's file may have the prefix too.


def is_uri(text: str) -> bool:
    return "://" in text


def digest(value: Any) -> str:
    """Return the SHA-256 of a value that JSON can hold. The order of a dict's keys does not matter."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def to_json(value: Any) -> bytes:
    """Return a value as the content of an indented JSON file."""
    text = json.dumps(value, indent=2, ensure_ascii=False) + "\n"
    # A file name that is not valid UTF-8 holds lone surrogates, which `backslashreplace` writes as JSON escapes.
    return text.encode(errors="backslashreplace")


@cache
def _remote_store(scheme: str, bucket: str, options: str) -> RemoteStore:
    if scheme == HUB_SCHEME:
        from raylm.storage.hub_store import HubStore

        return HubStore()
    from raylm.storage.object_store import ObjectStore

    return ObjectStore(scheme, bucket, options)


@dataclass(frozen=True, order=True)
class Place:
    """An absolute path or a URI. Make one with `Place.of`, and join names to it with `/`.

    `write` and `publishing` are atomic: a reader never sees a partial file or takes a partial folder for complete.
    Reading a missing file raises `FileNotFoundError`. Other failures raise `UserError` or `StorageError`.
    """

    path: str  # In an object store, this is "bucket/key".
    scheme: str = ""  # Such as "s3". It is empty for a local path.
    options: str = ""  # The URI's query string, which may give an endpoint, for example.

    @classmethod
    def of(cls, where: str | os.PathLike[str]) -> Place:
        """Parse a URI or a local path. A relative path starts at the working directory."""
        text = os.fspath(where).removeprefix("file://")
        if not is_uri(text):
            return cls(os.path.abspath(os.path.expanduser(text)))
        scheme, _, rest = text.partition("://")
        path, question_mark, query = rest.rpartition("?")
        # A question mark can also be a glob's wildcard, so only `?key=value` counts as a query string.
        if question_mark and "=" in query:
            return cls(path.rstrip("/"), scheme, query)
        return cls(rest.rstrip("/"), scheme)

    def __str__(self) -> str:
        if self.is_local:
            return self.path
        query = f"?{self.options}" if self.options else ""
        return f"{self.scheme}://{self.path}{query}"

    def __truediv__(self, name: str) -> Place:
        return self.at(f"{self.path.rstrip('/')}/{name}")

    def at(self, path: str) -> Place:
        """Return another path in the same store."""
        return Place(path, self.scheme, self.options)

    @property
    def is_local(self) -> bool:
        return not self.scheme

    @property
    def name(self) -> str:
        return os.path.basename(self.path)

    @property
    def parent(self) -> Place:
        return self.at(os.path.dirname(self.path))

    @property
    def _store(self) -> RemoteStore:
        return _remote_store(self.scheme, self.path.split("/")[0], self.options)

    @property
    def filesystem(self) -> fs.FileSystem:
        """The pyarrow filesystem that holds this place, for Ray. It does not wait out outages."""
        from pyarrow import fs

        return fs.LocalFileSystem() if self.is_local else cast(Any, self._store).filesystem

    def assume_reachable(self) -> None:
        """Take a failure to reach this store for an outage and not for a wrong address, even at the first request."""
        if not self.is_local:
            outages.assume_reachable(self._store.name)

    def pinned(self) -> Place:
        """Return a place on the hub with the commit that it means now, and any other place as it is."""
        if self.scheme != HUB_SCHEME:
            return self
        with self._trying_to("reach"):
            return self.at(cast(Any, self._store).pin(self.path))

    @contextmanager
    def _trying_to(self, verb: str) -> Iterator[None]:
        """Turn an `OSError` in the block into an error that names this place and the remedy."""
        try:
            yield
        except FileNotFoundError:
            raise  # Only the caller knows whether a missing file is a mistake.
        except (PermissionError, NotADirectoryError, IsADirectoryError, FileExistsError) as error:
            raise UserError(f"Cannot {verb} {self}: {error.strerror or error}. Check the path.") from error
        except OSError as error:
            raise StorageError(f"Cannot {verb} {self}: {error.strerror or error}. {_STORAGE_ADVICE}") from error

    def info(self) -> fs.FileInfo:
        """Return the type, size and modification time."""
        with self._trying_to("reach"):
            return self.filesystem.get_file_info(self.path) if self.is_local else self._store.info(self.path)

    def exists(self) -> bool:
        if self.is_local:
            return os.path.exists(self.path)
        return self.info().type.name != "NotFound"

    def is_folder(self) -> bool:
        if self.is_local:
            return os.path.isdir(self.path)
        return self.info().type.name == "Directory"

    def listing(self, recursive: bool = False) -> list[fs.FileInfo]:
        """Return this folder's entries, sorted by path. A folder that does not exist has none."""
        from pyarrow import fs

        with self._trying_to("list"):
            if self.is_local:
                selector = fs.FileSelector(self.path, allow_not_found=True, recursive=recursive)
                entries = self.filesystem.get_file_info(selector)
            else:
                entries = self._store.listing(self.path, recursive)
        return sorted(entries, key=lambda info: info.path)

    def children(self) -> list[Place]:
        """Return the files and folders that are directly in this folder, sorted. An absent folder has none."""
        if not self.is_local:
            return [self.at(info.path) for info in self.listing()]
        names = []
        with self._trying_to("list"), suppress(FileNotFoundError):
            if self.exists():
                names = os.listdir(self.path)  # pyarrow would fail on a name that is not valid UTF-8.
        return [self / name for name in sorted(names)]

    def open(self) -> BinaryIO:
        """Open the file for reading and seeking. A compressed file is not decompressed."""
        with self._trying_to("read"):
            if self.is_local:
                return open(self.path, "rb")
            file = self._store.open(self.path)

        read_range = file.read_range

        def read_or_explain(offset: int, length: int) -> bytes:
            # A reader would take an OSError for damage to the file, so a lost store must raise raylm's own error.
            with self._trying_to("read"):
                return read_range(offset, length)

        file.read_range = read_or_explain
        return cast(BinaryIO, io.BufferedReader(file))

    def read_range(self, offset: int, length: int) -> bytes:
        """Read at most `length` bytes, and nothing ahead of them. A negative offset counts from the end."""
        with self._trying_to("read"):
            if self.is_local:
                with self.open() as local_file:
                    local_file.seek(offset, os.SEEK_END if offset < 0 else os.SEEK_SET)
                    return local_file.read(length)
            with self._store.open(self.path) as file:
                start = max(0, file.size + offset) if offset < 0 else offset
                length = min(length, file.size - start)  # A store's answer to a longer range would look like an outage.
                return file.read_range(start, length) if length > 0 else b""

    def read(self) -> bytes:
        with self._trying_to("read"), self.open() as file:
            return file.read()

    def digest(self) -> str | None:
        """Return the SHA-256 of the file's content, or None if there is no such file."""
        try:
            with self._trying_to("read"), self.open() as file:
                return hashlib.file_digest(cast(Any, file), "sha256").hexdigest()
        except FileNotFoundError:
            return None

    def read_json(self) -> Any:
        try:
            return json.loads(self.read())
        except ValueError as error:
            raise UserError(f"{self} is damaged: {error}. Restore it from a copy.") from None

    def write(self, content: bytes | memoryview) -> None:
        """Create or replace the file atomically."""
        with self._trying_to("write"):
            if not self.is_local:
                # An object needs no draft, because it appears only when its upload is complete.
                self._store.upload(self.path, lambda: io.BytesIO(content))
                return
            with self.writing() as file:
                file.write(content)

    @contextmanager
    def writing(self) -> Iterator[HashingWriter]:
        """Yield a file to write to. If the block succeeds, that file replaces this one atomically."""
        with self._trying_to("write"), ExitStack() as stack:
            if self.is_local:
                draft = self._new_draft_path()
                stack.callback(draft.unlink, missing_ok=True)
            else:
                # An upload cannot be taken up again after an outage, so the content waits on the local disk.
                draft = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="raylm-")), "upload")
            with draft.open("wb") as file:
                yield HashingWriter(file)

            if self.is_local:
                _sync(draft)
                draft.replace(self.path)
            else:
                self._store.upload(self.path, lambda: draft.open("rb"))

    def write_json(self, value: Any) -> None:
        self.write(to_json(value))

    def append(self, content: bytes) -> None:
        """Append to a local file. Object stores do not support appending."""
        with self._trying_to("write"), open(self.path, "ab") as file:
            file.write(content)

    def make_folder(self) -> None:
        """Create this folder and its parents. An object store has no folders, so there this does nothing."""
        if self.is_local:
            with self._trying_to("create"):
                os.makedirs(self.path, exist_ok=True)

    def remove(self) -> None:
        """Delete the file, or the folder with all its content, if it exists. Of a link, only the link is deleted."""
        with self._trying_to("remove"), suppress(FileNotFoundError):
            if not self.is_local:
                self._store.remove(self.path)
            elif os.path.islink(self.path):
                os.unlink(self.path)
            elif self.is_folder():
                self.filesystem.delete_dir(self.path)
            elif self.exists():
                self.filesystem.delete_file(self.path)

    def copy_to(self, target: Place) -> str:
        """Copy this file to any store, without holding all of it in memory. Return the SHA-256 of its content."""
        if self.is_local and not target.is_local:
            with target._trying_to("write"):
                return target._store.upload(target.path, self.open)
        with self.open() as source, target.writing() as sink:
            shutil.copyfileobj(source, sink, COPY_BUFFER_BYTES)
        return sink.hexdigest()

    @contextmanager
    def fetched(self) -> Iterator[Path]:
        """Yield a local path to this file. A remote file is downloaded, and the copy is deleted after the block."""
        if self.is_local:
            yield Path(self.path)
            return
        with tempfile.TemporaryDirectory(prefix="raylm-") as folder:
            self.copy_to(Place.of(folder) / self.name)
            yield Path(folder, self.name)

    @contextmanager
    def publishing(self, seal: str) -> Iterator[Path]:
        """Yield an empty local folder to fill with files. If the block succeeds, that folder replaces this one.

        `seal` names the file that marks the folder as complete: readers treat a folder without it as absent. Whatever
        this folder holds under other names than the new files stays in it.
        """
        with self._trying_to("write"):
            draft = self._new_draft_path() if self.is_local else Path(tempfile.mkdtemp(prefix="raylm-"))
            try:
                draft.mkdir(exist_ok=True)
                yield draft
                if self.is_local:
                    self._replace_by_renaming(draft)
                else:
                    self._replace_by_uploading(draft, seal)
            finally:
                shutil.rmtree(draft, ignore_errors=True)

    def _replace_by_renaming(self, draft: Path) -> None:
        for file in draft.iterdir():
            _sync(file)
        if self.is_folder():
            _link_missing_entries(Path(self.path), draft)
        # A rename cannot replace a folder that holds files, so the previous folder is moved aside first.
        previous = draft.with_suffix(".old")
        with suppress(FileNotFoundError):
            os.rename(self.path, previous)
        try:
            draft.rename(self.path)
        except OSError:
            with suppress(FileNotFoundError):
                previous.rename(self.path)
            raise
        with suppress(RaylmError):  # `remove_drafts` tries again.
            Place.of(previous).remove()

    def _replace_by_uploading(self, draft: Path, seal: str) -> None:
        """An object store cannot rename a folder, so the seal is deleted first and uploaded last."""
        files = sorted(draft.iterdir(), key=lambda file: file.name == seal)
        (self / seal).remove()
        for file in files:
            Place.of(file).copy_to(self / file.name)

    def remove_drafts(self) -> None:
        """Delete the drafts that killed processes left in this folder. The caller must hold the folder's lock."""
        for child in self.children():
            if _DRAFT_NAME.fullmatch(child.name):
                child.remove()

    def new_draft(self) -> Place:
        """Return an unused place in this folder, which `remove_drafts` deletes if its user does not."""
        return self / f"{DRAFT_PREFIX}{uuid.uuid4().hex}"

    def _new_draft_path(self) -> Path:
        """Return an unused path beside this one. A rename is atomic only within one filesystem."""
        self.parent.make_folder()
        return Path(self.parent.new_draft().path)


class HashingWriter(io.RawIOBase):
    """Writes to a file, and hashes the bytes on their way."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._sha256 = hashlib.sha256()

    def writable(self) -> bool:
        return True

    def write(self, content: Any) -> int:
        self._sha256.update(content)
        return self._file.write(content)

    def tell(self) -> int:
        return self._file.tell()

    def hexdigest(self) -> str:
        return self._sha256.hexdigest()


def _link_missing_entries(source: Path, target: Path) -> None:
    """Give the folder `target` all that only `source` has. Nothing is moved, so that a crash loses nothing."""
    for entry in source.iterdir():
        copy = target / entry.name
        if copy.exists():
            continue
        if entry.is_dir() and not entry.is_symlink():
            copy.mkdir()
            _link_missing_entries(entry, copy)
            continue
        try:
            os.link(entry, copy, follow_symlinks=False)
        except OSError:  # Not every filesystem has hard links.
            shutil.copy2(entry, copy, follow_symlinks=False)


def _sync(file: Path) -> None:
    """Flush a file to the disk before it is renamed. Otherwise a power cut could leave it empty under its new name."""
    with file.open("rb") as handle:
        os.fsync(handle.fileno())


def storage_root() -> Place:
    """Return the folder that holds `runs/` and `cache/` by default."""
    root = os.environ.get("RAYLM_STORAGE")
    if root:
        return Place.of(root)
    return Place.of("~/raylm" if in_uploaded_folder() else ".")


def in_uploaded_folder() -> bool:
    """Return whether this process runs in a Ray job's copy of `--working-dir`, which Ray deletes afterwards."""
    return "working_dir_files" in Path.cwd().parts


def as_storage_error(error: BaseException) -> StorageError | None:
    """Return the error if it is a `StorageError`, one in its place if a full disk caused it, and otherwise None."""
    if isinstance(error, StorageError):
        return error
    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, OSError) and cause.errno in (errno.ENOSPC, errno.EDQUOT):
            return StorageError(f"Cannot write {cause.filename or 'a file'}: {cause.strerror}. {_STORAGE_ADVICE}")
        cause = cause.__cause__
    return None


def not_visible(place: Place) -> UserError:
    """Return the error for a place that the driver can see and this node cannot."""
    return UserError(
        f"{place} cannot be seen from the node {socket.gethostname()}. All nodes need the data, the cache and the run "
        "folder: put them on a shared disk or in an object store, through data.path and RAYLM_STORAGE."
    )
