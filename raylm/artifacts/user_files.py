"""Keeping what a user has put into a run's or a sweep's folder."""

import hashlib
from pathlib import PurePosixPath

from raylm.errors import UserError
from raylm.storage import Place
from raylm.storage.lock import LOCK
from raylm.terminal import warn

RAY_LOG = "ray.log"
_COPY_NAME_DIGITS = 8


def check_unused(folder: Place, kind: str) -> None:
    """Raise unless a new run or sweep may begin in this folder. Hidden files do not count, and are left alone."""
    if folder.is_local and folder.exists() and not folder.is_folder():
        raise UserError(f"run.dir: {folder} is a file. Choose a new folder.")
    names = [child.name for child in folder.children()]
    visible_names = [name for name in names if not name.startswith(".")]
    # The first release left these two files behind if it was interrupted while Ray started.
    is_interrupted_start = visible_names == [RAY_LOG] and (LOCK in names or not folder.is_local)
    if visible_names and not is_interrupted_start:
        raise UserError(f"run.dir: {folder} holds {visible_names[0]} and is no {kind}. Choose a new folder.")


def rewrite(file: Place, content: bytes, last_hash: str | None) -> str:
    """Write a file that raylm keeps up to date, and return its hash, which is the `last_hash` of the next call.

    If the user has edited the file since it was last written, their version is first copied to another name.
    """
    new_hash = hashlib.sha256(content).hexdigest()
    current_hash = file.digest()
    if current_hash == new_hash:
        return new_hash
    if current_hash and last_hash and current_hash != last_hash:
        name = PurePosixPath(file.name)
        copy = file.parent / f"{name.stem}.edited-{current_hash[:_COPY_NAME_DIGITS]}{name.suffix}"
        file.copy_to(copy)
        warn(f"raylm rewrites {file}, which was edited. The edited version is now {copy.name}.")
    file.write(content)
    return new_hash
