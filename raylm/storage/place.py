"""Files and folders on a local disk or in an object store, behind one small interface."""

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

BLOCK = 8 << 20


def is_uri(text: str) -> bool:
    return "://" in text


def digest(value: Any) -> str:
    """The hash of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def to_json(value: Any) -> bytes:
    # A file name that is not valid UTF-8 holds lone surrogates, which this writes as JSON escapes.
    return (json.dumps(value, indent=2, ensure_ascii=False) + "\n").encode(errors="backslashreplace")


@cache
def _filesystem(scheme: str, bucket: str, options: str) -> fs.FileSystem:
    import pyarrow as pa
    from pyarrow import fs  # Imported late, to keep `raylm --help` quick.

    if not scheme:
        return fs.LocalFileSystem()
    if scheme == "hf":
        from huggingface_hub import HfFileSystem

        return fs.PyFileSystem(fs.FSSpecHandler(HfFileSystem()))
    if scheme == "s3":  # A small file then takes one request instead of a multipart upload.
        options = "&".join(filter(None, [options, "allow_delayed_open=true"]))
    try:
        return fs.FileSystem.from_uri(f"{scheme}://{quote(bucket, safe='@:')}/?{options}".removesuffix("?"))[0]
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
        raise UserError(f"Cannot open {scheme}://{bucket}: {error}. Use a path, s3://, gs:// or hf://.") from None


@dataclass(frozen=True, order=True)
class Place:
    """An absolute path or a URI. Whatever is written to it appears whole or not at all."""

    path: str
    scheme: str = ""
    options: str = ""  # The URI's query, such as an endpoint.

    @classmethod
    def of(cls, where: str | os.PathLike[str]) -> Place:
        text = os.fspath(where).removeprefix("file://")
        if not is_uri(text):
            return cls(os.path.abspath(os.path.expanduser(text)))
        scheme, _, rest = text.partition("://")
        path, mark, options = rest.rpartition("?")
        if not mark or "=" not in options:  # A question mark may be a wildcard too.
            path, options = rest, ""
        return cls(path.rstrip("/"), scheme, options)

    def __str__(self) -> str:
        return self.path if self.is_local else f"{self.scheme}://{self.path}{'?' * bool(self.options)}{self.options}"

    def __truediv__(self, name: str) -> Place:
        return self.at(f"{self.path.rstrip('/')}/{name}")

    def at(self, path: str) -> Place:
        """Another path in the same store."""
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
        return _filesystem(self.scheme, "" if self.is_local else self.path.split("/")[0], self.options)

    @contextmanager
    def _trying_to(self, verb: str) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            raise
        except (PermissionError, NotADirectoryError, IsADirectoryError, FileExistsError) as error:
            raise UserError(f"Cannot {verb} {self}: {error.strerror or error}. Check the path.") from error
        except OSError as error:
            raise StorageError(
                f"Cannot {verb} {self}: {error.strerror or error}. What was saved before is intact: "
                "make room or restore the connection, then run the same command again."
            ) from error

    def info(self) -> fs.FileInfo:
        with self._trying_to("reach"):
            return self.filesystem.get_file_info(self.path)

    def exists(self) -> bool:
        return os.path.exists(self.path) if self.is_local else self.info().type.name != "NotFound"

    def is_folder(self) -> bool:
        return os.path.isdir(self.path) if self.is_local else self.info().type.name == "Directory"

    def listing(self, recursive: bool = False) -> list[fs.FileInfo]:
        """What this folder holds, sorted by path; nothing if it does not exist."""
        from pyarrow import fs

        with self._trying_to("list"):
            found = self.filesystem.get_file_info(fs.FileSelector(self.path, True, recursive))
        return sorted(found, key=lambda info: info.path)

    def children(self) -> list[Place]:
        return [self.at(info.path) for info in self.listing()]

    def open(self) -> BinaryIO:
        """The file's bytes as they are stored, with seeking."""
        with self._trying_to("read"):
            return open(self.path, "rb") if self.is_local else self.filesystem.open_input_file(self.path)

    def read(self) -> bytes:
        with self._trying_to("read"), self.open() as file:
            return file.read()

    def digest(self) -> str | None:
        """The SHA-256 of the file's content, or None if there is no such file."""
        with suppress(FileNotFoundError), self._trying_to("read"), self.open() as file:
            return hashlib.file_digest(cast(Any, file), "sha256").hexdigest()
        return None

    def read_json(self) -> Any:
        try:
            return json.loads(self.read())
        except ValueError as error:
            raise UserError(f"{self} is damaged: {error}. Restore it from a copy.") from None

    def write(self, content: bytes | memoryview) -> None:
        with self._trying_to("write"):
            if not self.is_local:  # An object appears only when its upload is complete.
                with self.filesystem.open_output_stream(self.path, compression=None) as stream:
                    stream.write(content)
                return
            draft = self._draft()
            try:
                draft.write_bytes(content)
                _sync(draft)
                draft.replace(self.path)
            finally:
                draft.unlink(missing_ok=True)

    def write_json(self, value: Any) -> None:
        self.write(to_json(value))

    def append(self, content: bytes) -> None:
        """Add to a local file; object stores cannot."""
        with self._trying_to("write"), open(self.path, "ab") as file:
            file.write(content)

    def make_folder(self) -> None:
        if self.is_local:  # An object store has no folders.
            with self._trying_to("create"):
                os.makedirs(self.path, exist_ok=True)

    def remove(self) -> None:
        with self._trying_to("remove"), suppress(FileNotFoundError):
            if self.is_folder():
                self.filesystem.delete_dir(self.path)
            elif self.exists():
                self.filesystem.delete_file(self.path)

    def copy_to(self, target: Place) -> None:
        with (
            self.open() as source,
            target._trying_to("write"),
            target.filesystem.open_output_stream(target.path, compression=None) as sink,
        ):
            shutil.copyfileobj(source, sink, BLOCK)

    @contextmanager
    def fetched(self) -> Iterator[Path]:
        """This file on the local disk, for as long as the block lasts."""
        if self.is_local:
            yield Path(self.path)
            return
        with tempfile.TemporaryDirectory(prefix="raylm-") as folder:
            self.copy_to(Place.of(folder) / self.name)
            yield Path(folder, self.name)

    @contextmanager
    def publishing(self, seal: str) -> Iterator[Path]:
        """Fill a local folder, which then replaces this one.

        A disk renames the folder into place. An object store cannot, so there the file `seal`, without which
        readers take the folder for absent, goes first and comes back last.
        """
        with self._trying_to("write"):
            draft = self._draft() if self.is_local else Path(tempfile.mkdtemp(prefix="raylm-"))
            old = draft.with_suffix(".old")
            try:
                draft.mkdir(exist_ok=True)
                yield draft
                files = sorted(draft.iterdir(), key=lambda file: file.name == seal)
                if self.is_local:
                    for file in files:
                        _sync(file)
                    with suppress(FileNotFoundError):
                        os.rename(self.path, old)
                    draft.rename(self.path)
                else:
                    (self / seal).remove()
                    for file in files:
                        Place.of(file).copy_to(self / file.name)
            finally:
                shutil.rmtree(draft, ignore_errors=True)
                shutil.rmtree(old, ignore_errors=True)

    def remove_drafts(self) -> None:
        """Clear what killed writers left in this folder. Only the holder of its lock may."""
        for child in self.children():
            if child.name.startswith(".draft-"):
                child.remove()

    def _draft(self) -> Path:
        self.parent.make_folder()
        return Path(self.parent.path, f".draft-{uuid.uuid4().hex}")


def _sync(file: Path) -> None:
    """Put the bytes on the disk before the name, or a power cut could leave a whole-looking, empty file."""
    with file.open("rb") as handle:
        os.fsync(handle.fileno())


def storage_root() -> Place:
    """Where runs and the cache go by default."""
    if root := os.environ.get("RAYLM_STORAGE"):
        return Place.of(root)
    return Place.of("~/raylm" if in_uploaded_folder() else ".")


def in_uploaded_folder() -> bool:
    """Whether this is a job's copy of `--working-dir`, which Ray deletes with all that was written to it."""
    return "working_dir_files" in Path.cwd().parts


def not_visible(place: Place) -> UserError:
    return UserError(
        f"{place} cannot be seen from the node {socket.gethostname()}. All nodes need the data, the cache and the run "
        "folder: put them on a shared disk or in an object store, through data.path and RAYLM_STORAGE."
    )
