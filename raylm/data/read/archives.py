"""Zip and tar archives, which are read as folders.

A compressed tar file can be read only from its start. So before a corpus is prepared, the members of each archive are
copied end to end into one temporary file, in which any worker can find any of them. No member's name becomes a path.
"""

import posixpath
import stat
import tarfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, BinaryIO, NamedTuple

from raylm.data.read.decoding import BLOCK_BYTES, is_read_error, open_decompressed
from raylm.data.read.formats import format_of
from raylm.data.read.inputs import File, Unpacked
from raylm.errors import RaylmError, StorageError, UserError
from raylm.storage import Place

ENDINGS = (".zip", ".tar")
ZIP_UTF8_FLAG = 1 << 11  # zipfile reads a name without this flag as code page 437.

_Member = tuple[str, Iterator[bytes] | None]  # A name and the blocks of its content. A link has no content.


class Members(NamedTuple):
    files: list[File]
    links: list[Place]


class UnpackTask(NamedTuple):
    archive: File
    target: Place


def is_archive(file: File) -> bool:
    return file.ending in ENDINGS


def unpack(task: UnpackTask) -> Members:
    """Copy the archive's members into the file `task.target`. This may run on any worker."""
    archive, target = task
    files = {}  # By place. Of two members with one name, the later replaces the earlier, as when they are extracted.
    links = []
    with target.writing() as sink:
        for name, blocks in _members(archive):
            place = archive.place / posixpath.normpath(f"/{name}").lstrip("/")
            if blocks is None:
                links.append(place)
                continue
            offset = sink.tell()
            for block in blocks:
                sink.write(block)
            size = sink.tell() - offset
            files[place] = File(place, size, archive.modified, format_of(place.name), Unpacked(target, offset))
    return Members(list(files.values()), links)


def _members(archive: File) -> Iterator[_Member]:
    read_members = _zip_members if archive.ending == ".zip" else _tar_members
    with _explaining_damage(archive), open_decompressed(archive) as stream:
        for name, content in read_members(stream):
            yield name, None if content is None else _blocks(archive, content)


def _blocks(archive: File, content: IO[bytes]) -> Iterator[bytes]:
    with _explaining_damage(archive):
        while block := content.read(BLOCK_BYTES):
            yield block


@contextmanager
def _explaining_damage(archive: File) -> Iterator[None]:
    try:
        yield
    except RaylmError:
        raise
    except Exception as error:  # Each decompressor has its own types, and zipfile a RuntimeError for a password.
        if is_read_error(error) or is_read_error(error.__context__):  # zipfile hides a failed read in its own error.
            raise StorageError(f"Cannot read {archive.place}: {error}. Run the same command again.") from error
        raise UserError(
            f"The archive {archive.place} is cut off, damaged or locked ({error}). Fetch it again, or unpack it."
        ) from None


def _zip_members(stream: BinaryIO) -> Iterator[tuple[str, IO[bytes] | None]]:
    with zipfile.ZipFile(stream) as archive:
        for info in archive.infolist():
            name = _zip_name(info)
            if stat.S_ISLNK(info.external_attr >> 16):  # The upper half holds the Unix mode.
                yield name, None
            elif not name.endswith("/"):
                with archive.open(info) as content:
                    yield name, content


def _zip_name(info: zipfile.ZipInfo) -> str:
    """Windows PowerShell writes backslashes between folders, and macOS writes UTF-8 without the flag for it."""
    name = info.filename
    if not info.flag_bits & ZIP_UTF8_FLAG:
        with suppress(UnicodeError):
            name = name.encode("cp437").decode()
    return name.replace("\\", "/")


def _tar_members(stream: BinaryIO) -> Iterator[tuple[str, IO[bytes] | None]]:
    with tarfile.open(fileobj=stream, mode="r:") as archive:
        for info in archive:
            if not info.isdir():
                yield info.name, archive.extractfile(info) if info.isfile() else None

    # tarfile stops without a word at a damaged or missing header. A whole archive goes on with zeros, and only zeros.
    padding_bytes = 0
    while block := stream.read(BLOCK_BYTES):
        padding_bytes += len(block)
        if block.count(0) < len(block):
            raise tarfile.ReadError("a member's header is damaged")
    if not padding_bytes:
        raise tarfile.ReadError("its end marker is missing")
