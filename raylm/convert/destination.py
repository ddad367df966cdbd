"""Putting an export in place without removing or replacing anything.

The destination is a new folder or an empty one. An empty folder is filled and not replaced, because it may be the
working directory, a mount point or the target of a symbolic link.
"""

import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from raylm.errors import StorageError, UserError
from raylm.storage import Place
from raylm.storage.place import DRAFT_PREFIX

_DRAFT_PREFIX = f"{DRAFT_PREFIX}export-"


def check_is_free(target: Place) -> None:
    """Raise unless the target is absent or empty. A new disk's lost+found and a killed export's draft do not count."""
    if not target.exists():
        return
    if target.is_folder():
        with _explaining_failure(target):
            names = os.listdir(target.path) if target.is_local else [child.name for child in target.children()]
        if all(name == "lost+found" or name.startswith(_DRAFT_PREFIX) for name in names):
            return
    raise UserError(f"{target} exists already. Choose a new folder, or an empty one.")


@contextmanager
def filling(target: Place, seal: str) -> Iterator[Path]:
    """Yield an empty local folder. If the block succeeds, its content goes into the target, with `seal` last."""
    fill = _filling_local if target.is_local else _filling_remote
    with _explaining_failure(target), fill(target, seal) as draft:
        yield draft


@contextmanager
def _explaining_failure(target: Place) -> Iterator[None]:
    try:
        yield
    except (PermissionError, NotADirectoryError, FileExistsError) as error:
        raise UserError(f"Cannot write {target}: {error.strerror}. Choose another folder.") from None
    except OSError as error:
        raise StorageError(f"Cannot write {target}: {error.strerror or error}. Nothing was exported.") from error


@contextmanager
def _filling_local(target: Place, seal: str) -> Iterator[Path]:
    folder = Path(os.path.realpath(target.path))
    is_new = not folder.exists()
    # A rename works only within one filesystem, so the draft of an existing folder is inside it.
    draft = (folder.parent if is_new else folder) / f"{_DRAFT_PREFIX}{uuid.uuid4().hex}"
    draft.mkdir(parents=True)
    try:
        yield draft
        for file in _files_in(draft):
            with file.open("rb") as handle:
                os.fsync(handle.fileno())  # Otherwise a power cut could leave it empty under its final name.
        check_is_free(target)  # An export takes a while, and the user may have put something there since.
        if is_new:
            draft.rename(folder)
        else:
            for entry in sorted(draft.iterdir(), key=lambda entry: entry.name == seal):
                entry.rename(folder / entry.name)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


@contextmanager
def _filling_remote(target: Place, seal: str) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="raylm-") as scratch:
        draft = Path(scratch)
        yield draft
        check_is_free(target)
        for file in sorted(_files_in(draft), key=lambda file: file.name == seal):
            Place.of(file).copy_to(target / file.relative_to(draft).as_posix())


def _files_in(folder: Path) -> list[Path]:
    return [entry for entry in folder.rglob("*") if entry.is_file()]
