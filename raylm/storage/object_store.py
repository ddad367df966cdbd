"""S3, Google Cloud Storage and the other stores that pyarrow can open."""

import hashlib
import re
from collections.abc import Callable
from typing import BinaryIO, TypeVar
from urllib.parse import parse_qsl, quote

import pyarrow as pa
from pyarrow import fs

from raylm.errors import UserError
from raylm.storage.outages import Outage, patiently
from raylm.storage.remote import RemoteFile, before_change

T = TypeVar("T")

UPLOAD_BLOCK_BYTES = 8 << 20
MAX_SKIPPED_BYTES = 1 << 20  # Reading past this much takes less time than a new request.
MAX_QUEUED_BYTES = 16 * UPLOAD_BLOCK_BYTES

# The URI options that raylm adds unless the user has given them.
DEFAULT_OPTIONS = {
    # A small file then takes one request instead of a multipart upload.
    "s3": {"allow_delayed_open": "true"},
    # pyarrow would retry in silence for 15 minutes, even with a wrong address.
    "gs": {"retry_limit_seconds": "3"},
    "gcs": {"retry_limit_seconds": "3"},
}

# pyarrow raises a plain OSError for nearly everything, so only the message tells which failures will not pass.
_REFUSED = re.compile(
    r"ACCESS_DENIED|INVALID_ACCESS_KEY_ID|SIGNATURE_DOES_NOT_MATCH|HTTP status (301|401|403)"
    r"|PERMISSION_DENIED|UNAUTHENTICATED"
)
_NO_BUCKET = re.compile(r"NO_SUCH_BUCKET|bucket does not exist", re.IGNORECASE)
_REMOVED = re.compile(r"NO_SUCH_KEY|RESOURCE_NOT_FOUND|NOT_FOUND")
_INVALID = re.compile(r"INVALID_ARGUMENT|InvalidRange|OUT_OF_RANGE|Not a regular file|Not a directory|is a directory")


