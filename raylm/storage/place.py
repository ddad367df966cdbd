"""`Place`: a file or a folder on a local disk or in an object store, behind one small interface.

Object stores are reached through pyarrow's filesystems. Pyarrow and the hub client are imported only where they are
needed, to keep the command line's start quick.
"""

from __future__ import annotations

import hashlib
import json
import os
import shutil
import socket
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, cast
from urllib.parse import quote

from raylm.errors import StorageError, UserError

if TYPE_CHECKING:
    from pyarrow import fs

COPY_BUFFER_BYTES = 8 * 2**20
DRAFT_PREFIX = ".draft-"  # A draft is a temporary file or folder that is renamed into place once it is complete.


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
def _filesystem(scheme: str, bucket: str, options: str) -> fs.FileSystem:
    import pyarrow as pa
    from pyarrow import fs

    if not scheme:
        return fs.LocalFileSystem()
    if scheme == "hf":
        from huggingface_hub import HfFileSystem

        return fs.PyFileSystem(fs.FSSpecHandler(HfFileSystem()))

    query = [options] if options else []
    if scheme == "s3":
        # With this option, a small file takes one request instead of a multipart upload.
        query.append("allow_delayed_open=true")
    uri = f"{scheme}://{quote(bucket, safe='@:')}/"
    if query:
        uri += "?" + "&".join(query)
    try:
        filesystem, _ = fs.FileSystem.from_uri(uri)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
        raise UserError(f"Cannot open {scheme}://{bucket}: {error}. Use a path, s3://, gs:// or hf://.") from None
    return filesystem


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
    def filesystem(self) -> fs.FileSystem:
        """The pyarrow filesystem that holds this place."""
        bucket = "" if self.is_local else self.path.split("/")[0]
        return _filesystem(self.scheme, bucket, self.options)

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
            raise StorageError(
                f"Cannot {verb} {self}: {error.strerror or error}. What was saved before is intact: "
                "make room or restore the connection, then run the same command again."
            ) from error

    def info(self) -> fs.FileInfo:
        """Return the type, size and modification time."""
        with self._trying_to("reach"):
            return self.filesystem.get_file_info(self.path)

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
            selector = fs.FileSelector(self.path, allow_not_found=True, recursive=recursive)
            entries = self.filesystem.get_file_info(selector)
        return sorted(entries, key=lambda info: info.path)

    def children(self) -> list[Place]:
        """Return the files and folders that are directly in this folder."""
        return [self.at(info.path) for info in self.listing()]

    def open(self) -> BinaryIO:
        """Open the file for reading and seeking. A compressed file is not decompressed."""
        with self._trying_to("read"):
            if self.is_local:
                return open(self.path, "rb")
            return self.filesystem.open_input_file(self.path)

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
                with self.filesystem.open_output_stream(self.path, compression=None) as stream:
                    stream.write(content)
                return
            draft = self._new_draft_path()
            try:
                draft.write_bytes(content)
                _sync(draft)
                draft.replace(self.path)
            finally:
                draft.unlink(missing_ok=True)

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
        """Delete the file, or the folder with all its content, if it exists."""
        with self._trying_to("remove"), suppress(FileNotFoundError):
            if self.is_folder():
                self.filesystem.delete_dir(self.path)
            elif self.exists():
                self.filesystem.delete_file(self.path)

    def copy_to(self, target: Place) -> None:
        """Copy this file to any store, without holding all of it in memory."""
        with (
            self.open() as source,
            target._trying_to("write"),
            target.filesystem.open_output_stream(target.path, compression=None) as sink,
        ):
            shutil.copyfileobj(source, sink, COPY_BUFFER_BYTES)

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

        `seal` names the file that marks the folder as complete: readers treat a folder without it as absent.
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
        # A rename cannot replace a folder that holds files, so the previous folder is moved aside first.
        previous = draft.with_suffix(".old")
        try:
            with suppress(FileNotFoundError):
                os.rename(self.path, previous)
            draft.rename(self.path)
        finally:
            shutil.rmtree(previous, ignore_errors=True)

    def _replace_by_uploading(self, draft: Path, seal: str) -> None:
        """An object store cannot rename a folder, so the seal is deleted first and uploaded last."""
        files = sorted(draft.iterdir(), key=lambda file: file.name == seal)
        (self / seal).remove()
        for file in files:
            Place.of(file).copy_to(self / file.name)

    def remove_drafts(self) -> None:
        """Delete the drafts that killed processes left in this folder. The caller must hold the folder's lock."""
        for child in self.children():
            if child.name.startswith(DRAFT_PREFIX):
                child.remove()

    def _new_draft_path(self) -> Path:
        """Return an unused path beside this one. A rename is atomic only within one filesystem."""
        self.parent.make_folder()
        return Path(self.parent.path, f"{DRAFT_PREFIX}{uuid.uuid4().hex}")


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


def not_visible(place: Place) -> UserError:
    """Return the error for a place that the driver can see and this node cannot."""
    return UserError(
        f"{place} cannot be seen from the node {socket.gethostname()}. All nodes need the data, the cache and the run "
        "folder: put them on a shared disk or in an object store, through data.path and RAYLM_STORAGE."
    )
