"""Reading the files of a repository on the Hugging Face hub, named as hf://datasets/OWNER/NAME[@REVISION]/PATH.

The hub's own `HfFileSystem` reports a refused or rate-limited request as a missing file, so this uses its API instead.
"""

import re
from collections.abc import Callable
from typing import Any, BinaryIO, NamedTuple, TypeVar
from urllib.parse import quote, unquote

from huggingface_hub import HfApi, RepoFile, errors, get_session, get_token, hf_hub_url
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status
from pyarrow import fs

from raylm.errors import UserError
from raylm.storage.outages import Outage, patiently
from raylm.storage.remote import RemoteFile

T = TypeVar("T")

TIMEOUT_SECONDS = 60
VERSION_DIGITS = 15  # This many hexadecimal digits of a file's hash fit the int64 of a modification time.
NO_CONNECTION = "there is no connection to the Hugging Face hub"

_PATH = re.compile(
    r"((?P<kind>dataset|space|model)s/)?(?P<repository>[\w.-]+/[\w.-]+)"
    r"(@(?P<revision>refs/(convert/\w+|pr/\d+)|[^/]+))?(/(?P<file>.*))?"
)


class HubPath(NamedTuple):
    kind: str
    repository: str
    revision: str | None
    file: str

    @classmethod
    def parse(cls, path: str) -> "HubPath":
        match = _PATH.fullmatch(path)
        if not match or match["repository"].startswith(("datasets/", "spaces/", "models/")):
            raise UserError(f"hf://{path} names no repository. Give its owner too, as in hf://datasets/OWNER/NAME.")
        revision = match["revision"] and unquote(match["revision"])
        return cls(match["kind"] or "model", match["repository"], revision, match["file"] or "")

    def __str__(self) -> str:
        prefix = "" if self.kind == "model" else f"{self.kind}s/"
        revision = f"@{quote(self.revision, safe='')}" if self.revision else ""
        return f"{prefix}{self.repository}{revision}/{self.file}".rstrip("/")


class HubStore:
    name = "the Hugging Face hub"

    def __init__(self) -> None:
        self.api = HfApi()

    def pin(self, path: str) -> str:
        """Return the path with the commit that its revision, or the main branch, points to now."""
        where = HubPath.parse(path)
        info = self._request(
            where,
            lambda: self.api.repo_info(
                where.repository, revision=where.revision, repo_type=where.kind, timeout=TIMEOUT_SECONDS
            ),
        )
        return str(where._replace(revision=info.sha))

    def info(self, path: str) -> fs.FileInfo:
        where = HubPath.parse(path)
        if not where.file:
            return fs.FileInfo(path, fs.FileType.Directory)
        entries = self._request(
            where,
            lambda: self.api.get_paths_info(
                where.repository, [where.file], revision=where.revision, repo_type=where.kind
            ),
        )
        return _file_info(path, entries[0]) if entries else fs.FileInfo(path, fs.FileType.NotFound)

    def listing(self, path: str, recursive: bool) -> list[fs.FileInfo]:
        where = HubPath.parse(path)

        def list_all() -> list[Any]:
            options: dict[str, Any] = {"recursive": recursive, "revision": where.revision, "repo_type": where.kind}
            return list(self.api.list_repo_tree(where.repository, where.file or None, **options))

        try:
            entries = self._request(where, list_all)
        except FileNotFoundError:
            return []
        return [_file_info(str(where._replace(file=entry.path)), entry) for entry in entries]

    def open(self, path: str) -> RemoteFile:
        where = HubPath.parse(path)
        info = self.info(path)
        if not info.is_file:
            raise FileNotFoundError(path)
        url = hf_hub_url(where.repository, where.file, repo_type=where.kind, revision=where.revision)

        def get(offset: int, length: int) -> bytes:
            headers = build_hf_headers() | {"Range": f"bytes={offset}-{offset + length - 1}"}
            headers["Accept-Encoding"] = "identity"  # A range of compressed bytes would be of no use.
            response = get_session().get(url, headers=headers, timeout=TIMEOUT_SECONDS, follow_redirects=True)
            hf_raise_for_status(response)
            is_whole_file = response.status_code == 200  # A mirror may ignore the range.
            content = response.content[offset : offset + length] if is_whole_file else response.content
            if len(content) != length:
                raise Outage(f"it sent {len(content):,} of {length:,} bytes")
            return content

        return RemoteFile(info.size, lambda offset, length: self._request(where, lambda: get(offset, length)))

    def upload(self, path: str, open_source: Callable[[], BinaryIO]) -> str:
        raise PermissionError("raylm only reads from the hub")

    def remove(self, path: str) -> None:
        raise PermissionError("raylm only reads from the hub")

    def _request(self, where: HubPath, call: Callable[[], T]) -> T:
        def classified() -> T:
            session = get_session()
            if session.timeout.read is None:  # Without a limit, a stalled connection would never count as an outage.
                session.timeout = TIMEOUT_SECONDS
            try:
                return call()
            except errors.HfHubHTTPError as error:
                raise _classify(error, where) from None
            except errors.OfflineModeIsEnabled:
                raise UserError(f"HF_HUB_OFFLINE is set, so hf://{where} cannot be read. Unset it.") from None
            except Exception as error:
                # The client's HTTP library differs between its versions, and all of them name this base class alike.
                if any(base.__name__ == "RequestError" for base in type(error).__mro__):
                    raise Outage(f"{NO_CONNECTION} ({error})") from None
                raise

        return patiently(self.name, classified)


def _file_info(path: str, entry: Any) -> fs.FileInfo:
    if not isinstance(entry, RepoFile):
        return fs.FileInfo(path, fs.FileType.Directory)
    # The hub's files have no time. A part of the content's hash takes its place, since that is what tells of a change.
    return fs.FileInfo(path, fs.FileType.File, size=entry.size, mtime_ns=int(entry.blob_id[:VERSION_DIGITS], 16))


def _classify(error: errors.HfHubHTTPError, where: HubPath) -> Exception:
    response = error.response
    repository = f"hf://{where._replace(revision=None, file='')}"
    log_in = "Run `hf auth login`, or set HF_TOKEN, on every node that reads the corpus."

    if response.status_code == 429:
        # The hub says when the limit ends, as in `RateLimit: "resolvers";r=0;t=120`.
        reset = re.search(r"\bt=(\d+)", response.headers.get("RateLimit", ""))
        seconds = reset[1] if reset else response.headers.get("Retry-After", "")
        return Outage("its rate limit is reached", retry_after=max(1, int(seconds) if seconds.isdigit() else 1))
    if response.status_code >= 500 or response.status_code == 408:
        return Outage(f"it answered with status {response.status_code}")
    if isinstance(error, errors.GatedRepoError):
        remedy = "Use the token of an account that has." if get_token() else log_in
        return UserError(f"{repository} is gated: its terms must be accepted on its page on the hub. {remedy}")
    if isinstance(error, errors.RevisionNotFoundError):
        return UserError(f"{repository} has no revision {where.revision}. Give a branch, a tag or a commit.")
    if isinstance(error, errors.EntryNotFoundError):
        return FileNotFoundError(str(where))
    if response.status_code in (401, 403, 404) and not get_token():
        return UserError(f"{repository} is private or does not exist, and this machine has no token. {log_in}")
    if response.status_code in (401, 403, 404):
        return UserError(f"{repository} does not exist, or this machine's token may not read it. Check both.")
    return OSError(" ".join(str(error).split()))