class ObjectStore:
    """One bucket."""

    def __init__(self, scheme: str, bucket: str, options: str) -> None:
        # Buckets of one name on two servers are two stores: that one has answered says nothing of the other.
        endpoint = dict(parse_qsl(options)).get("endpoint_override")
        self.name = f"{scheme}://{bucket}" + (f" at {endpoint}" if endpoint else "")
        # In gs://anonymous@bucket, the part before the bucket is for the URI only. pyarrow's paths lack it.
        self._user = bucket[: bucket.rfind("@") + 1]
        self.is_gcs = scheme in ("gs", "gcs")
        defaults = [f"{key}={value}" for key, value in DEFAULT_OPTIONS.get(scheme, {}).items() if key not in options]
        query = "&".join(filter(None, [options, *defaults]))
        uri = f"{scheme}://{quote(bucket, safe='@:')}/" + (f"?{query}" if query else "")
        try:
            self.filesystem, _ = self._request(lambda: fs.FileSystem.from_uri(uri), proves_reachable=False)
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
            raise UserError(f"Cannot open {self.name}: {error}. Use a path, s3://, gs:// or hf://.") from None

    def _request(self, call: Callable[[], T], *, proves_reachable: bool = True) -> T:
        def classified() -> T:
            try:
                return call()
            except OSError as error:
                raise _classify(error) from None

        return patiently(self.name if proves_reachable else f"the region of {self.name}", classified)

    def _key(self, path: str) -> str:
        return path.removeprefix(self._user)

    def info(self, path: str) -> fs.FileInfo:
        return self._request(lambda: self.filesystem.get_file_info(self._key(path)))

    def listing(self, path: str, recursive: bool) -> list[fs.FileInfo]:
        # On GCS, a listing that is not recursive leaves out the subfolders (apache/arrow#35993).
        selector = fs.FileSelector(self._key(path), allow_not_found=True, recursive=recursive or self.is_gcs)
        entries = self._request(lambda: self.filesystem.get_file_info(selector))
        if self._user:
            entries = [fs.FileInfo(self._user + it.path, it.type, size=it.size, mtime_ns=it.mtime_ns) for it in entries]
        if recursive or not self.is_gcs:
            return entries

        children = {}
        for entry in entries:
            name, _, deeper = entry.path.removeprefix(f"{path}/").partition("/")
            children[name] = fs.FileInfo(f"{path}/{name}", fs.FileType.Directory) if deeper else entry
        return list(children.values())

    def open(self, path: str) -> RemoteFile:
        if self.is_gcs:
            return self._open_on_gcs(path)
        file = self._request(lambda: self.filesystem.open_input_file(self._key(path)))

        def read_range(offset: int, length: int) -> bytes:
            return self._request(lambda: file.read_at(length, offset))

        return RemoteFile(file.size(), read_range)

    def _open_on_gcs(self, path: str) -> RemoteFile:
        info = self.info(path)
        if not info.is_file:
            raise FileNotFoundError(path)
        download = _GcsDownload(self.filesystem, self._key(path))

        def read_range(offset: int, length: int) -> bytes:
            return self._request(lambda: download.read(offset, length))

        return RemoteFile(info.size, read_range, on_close=download.close)

    def upload(self, path: str, open_source: Callable[[], BinaryIO]) -> str:
        """Return the SHA-256 of what was sent. After an outage, the source is opened again and sent from its start."""

        def send() -> str:
            before_change.get()()
            sha256 = hashlib.sha256()
            with open_source() as source, self.filesystem.open_output_stream(self._key(path), compression=None) as sink:
                while block := source.read(UPLOAD_BLOCK_BYTES):
                    sha256.update(block)
                    sink.write(block)
                    if not self.is_gcs and sink.tell() % MAX_QUEUED_BYTES == 0:
                        sink.flush()  # pyarrow sends parts to S3 in the background, and would queue them without limit.
            return sha256.hexdigest()

        return self._request(send)

    def remove(self, path: str) -> None:
        file_type = self.info(path).type
        if file_type == fs.FileType.NotFound:
            return
        delete = self.filesystem.delete_dir if file_type == fs.FileType.Directory else self.filesystem.delete_file

        def send() -> None:
            before_change.get()()
            delete(self._key(path))

        self._request(send)


class _GcsDownload:
    """Reads an object on GCS as one download for as long as the reads follow each other.

    pyarrow's seekable file starts two downloads for each `read_at` there, and holds the GIL during the first.
    """

    def __init__(self, filesystem: fs.FileSystem, key: str) -> None:
        self.filesystem = filesystem
        self.key = key
        self.stream: pa.NativeFile | None = None
        self.position = 0

    def read(self, offset: int, length: int) -> bytes:
        stream = self.stream
        self.stream = None  # After an error, the next attempt starts a new download.
        if stream is None or not 0 <= offset - self.position <= MAX_SKIPPED_BYTES:
            stream = self._start_near(offset)
        stream.read(offset - self.position)
        content = stream.read(length)
        if len(content) < length and self.filesystem.get_file_info(self.key).size >= offset + length:
            raise OSError("the download broke off")
        self.stream = stream
        self.position = offset + len(content)
        return content

    def _start_near(self, offset: int) -> pa.NativeFile:
        if offset <= MAX_SKIPPED_BYTES:
            self.position = 0
            return self.filesystem.open_input_stream(self.key, compression=None)
        file = self.filesystem.open_input_file(self.key)
        self.position = file.seek(offset)
        return file

    def close(self) -> None:
        self.stream = None


def _classify(error: OSError) -> OSError:
    message = " ".join(str(error).split())
    if _NO_BUCKET.search(message):
        return NotADirectoryError("there is no such bucket")
    if isinstance(error, FileNotFoundError) or _REMOVED.search(message):
        return FileNotFoundError(message)
    if isinstance(error, PermissionError) or _REFUSED.search(message):
        return PermissionError(f"the store refused this machine's credentials or region ({message})")
    if isinstance(error, IsADirectoryError | NotADirectoryError) or _INVALID.search(message):
        return OSError(message)
    return Outage(message)
